"""Column rules give what the same SQL gives, one write at a time, in every statement form."""

from decimal import Decimal

import pytest

from pgsluice import Add, InvalidWrite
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
    ],
)
def test_a_rule_where_it_means_nothing_is_refused(stack, write):
    with pytest.raises(InvalidWrite, match=r"Add|rule"):
        write(stack.producer())


@pytest.mark.parametrize("method", ["increment", "update"])
def test_a_bad_amount_fails_even_if_no_row_matches(twins, method):
    def writes(db):
        for key, amount in [*((key, Decimal(1)) for key in range(50)), (999, Decimal("1e999"))]:
            getattr(db, method)("t", {"v": Add(amount) if method == "update" else amount}, where={"id": key})

    ddl = "create table t (id int primary key, v float8); insert into t select generate_series(0, 49)"
    assert twins.check(ddl, writes) == ["22003"]
