"""A batch yields its locks to the application, and one write's trouble holds only what must follow it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import locks, together, transaction
from support import QUEUES_BY_LENGTH, eventually
from support.code import trigger
from support.twins import configure, serve_here

# A full batch starts while an earlier one is still open.
FOUR_ROWS = sizing.Size(4, "time", 0.1)
COUNTERS = "create table c (id int primary key, n int); insert into c select generate_series(1, 30), 0;"
WAITERS = "select count(*) from pg_locks where not granted and pid in (select pid from pg_stat_activity where {})"


def add_to_each(producer, ids, lane="row"):
    with producer.buffered() as buffer:
        if lane == "bulk":
            return [buffer.update_many("c", [{"id": key, "n": 1}]) for key in ids]
        return [buffer.increment("c", {"n": 1}, where={"id": key}) for key in ids]


def waiters(stack, condition="true"):
    return stack.value(WAITERS.format(f"datname = current_database() and {condition}"))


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
    monkeypatch.setattr(locks, "ASK_SECONDS", 60)
    monkeypatch.setattr(sizing, "size_for", lambda *_: FOUR_ROWS)
    stack.sql(COUNTERS)
    configure(stack, row=Bounds(3, 3))
    with stack.connect() as gate, stack.connect() as holder, serve_here(stack), ThreadPoolExecutor(1) as pool:
        gate.execute("select 1 from c where id = 30 for update")
        holder.execute("select 1 from c where id = 2 for update")
        blocked = block_behind_second_batch(stack, pool)
        gate.commit()
        blocked.result(20)
        holder.commit()


def test_a_batch_gives_up_its_rows_if_someone_wants_one_while_it_waits_for_an_earlier_batch(stack, monkeypatch):
    monkeypatch.setattr(locks, "yielding_seconds", lambda *_: 60)
    monkeypatch.setattr(together, "OVERDUE_SECONDS", 60)
    monkeypatch.setattr(transaction, "OVERDUE_SECONDS", 60)
    monkeypatch.setattr(sizing, "size_for", lambda *_: FOUR_ROWS)
    stack.sql(COUNTERS)
    configure(stack, row=Bounds(3, 3))
    with stack.connect() as gate, serve_here(stack), ThreadPoolExecutor(1) as pool:
        gate.execute("select 1 from c where id = 30 for update")
        block_behind_second_batch(stack, pool, sees_it_wait=False).result(20)
        gate.commit()
        eventually(lambda: stack.value("select sum(n) from c") == 4, "all are applied")


def block_behind_second_batch(stack, pool, sees_it_wait=True):
    """The first batch waits for row 30. The second takes row 1, and waits for its turn. The application wants row 1."""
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
    if sees_it_wait:
        eventually(lambda: waiters(stack) == 2, "the application waits for it")
    return blocked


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
