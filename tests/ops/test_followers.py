"""A failed insert comes back with what later writes would have done to it, or is kept back."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from ipaddress import ip_address

import pytest

from ops.retrying import ORDERS, REPAIR, WAYS, orders, reasons, retry
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.session import _Exchange
from support import QUEUES, eventually
from support.code import function, trigger

JOBS = """create table t (id int primary key, usr int, state text default 'queued', n int default 0, code text unique,
                          is_broken bool constraint broken check (not is_broken));"""
MEND, BROKEN = "alter table t drop constraint broken", {"is_broken": True}
KEPT_BACK = "kept back"
USERS = "create table users (id int primary key); insert into users values (7);"
DEMOTE = trigger("before insert", "t", "update t set state = 'old' where usr = new.usr; return new")


def guarded(db):
    with db.transaction() as tx:
        tx.update("users", {"id": 7}, where={"id": 7}, guard=True)
        tx.delete("t", where={"id": 1})


# Each has more DDL, the writes that come after the failed insert of job 1, and that job's state and n in the end.
CASES = {
    "looks for a default": ("", [("update", {"state": "x"}, {"usr": 7, "state": "queued"})], [("x", 0)]),
    "looks for what a follower set": ("", [("update", {"usr": 8}, {"id": 1}), ("delete", {"usr": 8})], []),
    "looks for NULL": ("", [("delete", {"code": None})], []),
    "spells the key another way": ("", [("delete", {"id": " 1"})], []),
    "looks for another value": (
        "",
        [("delete", {"usr": 8}), ("delete", {"id": 2}), ("delete", {"code": "b"})],
        [("queued", 0)],
    ),
    "changes a row that was sent again": (
        "",
        [("insert", {"id": 1}), ("update", {"n": 5}, {"id": 1}), ("delete", {"n": 5})],
        [],
    ),
    "ran its triggers on a row that was sent again": (
        USERS + trigger("after delete", "t", "update users set id = id + 1; return null"),
        [("insert", {"id": 1}), ("delete", {"id": 1})],
        KEPT_BACK,
    ),
    "upserts the row and deletes it": ("", [("upsert", {"id": 1, "n": 5}), ("delete", {"n": 5})], KEPT_BACK),
    "changes a key that another looks for": (
        "",
        [("update", {"code": "b"}, {"id": 1}), ("delete", {"code": "b"})],
        KEPT_BACK,
    ),
    "looks for a key that a default gives": (
        "alter table t alter code set default 'b'",
        [("delete", {"code": "b"})],
        KEPT_BACK,
    ),
    "fails on many rows": ("alter table t add check (n < 5)", [("increment", {"n": 9}, {"usr": 7})], KEPT_BACK),
    "is behind a guard": (USERS, [guarded], KEPT_BACK),
    "cascades": (
        USERS + "alter table t add foreign key (usr) references users on delete cascade",
        [lambda db: db.delete("users", where={"id": 7}), lambda db: db.insert("users", {"id": 7})],
        KEPT_BACK,
    ),
    "has a trigger": (
        USERS + trigger("after insert", "users", "delete from t; return null"),
        [lambda db: db.insert("users", {"id": 8})],
        KEPT_BACK,
    ),
    "is a call": (function("purge()", "execute 'delete from t'"), [lambda db: db.call("purge")], KEPT_BACK),
    "goes through a view": ("create view v as table t", [lambda db: db.delete("v", where={"id": 1})], KEPT_BACK),
}


def send(db, write):
    if callable(write):
        return write(db)
    method, *values, where = write
    return (
        getattr(db, method)("t", where)
        if method in ("insert", "upsert")
        else getattr(db, method)("t", *values, where=where)
    )


@pytest.mark.parametrize("same_batch", [True, False], ids=["in one batch", "apart"])
@pytest.mark.parametrize("case", CASES)
def test_a_later_write_that(operate, case, same_batch):
    ddl, writes, expected = CASES[case]
    op = operate(JOBS + ddl, queue=QUEUES[same_batch])
    db = op.stack.producer()
    db.insert("t", {"id": 1, "usr": 7} | BROKEN)
    if not same_batch:
        op.drain()
    for write in writes:
        send(db, write)
    op.drain()
    op.sql(MEND)
    retry(op, code=int(expected == KEPT_BACK))
    rows = op.sql("select state, n from t")
    assert (rows, reasons(op)) == (([], ["SL104"]) if expected == KEPT_BACK else (expected, []))


@pytest.mark.parametrize(
    ("kind", "inserted", "sought"),
    [
        ("inet", ip_address("192.0.2.1"), "192.0.2.1/32"),
        ("timestamptz", datetime(2030, 1, 1, tzinfo=UTC), "2030-01-01 01:00+01"),
        ("timestamptz", "2030-01-01 01:00+01", datetime(2030, 1, 1, tzinfo=UTC)),
        ("numeric(5, 1)", "1.04", 1),
        ("float8", 1, 1.0),
    ],
)
def test_a_key_that_only_the_server_can_compare(operate, kind, inserted, sought):
    op = operate(f"create table t (id {kind} primary key, note text)")
    db = op.stack.producer()
    db.insert("t", {"id": inserted, "nte": "x"})
    db.delete("t", where={"id": sought})
    op.drain()
    op.stack.cli("failed", "retry", "--all", "--yes", "--rename", "nte=note", check=False)
    assert op.sql("table t") == [] and reasons(op) in ([], ["SL104"])


@pytest.mark.parametrize(
    ("table", "row", "options"),
    [
        ("t", {"id": 2} | BROKEN, ("--set", "id=1")),
        ("t", {"idd": 1}, ("--rename", "idd=id")),
        ("tt", {"id": 1}, ("--table", "tt=t")),
    ],
)
def test_a_correction_that_gives_the_row_a_key_which_was_ruled_out(operate, table, row, options):
    op = operate(JOBS)
    op.stack.producer().insert(table, row)
    op.drain()
    op.stack.producer().delete("t", where={"id": 1})
    op.drain()
    op.sql(MEND)
    retry(op, *options, code=1)
    assert "1 write may bring back rows" in retry(op, *options, "--overwrite")
    assert op.sql("select id from t") == [(1,)]


def test_a_key_that_was_renamed_meanwhile(operate):
    op = operate(JOBS)
    op("alias", "t", "--column", "id=ref")
    db = op.stack.producer()
    db.insert("t", {"id": 1} | BROKEN)
    op.drain()
    op.sql("alter table t rename id to ref;" + MEND)
    db.delete("t", where={"id": 1})
    op.drain()
    retry(op, code=1)
    assert op.sql("table t") == []


def test_a_follower_runs_only_on_the_row_that_the_insert_returned(operate):
    op = operate(JOBS + "insert into t (id, usr) values (1, 7);" + DEMOTE)
    db = op.stack.producer()
    db.insert("t", {"id": 2, "usr": 7} | BROKEN)
    db.increment("t", {"n": 10}, where={"usr": 7})
    op.drain()
    op.sql(MEND)
    retry(op, code=1)
    retry(op, "--overwrite")
    assert op.sql("select id, state, n from t order by 1") == [(1, "old", 10), (2, "queued", 10)]


def test_a_follower_goes_with_a_row_to_another_partition(operate):
    op = operate("""create table t (id int, state text, note text) partition by list (state);
                    create table a partition of t for values in ('new'); create table b partition of t default;
                    insert into t values (9, 'done', 'other')""")
    db = op.stack.producer()
    db.insert("t", {"id": 1, "state": "new", "nte": "x"})
    db.update("t", {"note": "early"}, where={"state": "done"})
    db.update("t", {"state": "done"}, where={"id": 1})
    db.update("t", {"note": "late"}, where={"state": "done"})
    op.drain()
    op.sql("update t set note = 'mine'")
    retry(op, "--rename", "nte=note")
    assert op.sql("select * from t order by 1") == [(1, "done", "late"), (9, "done", "mine")]


@pytest.mark.parametrize("chosen", [["1-2"], ["1", "2"]])
def test_a_follower_runs_once_for_two_failed_inserts_of_its_row(operate, chosen):
    op = operate(JOBS + USERS + trigger("after update", "t", "update users set id = id + 1; return null"))
    db = op.stack.producer()
    for write in [("insert", {"id": 1} | BROKEN)] * 2 + [("update", {"n": 1}, {"id": 1}), ("delete", {"id": 1})]:
        send(db, write)
    op.drain()
    op.sql(MEND)
    for ids in chosen:
        op.stack.cli("failed", "retry", ids, "--yes", check=False)
    assert (op.sql("table t"), op.sql("table users"), reasons(op)) == ([], [(8,)], ["SL104"])


def test_a_retried_delete_does_not_lose_an_insert_that_is_still_failed(operate):
    op = operate(JOBS)
    db = op.stack.producer()
    db.insert("t", {"id": 1, "usr": 7} | BROKEN)
    db.delete("t", where={"user": 7})
    op.drain()
    op.sql(MEND)
    op("failed", "retry", 2, "--rename", "user=usr")
    retry(op, code=1)
    assert (op.sql("table t"), reasons(op)) == ([], ["SL104"])


def test_tables_with_no_failed_insert_pay_nothing(operate, monkeypatch):
    op = operate(JOBS + ORDERS)
    db, sent, send_command = op.stack.producer(), [], _Exchange.send
    monkeypatch.setattr(
        _Exchange, "send", lambda exchange, command: sent.append(command.sql) or send_command(exchange, command)
    )

    def commands_for_some_deletes():
        db.delete_many("orders", [{"id": n} for n in range(20)] + [{"status": "x"}])
        sent.clear()
        op.drain()
        return sorted(sent)

    commands_for_some_deletes()
    usual = commands_for_some_deletes()
    db.insert("ordrs", {"id": 1})
    db.insert("t", {"id": 1} | BROKEN)
    op.drain()
    assert commands_for_some_deletes() == usual and op.sql("table pgsluice.followers") == []
    db.insert("orders", {"id": 1, "total": -1})
    op.drain()
    assert len(commands_for_some_deletes()) > len(usual) and op.value("select count(*) from pgsluice.followers") == 2


@WAYS
@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize("same_batch", [True, False])
def test_writes_that_missed_a_failed_insert_follow_it(operate, queue, code, same_batch):
    op = operate(ORDERS + code + "insert into orders values (99, 0, 'other')", queue=queue)
    db = op.stack.producer()
    with op.serving():
        if same_batch:
            op("pause", "orders")
        db.insert_many("orders", [{"id": n, "total": -1, "status": f"s{n}"} for n in range(1, 9)])
        if not same_batch:
            db.flush(check=False)
        with db.buffered() as buffer:
            for _ in range(10):
                buffer.increment("orders", {"total": 1}, where={"id": "1"})
            for _ in range(2):
                buffer.increment("orders", {"total": 5}, where={"id": 2}, idempotency_key="once")
            buffer.delete("orders", where={"id": 3})
            buffer.update("orders", {"total": 40}, where={"status": "s4"})
            buffer.update("orders", {"total": 1}, where={"id": 1000})
        with db.transaction() as tx:
            tx.increment("orders", {"total": 1}, where={"id": 99})
            tx.update("orders", {"status": "paid"}, where={"id": 5})
        last = db.delete_many("orders", [{"id": n} for n in (6, 7, 500, 501)])
        if same_batch:
            op("resume", "orders")
        last.wait(20)
        db.flush(check=False)
        assert (op.json("status")["failed"], op.value("select count(*) from pgsluice.followers")) == (8, 16)
        op.sql(REPAIR)
        assert "16 later writes" in retry(op)
    expected = [(1, 9, "s1"), (2, 4, "s2"), (4, 40, "s4"), (5, -1, "paid"), (8, -1, "s8"), (99, 1, "other")]
    assert orders(op) == expected
    assert op.sql("table pgsluice.followers") == op.sql("table pgsluice.awaiting") == []


def test_a_failed_write_takes_its_place_among_the_followers(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "totl": 1})
    db.increment("orders", {"total": 1}, where={"id": 1})
    db.update("orders", {"totl": 10}, where={"id": 1})
    db.increment("orders", {"total": 1}, where={"id": 1})
    op.drain()
    op("failed", "retry", 2, "--yes", "--rename", "totl=total", code=1)
    assert reasons(op) == [None, "SL103"]
    retry(op, "--rename", "totl=total")
    assert orders(op) == [(1, 11, None)]


def test_an_operator_sees_how_a_retry_ended_and_what_a_discard_would_take_along(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "totl": 1})
    db.update("orders", {"status": "paid"}, where={"id": 1})
    db.insert("orders", {"id": 1, "total": 2})
    op.drain()
    retry(op, "--rename", "totl=total", code=1)
    assert "when retried: 23505" in op("failed", "list", "--sqlstate", "23").stdout
    [write] = op.json("failed", "show", "--sqlstate", "42703")
    assert write["follower_writes"] == [{"update": {"values": {"status": "paid"}, "where": {"id": 1}}}]
    assert "paid" in op("failed", "show", 1).stdout
    assert "1 later write may be for their rows" in op("failed", "discard", 1, "--yes").stdout


def test_an_insert_does_not_bring_back_a_row_that_was_sent_again_and_deleted(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "total": -1})
    db.insert("orders", {"id": 1, "total": 1})
    db.delete("orders", where={"id": 1})
    op.drain()
    op.sql(REPAIR)
    retry(op)
    assert orders(op) == []


def test_followers_never_touch_a_row_that_the_retry_did_not_make(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "total": -1}, on_conflict="ignore")
    db.update("orders", {"status": "stale"}, where={"id": 1})
    db.insert("orders", {"id": 1, "total": 1, "status": "fresh"})
    op.drain()
    op.sql(REPAIR)
    retry(op)
    assert orders(op) == [(1, 1, "fresh")]


def test_a_follower_that_fails_becomes_a_failed_write(operate):
    op = operate(ORDERS)
    db = op.stack.producer(application="shop")
    db.insert("orders", {"id": 1, "totl": 1})
    db.increment("orders", {"total": -5}, where={"id": 1})
    db.update("orders", {"status": "paid"}, where={"id": 1})
    op.drain()
    retry(op, "--rename", "totl=total", code=1)
    assert orders(op) == [(1, 1, "paid")]
    assert op.sql("select operation, sqlstate, application from pgsluice.failed") == [("increment", "23514", "shop")]


def test_followers_are_bounded_and_their_insert_is_then_kept_back(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "total": -1})
    with db.buffered() as buffer:
        for _ in range(1500):
            buffer.increment("orders", {"total": 1}, where={"id": 1})
    op.drain()
    assert op.value("select count(*) from pgsluice.followers") <= 1000
    op.sql(REPAIR)
    retry(op, code=1)
    assert reasons(op) == ["SL104"]
    op("failed", "discard", "--all", "--yes")
    assert op.sql("table pgsluice.followers") == op.sql("table pgsluice.awaiting") == []


def test_a_retry_waits_for_a_batch_that_may_have_missed_its_row(operate, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    gate = trigger("before update", "orders", "perform pg_advisory_xact_lock(7); return new")
    op = operate(ORDERS + "insert into orders values (2, 0);" + gate)
    db = op.stack.producer()
    db.insert("orders", {"id": 1, "totl": 1})
    op.drain()
    with db.transaction() as tx:
        tx.update("orders", {"status": "paid"}, where={"id": 1})
        tx.update("orders", {"status": "paid"}, where={"id": 2})
    with op.stack.connect() as holder, ThreadPoolExecutor(1) as pool:
        holder.execute("select pg_advisory_xact_lock(7)")
        with op.serving():
            eventually(lambda: op.sql("select 1 from pg_locks where not granted"), "the batch has missed the row")
            retrying = pool.submit(op.stack.cli, "failed", "retry", "--all", "--yes", "--rename", "totl=total")
            waiting = "select 1 from pg_locks where not granted and locktype = 'advisory' and objid <> 7"
            eventually(lambda: op.sql(waiting), "the retry waits for the batch")
            holder.commit()
            retrying.result()
            tx.receipt.wait(20)
    assert orders(op) == [(1, 1, "paid"), (2, 0, "paid")]
