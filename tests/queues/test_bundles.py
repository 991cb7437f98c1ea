"""Messages that share a Redis entry are read, settled and lost just as if each had its own."""

import pytest
import redis
from msgspec.msgpack import encode
from msgspec.structs import replace

from formats.bodies import format_2
from pgsluice._send.drafts import SEND_MESSAGES
from pgsluice.wire.message import Envelope
from pgsluice.wire.sends import ACCEPTED
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Setback
from queues.ends import numbers

IN_TURN = ["row:t", "row:u"] * 3
LONGEST_SEND = ["row:t", "row:u"] * SEND_MESSAGES
on_redis = pytest.mark.parametrize("queue", ["redis"], indirect=True)


def entries(queue, stream):
    with redis.Redis.from_url(queue.installation.queue_url) as client:
        return client.xlen(f"{{{queue.installation.name}}}:stream:{stream}")


@on_redis
@pytest.mark.parametrize(
    ("channels", "value", "expected"),
    [(IN_TURN, 0, 1), ([*IN_TURN, "bulk:v"], 0, 3), (IN_TURN, "x" * 200_000, 3), (LONGEST_SEND, 0, 1)],
    ids=["rows", "beside a bulk write", "large", "many"],
)
def test_a_send_of_small_row_writes_makes_one_entry_for_each_channel(queue, channels, value, expected):
    queue.sender("a").append(*channels, value=value)
    assert entries(queue, "row:t") == entries(queue, "row:u") == expected


def test_positions_keep_the_order_sent_across_channels_and_sends(queue):
    a, b = queue.sender("a"), queue.sender("b")
    for sender in (a, b, a):
        sender.append(*IN_TURN, rows=2)
    states = queue.leader.streams()
    by_stream = {name: queue.leader.read_stream(state).parts for name, state in states.items()}
    parts = sorted((part for own in by_stream.values() for part in own), key=lambda part: part.message.position)
    sent = [("a", range(1, 13, 2)), ("b", range(1, 13, 2)), ("a", range(13, 25, 2))]
    assert numbers(parts) == [(name, first, first + 1) for name, firsts in sent for first in firsts]
    assert len({part.message.position for part in parts}) == len(parts)
    for name, own in by_stream.items():
        assert (states[name].head, states[name].last) == (own[0].message.position, own[-1].message.position)
        assert (states[name].rows, states[name].bytes) == (18, sum(part.message.size for part in own))


def test_a_read_may_begin_and_end_at_any_message(queue):
    sender = queue.sender("a")
    for _ in range(2):
        sender.append(*IN_TURN)
    state = queue.leader.streams()["row:t"]
    parts = queue.leader.read_stream(state).parts
    for start in range(len(parts)):
        for stop in range(start, len(parts)):
            after, last = parts[start].message.position - 1, parts[stop].message.position
            assert numbers(queue.leader.read_stream(state, after, last).parts) == numbers(parts[start : stop + 1])


def test_each_message_is_settled_by_itself_whoever_leads(queue):
    sender = queue.sender("a")
    for _ in range(2):
        sender.append(*IN_TURN, rows=2)
    for number in range(1, 25):
        queue.leader, stream = queue.successor(), "row:u" if (number - 1) & 2 else "row:t"
        state = queue.leader.streams()[stream]
        first, *later = queue.leader.recall(queue.leader.read_stream(state).parts)[0]
        assert first.numbers[0] == number and state.head == first.message.position
        assert sender.progress(number, channel=stream).pending
        queue.settle({stream: [replace(first, stop=first.start + 1)]})
        assert not sender.progress(number, channel=stream).pending
        if queue.is_redis:
            left = {each.name: each.rows for each in queue.leader.overview().streams}
            assert left.get(stream, 0) == sum(part.rows for part in [first, *later]) - 1
    overview = queue.leader.overview()
    assert (overview.streams, overview.used_bytes) == ([], 0)


@on_redis
@pytest.mark.parametrize("told", [0, 2], ids=["twice", "out of turn"])
def test_an_acknowledgement_must_begin_at_the_first_message_that_is_left(queue, told):
    queue.sender("a").append(*IN_TURN)
    outcomes = [queue.commit({"row:t": [part]}) for part in queue.leader.parts()["row:t"]]
    queue.leader.acknowledge(outcomes[:1])
    with pytest.raises(Setback):
        queue.leader.acknowledge([Outcome(outcomes[told].batch)])
    assert {each.name: each.rows for each in queue.leader.overview().streams} == {"row:t": 2, "row:u": 3}


@on_redis
def test_erasing_a_bundle_that_is_partly_settled_loses_only_the_rest(queue):
    sender = queue.sender("a")
    for _ in range(2):
        sender.append(*IN_TURN)
    queue.settle({"row:t": queue.leader.parts()["row:t"][:1]})
    with redis.Redis.from_url(queue.installation.queue_url) as client:
        client.xtrim(f"{{{queue.installation.name}}}:stream:row:t", 1, approximate=False)
    with pytest.raises(Setback):
        queue.leader.streams(["row:t"])
    assert queue.sql("select destinations from {schema}.losses") == [({"t": 2},)]
    queue.leader = queue.successor()
    queue.settle(queue.leader.parts())
    results = {number: sender.progress(number, channel="row:t").result for number in range(1, 13, 2)}
    assert [number for number, result in results.items() if result] == [3, 5]
    assert queue.leader.overview().used_bytes == 0


@on_redis
@pytest.mark.parametrize("priority", ["normal", "high"])
def test_high_priority_rings_the_service_from_within_a_bundle(queue, priority):
    sender = queue.sender("a")
    send = sender.next_send(*IN_TURN)
    send.messages[-1].body = format_2("insert", "u", ["n"], [[0]], options={"priority": priority})
    assert sender.attempt(send) == ACCEPTED
    assert entries(queue, "row:u") == 1
    with redis.Redis.from_url(queue.installation.queue_url) as client:
        assert client.exists(f"{{{queue.installation.name}}}:bell") == (priority == "high")


BODY = format_2("insert", "t", ["n"], [[0]])


@on_redis
@pytest.mark.parametrize(
    "items",
    [
        [],
        [[0, 1, 1, BODY]],
        [[0, 1, 1, BODY], [0, 2, 1, BODY]],
        [[0, 2, 1, BODY], [1, 1, 1, BODY]],
        [[0, 1, 1, BODY], [5, 2, 1, BODY]],
        [[0, 1, 2, BODY], [1, 3, 0, BODY]],
        "no list",
    ],
)
def test_a_bundle_that_is_not_what_it_says_is_kept_as_one_unreadable_write(queue, items):
    sender = queue.sender("a")
    forged = Envelope("row:t", 1, 2, 1, encode([2, {"bundle": [0, 1, 2, items]}, []]))
    assert sender.attempt(replace(sender.next_send(), messages=[forged])) == ACCEPTED
    sender.append("row:t")
    stray, later = queue.leader.parts()["row:t"]
    assert not stray.message.content.shapes and forged.body in stray.message.body
    queue.settle({"row:t": [stray, later]})
    assert numbers([later]) == [("a", 3, 3)] and queue.leader.overview().used_bytes == 0
