"""A `Source` behaves alike on both queues: streams, positions, surveys and reads."""

from concurrent.futures import wait

import pytest
from msgspec.structs import replace

from pgsluice_coordinator.queues.postgres.source import PLACE_MESSAGES
from pgsluice_coordinator.queues.redis.entries import FENCE_BYTES
from pgsluice_coordinator.schedule.backlog import Read
from queues.ends import EVERYTHING, numbers
from support import eventually


def read_in_chunks(queue, sizes, most_bytes):
    """Append a message of each size, and return the messages of each read."""
    sender = queue.sender("a")
    for size in sizes:
        sender.append("row:t", value="x" * size)
    state = queue.leader.streams()["row:t"]
    after, chunks = state.head - 1, []
    while after < state.last:
        chunk = queue.leader.read_stream(state, after, most_bytes=most_bytes)
        assert chunk.through > after
        chunks.append([part.message for part in chunk.parts])
        state, after = state._replace(bytes=state.bytes - sum(each.size for each in chunks[-1])), chunk.through
    return chunks


def bytes_before_the_last(messages):
    return sum(message.size for message in messages[:-1])


def test_positions_rise_across_streams_in_the_order_accepted(queue):
    a, b = queue.sender("a"), queue.sender("b")
    a.append("row:t", "row:u")
    b.append("bulk:t")
    early = queue.leader.parts()
    a.append("row:t")
    b.append("call:f")
    a.append("row:u")
    late = queue.leader.parts()
    by_position = {part.message.position: part for each in (*early.values(), *late.values()) for part in each}
    in_order = [(producer, first) for producer, first, _ in numbers(map(by_position.get, sorted(by_position)))]
    assert in_order == [("a", 1), ("a", 2), ("b", 1), ("a", 3), ("b", 2), ("a", 4)]


def test_positions_go_on_rising_after_the_queue_has_been_empty(queue):
    sender = queue.sender("a")
    sender.append("row:t")
    queue.settle(parts := queue.leader.parts())
    sender.append("row:t")
    assert queue.successor().streams()["row:t"].head > parts["row:t"][0].message.position


def test_a_survey_shows_the_streams_that_have_grown_and_those_asked_for(queue):
    sender = queue.sender("a")
    assert queue.leader.streams() == {}
    sender.append("row:t", "row:u", rows=2)
    first = queue.leader.streams()
    assert first.keys() == {"row:t", "row:u"}
    assert queue.leader.streams() == {}

    sender.append("row:t", rows=3)
    [grown] = queue.leader.survey().streams
    assert (grown.name, grown.rows) == ("row:t", 3 if grown.additional else 5)
    assert grown.last > first["row:u"].last

    [asked] = queue.leader.survey(["row:t", "row:never"]).streams
    assert (asked.name, asked.head, asked.last) == ("row:t", first["row:t"].head, grown.last)
    assert asked.rows == (0 if asked.additional else 5)


def test_a_survey_shows_nothing_before_all_that_is_older(queue):
    """It has more messages than the queue inside the database shows at once."""
    sender, count = queue.sender("a"), PLACE_MESSAGES + 500
    while sender.accepted < count:
        sender.append(*["row:t", "row:u"] * 250)
    sender.append("row:last")
    seen, more = set(), True
    while more:
        survey = queue.leader.survey()
        seen |= {part.message.first for state in survey.streams for part in queue.leader.read_stream(state).parts}
        assert seen == set(range(1, len(seen) + 1))
        more = survey.more
    assert len(seen) == sender.accepted


def test_a_new_leader_is_shown_the_whole_backlog(queue):
    queue.sender("a").append("row:t", "row:t", "bulk:u", rows=2)
    before = queue.leader.streams()
    after = queue.successor().streams()
    assert {name: state[:6] for name, state in after.items()} == {name: state[:6] for name, state in before.items()}
    assert not any(state.additional for state in after.values())


def test_a_read_keeps_within_its_positions(queue):
    queue.sender("a").append(*["row:t", "row:u"] * 4)
    t, u = map(queue.leader.streams().get, ["row:t", "row:u"])
    at = [part.message.position for part in queue.leader.read_stream(t).parts]
    middle, other, empty = queue.leader.read(
        [
            Read("row:t", at[0], at[2], EVERYTHING, t.bytes),
            Read("row:u", 0, u.head, EVERYTHING, u.bytes),
            Read("row:t", at[3], u.last, EVERYTHING, 0),
        ]
    )
    assert (numbers(middle.parts), middle.through) == ([("a", 3, 3), ("a", 5, 5)], at[2])
    assert (numbers(other.parts), other.through) == ([("a", 2, 2)], u.head)
    assert (empty.parts, empty.through) == ([], u.last)


@pytest.mark.parametrize(
    ("sizes", "most_bytes"),
    [([30_000] * 60, 600_000), ([400_000] * 5, 300_000), ([400_000] * 8, 1 << 20)],
    ids=["small messages", "messages above the bound", "large messages"],
)
def test_reads_are_bounded_in_bytes_and_miss_nothing(queue, sizes, most_bytes):
    """Redis can end a read only at a fence."""
    chunks = read_in_chunks(queue, sizes, most_bytes)
    assert [message.first for chunk in chunks for message in chunk] == list(range(1, len(sizes) + 1))
    assert max(map(bytes_before_the_last, chunks)) <= most_bytes + FENCE_BYTES * queue.is_redis


@pytest.mark.parametrize("channel", ["bulk:u", "call:f"])
def test_row_writes_have_their_own_stream_while_their_producers_bulk_write_or_call_is_unfinished(queue, channel):
    a, b = queue.sender("a"), queue.sender("b")
    a.append("row:t", channel, "row:t")
    a.append("row:t")
    b.append("row:t")
    parts, own = queue.leader.parts(), f"{channel}@a"
    assert {name: numbers(each) for name, each in parts.items()} == {
        "row:t": [("a", 1, 1), ("b", 1, 1)],
        own: [("a", 2, 2)],
        "row:t@a": [("a", 3, 3), ("a", 4, 4)],
    }
    assert {part.message.channel for part in parts["row:t@a"]} == {"row:t"}

    queue.settle(parts)
    a.append("row:t")
    assert queue.leader.streams().keys() == {"row:t"}


@pytest.mark.parametrize("channel", ["bulk:u", "call:f"])
def test_a_bulk_write_or_call_that_is_applied_in_part_is_unfinished(queue, channel):
    sender = queue.sender("a")
    sender.append(channel, rows=2)
    [(name, [part])] = queue.leader.parts().items()
    queue.settle({name: [replace(part, stop=1)]})
    sender.append("row:t")
    assert queue.leader.streams().keys() == {"row:t@a"}


def test_channels_before_names_the_shared_streams_with_earlier_writes_of_the_calls_producer(queue):
    a, b, c = map(queue.sender, "abc")
    a.append("row:t", "row:u", "call:f")
    b.append("row:v", "call:f")
    c.append("call:f")
    parts = queue.leader.parts()
    calls = [parts[f"call:f@{producer}"][0].message for producer in "abc"]
    assert queue.leader.channels_before(calls) == [{"row:t", "row:u"}, {"row:v"}, set()]
    queue.settle({"row:t": parts["row:t"]})
    assert queue.leader.channels_before(calls[:1]) == [{"row:u"}]


def test_an_overview_and_a_peek_show_the_backlog_and_leave_it_for_the_leader(queue):
    sender = queue.sender("a")
    sender.append("row:t", rows=2)
    queue.leader.survey()
    sender.append("row:u", rows=3)
    overview = queue.unattached().overview()
    assert {state.name: state.rows for state in overview.streams} == {"row:t": 2, "row:u": 3}
    assert overview.used_bytes >= sum(state.bytes for state in overview.streams) > 0
    assert all(0 <= overview.now - state.head_accepted_at < 10 for state in overview.streams)

    peeked = queue.attached().peek(True)
    assert {state.name: state.rows for state in peeked}["row:t"] == 2
    assert queue.leader.streams().keys() == {"row:u"}


def test_with_no_leader_a_peek_shows_every_stream_and_they_can_be_read(queue):
    queue.sender("a").append("row:t", "bulk:u")
    queue.leader.detach()
    tool = queue.attached()
    found = {state.name: numbers(tool.read_stream(state).parts) for state in tool.peek(False)}
    assert found == {"row:t": [("a", 1, 1)], "bulk:u@a": [("a", 2, 2)]}


def test_a_second_peek_shows_every_stream_again(queue):
    queue.sender("a").append("row:t")
    queue.leader.survey()
    tool = queue.attached()
    assert [[state.name for state in tool.peek(True)] for _ in range(2)] == [["row:t"]] * 2


def test_waiting_for_news_runs_beside_a_survey_and_ends_after_an_append(queue):
    sender = queue.sender("a")

    def blocked_wait():
        waiting = queue.leader.start_waiting()
        assert queue.leader.streams() == {}
        return not wait([waiting], timeout=0.05).done and waiting

    waiting = eventually(blocked_wait, "an idle leader waits")
    sender.append("row:t")
    waiting.result(timeout=30)
    assert queue.leader.streams().keys() == {"row:t"}


def test_a_leader_whose_callers_wait_does_not_leave_a_crowds_writes_for_later(queue, monkeypatch):
    for name in ("IDLE_POLL_SECONDS", "CROWD_POLL_SECONDS", "CROWD_SECONDS"):
        monkeypatch.setattr(f"pgsluice_coordinator.queues.postgres.listener.{name}", 60)
    sender = queue.sender("a")
    sender.append("row:t", "row:t")
    queue.leader.streams()
    queue.leader.start_waiting().result(timeout=30)
    waiting = queue.leader.start_waiting()
    sender.append("row:t")
    waiting.result(timeout=30)


def test_a_leader_that_is_gathering_hears_of_high_priority_at_once(queue, monkeypatch):
    monkeypatch.setattr("pgsluice_coordinator.queues.redis.source.BLOCK_MILLISECONDS", 60_000)
    monkeypatch.setattr("pgsluice_coordinator.queues.postgres.listener.IDLE_POLL_SECONDS", 60)
    monkeypatch.setattr("pgsluice_coordinator.queues.postgres.listener.CROWD_SECONDS", 60)
    monkeypatch.setattr("pgsluice_coordinator.queues.redis.source.LOOK_SECONDS", 60)
    sender = queue.sender("a")
    sender.append("row:t", "row:t")
    queue.leader.streams()
    if not queue.is_redis:
        queue.leader.start_waiting(60).result(timeout=30)  # This one only tells producers what to ring for.
    waiting = queue.leader.start_waiting(60)
    sender.append("row:t")
    assert not wait([waiting], timeout=0.05).done
    sender.append("row:t", priority="high")
    waiting.result(timeout=4)
