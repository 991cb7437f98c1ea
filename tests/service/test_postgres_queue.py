"""What only the queue inside the database can do: join the application's own transaction."""

import asyncio
import contextlib

import psycopg
import pytest
from psycopg.rows import dict_row

from pgsluice import AsyncProducer, InvalidSetting, Producer, QueueFull, QueueUnavailable, SluiceError, WriteFailed
from pgsluice_coordinator.leader import housekeeping
from support import Stack, eventually, new_database
from support.twins import configure, drain_here, serve_here


@pytest.fixture
def stack(postgres):
    with Stack(postgres, "create table t (n int)", queue="postgres") as installation:
        yield installation


def test_writes_commit_or_vanish_with_the_callers_transaction(stack):
    db = stack.producer()
    with psycopg.connect(stack.database_url, row_factory=dict_row, cursor_factory=psycopg.ClientCursor) as connection:
        mine = db.using(connection)
        undone = mine.insert("t", {"n": 1})
        connection.rollback()
        kept = mine.insert_many("t", [{"n": 2}])
        with connection.transaction(force_rollback=True):
            undone_to_savepoint = mine.insert("t", {"n": 3})
        with mine.transaction() as tx:
            tx.update("t", {"n": 4}, where={"n": 2})
        with pytest.raises(SluiceError, match="until your transaction commits"):
            kept.wait()
    drain_here(stack)
    assert stack.sql("select n from t") == [(4,)]
    kept.wait(5)
    db.flush(5)
    for receipt in (undone, undone_to_savepoint):
        with pytest.raises(WriteFailed, match="rolled back"):
            receipt.wait(5)


def test_an_async_connection(stack):
    async def write():
        async with AsyncProducer(stack.queue_url) as db:
            async with await psycopg.AsyncConnection.connect(stack.database_url) as connection:
                receipt = await db.using(connection).insert("t", {"n": 1})
            await receipt.wait(20)

    with serve_here(stack):
        asyncio.run(write())
    assert stack.sql("select n from t") == [(1,)]


def test_an_open_transaction_delays_nobody_and_is_not_skipped(stack):
    db = stack.producer()
    with serve_here(stack), psycopg.connect(stack.database_url) as connection:
        slow = db.using(connection).insert("t", {"n": 1})
        db.insert("t", {"n": 2}).wait(20)
        db.flush(20)
        assert stack.sql("select n from t") == [(2,)]
        connection.commit()
        slow.wait(20)
    assert stack.sql("select n from t order by n") == [(1,), (2,)]


def test_a_missed_notice_costs_only_time(stack):
    with serve_here(stack):
        eventually(lambda: stack.value("select last_value from pgsluice.asleep"), "the service sleeps")
        stack.sql("select setval('pgsluice.asleep', 0)")  # Producers now send none.
        stack.producer().insert("t", {"n": 1}).wait(20)


def test_the_table_does_not_grow_under_steady_load(stack, monkeypatch):
    monkeypatch.setattr(housekeeping, "VACUUM_SECONDS", 0.05)
    db, sizes = stack.producer(), []
    vacuums = "select vacuum_count from pg_stat_all_tables where relid = 'pgsluice.queue'::regclass"
    with serve_here(stack):
        for _ in range(5):
            before = stack.value(vacuums)
            db.insert_many("t", ({"n": 1} for _ in range(30_000))).wait(30)
            eventually(lambda: stack.value(vacuums) > before, "the queue is vacuumed")  # noqa: B023
            sizes.append(stack.value("select pg_total_relation_size('pgsluice.queue')"))
    assert sizes[-1] < 2.5 * sizes[0]


def test_mistakes_name_their_fix(postgres, stack):
    elsewhere = postgres.url_for(new_database(postgres))
    with pytest.raises(QueueUnavailable, match="run `pgsluice serve` once"), Producer(elsewhere) as db:
        db.insert("t", {})
    with pytest.raises(InvalidSetting, match="postgresql:// queue URL"):
        Producer("redis://localhost").using(None)
    with pytest.raises(InvalidSetting, match=r"psycopg\.Connection, not str"):
        stack.producer().using("connection")
    stack.env["PGSLUICE_QUEUE_URL"] = elsewhere
    assert "in the database that it writes" in stack.drain(check=False).stderr


def test_transactions_may_commit_in_another_order_than_they_were_numbered(stack):
    db = stack.producer()
    with serve_here(stack), stack.connect() as first, stack.connect() as second:
        db.insert("t", {"n": 0})
        receipts = [db.using(connection).insert("t", {"n": 1}) for connection in (first, second)]
        with stack.connect() as lock:
            lock.execute("lock table t")  # Keeps the stream from emptying in between.
            db.insert("t", {"n": 0})
            second.commit()
            eventually(lambda: not stack.value("select count(*) from pgsluice.queue where position is null"), "read")
            first.commit()
        for receipt in receipts:
            receipt.wait(20)
    assert stack.value("select sum(n) from t") == 2


def test_a_flush_inside_a_transaction_leaves_its_writes_to_the_next_flush(stack):
    db = stack.producer()
    with stack.connect() as connection:
        db.using(connection).insert("t", {"n": "bad"})
        db.flush(5)
        db.flush(5)
    with pytest.raises(TimeoutError):
        db.flush(0.01)
    drain_here(stack)
    with pytest.raises(WriteFailed):
        db.flush(5)
    db.flush(5)


def test_a_healthy_table_does_not_lend_its_room_to_a_stuck_one(stack):
    configure(stack, queue_bytes=1 << 20)
    drain_here(stack)
    db = stack.producer(timeout=0)
    for _ in range(400):
        with contextlib.suppress(QueueFull):
            db.insert("stuck", {"pad": bytes(4000)})
        db.insert("t", {"n": 1})
    assert 0.6 < stack.value("select sum(size) from pgsluice.queue where channel = 'row:stuck'") / (1 << 20) < 0.8


def test_the_usual_send_takes_the_cheap_way(stack):
    db = stack.producer()
    db.insert("t", {"n": 1})
    stack.sql("drop function pgsluice.lock_producer, pgsluice.add_messages")
    for _ in range(2):
        db.insert("t", {"n": 1})
    assert stack.value("select count(*) from pgsluice.queue") == 3


def test_the_cheap_way_runs_nothing_that_its_caller_has_put_on_the_search_path(stack):
    trap = "language plpgsql as $$ begin raise 'it ran'; end $$"
    stack.sql(f"""create function current_setting(text) returns text {trap};
                  create function trap(text, text) returns boolean {trap};
                  create operator <> (function = trap, leftarg = text, rightarg = text);
                  create operator = (function = trap, leftarg = text, rightarg = text);
                  insert into pgsluice.producers (id) values ('p')""")
    with stack.connect() as connection:
        for previous, path in enumerate(["pg_catalog, pg_temp", "public, pg_catalog"]):
            connection.execute(f"set search_path = {path}")
            [(is_sent,)] = connection.execute(f"select pgsluice.send_one('p', 't', {previous}, 'row:t', 1, 1, '')")
            assert is_sent == (previous == 0)
