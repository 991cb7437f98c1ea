import psycopg
import pytest

from support import QUEUES, eventually

TABLES = "create table a (id int); create table b (id int)"


def test_a_pause_covers_every_spelling_and_outlives_the_service(operate):
    op = operate(TABLES)
    op("pause", "public.a")
    db = op.stack.producer()
    db.insert("a", {"id": 1})
    db.insert("b", {"id": 1})
    op.drain()
    assert [(each["destination"], each["held"]) for each in op.json("status")["queues"]] == [("a", "paused")]
    assert "Resumed public.a" in op("resume", "a").stdout
    op.drain()
    assert op.sql("table a") == [(1,)]


def test_pause_waits_for_the_batch_in_flight(operate):
    op = operate("create function slow() returns void language sql as 'select pg_advisory_xact_lock(1)'")
    waits = "select exists(select from pg_stat_activity where wait_event = 'advisory' and datname = current_database())"
    with op.serving():
        with psycopg.connect(op.stack.database_url) as blocker:
            blocker.execute("select pg_advisory_xact_lock(1)")
            receipt = op.stack.producer().call("slow", [])
            eventually(lambda: op.value(waits), "the call runs")
            assert "in flight" in op.refusal("pause", "slow", "--timeout", 1.5, code=1)
        assert op("pause", "slow").stderr == ""
        receipt.wait(10)


def test_names_that_match_nothing_are_pointed_out(operate):
    op = operate("create table orders (id int)", queue="postgres")
    assert "did you mean orders?" in op("pause", "Orders").stderr
    assert "paused now: Orders" in op("resume", "orders").stderr
    assert "either" in op.refusal("pause")
    assert "not a name" in op.refusal("pause", "a.b.c")


def test_one_destination_cannot_be_resumed_while_all_are_paused(operate):
    op = operate(TABLES, queue="postgres")
    op("pause", "--all")
    op("pause", "b")
    assert "resume --all" in op.refusal("resume", "a", code=1)
    assert op("resume", "--all").stdout == "Resumed everything, b.\n"


@pytest.mark.parametrize("queue", QUEUES)
def test_evicted_writes_can_be_retried(operate, queue):
    op = operate(TABLES, queue=queue)
    op("pause", "a")
    op.stack.producer().insert_many("public.a", [{"id": n} for n in range(4)])
    op("evict", "a", code=1, input="n\n")
    assert "Moved 1 write " in op("evict", "a", "--first", input="y\n").stdout
    assert "Moved 3 writes" in op("evict", "a", "--yes", "--reason", "bad job").stdout
    assert (op.json("status")["queues"], op.json("config", "history")[-1]["reason"]) == ([], "bad job")
    op("resume", "a")
    op("failed", "retry", "--sqlstate", "SL100", "--yes")
    op.drain()
    assert op.sql("table a") == [(0,), (1,), (2,), (3,)]


def test_a_flowing_destination_is_not_evicted(operate):
    op = operate("create function slow() returns void language sql as 'select pg_advisory_xact_lock(1)'")
    with op.serving(), psycopg.connect(op.stack.database_url) as blocker:
        blocker.execute("select pg_advisory_xact_lock(1)")
        op.stack.producer().call("slow", [])
        assert "pgsluice pause slow" in op.refusal("evict", "slow", "--yes")
    assert op.json("status")["failed"] == 0


def test_evicting_a_dropped_table_lets_later_writes_fail(operate):
    op = operate(TABLES, queue="postgres")
    db = op.stack.producer()
    db.insert("a", {"id": 1})
    op.drain()
    op.sql("drop table a")
    assert "pgsluice evict" in op("doctor", code=1).stdout
    op("evict", "a", "--yes")
    db.insert("a", {"id": 2})
    op.drain()
    assert op.sql("select sqlstate from pgsluice.failed") == [("42P01",)]
