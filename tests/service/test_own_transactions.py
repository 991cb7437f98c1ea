"""`using()` under crashes and strict isolation levels."""

from contextlib import closing

import psycopg
import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once
from pgsluice import QueueFull, WaitTimeout, WriteFailed
from support import Stack
from support.twins import configure, drain_here, serve_here


@pytest.fixture
def stack(postgres):
    with Stack(postgres, LOG, queue="postgres") as installation:
        yield installation


def test_a_transaction_id_that_is_given_out_again_after_a_crash_confirms_nothing():
    with topologies.own_postgres(wal_writer_delay="10s") as server, Stack(server, LOG, queue="postgres") as stack:
        db = stack.producer()
        stack.sql("select nextval(pg_get_serial_sequence('pgsluice.queue', 'id')); checkpoint")
        with stack.connect() as connection:
            kept = db.using(connection).insert("log", {"n": 0})
        with closing(stack.connect()) as connection:
            lost = db.using(connection).insert("log", {"n": -1})
            [(lost_id,)] = connection.execute("select txid_current()")
            server.crash()
        server.start()
        with pytest.raises(WriteFailed, match="rolled back"):
            lost.wait(5)
        drain_here(stack)
        assert stack.value("select txid_status(%s)", [lost_id]) == "committed"
        with pytest.raises(WriteFailed, match="rolled back"):
            lost.wait(5)
        kept.wait(5)
        assert_each_once(stack, [0])


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_strict_default_level_changes_no_receipt(stack, level):
    stack.sql(f"alter database {stack.database} set default_transaction_isolation = '{level}'")
    stack.sql("""alter function pgsluice.status_of_enlisted rename to original;
                 create function pgsluice.status_of_enlisted(text, bigint, xid8) returns text language sql as $$
                 select 1 / (current_setting('transaction_isolation') = 'read committed')::int;
                 select pgsluice.original($1, $2, $3) $$""")
    db = stack.producer()
    with stack.connect() as connection:
        receipt = db.using(connection).insert("log", {"n": 0})
    with pytest.raises(WaitTimeout):
        receipt.wait(0)
    db.insert("log", {"n": 1})
    with serve_here(stack):
        receipt.wait(10)
        db.flush(10)
    assert_each_once(stack, [0, 1])


def test_serializable_transactions_that_share_nothing_both_commit_and_still_meet_the_limit(stack):
    configure(stack, queue_bytes=1 << 20)
    drain_here(stack)
    with stack.connect() as one, stack.connect() as other:
        for n, connection in enumerate((one, other)):
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            stack.producer().using(connection).insert("log", {"n": n})
        with pytest.raises(QueueFull):
            stack.producer(timeout=0).using(one).insert("log", {"n": "9" * (2 << 20)})
    drain_here(stack)
    assert_each_once(stack, [0, 1])


def test_a_serialization_failure_reaches_the_applications_retry_loop(stack):
    stack.sql("insert into log values (1), (2)")
    with stack.connect() as one, stack.connect() as other:
        for n, connection in enumerate((one, other)):
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            connection.execute("select count(*) from log; insert into log values (%s)".replace("%s", str(n)))
        one.commit()
        with pytest.raises(psycopg.errors.SerializationFailure):
            stack.producer().using(other).insert("log", {"n": 3})
        other.rollback()
