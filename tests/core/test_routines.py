"""What the service concludes from a trigger's source."""

import pytest

from pgsluice_writer.catalog.routines import Routine

COLUMNS = [("id", 23), ("Updated At", 1184), ("n", 23)]
EVERYTHING = {"id", "Updated At", "n"}


def plpgsql(body):
    return Routine(1, "f", "plpgsql", f"begin {body} end")


@pytest.mark.parametrize(
    ("body", "assigned"),
    [
        ("perform pg_sleep(new.id); return new;", set()),
        ('NEW."Updated At" := now(); RETURN NEW;', {"Updated At"}),
        ("new . ID = 1; return new;", {"id"}),
        ("select 1 into new.id; return new;", EVERYTHING),
        ("new := old; return new;", EVERYTHING),
        ("return old;", EVERYTHING),
        ("return jsonb_populate_record(new, '{}');", EVERYTHING),
        ("new.id /* hidden */ := 1; return new;", EVERYTHING),
        ("new.id -- hidden\n := 1; return new;", EVERYTHING),
    ],
)
def test_which_columns_a_trigger_may_set(body, assigned):
    assert plpgsql(body).assigned(COLUMNS) == assigned


def test_names_are_found_as_the_server_would_fold_them():
    assert {"audit", "Odd Name", "élan"} <= plpgsql('insert into AUDIT select * from "Odd Name", éLAN;').words


@pytest.mark.parametrize(
    "routine", [plpgsql("execute 'x';"), Routine(1, "f", "plpython3u", "pass"), Routine(1, "f", "c", "f")]
)
def test_code_that_cannot_be_read_may_do_anything(routine):
    assert not routine.is_legible(is_trigger=True)
    assert plpgsql("return new;").is_legible(is_trigger=True)
