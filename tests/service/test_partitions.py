"""Tables of many parts: partitions, and TimescaleDB's chunks."""

import tempfile
from datetime import UTC, datetime, timedelta

import pytest

from pgsluice_ops.servers import PrivatePostgres
from support import Stack, free_port
from support.optional import has_extension
from support.twins import drain_here, serve_here

PARTITIONS = 300


@pytest.fixture(scope="module")
def few_locks():
    """It has room for 400 locks, and a little more by chance. Writing every partition takes 600."""
    settings = {"fsync": "off", "max_connections": 40, "max_locks_per_transaction": 10}
    with (
        tempfile.TemporaryDirectory() as folder,
        PrivatePostgres(folder, port=free_port(), settings=settings) as server,
    ):
        yield server


def partitioned(stack):
    stack.sql("create table p (day int, id int, n int, primary key (day, id)) partition by list (day)")
    for first in range(0, PARTITIONS, 20):
        stack.sql("".join(f"create table p{n} partition of p for values in ({n});" for n in range(first, first + 20)))


def test_writes_that_are_spread_over_many_partitions_take_few_locks_at_a_time(few_locks):
    with Stack(few_locks) as stack:
        partitioned(stack)
        db, rows = stack.producer(), [{"day": n % PARTITIONS, "id": n, "n": 0} for n in range(1200)]
        db.insert_many("p", rows)
        db.update_many("p", [row | {"n": 1} for row in rows])
        seen = drain_here(stack)
        assert not seen.retries
        assert max(batch.outcome.locks.share for batch in seen.batches if batch.outcome.locks) < 0.3
        assert stack.value("select sum(n) from p0") == 1200 / PARTITIONS


def test_writes_to_one_partition_of_many_still_get_large_batches(few_locks):
    with Stack(few_locks) as stack:
        partitioned(stack)
        stack.producer().insert_many("p", [{"day": 7, "id": n} for n in range(20_000)])
        assert max(batch.rows for batch in drain_here(stack).batches) > 1500


@pytest.fixture(scope="module")
def timescale(postgres):
    if not has_extension(postgres.url, "timescaledb"):
        pytest.skip("TimescaleDB is not installed")  # Debian 12 has no package of it.
    settings = {"fsync": "off", "shared_preload_libraries": "timescaledb", "timescaledb.max_background_workers": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        PrivatePostgres(folder, port=free_port(), settings=settings) as server,
    ):
        yield server


HYPERTABLE = """create extension timescaledb; create table devices (id int primary key); insert into devices values (1);
    create table m (at timestamptz, device int references devices, n int, primary key (device, at));
    select create_hypertable('m', 'at', chunk_time_interval => interval '1 day')"""


def measurement(hour, n=0):
    return {"at": datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=hour), "device": 1, "n": n}


@pytest.mark.parametrize("queue", ["redis", "postgres"])
def test_a_hypertable_gets_set_statements_whether_or_not_it_has_chunks(timescale, queue):
    with Stack(timescale, HYPERTABLE, queue=queue) as stack, serve_here(stack) as seen:
        db = stack.producer()
        db.insert_many("m", map(measurement, range(100))).wait(20)
        db.upsert_many("m", [measurement(hour, 1) for hour in range(50, 250)]).wait(20)
        db.insert_many("m", [measurement(hour, 2) for hour in range(200, 300)], on_conflict="ignore").wait(20)
        assert seen.forms["reference"] < 10 and seen.forms.total() == 400
        assert stack.sql("select n, count(*) from m group by 1 order by 1") == [(0, 50), (1, 200), (2, 50)]


def test_a_bad_row_does_not_keep_an_empty_hypertable_from_its_first_chunk(timescale):
    with Stack(timescale, HYPERTABLE) as stack:
        stack.producer().insert_many("m", map(measurement, [1, 1, 2]))
        drain_here(stack)
        assert stack.value("select count(*) from m") == 2 and stack.value("select count(*) from pgsluice.failed") == 1


def test_a_trigger_on_one_chunk_is_noticed(timescale):
    with Stack(timescale, HYPERTABLE) as stack, serve_here(stack):
        db = stack.producer()
        db.insert("m", measurement(0)).wait(20)
        stack.sql(
            f"""create table seen (xact bigint); create function f() returns trigger language plpgsql
                    as 'begin insert into seen values (txid_current()); return null; end';
                create trigger f after update on {stack.value("select show_chunks('m')::text")}
                    for each row execute function f()"""
        )
        db.update_many("m", [measurement(0, n) for n in range(5)]).wait(20)
        assert stack.value("select count(distinct xact) from seen") == 5
