"""A batch yields its locks to the application, and one write's trouble holds only what comes after it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pgsluice import WaitTimeout
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import locks
from pgsluice_writer.errors import Cause
from support import QUEUES_BY_LENGTH, eventually
from support.code import trigger
from support.twins import configure, serve_here, start_at_full_size

COUNTERS = "create table c (id int primary key, n int); insert into c select generate_series(1, 30), 0;"
WAITERS = "select count(*) from pg_locks where not granted and pid in (select pid from pg_stat_activity where {})"


def add_to_each(producer, ids, lane="row"):
    with producer.buffered() as buffer:
        if lane == "bulk":
            return [buffer.update_many("c", [{"id": key, "n": 1}]) for key in ids]
        return [buffer.increment("c", {"n": 1}, where={"id": key}) for key in ids]


def waiters(stack, condition="true"):
    return stack.value(WAITERS.format(f"datname = current_database() and {condition}"))


@pytest.mark.parametrize("lane", ["row", "bulk"])
def test_the_writes_before_a_locked_row_commit_and_that_one_waits_alone(any_stack, lane):
    any_stack.sql(COUNTERS)
    with any_stack.connect() as holder, serve_here(any_stack):
        holder.execute("select 1 from c where id = 20 for update")
        receipts = add_to_each(any_stack.producer(), range(1, 31), lane)
        receipts[18].wait(20)
        named = f"behind the database's process {holder.info.backend_pid}"
        eventually(lambda: named in (any_stack.status()["queues"][0]["held"] or ""), "status names the holder")
        assert len(any_stack.sql("select 1 from c where id <> 20 for update nowait")) == 29
        with pytest.raises(WaitTimeout):
            receipts[19].wait(0)
        holder.commit()
        receipts[-1].wait(20)
    assert any_stack.sql("select n, count(*) from c group by 1") == [(1, 30)]


def test_the_application_is_not_the_victim_when_it_wants_a_row_that_a_waiting_batch_has(stack, monkeypatch):
    """The application starts to wait first, so it would be the one to find the deadlock."""
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    stack.sql(f"alter database {stack.database} set deadlock_timeout = '2s'")
    stack.sql(COUNTERS + trigger("before update", "c", "perform pg_sleep(0.5) where new.id = 2; return new"))
    is_sleeping = "select 1 from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    with stack.connect() as application, serve_here(stack):
        application.execute("update c set n = n + 10 where id = 3")
        receipts = add_to_each(stack.producer(), [1, 2, 3])
        eventually(lambda: stack.sql(is_sleeping), "the batch has the first row")
        application.execute("update c set n = n + 10 where id = 1")
        application.commit()
        receipts[-1].wait(20)
    assert stack.sql("select n from c where id <= 3 order by id") == [(11,), (1,), (11,)]


def test_a_batch_that_has_long_blocked_someone_does_not_wait_at_all(stack, monkeypatch):
    """With its usual brief wait made endless, only that rule can end the wait."""
    monkeypatch.setattr(locks, "yielding_seconds", lambda *_: 60)
    monkeypatch.setattr(locks, "HELD_LONG_SHARE", 0)
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    start_at_full_size(monkeypatch)  # So that two batches run at once from the start.
    stack.sql(COUNTERS)
    configure(stack, row=Bounds(3, 3))
    with stack.connect() as gate, stack.connect() as holder, serve_here(stack) as seen, ThreadPoolExecutor(1) as pool:
        gate.execute("select 1 from c where id = 30 for update")
        holder.execute("select 1 from c where id = 2 for update")
        db = stack.producer()
        db.increment("c", {"n": 1}, where={"id": 30})
        eventually(lambda: waiters(stack) == 1, "the first batch waits")
        with db.buffered() as buffer:
            buffer.increment("c", {"n": 1}, where={"id": 1})
            buffer.increment("c", {"n": 1}, where={"id": 30})
            buffer.delete("c", where={"n": 77})
            buffer.increment("c", {"n": 1}, where={"id": 2})
        eventually(lambda: not stack.sql("select 1 from c where id = 1 for update skip locked"), "the second has a row")
        blocked = pool.submit(stack.sql, "update c set n = n where id = 1")
        eventually(lambda: waiters(stack) == 2, "the application waits for it")
        gate.commit()
        blocked.result(20)
        assert eventually(lambda: seen.retries[Cause.LOCKED], "it has yielded")
        holder.commit()
        db.flush(20)


def test_a_small_batch_claims_its_writes_before_it_locks_their_rows(stack, monkeypatch):
    monkeypatch.setattr(locks, "yielding_seconds", lambda *_: 60)
    stack.sql(COUNTERS)
    db = stack.producer()
    with serve_here(stack), stack.connect() as gate:
        add_to_each(db, [1, 2])[-1].wait(20)
        gate.execute("select from pgsluice.marks for update")
        receipts = add_to_each(db, [1, 2])
        eventually(lambda: waiters(stack) == 1, "the batch waits for its mark")
        assert len(stack.sql("select 1 from c for update skip locked")) == 30
        gate.commit()
        receipts[-1].wait(20)


@pytest.mark.parametrize("code", ["40001", "53100", "58030"])
@pytest.mark.parametrize("extra", ["", "perform txid_current();"], ids=["batched", "a transaction each"])
@pytest.mark.parametrize("any_stack", QUEUES_BY_LENGTH, indirect=True)
def test_a_write_that_keeps_raising_an_outages_code_is_the_one_that_evict_removes(any_stack, code, extra):
    body = f"{extra} if new.n = 20 then raise 'later' using errcode = '{code}'; end if; return new"
    any_stack.sql("create table t (n int);" + trigger("before insert", "t", body))
    any_stack.producer().insert_many("t", [{"n": n} for n in range(30)])
    with serve_here(any_stack):
        eventually(lambda: any_stack.value("select count(*) from t") == 20, "the writes before it commit")
        eventually(lambda: any(each["held"] for each in any_stack.status()["queues"]), "the leader reports it")
        any_stack.cli("evict", "t", "--first", "--yes")
        eventually(lambda: any_stack.value("select count(*) from t") == 29, "the writes after it commit")
    assert any_stack.value("select sum(n) from t") == sum(range(30)) - 20
