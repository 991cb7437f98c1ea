import shlex
from datetime import UTC, datetime, timedelta

import pytest

from pgsluice_ops.errors import CommandError
from pgsluice_ops.failed.selection import parse_time
from support import QUEUES

TABLES = "create table t (id int primary key, n int); create table u (id int)"


@pytest.fixture
def op(operate):
    """Six failed writes, of three causes."""
    op = operate(TABLES, queue="postgres")
    db = op.stack.producer()
    for text in ("one", "two", "\x1b[2J[red]\n"):
        db.insert("t", {"id": text})
    db.insert("public.t", {"id": 1, "gone": 1})
    op.drain()  # Unrelated tables commit in either order, and the tests go by the failed writes' ids.
    db.insert("u", {"gone": 1})
    db.insert("u", {"gone": 2})
    op.drain()
    return op


def count(op, *filters):
    return sum(cause["writes"] for cause in op.json("failed", "list", *filters))


def test_the_list_groups_by_cause_whatever_the_values(op):
    causes = [(each["destination"], each["sqlstate"], each["writes"]) for each in op.json("failed", "list")]
    assert causes == [("t", "22P02", 3), ("u", "42703", 2), ("public.t", "42703", 1)]
    assert "and 2 more groups, with 3 writes" in op("failed", "list", "--limit", 1).stdout


def test_filters_combine(op):
    op.sql("update pgsluice.failed set failed_at = now() - interval '2 h' where destination = 'u'")
    assert count(op, "--destination", "t") == 4
    assert count(op, "--destination", "public.t", "--sqlstate", "42") == 1
    assert count(op, "--sqlstate", "22p02") == 3
    assert (count(op, "--since", "1h"), count(op, "--until", "1h")) == (4, 2)
    assert "SQLSTATE" in op.refusal("failed", "list", "--sqlstate", "%")


def test_each_group_has_a_filter_that_chooses_just_its_writes(operate):
    op = operate(TABLES)
    db = op.stack.producer().with_tags({"job": "a b", "try": 1})
    for sender in (db, op.stack.producer()):
        for column in ("x", "y", "y"):
            sender.update("t", {column: 1}, where={"id": 1})
            sender.increment("t", {column: 1}, where={"id": 1})
    op.drain()
    for given, sizes in [((), [4, 4, 2, 2]), (("--tag", "job=a b", "--tag", "try=1"), [2, 2, 1, 1])]:
        groups = op.json("failed", "list", *given)
        assert [count(op, *shlex.split(each["filter"])) for each in groups] == sizes
        assert groups[0]["filter"] in op("failed", "list", *given).stdout
    assert (count(op, "--operation", "increment", "--column", "y"), count(op, "--column", "id", "--column", "x")) == (
        4,
        4,
    )
    assert (count(op, "2-4", "7", "11-99"), count(op, "--tag", "job=a")) == (6, 0)
    assert "range" in op.refusal("failed", "show", "4-2") and "increment" in op.refusal(
        "failed", "list", "--operation", "add"
    )


def test_the_log_has_each_failures_id_application_and_tags(operate, caplog):
    op = operate(TABLES)
    db = op.stack.producer(application="shop")
    with db.buffered() as buffer:
        for n in range(30):
            buffer.with_tags({"request": f"r{n}\n"}).insert("t", {"id": f"secret {n}"})
    op.drain()
    lines = [each for each in caplog.records if hasattr(each, "failed_id")]
    stored = dict(op.sql("select id, tags from pgsluice.failed"))
    assert all(each.tags == stored[each.failed_id] and each.application == "shop" for each in lines)
    assert sum(each.writes for each in lines) == 30 > len(lines)
    assert (
        "id 1, application 'shop', tags {'request': 'r0\\n'}" in lines[0].getMessage() and "secret" not in caplog.text
    )


def test_values_cannot_reach_the_terminal_raw(op):
    for command in (["list"], ["list", "--each"], ["show", "--all"], ["retry", "--all", "--dry-run"]):
        assert op("failed", *command).stdout.replace("\n", "").isprintable()
    assert r"\x1b[2J[red]\n" in op("failed", "show", "--all").stdout
    payloads = [each["payload"] for each in op.json("failed", "show", "--sqlstate", "22")]
    assert {"values": {"id": "\x1b[2J[red]\n"}} in payloads


def test_discard_asks_first_and_is_audited(op):
    assert "--all" in op.refusal("failed", "discard")
    assert "id 99" in op.refusal("failed", "discard", 1, 99, "--yes")
    assert "id" in op.refusal("failed", "discard", 10**30, "--yes")
    assert "--yes" in op("failed", "discard", "--all", code=1).stderr
    op("failed", "discard", "--all", input="n\n", code=1)
    assert count(op) == 6
    op("failed", "discard", "--destination", "u", "--reason", "junk", input="y\n")
    [record] = op.json("config", "history")
    assert (count(op), record["reason"]) == (4, "junk")
    assert record["action"].startswith("failed discard: 2 writes")


@pytest.mark.parametrize("queue", QUEUES)
def test_a_retry_with_a_renamed_column_keeps_the_order(operate, queue):
    op = operate(TABLES + "; insert into t values (1, 0)", queue=queue)
    db = op.stack.producer()
    db.update("t", {"old": 10}, where={"id": 1})
    with db.transaction() as tx:
        tx.increment("t", {"old": 5}, where={"id": 1})
    op.drain()
    retry = ("failed", "retry", "--all", "--rename", "old=n")
    assert "no" in op.refusal("failed", "retry", "--all", "--rename", "odl=n")
    assert "OLD=NEW" in op.refusal("failed", "retry", "--all", "--rename", "old")
    assert "2 would be applied" in op(*retry, "--dry-run").stdout
    assert "overwrite later changes to no row" in op(*retry, "--overwrite", input="n\n", code=1).stderr
    assert (count(op), op.json("config", "history")) == (2, [])
    op(*retry)
    assert "No failed write" in op(*retry).stdout
    op.drain()
    assert op.sql("table t") == [(1, 15)]
    assert "renaming old to n" in op.json("config", "history")[0]["action"]


def test_a_write_that_cannot_be_read_stays_and_the_rest_go(op):
    op.sql("update pgsluice.failed set body = 'junk' where id = 1")
    op.sql("alter table u add gone int")
    assert "as id 1: it is not in pgsluice's format" in op("failed", "retry", "--all", "--yes", code=1).stdout
    assert (op.value("select count(*) from u"), count(op)) == (2, 4)


def test_times_are_ages_or_utc():
    now = datetime(2030, 1, 2, tzinfo=UTC)
    assert parse_time("1.5h", now) == now - timedelta(minutes=90)
    assert parse_time("2030-01-02", now) == parse_time("2030-01-02 01:00+01:00", now) == now
    for text in ("yesterday", "15", "9" * 30 + "d", "01/02/2030"):
        with pytest.raises(CommandError, match="not a time"):
            parse_time(text, now)
