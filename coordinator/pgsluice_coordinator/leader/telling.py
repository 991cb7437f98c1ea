"""Tells the log and the metrics how each batch ended, and what the scheduler made of that."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from pgsluice.wire.names import Lane, StreamName
from pgsluice_coordinator.report import BatchReport, DestinationReport, Observer
from pgsluice_coordinator.schedule.channel import Stream
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.api.messages import Aside, Entry, options_of
from pgsluice_writer.api.tables import keys_of
from pgsluice_writer.batch import Outcome, Recorded
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

LATENCY_SAMPLES = 32
MAX_FAILURE_LINES = 10
LONG_ASIDE_SECONDS = 5
_channel_named = lru_cache(maxsize=16_384)(StreamName.parse)
_LEVELS = {Cause.HELD: logging.ERROR, Cause.CATALOG: logging.INFO, Cause.RESTARTED: logging.INFO}


def tell_commit(flight: Flight, outcome: Outcome, observer: Observer, now: float, queue_now: float) -> None:
    _tell_batch(flight.lane, flight.occasion, flight.limit, outcome, observer, now - flight.started, queue_now)


def tell_errand(
    entries: Sequence[Entry], outcome: Outcome, observer: Observer, seconds: float, queue_now: float
) -> None:
    if outcome.batch.parts:
        lane = _channel_named(outcome.batch.parts[0].message.channel).lane
        _tell_batch(lane, "aside", "depth", outcome, observer, seconds, queue_now)
    if setback := outcome.setback:
        _tell_setback(_channel_named(entries[0].write.message.channel), setback, entries[0].setback, observer)


def _tell_batch(
    lane: Lane, occasion: str, limit: str, outcome: Outcome, observer: Observer, seconds: float, queue_now: float
) -> None:
    parts, destinations = outcome.batch.parts, _by_destination(outcome)
    aside = {each.number for each in outcome.set_aside}
    sample = [part for part in parts[:: len(parts) // LATENCY_SAMPLES + 1] if part.number_of_message not in aside]
    latencies = [max(0.0, queue_now - part.message.accepted_at) for part in sample]
    rows = sum(each.rows for each in destinations)
    report = BatchReport(lane, destinations, rows, occasion, limit, seconds, latencies, outcome)
    observer.batch(report)
    where = "; ".join(each.destination for each in report.destinations)
    log.debug(
        "%r: %d rows in %.3f s (%s; limited by %s)", where, report.rows, report.seconds, report.occasion, report.limit
    )
    _tell_failures(outcome.failures)


def _tell_failures(failures: Sequence[Recorded]) -> None:
    """The first few get a line each. In a flood, the rest of each kind share the line of the first of them."""
    kinds: dict[Hashable, list[Recorded]] = {}
    for at, each in enumerate(failures):
        kinds.setdefault(at if at < MAX_FAILURE_LINES else (each.message.channel, each.sqlstate), []).append(each)
    for first, *others in kinds.values():
        where, options = _channel_named(first.message.channel).destination, options_of(first.message)
        fields = {"destination": where, "sqlstate": first.sqlstate, "writes": 1 + len(others), "failed_id": first.id}
        log.warning(
            "%r: a write failed (SQLSTATE %s)%s: id %d, application %r, tags %r: see `pgsluice failed show %d`",
            *(where, first.sqlstate, f", and {len(others)} more like it" if others else ""),
            *(first.id, options.application, dict(options.tags), first.id),
            extra=fields | {"application": options.application, "tags": dict(options.tags)},
        )


def _by_destination(outcome: Outcome) -> list[DestinationReport]:
    rows, failed, unmatched = Counter[StreamName](), Counter[str](), outcome.unmatched.copy()
    for write in outcome.set_aside:
        rows[_channel_named(write.message.channel)] -= write.message.rows
    for parts in outcome.batch.by_stream.values() or ([part] for part in outcome.batch.parts):
        rows[_channel_named(parts[0].message.channel)] += sum([part.stop - part.start for part in parts])
    for (channel, _), count in outcome.failed.items():
        failed[channel] += count
    return [
        DestinationReport(
            name.destination,
            exists=all(outcome.batch.destinations[key].exists for key in keys_of(name)[: len(name.names)]),
            rows=rows[name],
            failed=failed[name.channel],
            deduplicated=outcome.deduplicated[name.channel],
            # A table's misses go to its own destination, if the batch has that, and otherwise to a transaction's.
            unmatched=sum(unmatched.pop(table, 0) for table in name.names),
        )
        for name in sorted(rows, key=lambda each: len(each.names))
    ]


def tell_setback(flight: Flight, setback: Setback, observer: Observer) -> None:
    _tell_setback(flight.lead.name, setback, flight.lead.standing.setback, observer, is_minor=flight.is_shared)


def tell_long_waits(aside: Aside, since: float, now: float) -> None:
    """Once for each channel in which a write has, after `since`, been aside for so long."""
    due = (each for each in aside if since < each.since + LONG_ASIDE_SECONDS <= now)
    for channel in {each.write.message.channel for each in due}:
        where, count = _channel_named(channel).destination, aside.by_channel[channel]
        text = "%r: %d writes are aside, one for %d s so far: `pgsluice status` says who has its row locked"
        log.warning(text, where, count, LONG_ASIDE_SECONDS, extra={"destination": where, "writes": count})


def _tell_setback(
    channel: StreamName, setback: Setback, earlier: Setback | None, observer: Observer, is_minor: bool = False
) -> None:
    observer.retry(setback.cause)
    if setback.cause != Cause.PREDECESSOR and (earlier is None or earlier.reason != setback.reason):
        level, where = logging.DEBUG if is_minor else _LEVELS.get(setback.cause, logging.WARNING), channel.destination
        fields = {"destination": where, "sqlstate": setback.sqlstate, "cause": setback.cause}
        log.log(level, "%r waits, and will be tried again: %s", where, setback.reason, extra=fields)


@contextmanager
def telling_steps(flight: Flight, scheduler: Scheduler) -> Iterator[None]:
    """Logs each change of state, and each large change of size, that the end of a flight brings."""
    lead, guess = flight.lead, flight.lead.first_guess
    states = {channel: channel.standing.state for channel in flight.channels}
    before = scheduler.costs.size(lead.work, lead.width, guess)
    yield
    after = scheduler.costs.size(lead.work, lead.width, guess)
    if flight.occasion == "full" and not before.rows / 2 < after.rows < 2 * before.rows:
        log.info("%r: batches of %d to %d rows: limited by %s", lead.name.destination, before.rows, *after[:2])
    for channel, state in states.items():
        if (standing := channel.standing).state != state:
            log.debug("%r: %s to %s: %s", channel.name.destination, state, standing.state, standing.moved_by)


def tell_miscounted(streams: Iterable[Stream]) -> None:
    for stream in streams:
        log.warning("%r held more than the queue had counted: something else adds to it", stream.name)
