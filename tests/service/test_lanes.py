"""Promises 5 and 6 on real servers: what waits for what, and how large a batch is."""

import random
import signal

import psycopg
import pytest

from pgsluice import WaitTimeout
from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import in_order, locks, transaction
from pgsluice_writer.errors import Cause
from support import eventually
from support.twins import configure, drain_here, serve_here

# A row whose id is 0 waits until the test lets go of an advisory lock.
GATED = """create table t (id int primary key, n int);
           create function gate() returns trigger language plpgsql as
               'begin if new.id = 0 then perform pg_advisory_xact_lock_shared(1); end if; return new; end';
           create trigger gate before insert on t for each row execute function gate();"""
WAITING = "select count(*) from pg_stat_activity where wait_event = 'advisory' and datname = current_database()"


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    monkeypatch.setattr(transaction, "OVERDUE_SECONDS", 60)


def test_a_row_write_passes_other_producers_bulk_work_and_what_waits_behind_it(any_stack, patient):
    any_stack.sql(GATED + "create table other (id int)")
    job, web = any_stack.producer(), any_stack.producer()
    with serve_here(any_stack), psycopg.connect(any_stack.database_url) as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        job.insert_many("t", ({"id": key} for key in range(5000)))
        own = job.update("t", {"n": 1}, where={"id": 4999})
        eventually(lambda: any_stack.value(WAITING), "the bulk batch is stuck")
        web.insert("t", {"id": -1}).wait(20)
        job.insert("other", {"id": 1}).wait(20)
        with pytest.raises(WaitTimeout):
            own.wait(0)
        gate.commit()
        own.wait(20)
    assert any_stack.sql("select id from t where n = 1") == [(4999,)]


def test_a_row_write_brings_its_own_bulk_write_past_another_producers_load(any_stack):
    any_stack.sql("create table t (at serial, id int, slow text default pg_sleep(0.002)::text)")
    any_stack.producer().insert_many("t", ({"id": key} for key in range(100_000)))
    any_stack.producer().insert_many("t", [{"id": -9}])
    web = any_stack.producer()
    web.insert_many("t", [{"id": -1}])
    receipt = web.update("t", {"id": -2}, where={"id": -1})
    web.insert_many("t", [{"id": -3}])
    with serve_here(any_stack):
        receipt.wait(30)
    assert any_stack.sql("select id from t where id < 0") == [(-2,)]


def test_a_locked_table_holds_only_what_depends_on_it(stack):
    stack.sql("""create table top (id int primary key); create table middle (id int primary key, up int references top);
                 create table bottom (up int references middle)""")
    db = stack.producer()
    with serve_here(stack) as seen, psycopg.connect(stack.database_url) as migration:
        migration.execute("lock table middle")
        db.insert("middle", {"id": 1})
        child = db.insert("bottom", {"up": 1})
        eventually(lambda: seen.retries[Cause.LOCKED], "the lock is noticed")
        db.insert("top", {"id": 1}).wait(20)
        migration.commit()
        child.wait(20)


def test_a_batch_is_as_large_as_its_payload_allows(stack, monkeypatch):
    monkeypatch.setattr(sizing, "TARGET_SECONDS", 60)  # So that a busy machine does not set the size.
    stack.sql(f"create table wide (id int primary key, {', '.join(f'c{n} int' for n in range(17))})")
    db = stack.producer()
    db.insert_many("wide", ({"id": key} | {f"c{n}": n for n in range(17)} for key in range(12_000)))
    assert max(batch.rows for batch in drain_here(stack).batches) == 65_535 // 18
    db.update_many("wide", ({"id": key, "c0": 1, "c1": 1} for key in range(70_000)))
    seen = drain_here(stack)
    assert max(batch.rows for batch in seen.batches) == 65_535 // 3
    assert set(seen.forms) == {"unnest"}


@pytest.mark.long
def test_huge_values_make_small_batches(stack):
    stack.sql("create table t (blob bytea)")
    db = stack.producer()
    db.insert_many("t", ({"blob": bytes(1 << 20)} for _ in range(30)))
    db.insert("t", {"blob": bytes(40 << 20)})
    assert max(batch.rows for batch in drain_here(stack).batches) <= 4
    assert stack.value("select sum(length(blob)) from t") == 70 << 20


def test_a_batch_that_runs_far_too_long_gives_its_slow_writes_a_transaction_each(stack, monkeypatch):
    monkeypatch.setattr(transaction, "OVERDUE_SECONDS", 0.3)
    monkeypatch.setattr(in_order, "OVERDUE_SECONDS", 0.3)
    stack.sql("""create table t (n int); create function dawdle() returns trigger language plpgsql as
                     'begin perform pg_sleep(0.04) where new.n between 300 and 360; return new; end';
                 create trigger dawdle before insert on t for each row execute function dawdle()""")
    stack.producer().insert_many("t", ({"n": n} for n in range(1000)))
    drain_here(stack)
    assert stack.value("select count(distinct xmin::text) from t where n between 300 and 360") > 5
    assert stack.sql("select count(*), count(distinct n) from t") == [(1000, 1000)]


def test_one_table_uses_many_workers_and_keeps_each_rows_order(stack):
    stack.sql("""create table t (id int primary key, n int); insert into t select generate_series(0, 4999), -1;
                 create function rise() returns trigger language plpgsql as
                     'begin perform pg_sleep(0.001); assert new.n > old.n; return new; end';
                 create trigger rise before update on t for each row execute function rise()""")
    with stack.producer().buffered() as buffer:
        for n, key in enumerate(random.Random(1).choices(range(5000), k=6000)):
            buffer.update("t", {"n": n}, where={"id": key})
    seen = drain_here(stack)
    assert max(workers for lane, workers, _ in seen.sizes if lane == "row") >= 6
    assert stack.value("select count(*) from pgsluice.failed") == 0


def test_a_smaller_pool_closes_its_newest_connections(stack):
    # A worker that has had no batch has run only the query with which every connection opens.
    sessions = """select pid from pg_stat_activity
                  where datname = current_database() and query like 'select current_setting(%' order by 1"""
    with serve_here(stack):
        first = eventually(lambda: len(found := stack.sql(sessions)) == 2 and found, "each lane has its worker")
        configure(stack, row=Bounds(5, 5))
        eventually(lambda: len(stack.sql(sessions)) == 6, "the pool grows")
        configure(stack, row=Bounds(1, 1))
        eventually(lambda: stack.sql(sessions) == first, "the oldest connections remain")


def test_sigterm_finishes_the_batch_in_flight(stack):
    stack.sql("create function f() returns void language sql as 'select pg_advisory_xact_lock_shared(1)'")
    with psycopg.connect(stack.database_url) as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        receipt, service = stack.producer().call("f"), stack.serve(ready=False)
        eventually(lambda: stack.value(WAITING), "the call runs")
        service.send_signal(signal.SIGTERM)
    assert service.wait(30) == 0
    receipt.wait(0)


def test_a_missing_table_holds_the_transactions_that_name_it_and_nothing_before_them(any_stack):
    any_stack.sql("create table a (n int); create table b (n int)")
    db = any_stack.producer()
    db.insert("b", {"n": 0})
    drain_here(any_stack)
    any_stack.sql("drop table b")
    db.insert("a", {"n": 1})
    with db.transaction() as tx:
        tx.insert("a", {"n": 2})
        tx.insert("b", {"n": 2})
    db.insert("a", {"n": 3})
    assert not drain_here(any_stack).drained
    assert any_stack.sql("select n from a") == [(1,)]


def test_a_changed_search_path_is_followed(stack):
    stack.sql("create table t (n int); create schema other; create table other.t (n int)")
    db = stack.producer()
    with serve_here(stack):
        db.insert("t", {"n": 1}).wait(20)
        stack.sql(f"alter database {stack.database} set search_path = other")
        stack.sql("""select pg_terminate_backend(pid, 5000) from pg_stat_activity
                     where datname = current_database() and query = 'commit' and backend_start = (
                         select max(backend_start) from pg_stat_activity where datname = current_database()
                             and query = 'commit')""")
        db.insert("t", {"n": 2}).wait(20)
    assert stack.sql("select n from other.t") == [(2,)]
