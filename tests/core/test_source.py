"""What the service concludes from a function's source, with no server."""

import pytest

from pgsluice_writer.catalog.facts import Attribute, Relation, Routine, Trigger
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.catalog.source import read_source
from pgsluice_writer.catalog.triggers import assigned_by, stamping_of

COLUMNS = {"id", "n", "at", "born", "gap", "Updated At"}


def plpgsql(body):
    return read_source(f"begin {body} end", "plpgsql")


def before_row(body):
    relation = Relation(oid=1, schema="public", name="t", attributes=[Attribute(Column(name, 0)) for name in COLUMNS])
    return Trigger("f", 2, ["update"], is_before_row=True), Routine(2, "f", "plpgsql", f"begin {body} end"), relation


@pytest.mark.parametrize(
    ("body", "assigned"),
    [
        ("perform pg_sleep(new.id); return new;", set()),
        ('NEW."Updated At" := now(); RETURN NEW;', {"Updated At"}),
        ("new . ID = 1; return new;", {"id"}),
        ("new.id /* a /* nested */ comment */ := 1; return new;", {"id"}),
        ("new.id -- a comment\n := 1; return new;", {"id"}),
        ("select 1 into new.id; return new;", None),
        ("new := old; return new;", None),
        ("if new.n < old.n then return old; end if; return new;", set()),
        ("old.id := 1; return old;", None),
        ("select 1 into old.id; return old;", None),
        ("f.new.id := 1; return new;", None),
        ("return jsonb_populate_record(new, '{}');", None),
    ],
)
def test_which_columns_a_trigger_may_set(body, assigned):
    assert assigned_by(*before_row(body)) == (COLUMNS if assigned is None else assigned)


def test_names_are_found_as_the_server_would_fold_them():
    reading = plpgsql('insert into AUDIT select * from "Odd Name", éLAN;')
    assert [change.table.name for change in reading.changes] == ["audit"]
    assert {"Odd Name", "élan"} <= {table.name for table in reading.tables}


@pytest.mark.parametrize("text", ["/* execute 'x'; */", "-- execute 'x';\n", "raise notice 'execute; -- x';"])
def test_a_comment_or_a_string_is_not_code(text):
    assert plpgsql(f"{text} return new;").unlisted is None


@pytest.mark.parametrize("opener", ["'--'", "'/*'", "$a$ -- $a$", r"e'\' --'", '"--"'])
def test_a_comment_sign_in_a_string_hides_nothing(opener):
    assert plpgsql(f"perform {opener}; execute 'x'; /* */").is_unbounded


@pytest.mark.parametrize("body", ["execute 'x';", "alter table t add n int;", "truncate t cascade;", "perform 'open;"])
def test_what_cannot_be_read_may_reach_any_table(body):
    assert plpgsql(body).is_unbounded


@pytest.mark.parametrize(
    ("body", "stamps", "does_more"),
    [
        ("new.at := now(); return new;", {"at"}, False),
        ("if tg_op = 'INSERT' then new.born = now(); end if; new.at = now(); return new;", {"at", "born"}, False),
        ("if new is distinct from old then new.at := now(); end if; return new;", {"at"}, True),
        ("new.at := now(); new.n := old.n + 1; return new;", set(), True),
        ("new.at := now(); new.gap := new.at - old.at; return new;", set(), True),
        ("new.at := greatest(now(), old.at + interval '1 s'); return new;", set(), True),
        ("if old.at < now() then new.n := 1; end if; return new;", set(), True),
    ],
)
def test_a_stamp_is_a_time_that_flows_nowhere_else(body, stamps, does_more):
    assert stamping_of(*before_row(body)) == (stamps, not does_more)
