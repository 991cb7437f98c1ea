"""A producer's `Link` behaves alike on both queues: what it answers, and when the queue has no room."""

import pytest
from msgspec.structs import replace

from pgsluice import QueueFull, QueueUnavailable
from pgsluice.wire.message import EXPIRED, LOST
from pgsluice.wire.sends import ACCEPTED, Diverged, Refused, Unanswered
from queues.ends import numbers, opened_link
from support import free_port

LIMIT_BYTES, VALUE = 1 << 20, "x" * 40_000


def depth(queue):
    return sum(stream.rows for stream in queue.leader.overview().streams)


def fill(sender, channel):
    """Append until it is refused, and return that send and the refusal."""
    for _ in range(2 * LIMIT_BYTES // len(VALUE)):
        if (answer := sender.attempt(send := sender.next_send(channel, value=VALUE))) != ACCEPTED:
            return send, answer
    raise AssertionError("the queue took twice its limit")


def test_what_is_appended_is_read_as_it_was_sent(queue):
    [sent] = queue.sender("a").append("row:t", rows=3).messages
    survey = queue.leader.survey()
    [state] = survey.streams
    [part] = queue.leader.read_stream(state).parts
    message = part.message
    assert (message.producer, message.channel, message.first, message.rows) == ("a", "row:t", 1, 3)
    assert (message.body, message.content.shapes[0].columns, part.start, part.stop) == (sent.body, ("n",), 0, 3)
    assert (state.name, state.rows, state.width, state.bytes) == ("row:t", 3, 1, message.size)
    assert state.head == state.last == message.position
    assert state.head_accepted_at == message.accepted_at == pytest.approx(survey.now, abs=10)


def test_a_repeated_send_is_accepted_and_adds_nothing(queue):
    sender = queue.sender("a")
    send = sender.append("row:t", "row:u")
    assert queue.sender("a").attempt(send) == ACCEPTED
    assert depth(queue) == 2
    queue.settle(queue.leader.parts())
    assert sender.attempt(send) == ACCEPTED
    assert depth(queue) == 0


def test_a_copy_of_the_producer_is_told_that_it_has_diverged(queue):
    """The copy's send has the same numbers and the same bytes, so only its token differs."""
    send = queue.sender("a").append("row:t")
    copy = queue.sender("a")
    assert copy.attempt(copy.next_send("row:t")) == Diverged(1, send.token)
    assert depth(queue) == 1


def test_a_send_that_arrives_after_a_later_one_adds_nothing(queue):
    sender = queue.sender("a")
    late, latest = sender.append("row:t"), sender.append("row:t")
    assert sender.attempt(late) == Diverged(2, latest.token)
    assert depth(queue) == 2


def test_numbers_may_be_skipped(queue):
    sender = queue.sender("a")
    sender.append("row:t")
    send = sender.next_send("row:t")
    assert sender.attempt(replace(send, messages=[replace(send.messages[0], first=10)])) == ACCEPTED
    queue.settle(parts := queue.leader.parts())
    assert numbers(parts["row:t"]) == [("a", 1, 1), ("a", 10, 10)]
    assert sender.progress(1, 10)[:4] == (10, False, 0, None)


@pytest.mark.parametrize(("idle", "cause"), [(False, LOST), (True, EXPIRED)])
def test_writes_that_the_queue_has_forgotten_never_read_as_committed(queue, idle, cause):
    sender = queue.sender("a")
    sender.append("row:t", rows=2)
    queue.settle(queue.leader.parts())
    queue.forget("a")
    assert sender.progress(1).sent == 0
    assert sender.attempt(replace(sender.next_send("row:u"), idle=idle)) == ACCEPTED
    result = sender.progress(2, channel="row:t").result
    assert (result.first, result.last, result.sqlstate) == (1, 2, cause)
    queue.leader.survey()
    assert len(queue.sql("table {schema}.losses")) == (cause == LOST)


def test_a_malformed_message_is_answered_and_nothing_of_its_send_is_taken(queue):
    sender = queue.sender("a")
    assert isinstance(sender.attempt(sender.next_send("row:t", "lane:t")), Refused | Unanswered)
    assert depth(queue) == 0
    sender.append("row:t")


def test_opening_an_unreachable_queue_raises(queue):
    scheme = queue.installation.queue_url.partition(":")[0]
    with pytest.raises(QueueUnavailable):
        opened_link(f"{scheme}://127.0.0.1:{free_port()}/0", "pgsluice")


def test_a_closed_link_opens_again(queue):
    sender = queue.sender("a")
    sender.link.close()
    sender.link.close()
    sender.append("row:t")


def test_a_full_channel_is_refused_until_it_drains_and_leaves_room_for_others(queue):
    queue.leader.set_limit(LIMIT_BYTES)
    sender, other = queue.sender("a"), queue.sender("b")
    send, refusal = fill(sender, "row:t")
    assert isinstance(refusal.error, QueueFull) and refusal.channel == "row:t"
    overview = queue.leader.overview()
    assert overview.limit_bytes == LIMIT_BYTES
    assert overview.used_bytes == pytest.approx(LIMIT_BYTES * 3 / 4, abs=2 * len(VALUE))

    before = depth(queue)
    assert other.attempt(other.next_send("row:u", "row:t", value=VALUE)).channel == "row:t"
    assert (depth(queue), other.progress(1).sent) == (before, 0)
    other.append("row:u", value=VALUE)

    queue.settle(queue.leader.parts())
    assert queue.leader.overview().used_bytes == 0
    assert sender.attempt(send) == ACCEPTED


def test_the_bulk_lane_leaves_a_quarter_of_the_room_to_row_writes(queue):
    queue.leader.set_limit(LIMIT_BYTES)
    for name, channel in enumerate(["bulk:t", "call:f", "bulk:u", "bulk:v"]):
        fill(queue.sender(str(name)), channel)
    assert LIMIT_BYTES * 0.65 < queue.leader.overview().used_bytes <= LIMIT_BYTES * 3 / 4
    queue.sender("rows").append("row:t", value=VALUE)


def test_many_channels_together_stay_within_the_limit(queue):
    queue.leader.set_limit(LIMIT_BYTES)
    sender = queue.sender("a")
    for table in "tuvwxyz":
        fill(sender, f"row:{table}")
    assert LIMIT_BYTES * 0.9 < queue.leader.overview().used_bytes <= LIMIT_BYTES


def test_a_repeat_is_accepted_by_a_full_queue_and_no_limit_means_the_default(queue):
    sender = queue.sender("a")
    send = sender.append("row:t", value=VALUE, rows=30)
    queue.leader.set_limit(LIMIT_BYTES)
    assert queue.sender("a").attempt(send) == ACCEPTED
    other = queue.sender("b")
    assert isinstance(other.attempt(refused := other.next_send("row:t")), Refused)
    queue.leader.set_limit(None)
    assert queue.leader.overview().limit_bytes > 100 * LIMIT_BYTES
    assert other.attempt(refused) == ACCEPTED
