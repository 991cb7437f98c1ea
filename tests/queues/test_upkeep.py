"""What each queue costs its server: the PostgreSQL queue under an open snapshot, and Redis with many producers."""

import anyio
import pytest

from pgsluice import Producer
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.queues.postgres.source import PostgresSource
from support import Stack, eventually
from support.twins import drain_here, installation_of, serve_here

# These count the pages, rows and index entries that were read.
READS = """select sum(pg_stat_get_blocks_fetched(oid) + pg_stat_get_tuples_returned(oid))::float8 from pg_class
           where relnamespace = 'pgsluice'::regnamespace and relname ~ '^(queue|producers|placed|unconfirmed)'"""
SESSIONS = (
    "select count(*) from pg_stat_activity where datname = current_database() and backend_type = 'client backend'"
)


@pytest.fixture
def stack(postgres):
    with Stack(postgres, "create table t (n int)", queue="postgres") as installation:
        yield installation


def test_a_write_costs_no_more_after_thousands_that_an_open_snapshot_keeps(stack):
    def reads_so_far():
        eventually(lambda: stack.value(SESSIONS) == 2, "the sessions have ended, and so have reported their counts")
        return stack.value(READS)

    costs = []
    for writes in (300, 3000):
        with stack.connect() as dump:
            dump.execute("set transaction isolation level repeatable read; select 1")
            before = reads_so_far()
            with serve_here(stack), Producer(stack.queue_url) as db:
                for n in range(writes):
                    receipt = db.insert("t", {"n": n})
                    if n % 50 == 49:
                        receipt.wait(20)
            costs.append((reads_so_far() - before) / writes)
    assert costs[1] < 1.5 * costs[0], costs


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
