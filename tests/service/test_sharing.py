"""Destinations share commits, a commit takes few round trips, and one destination's trouble is its own."""

from decimal import Decimal
from functools import partial

import pytest

from pgsluice import WaitTimeout, WriteFailed
from pgsluice_writer.commit import kept, locks
from support import eventually
from support.code import trigger
from support.relay import Relay
from support.twins import drain_here, serve_here

NAMES = [f"t{number}" for number in range(12)]
TABLES = "".join(f"create table {name} (id int primary key, n int);" for name in NAMES)


def commits_of(stack, names):
    rows = " union ".join(f"select xmin::text from {name}" for name in names)
    return stack.value(f"select count(*) from ({rows}) commits")


def insert_in_each(producer, names=NAMES, lane="row", key=1):
    with producer.buffered() as buffer:
        if lane == "bulk":
            return [buffer.insert_many(name, [{"id": key}]) for name in names]
        return [buffer.insert(name, {"id": key}) for name in names]


@pytest.mark.parametrize("lane", ["row", "bulk"])
def test_small_batches_of_many_destinations_share_a_commit(any_stack, lane):
    any_stack.sql(TABLES)
    receipts = insert_in_each(any_stack.producer(), lane=lane)
    drain_here(any_stack)
    assert commits_of(any_stack, NAMES) == 1
    for receipt in receipts:
        receipt.wait(0)


def test_each_destination_of_a_shared_commit_gets_its_own_counts(stack):
    stack.sql(TABLES)
    with stack.producer().buffered() as buffer:
        buffer.insert("t0", {"id": 1})
        buffer.insert("t0", {"id": 1})
        buffer.update("t1", {"n": 1}, where={"id": 7})
        for key in range(3):
            buffer.insert("t2", {"id": key}, idempotency_key="once")
    [batch] = drain_here(stack).batches
    counts = {
        each.destination: (each.rows, each.failed, each.unmatched, each.deduplicated) for each in batch.destinations
    }
    assert counts == {"t0": (2, 1, 0, 0), "t1": (1, 0, 1, 0), "t2": (3, 0, 0, 2)}


@pytest.mark.parametrize(
    "ddl",
    [
        trigger("before insert", "t0", "perform txid_current(); return new"),
        trigger("before insert", "t0", "perform pg_sleep(0.01); return new"),
        "alter table t0 add slow text default pg_sleep(0.01)::text",
    ],
)
def test_a_table_that_may_be_slow_goes_alone(stack, ddl):
    stack.sql(TABLES + ddl)
    insert_in_each(stack.producer())
    batches = drain_here(stack).batches
    assert sorted(len(batch.destinations) for batch in batches) == [1, len(NAMES) - 1]


def test_a_locked_table_does_not_hold_the_tables_that_it_shared_a_commit_with(any_stack, monkeypatch):
    """Nor are their locks held while it waits, or a migration that wants one next would be a deadlock's victim."""
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    any_stack.sql(TABLES)
    receipts = insert_in_each(any_stack.producer())
    with any_stack.connect() as migration:
        migration.execute("lock table t5")
        with serve_here(any_stack):
            for receipt in receipts[:5] + receipts[6:]:
                receipt.wait(20)
            eventually(lambda: any_stack.sql("select 1 from pg_locks where not granted"), "that one waits alone")
            migration.execute(f"lock table {', '.join(NAMES)} nowait")
            with pytest.raises(WaitTimeout):
                receipts[5].wait(0)
            migration.commit()
            receipts[5].wait(20)


def test_only_the_table_that_met_a_lock_stops_sharing(stack):
    stack.sql(TABLES)
    receipts = insert_in_each(stack.producer())
    with stack.connect() as migration:
        migration.execute("lock table t5")
        with serve_here(stack):
            for receipt in receipts[:5] + receipts[6:]:
                receipt.wait(20)
            migration.commit()
    assert commits_of(stack, NAMES[:5] + NAMES[6:]) == 1


def test_a_table_with_failing_writes_goes_alone_afterwards(stack):
    stack.sql(TABLES + "insert into t0 values (1)")
    db = stack.producer()
    with serve_here(stack) as seen:
        for key in (1, 2):
            insert_in_each(db, key=key)
            db.flush(20, check=False)
    assert [len(batch.destinations) for batch in seen.batches if batch.destinations[0].destination == "t0"][-1] == 1


@pytest.mark.parametrize(
    "ddl",
    [
        "create table t (id int, n int)",
        "create table t (id bigserial primary key, n int, at timestamptz default now());"
        + trigger("before update", "t", "new.at := now(); return new"),
    ],
    ids=["plain", "with an id and a stamp"],
)
def test_a_lone_write_takes_at_most_four_round_trips(any_stack, ddl):
    """The service also talks to the database on a timer, so the least of several counts is the write's own."""
    any_stack.sql(ddl)
    db, counts = any_stack.producer(), []
    with Relay(any_stack) as relay, serve_here(any_stack, relay.url):
        for n in range(12):
            before = relay.trips
            db.insert("t", {"n": n}).wait(20)
            counts.append(relay.trips - before)
    assert 1 <= sorted(counts)[2] <= (4 if any_stack.queue == "postgres" else 2), counts


def test_kept_statements_do_not_outlast_a_change_of_type(stack):
    """A statement that was kept would still read its text as the old type, and round it."""
    stack.sql("create table t (n float4)")
    db = stack.producer()
    with serve_here(stack):
        db.insert("t", {"n": "1.5"}).wait(20)
        stack.sql("alter table t alter n type numeric")
        db.insert("t", {"n": "1.234567890123"}).wait(20)
    assert stack.value("select count(*) from t where n = 1.234567890123") == 1


@pytest.mark.parametrize("rows", [1, 10])
def test_a_kept_update_does_not_outlast_a_change_of_type(stack, rows):
    stack.sql(f"create table t (id int primary key, n float4); insert into t select generate_series(1, {rows})")
    db = stack.producer()
    with serve_here(stack):
        for _ in range(8):
            db.update_many("t", [{"id": 1 + at, "n": "1.5"} for at in range(rows)]).wait(20)
        stack.sql("alter table t alter n type numeric")
        db.update_many("t", [{"id": 1 + at, "n": "1.234567890123"} for at in range(rows)]).wait(20)
    assert stack.value("select count(*) from t where n = 1.234567890123") == rows


@pytest.mark.parametrize(("seconds", "is_read_whole"), [(60, True), (0, False)])
def test_an_update_that_was_planned_for_a_tiny_table_is_kept_only_while_it_is_fresh(
    stack, monkeypatch, seconds, is_read_whole
):
    monkeypatch.setattr(kept, "EXPIRY_SECONDS", seconds)
    stack.sql("create table t (id int primary key, n int) with (autovacuum_enabled = off); insert into t values (0)")
    stack.sql("analyze t")
    db = stack.producer()
    with serve_here(stack):
        for n in range(8):
            db.update("t", {"n": n}, where={"id": 0}).wait(20)
        stack.sql("insert into t select generate_series(1, 20000)")
        db.update("t", {"n": 9}, where={"id": 0}).wait(20)
    counts = "select seq_tup_read from pg_stat_user_tables where relname = 't' and n_tup_upd = 9"
    [(rows_read,)] = eventually(lambda: stack.sql(counts), "the service's sessions have reported their counts")
    assert (rows_read > 20_000) == is_read_whole


@pytest.mark.parametrize("verb", ["update", "delete"])
@pytest.mark.parametrize(("kind", "good", "bad"), [("float8", Decimal(1), Decimal("1e400")), ("oid", 1, 2**40)])
def test_a_value_that_cannot_be_compared_fails_after_its_statement_has_been_kept(stack, verb, kind, good, bad):
    """Alone, its cast fails when the statement is planned, though there is no such row."""
    stack.sql(f"create table t (id int primary key, n int, v {kind}); insert into t select generate_series(100, 9999)")
    db = stack.producer()
    send = partial(db.update, "t", {"n": 1}) if verb == "update" else partial(db.delete, "t")
    with serve_here(stack):
        for _ in range(10):
            send(where={"id": 1, "v": good}).wait(20)
        with pytest.raises(WriteFailed, match="22003"):
            send(where={"id": 1, "v": bad}).wait(20)
