"""What both queues do after a commit: they drop the writes and tell receipts, even if the leader dies in between."""

import dataclasses

import pytest
from msgspec.structs import replace

from pgsluice import WaitTimeout
from pgsluice.wire.message import Result
from queues.ends import numbers
from support import Stack, eventually
from support.code import trigger
from support.twins import serve_here

FAILURE = Result(2, 3, "23514", "refused")


def test_acknowledging_drops_the_messages_and_settles_their_receipts(queue):
    sender = queue.sender("a")
    sender.append("row:t", "row:u", rows=2)
    parts = queue.leader.parts()
    assert sender.progress(1, 4)[:2] == (4, True)

    assert queue.settle({"row:t": parts["row:t"]}) == []
    assert sender.progress(1, 2, "row:t")[:4] == (4, False, 0, None)
    assert not sender.progress(1, 2).pending
    assert sender.progress(3, 4, "row:u").pending and sender.progress(1, 4).pending
    assert queue.leader.streams(["row:t", "row:u"]).keys() == {"row:u"}

    queue.settle({"row:u": parts["row:u"]})
    assert sender.progress(1, 4)[:4] == (4, False, 0, None)
    overview = queue.leader.overview()
    assert (overview.streams, overview.used_bytes) == ([], 0)


@pytest.mark.parametrize("has_a_transaction_each", [False, True])
def test_writes_in_the_applications_transaction_and_others_wait_until_their_batch_is_confirmed(
    postgres, has_a_transaction_each
):
    code = trigger("before insert", "t", "execute 'select 1'; return new") if has_a_transaction_each else ""
    with Stack(postgres, "create table t (n int);" + code, queue="postgres") as stack:
        db = stack.producer()
        with stack.connect() as connection:
            receipts = [db.insert("t", {"n": 1}), db.using(connection).insert("t", {"n": 2}), db.insert("t", {"n": 3})]
        stack.sql(trigger("before delete", "pgsluice.unconfirmed", "return null", name="keep"))
        with serve_here(stack):
            eventually(lambda: stack.value("select count(*) from t") == 3, "the writes are visible")
            for receipt in receipts:
                with pytest.raises(WaitTimeout):
                    receipt.wait(0)
            stack.sql("drop trigger keep on pgsluice.unconfirmed")
            assert [receipt.wait(20) for receipt in receipts] == [None] * 3


def test_several_batches_are_acknowledged_at_once(queue):
    a, b = queue.sender("a"), queue.sender("b")
    for sender in (a, b, a):
        sender.append("row:t")
    first, second, third = queue.leader.parts()["row:t"]
    queue.leader.acknowledge([queue.commit({"row:t": [first]}), queue.commit({"row:t": [second]})])
    assert [a.progress(1).pending, b.progress(1).pending, a.progress(2).pending] == [False, False, True]
    assert queue.leader.parts(["row:t"])["row:t"][0].message.position == third.message.position


def test_a_message_is_acknowledged_in_parts(queue):
    sender = queue.sender("a")
    sender.append("row:t", rows=5)
    [whole] = queue.leader.parts()["row:t"]
    for start, stop in [(0, 2), (2, 3)]:
        queue.settle({"row:t": [replace(whole, start=start, stop=stop)]})
        assert not sender.progress(1, stop, "row:t").pending and sender.progress(stop + 1, channel="row:t").pending
        assert [state.rows for state in queue.leader.overview().streams] == [5 - stop]

    successor = queue.successor()
    rest, _ = successor.recall(successor.parts()["row:t"])
    assert numbers(rest) == [("a", 4, 5)]
    successor.acknowledge([queue.commit({"row:t": rest})])
    assert not sender.progress(1, 5).pending and successor.overview().streams == []


def test_a_receipt_gets_the_first_result_that_concerns_its_span(queue):
    a, b = queue.sender("a"), queue.sender("b")
    a.append("row:t", rows=6)
    b.append("row:t", rows=6)
    later = Result(5, 5, "23505", "also refused")
    queue.settle(queue.leader.parts(), [("a", FAILURE), ("a", later)])
    assert [a.progress(number).result for number in range(1, 7)] == [None, FAILURE, FAILURE, None, later, None]
    assert (a.progress(1, 6).result, a.progress(4, 6).result, b.progress(1, 6).result) == (FAILURE, later, None)


def test_a_receipt_waits_between_the_commit_and_the_acknowledgement(queue):
    """Until then the commit is not known to be durable."""
    sender = queue.sender("a")
    sender.append("row:t")
    settled = queue.commit(queue.leader.parts())
    assert sender.progress(1).pending and sender.progress(1, channel="row:t").pending
    queue.leader.acknowledge([settled])
    assert not sender.progress(1).pending


def test_recall_leaves_what_was_never_applied(queue):
    queue.sender("a").append("row:t", rows=2)
    parts = queue.leader.parts()["row:t"]
    assert queue.leader.recall(parts) == (parts, [])
    assert queue.leader.recall([]) == ([], [])


def test_a_successor_applies_nothing_twice_and_receipts_get_the_results_of_a_dead_leaders_batch(queue):
    a, b = queue.sender("a"), queue.sender("b")
    a.append("row:t", "row:t", rows=3)
    b.append("row:t")
    first, second, _ = queue.leader.parts()["row:t"]
    queue.commit({"row:t": [first, replace(second, stop=1)]}, [("a", FAILURE)])

    successor = queue.successor()
    parts, results = successor.recall(successor.parts()["row:t"])
    assert numbers(part for part in parts if part.rows) == [("a", 5, 6), ("b", 1, 1)]
    outcome = queue.commit({"row:t": [part for part in parts if part.rows]})
    outcome.results += results
    outcome.batch = dataclasses.replace(outcome.batch, parts=parts, by_stream={"row:t": parts})
    successor.acknowledge([outcome])

    def is_confirmed():
        if confirming := successor.survey().confirming:
            successor.start_waiting().result(timeout=30)
        return not confirming

    eventually(is_confirmed, "the dead leader's commit is known to be durable")
    assert a.progress(1, 6)[:4] == (6, False, 0, FAILURE)
    assert successor.overview().streams == []
