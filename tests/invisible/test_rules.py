"""Column rules give what the same SQL gives, one write at a time, in every statement form."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest

from pgsluice import Add, Greatest, InvalidWrite, Least, Merge, OnInsert
from pgsluice.wire.rules import RULES_BY_NAME
from pgsluice_writer.statement import rules
from support.twins import drain_here

USAGE = "create table usage (id int primary key, hits int, cost numeric(6, 1), label text);"


def test_the_service_knows_every_rule_that_a_producer_can_send():
    assert RULES_BY_NAME.keys() == rules.RULES.keys() - {""}


@pytest.mark.parametrize("keys", [1, 7, 600], ids=["one hot row", "some hot rows", "no repeats"])
@pytest.mark.parametrize("method", ["upsert", "upsert_many", "update", "update_many"])
def test_add_beside_a_plain_value(any_stack, method, keys):
    any_stack.sql(USAGE)
    if method.startswith("update"):
        any_stack.sql(f"insert into usage (id) select generate_series(0, {keys - 1})")
    rows = [{"id": n % keys, "hits": Add(n), "cost": Add(Decimal("0.05")), "label": str(n)} for n in range(600)]
    with any_stack.producer().buffered() as buffer:
        if method.endswith("many"):
            getattr(buffer, method)("usage", rows)
        for row in rows if method == "upsert" else ():
            buffer.upsert("usage", row)
        for row in rows if method == "update" else ():
            buffer.update("usage", row, where={"id": row.pop("id")})
    drain_here(any_stack)
    # Each sum is rounded to the column's scale, so each 0.05 adds 0.1.
    writes = [range(key, 600, keys) for key in range(keys)]
    expected = [(sum(each), Decimal(len(each)) / 10, str(each[-1])) for each in writes]
    assert any_stack.sql("select hits, cost, label from usage order by id") == expected


@pytest.mark.parametrize("rows", [1, 3, 600], ids=["one hot row", "some hot rows", "no repeats"])
@pytest.mark.parametrize(
    ("kind", "amount", "step"),
    [
        ("timestamp", timedelta(hours=1), timedelta(hours=1)),
        ("timestamp", "1 hour", timedelta(hours=1)),
        ("date", 2, timedelta(days=2)),
        ("date", timedelta(hours=36), timedelta(days=1)),
    ],
)
def test_a_time_can_be_added_to(stack, kind, amount, step, rows):
    stack.sql(f"""create table plan (id int primary key, until {kind});
        insert into plan select g, '2030-01-01' from generate_series(0, {rows - 1}) g; insert into plan values (-1)""")
    db = stack.producer()
    db.update_many("plan", [{"id": n % rows, "until": Add(amount)} for n in range(600)])
    db.increment("plan", {"until": amount}, where={"id": -1})
    drain_here(stack)
    expected = (date if kind == "date" else datetime)(2030, 1, 1) + 600 // rows * step
    assert stack.sql("select distinct until from plan order by 1") == [(expected,), (None,)]


@pytest.mark.parametrize("count", [1, 600], ids=["alone", "in a fast form"])
def test_a_dict_for_an_hstore_column_is_an_hstore(stack, count):
    stack.sql("create extension hstore; create table t (id int primary key, labels hstore)")
    db, labels = stack.producer(), {'a "b"\\': "=>,", "NULL": "NULL", "none": None}
    db.insert_many("t", [{"id": n, "labels": labels} for n in range(count)])
    db.update("t", {"labels": Merge({})}, where={"id": 0})
    db.insert("t", {"id": 999, "labels": {"nested": {}}})
    drain_here(stack)
    assert stack.sql("select hstore_to_jsonb(labels), count(*) from t group by 1") == [(labels, count)]
    assert stack.sql("select sqlstate from pgsluice.failed") == [("42804",)]


def test_a_rule_that_does_not_say_how_to_merge_runs_for_each_write(stack, monkeypatch):
    class Doubling(rules.Rule):
        def sql(self, old, new, column):
            return f"2 * {old} + {new}"

    monkeypatch.setitem(rules.RULES, "Add", Doubling())
    stack.sql(USAGE + "insert into usage values (1, 0)")
    stack.producer().update_many("usage", [{"id": 1, "hits": Add(1)}] * 20)
    drain_here(stack)
    assert stack.value("select hits from usage") == 2**20 - 1


@pytest.mark.parametrize(
    "write",
    [
        lambda db: db.insert("usage", {"id": 1, "hits": Add(1)}),
        lambda db: db.update("usage", {"hits": 1}, where={"id": Add(1)}),
        lambda db: db.upsert("usage", {"id": Add(1), "hits": 1}, key="id"),
        lambda db: db.upsert("usage", {"id": 1, "hits": Add(Add(1))}),
        lambda db: db.upsert("usage", {"id": 1, "hits": Add(None)}),
        lambda db: db.upsert("usage", {"id": 1, "label": {"inside": Add(1)}}),
        lambda db: db.call("f", [Add(1)]),
        lambda db: db.delete_many("usage", [{"id": Least(1)}]),
        lambda db: db.update("usage", {"hits": OnInsert(1)}, where={"id": 1}),
        lambda db: db.upsert("usage", {"id": 1, "label": Merge(None)}),
    ],
)
def test_a_rule_where_it_means_nothing_is_refused(stack, write):
    with pytest.raises(InvalidWrite, match=r"Add|rule|use upsert|Merge"):
        write(stack.producer())


@pytest.mark.parametrize("method", ["increment", "update"])
def test_a_bad_amount_fails_even_if_no_row_matches(twins, method):
    def writes(db):
        for key, amount in [*((key, Decimal(1)) for key in range(50)), (999, Decimal("1e999"))]:
            getattr(db, method)("t", {"v": Add(amount) if method == "update" else amount}, where={"id": key})

    ddl = "create table t (id int primary key, v float8); insert into t select generate_series(0, 49)"
    assert twins.check(ddl, writes) == ["22003"]


METER = "create table m (id int primary key, hits int, high int, low int, doc jsonb, source text {});"


def meter(db, source=str):
    for n in range(600):
        rules = {"hits": Add(1), "high": Greatest(n % 77), "low": Least(n % 77 - 9), "doc": Merge({f"k{n % 5}": n})}
        db.upsert("m", {"id": n % 6, **rules, "source": OnInsert(source(n))})


def test_hot_rows_with_every_rule_merge(twins):
    assert twins.check(METER.format(""), meter) == []
    assert twins.recorder.forms == {"merged": 600}


@pytest.mark.parametrize("stored", ["[1]", "null", "7"])
def test_merging_onto_a_jsonb_that_is_no_object_appends_each_value(twins, stored):
    assert twins.check(METER.format("") + f"insert into m (id, doc) values (3, '{stored}')", meter) == []
    assert twins.batched.execute("select jsonb_array_length(doc) from m where id = 3").fetchone() == (101,)


@pytest.mark.parametrize(
    ("constraint", "bad", "sqlstate"), [("not null", None, "23502"), ("check (source <> 'x')", "x", "23514")]
)
def test_a_bad_value_that_only_a_new_row_would_get_still_fails(twins, constraint, bad, sqlstate):
    assert twins.check(METER.format(constraint), lambda db: meter(db, lambda n: bad if n == 300 else "s")) == [sqlstate]


def test_on_insert_fires_no_trigger_on_its_column(twins):
    ddl = (
        METER.format("")
        + """create function refuse() returns trigger language plpgsql as $$ begin raise 'no'; end $$;
        create trigger refuse before update of source on m for each row execute function refuse()"""
    )
    assert twins.check(ddl, meter) == []
