"""What each queue costs its server: the PostgreSQL queue under an open snapshot, and Redis with many producers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from pgsluice import Producer, WaitTimeout
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader import housekeeping
from pgsluice_coordinator.queues.postgres.source import PostgresSource
from support import Stack, eventually
from support.twins import drain_here, installation_of, serve_here

# These count the pages, rows and index entries that were read.
READS = """select sum(pg_stat_get_blocks_fetched(oid) + pg_stat_get_tuples_returned(oid))::float8 from pg_class
           where relnamespace = 'pgsluice'::regnamespace and relname ~ '^({tables})'"""
SESSIONS = (
    "select count(*) from pg_stat_activity where datname = current_database() and backend_type = 'client backend'"
)


@pytest.fixture(autouse=True)
def no_vacuum_meanwhile(monkeypatch):
    """A vacuum reads the tables too, and whether one comes in time depends on the machine's speed."""
    monkeypatch.setattr(housekeeping, "VACUUM_SECONDS", 3600)
    monkeypatch.setattr(housekeeping, "FIRST_PURGE_SECONDS", 3600)


@pytest.fixture
def stack(postgres):
    with Stack(postgres, "create table t (n int)", queue="postgres") as installation:
        yield installation


@pytest.fixture(params=["analyzed before", "analyzed meanwhile"])
def analyze(request):
    """Autovacuum may analyze at any time, and the plans differ for an empty table and for one of dead rows."""
    return lambda stack: stack.sql("analyze") if request.param == "analyzed meanwhile" else None


def reads_under_a_snapshot(stack, tables, work):
    query = READS.format(tables=tables)
    for (table,) in stack.sql("select tablename from pg_tables where schemaname = 'pgsluice'"):
        stack.sql(f"alter table pgsluice.{table} set (autovacuum_enabled = off)")
    stack.sql("vacuum analyze")  # The planner now takes each table for one so small that it is best read whole.
    with stack.connect() as dump:
        dump.execute("set transaction isolation level repeatable read; select 1")
        eventually(lambda: stack.value(SESSIONS) == 2, "earlier sessions have reported their counts")
        before = stack.value(query)
        with serve_here(stack), Producer(stack.queue_url) as db:
            work(db)
        eventually(lambda: stack.value(SESSIONS) == 2, "the sessions have ended, and so have reported their counts")
        return stack.value(query) - before


@pytest.mark.long
def test_a_write_costs_no_more_after_thousands_that_an_open_snapshot_keeps(stack, analyze):
    def insert(db, writes):
        for n in range(writes):
            receipt = db.insert("t", {"n": n})
            if n % 50 == 49:
                receipt.wait(20)
            if n == 99:
                analyze(stack)

    tables = "queue|producers|placed|unconfirmed"
    few, many = (reads_under_a_snapshot(stack, tables, partial(insert, writes=n)) / n for n in (300, 3000))
    assert many < 1.5 * few


@pytest.mark.long
def test_a_receipt_costs_no_more_after_many_writes_in_the_applications_transactions(stack, analyze):
    def insert(db, rounds):
        with stack.connect(autocommit=True) as connection:
            for n in range(rounds):
                for writer in (db.using(connection), db):
                    writer.insert("t", {"n": n}, priority="high").wait(20)
                if n == 9:
                    analyze(stack)

    tables = "unconfirmed_producer"
    few, many = (reads_under_a_snapshot(stack, tables, partial(insert, rounds=n)) / n for n in (20, 300))
    assert many < 4 * few  # How often a receipt asks varies with the machine's load, and the index gains a level.


def test_a_barrier_costs_no_more_after_thousands_that_an_open_snapshot_keeps(stack):
    def pass_barriers(db, times):
        with stack.connect(autocommit=True) as connection:
            for _ in range(times):
                connection.execute("select pgsluice.barrier()")

    few, many = (reads_under_a_snapshot(stack, "barriers", partial(pass_barriers, times=n)) / n for n in (500, 2000))
    assert many < 1.5 * few


def test_a_mark_costs_no_more_after_thousands_of_moves_that_an_open_snapshot_keeps(postgres, analyze):
    def call(db, times):
        db.call("nothing", []).wait(20)
        analyze(stack)
        with db.buffered() as buffer:
            for _ in range(times):
                buffer.call("nothing", [])
        db.flush(60)

    with Stack(postgres, "create function nothing() returns void language sql as ''") as stack:
        call_once = stack.producer().call("nothing", [])
        drain_here(stack)
        call_once.wait(5)
        many, few = (reads_under_a_snapshot(stack, "marks", partial(call, times=n)) / n for n in (8192, 1024))
    assert many < 1.5 * few


@pytest.mark.long
def test_a_row_write_costs_no_more_after_many_bulk_writes_that_an_open_snapshot_keeps(stack, analyze):
    def mix(db, rounds):
        for number in range(rounds):
            for n in range(20):
                db.insert_many("t", [{"n": n}])
                db.insert("t", {"n": n})
            db.flush(20)
            if number == 0:
                analyze(stack)

    few, many = (reads_under_a_snapshot(stack, "queue", partial(mix, rounds=n)) / n for n in (5, 40))
    assert many < 3 * few  # How writes fall into batches varies with the machine's load. With no floor it is over 5.


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("has_mark", [False, True])
def test_two_transactions_cannot_both_move_a_mark_over_one_write_into_different_laps(stack, isolation, has_mark):
    def move(connection, first, last):
        connection.execute(f"set transaction isolation level {isolation}")
        connection.execute(f"select pgsluice.move_marks('{{p}}', array[md5('')::uuid], '{{{first}}}', '{{{last}}}')")

    waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    with stack.connect() as winner, stack.connect() as loser, ThreadPoolExecutor() as pool:
        if has_mark:
            move(winner, 1, 9)
            winner.commit()
        move(winner, 10, 5000)
        late = pool.submit(move, loser, 10, 10)
        eventually(lambda: late.done() or stack.value(waiting), "the second transaction waits")
        winner.commit()
        assert late.exception(20).sqlstate == {"read committed": "SL002", "repeatable read": "40001"}[isolation]
    assert stack.sql("select last from pgsluice.marks") == [(5000,)]


def test_a_message_that_commits_after_later_ones_is_found_and_a_rolled_back_one_is_forgotten(stack):
    db = stack.producer()

    async def run():
        installation = installation_of(stack)
        async with installation.connection() as connection:
            source = PostgresSource(Database(installation, connection))

            async def rows_after_a_write():
                db.insert("t", {"n": 0})
                return sum(stream.rows for stream in (await source.survey()).streams)

            with stack.connect() as late, stack.connect() as undone:
                db.using(late).insert("t", {"n": 1})
                await rows_after_a_write()
                db.using(undone).insert("t", {"n": 2})
                undone.rollback()
                assert [await rows_after_a_write() for _ in range(3)] == [1, 1, 1]
            assert await rows_after_a_write() == 2
            while len(source._unseen.ids) > 1:
                assert await rows_after_a_write() == 1

    anyio.run(run)


def test_a_flush_that_waits_does_not_make_redis_list_its_producers_channels(postgres):
    with Stack(postgres, redis_options=("--maxmemory", "200mb")) as stack, Producer(stack.queue_url) as db:
        db.insert("t", {"n": 1})
        stack.redis.client.config_resetstat()
        with pytest.raises(WaitTimeout):
            db.flush(0)
        commands = stack.redis.client.info("commandstats")
    assert "cmdstat_hmget" in commands and "cmdstat_hgetall" not in commands


@pytest.mark.long
def test_the_room_that_short_lived_bulk_producers_take_is_counted_and_given_back(postgres):
    with Stack(postgres, "create table t (n int)", redis_options=("--maxmemory", "200mb")) as stack:
        before = stack.redis.client.info("memory")["used_memory"]
        for n in range(400):
            with Producer(stack.queue_url) as db:
                db.insert_many("t", [{"n": n}])
        taken, room = stack.redis.client.info("memory")["used_memory"] - before, stack.status()["room"]
        assert 0.75 < room["used_bytes"] / taken < 1.5
        assert taken < room["server_bytes"] < room["server_limit_bytes"] == 200 << 20
        drain_here(stack)
        assert stack.status()["room"]["used_bytes"] == 0
