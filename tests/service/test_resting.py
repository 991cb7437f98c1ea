"""An unhurried commit leaves gaps in its work, and none of them keeps the application waiting."""

import time

import pytest

from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.commit import resting
from support.code import trigger
from support.twins import serve_here

TABLE = "create table t (id int primary key, n int); insert into t select generate_series(1, 10), 0;"


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(Scheduler, "is_unhurried", lambda scheduler, now: True)


@pytest.fixture
def rows_free_in_rests(any_stack, monkeypatch):
    """For each rest of a worker's, how many of the rows another session could lock."""
    counts = []

    async def rest():
        counts.append(any_stack.value("select count(*) from (select from t for update skip locked) free"))

    monkeypatch.setattr(resting, "rest", rest)
    return counts


def increment_all(db):
    with db.buffered() as buffer:
        receipts = [buffer.increment("t", {"n": 1}, where={"id": key}) for key in range(1, 11)]
    for receipt in receipts:
        receipt.wait(20)


@pytest.mark.parametrize("has_code", [False, True])
def test_no_row_is_locked_during_a_rest(any_stack, unhurried, rows_free_in_rests, has_code):
    """Writes with code are not sent with their COMMIT, so they have no moment to rest in."""
    any_stack.sql(TABLE + (trigger("before update", "t", "new.n := abs(new.n); return new") if has_code else ""))
    with serve_here(any_stack):
        for _ in range(3):
            increment_all(any_stack.producer())
    assert set(rows_free_in_rests) == (set() if has_code else {10})
    assert any_stack.value("select sum(n) from t") == 30


def test_commits_do_not_rest_without_a_steady_load(any_stack, rows_free_in_rests):
    any_stack.sql(TABLE)
    with serve_here(any_stack):
        for _ in range(3):
            increment_all(any_stack.producer())
    assert rows_free_in_rests == []


def test_a_write_that_fails_after_a_rest_fails_alone(any_stack, unhurried):
    """By then the batch's claim has had a round trip of its own, and must be rolled back too."""
    any_stack.sql(TABLE + "update t set n = 2 where id = 5; alter table t add check (n < 4)")
    db = any_stack.producer()
    with serve_here(any_stack):
        for _ in range(3):
            with db.buffered() as buffer:
                for key in range(1, 11):
                    buffer.increment("t", {"n": 1}, where={"id": key})
            db.flush(20, check=False)
    assert any_stack.sql("select distinct n from t") == [(3,)]
    assert any_stack.sql("select sqlstate from pgsluice.failed") == [("23514",)] * 2


def test_rests_do_not_pass_for_the_cost_of_rows(stack, unhurried, monkeypatch):
    rested_hours, real_clock = [], time.monotonic

    class Clock:
        @staticmethod
        def monotonic():
            return real_clock() + 3600 * len(rested_hours)

    async def rest():
        rested_hours.append(1)

    monkeypatch.setattr(resting, "time", Clock)
    monkeypatch.setattr(resting, "rest", rest)
    stack.sql(TABLE)
    with serve_here(stack) as seen:
        for _ in range(3):
            increment_all(stack.producer())
    assert rested_hours and max(batch.outcome.work_seconds for batch in seen.batches) < 3600
