"""Each rule's fold, against PostgreSQL itself: fewer values must leave what all of them leave, or fail as they do."""

from datetime import UTC, date, datetime
from decimal import Decimal

import psycopg
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from pgsluice.wire.values import decode_rows, encode_row
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.statement.rules import RULES
from pgsluice_writer.statement.values import Values
from support import new_database

DECIMALS = st.sampled_from(["1", "1.0", "1.00", "-0.05", "0.04", "0.05", "9.94", "-99", "NaN"]).map(Decimal)
FLOATS = st.sampled_from([0.0, -0.0, 0.1, 0.2, 1e308, -1e308, float("inf"), float("nan")])
TIMES = st.datetimes(datetime(2030, 1, 1), datetime(2030, 1, 1, 0, 0, 2))
DOCUMENTS = st.dictionaries(st.sampled_from(["a", "b", "é", "\0"]), st.none() | DECIMALS | st.just({"x": ["ü"]}))
VALUES = {
    "int2": st.sampled_from([1, -1, 0, 20_000, -20_000, 40_000]),
    "numeric": DECIMALS | st.integers(-2, 2),
    "numeric(3, 1)": DECIMALS | st.integers(-60, 60),
    "float8": FLOATS | st.sampled_from([1, 2**53 + 1]),
    "bool": st.booleans(),
    "uuid": st.uuids(),
    "bytea": st.binary(max_size=2),
    "date": st.dates(date(2030, 1, 1), date(2030, 1, 9)),
    "time(0)": st.times(),
    "timestamp(0)": TIMES,
    "timestamptz": TIMES.map(lambda time: time.replace(tzinfo=UTC)),
    'text collate "und-x-icu"': st.sampled_from(["a", "B", "é", "z"]),
    "jsonb": DOCUMENTS | st.sampled_from(["null", "[1]", "2"]),
}
ORDERED = [kind for kind in VALUES if kind != "jsonb"]
CASES = [
    *(("", kind) for kind in VALUES),
    *(("Add", kind) for kind in ("int2", "numeric", "numeric(3, 1)", "float8")),
    *((rule, kind) for rule in ("Greatest", "Least") for kind in ORDERED),
    ("Merge", "jsonb"),
]
NEVER_FOLDED = {("Add", "float8"), ("Greatest", 'text collate "und-x-icu"'), ("Least", 'text collate "und-x-icu"')}


@pytest.fixture(scope="module")
def connection(postgres):
    with psycopg.connect(postgres.url_for(new_database(postgres)), autocommit=True) as opened:
        yield opened


def outcome(connection, before, expression, values):
    """What a row that held `before` is left with, or None if any statement fails. With no `before` it is new."""
    binder, statements = Binder(connection), [("delete from t", [])]
    statements += [("insert into t values (1, $1)", before)] if before else []
    upsert = f"insert into t values (1, $1) on conflict (id) do update set v = {expression}"
    for sql, parameters in statements + [(upsert, [value]) for value in values]:
        command = binder.bind(sql.encode(), parameters)
        if connection.pgconn.exec_params(command.sql, command.values, command.types, command.formats).error_message:
            return None
    return connection.execute("select t::text from t").fetchall()


def test_every_rule_that_folds_has_cases():
    assert {rule for rule, _ in CASES} == {name for name, rule in RULES.items() if rule.sets_column}


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_fold_leaves_what_its_values_leave(connection, name, kind):
    connection.execute(f"drop table if exists t; create table t (id int primary key, v {kind})")
    query = "select atttypid::int, atttypmod from pg_attribute where attrelid = 't'::regclass and attname = 'v'"
    [(oid, modifier)] = connection.execute(query)
    rule, column, value, folds = RULES[name], Column("v", oid, modifier=modifier), st.none() | VALUES[kind], []

    @seed(1)
    @settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(
        st.lists(value, max_size=1),
        st.lists(VALUES[kind], min_size=2, max_size=5) | st.lists(value, min_size=2, max_size=5),
    )
    def run(before, sent):
        before, values = (list(decode_rows(b"\x91" + encode_row(each))[0]) for each in (before, sent))
        if not (Values(column, values).cannot_fail and rule.can_fold(Values(column, values))):
            return
        folded = rule.fold(list(values))
        folded.append(rule.no_change_after(folded[-1]))
        alone = outcome(connection, before, rule.sql("t.v", "excluded.v", column), values)
        merged = outcome(connection, before, rule.folded_sql("t.v", "excluded.v", column), folded)
        # A merged statement may always fail, since its writes then run again one at a time.
        assert merged in (None, alone)
        folds.append(merged is not None)

    run()
    assert any(folds) == ((name, kind) not in NEVER_FOLDED)
