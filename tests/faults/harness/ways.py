"""The ways in which an application hands over writes, and what it may conclude from how each call ends.

A way is a function of a `Caller` and some consecutive writes. It returns parts that cover those writes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any, NamedTuple

from faults.harness import workload
from faults.harness.history import Kind, Outcome, Write
from faults.harness.proxy import KEY_MARKER
from pgsluice import OutcomeUnknown, QueueFull, QueueUnavailable

SEND_ERRORS = (QueueFull, QueueUnavailable, OutcomeUnknown)
# Each attempt lasts for the producer's timeout, so this many outlast most faults, and the run can still end.
KEYED_ATTEMPTS = 8


class Caller(NamedTuple):
    producer: Any
    random: Random
    other_producer: Any = None
    connect: Callable | None = None  # It opens the application's own connection, if the queue is in the database.


class Part(NamedTuple):
    """Writes that share an outcome. A receipt stands for all of them."""

    writes: list[Write]
    outcome: Outcome
    receipt: Any = None
    enlisted: bool = False
    was_unknown: bool = False  # An earlier attempt under the same key raised OutcomeUnknown.


def alone(caller, writes, key=None):
    [write] = writes
    try:
        return [Part(writes, Outcome.ACCEPTED, workload.send_one(caller.producer, write, key))]
    except SEND_ERRORS as error:
        return [Part(writes, _outcome_of(error))]


def buffered(caller, writes, receipts=None):
    """`receipts` grows as the calls return, so that whoever interrupts this knows how many did."""
    receipts = [] if receipts is None else receipts
    try:
        with caller.producer.buffered() as buffer:
            for write in writes:
                receipts.append(workload.send_one(buffer, write))
    except SEND_ERRORS as error:
        return _divided_by(error, writes)
    return [Part(writes[:-1], Outcome.ACCEPTED), Part(writes[-1:], Outcome.ACCEPTED, receipts[-1])]


def in_background(caller, writes, receipts=None):
    """A background write counts as accepted once it is sent, and asking for its token waits for that."""
    receipts, quick, parts = [] if receipts is None else receipts, caller.producer.background(), []
    for write in writes:
        # Writes with different tags are different messages, which then share an entry in Redis.
        receipts.append(workload.send_one(quick.with_tags({"group": write.number // 3}), write))
    for write, receipt in zip(writes, receipts, strict=True):
        parts.append(once_sent(write, receipt))
    return [part._replace(receipt=None) for part in parts[:-1]] + parts[-1:]


def once_sent(write, receipt):
    try:
        assert receipt.token
    except SEND_ERRORS as error:
        return Part([write], _outcome_of(error))
    return Part([write], Outcome.ACCEPTED, receipt)


def in_bulk(caller, writes):
    try:
        return [Part(writes, Outcome.ACCEPTED, workload.send_many(caller.producer, writes))]
    except SEND_ERRORS as error:
        return _divided_by(error, writes)


def at_once(caller, writes):
    """Each write has a thread of its own, or a task if the producer is async. They have no order."""
    start = threading.Barrier(len(writes))

    def send(write):
        start.wait()
        return alone(caller, [write])[0]

    with ThreadPoolExecutor(len(writes)) as threads:
        return list(threads.map(send, writes))


def under_a_key(caller, writes):
    """Repeats a write while its outcome is unknown, and then once more on purpose, through either producer."""
    if writes[0].is_bad:  # A write that fails does not use up its key, so each repeat would rightly fail too.
        return alone(caller, writes)
    key = KEY_MARKER + "{}:{}:{}".format(*writes[0])
    for attempt in range(KEYED_ATTEMPTS):
        [part] = alone(caller, writes, key)
        if part.outcome == Outcome.ACCEPTED:
            # Another producer's repeat may win, and overtake this one's earlier updates, which would look reordered.
            repeaters = [caller.producer] if writes[0].kind == Kind.UPDATE else [caller.producer, caller.other_producer]
            [repeat] = alone(caller._replace(producer=caller.random.choice(repeaters)), writes, key)
            return [(repeat if repeat.outcome == Outcome.ACCEPTED else part)._replace(was_unknown=attempt > 0)]
        if part.outcome == Outcome.REFUSED and attempt == 0:
            return [part]
    return [Part(writes, Outcome.UNKNOWN)]


def _divided_by(error, writes):
    return [Part(writes[: error.accepted], Outcome.ACCEPTED), Part(writes[error.accepted :], _outcome_of(error))]


def _outcome_of(error):
    return Outcome.UNKNOWN if isinstance(error, OutcomeUnknown) else Outcome.REFUSED
