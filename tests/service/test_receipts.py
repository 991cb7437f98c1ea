"""Receipts, flush and idempotency keys tell the truth, on both queues."""

import pytest

from pgsluice import OutcomeUnknown, WaitTimeout, WriteFailed
from pgsluice_coordinator.queues.redis.source import RedisSource
from pgsluice_writer.errors import Cause, Setback
from support.twins import drain_here

TABLE = "create table t (id int primary key check (id >= 0), n int)"


def outcome(receipt):
    try:
        return receipt.wait(5)
    except WriteFailed as failure:
        return failure.sqlstate


def test_each_receipt_answers_for_its_own_writes(any_stack):
    any_stack.sql(TABLE)
    db = any_stack.producer()
    with db.buffered() as buffer:
        singles = [buffer.insert("t", {"id": key}) for key in [1, -1, 1, 2]]
    good, bad = (db.insert_many("t", [{"id": key} for key in keys]) for keys in ([3, 4], [5, -5, 6]))
    with pytest.raises(WaitTimeout):
        singles[0].wait(0.01)
    with pytest.raises(TimeoutError):
        db.flush(0.01)
    drain_here(any_stack)
    any_stack.sql("delete from pgsluice.failed")  # As an operator may.
    assert list(map(outcome, [*singles, good, bad])) == [None, "23514", "23505", None, None, "23514"]
    assert (bad.rows, outcome(db.insert_many("t", []))) == (3, None)


def test_flush_reports_a_failure_once(any_stack):
    any_stack.sql(TABLE)
    db = any_stack.producer()
    for check, raises in [(True, True), (False, False)]:
        db.insert("t", {"id": -1})
        drain_here(any_stack)
        if raises:
            with pytest.raises(WriteFailed, match="t_id_check"):
                db.flush(5)
        db.flush(5, check=check)
    db.flush(5)


def test_outcomes_are_rebuilt_after_a_crash_between_commit_and_acknowledgement(stack, monkeypatch):
    stack.sql(TABLE)
    db, acknowledge = stack.producer(), RedisSource.acknowledge
    receipts = [db.insert("t", {"id": key}) for key in [1, -1, 2]]

    async def crash_once(*_):
        monkeypatch.setattr(RedisSource, "acknowledge", acknowledge)
        raise Setback(Cause.QUEUE, "crashed")

    monkeypatch.setattr(RedisSource, "acknowledge", crash_once)
    assert drain_here(stack).retries[Cause.QUEUE] == 1
    assert list(map(outcome, receipts)) == [None, "23514", None]
    assert stack.value("select count(*) from pgsluice.failed") == 1


def test_a_receipt_is_never_good_once_its_verdict_has_been_evicted(stack):
    stack.sql(TABLE)
    receipt = stack.producer().insert("t", {"id": -1})
    drain_here(stack)
    stack.redis.client.delete(*stack.redis.client.keys("*verdicts*"))
    with pytest.raises(OutcomeUnknown):
        receipt.wait(5)


def test_flush_after_a_long_idle_spell_does_not_report_a_loss(stack, monkeypatch):
    stack.sql(TABLE)
    db = stack.producer()
    old = db.insert("t", {"id": 1})
    drain_here(stack)
    stack.redis.client.delete(*stack.redis.client.keys("*producer*"))  # As its lifetime would.
    monkeypatch.setattr("pgsluice._send.outcomes.RECEIPT_SECONDS", 0)
    db.insert("t", {"id": 2})
    drain_here(stack)
    db.flush(5)
    with pytest.raises(OutcomeUnknown, match="more than a day old"):
        old.wait(5)
    assert stack.redis.client.hget("{pgsluice}:queue", "losses") is None


def test_the_first_write_to_commit_under_a_key_wins(any_stack):
    any_stack.sql(TABLE + "; create table u (id int)")
    first, second = any_stack.producer(), any_stack.producer()
    first.insert("t", {"id": -1}, idempotency_key="k")
    second.insert("public.t", {"id": 1}, idempotency_key="k")
    repeat = first.insert("t", {"id": 2}, idempotency_key="k")
    first.upsert("t", {"id": 3}, idempotency_key="k")
    first.insert("u", {"id": 4}, idempotency_key="k")
    drain_here(any_stack)
    second.insert("t", {"id": 5}, idempotency_key="k")
    for key in (6, 7):
        with second.transaction(idempotency_key="k") as tx:
            tx.insert("t", {"id": key})
    assert sum(batch.outcome.deduplicated.total() for batch in drain_here(any_stack).batches) == 2
    assert any_stack.sql("select id from t union all select id from u order by 1") == [(1,), (3,), (4,), (6,)]
    assert outcome(repeat) is None


def test_keys_hold_across_batches_that_run_at_once(stack):
    stack.sql("create table t (n int, slow text default pg_sleep(0.001)::text)")
    with stack.producer().buffered() as buffer:
        for n in range(3000):
            buffer.insert("t", {"n": n}, idempotency_key=str(n % 1100))
    drain_here(stack)
    assert stack.sql("select count(*), max(n) from t") == [(1100, 1099)]
