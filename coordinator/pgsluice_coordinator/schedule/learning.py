"""What the scheduler learns when a batch ends: how far its streams have got, and how its channels now stand."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.channel import Channel, Stream
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.sizing import Costs
from pgsluice_writer.batch import Batch, Outcome, Part
from pgsluice_writer.errors import Cause, Setback


def land(flight: Flight, settled: Batch, backlog: Backlog, now: float) -> Iterator[Stream]:
    """Take what was settled off its streams, and give them the rest back. Yields those whose count was found wrong."""
    backlog.weight_in_flight -= flight.weight
    for lead in flight.leads:
        lead.pace.note_landing()
    for stream, parts in flight.by_stream.items():
        done = settled.by_stream.get(stream.name, ())
        stream.flying.remove((parts[0].message.position, flight.lead.name.kind))
        if not done or done[-1] is not parts[-1]:
            stream.give_back(parts[len(done) - 1 if done and _is_cut_short(done[-1]) else len(done)].message.position)
        if done:
            _release(stream, done, backlog, now)
        if stream.depth < 0 or stream.bytes < 0:
            stream.depth = stream.bytes = 0
            yield stream


def doom_followers(failed: Flight, flights: Sequence[Flight]) -> None:
    """Their writes count as queued again from now on, so that nothing which must follow those is cut."""
    for flight in flights:
        if any(other is failed or other.is_doomed for other in flight.after):
            flight.is_doomed = True
            for stream, parts in flight.by_stream.items():
                stream.give_back(parts[0].message.position)


def learn_from_commit(flight: Flight, outcome: Outcome, costs: Costs, now: float) -> None:
    disturbing = outcome.kept_apart.union(channel for channel, _ in outcome.failed)
    for channel in flight.channels:
        channel.standing.note_commit(now)
        if outcome.met:
            channel.standing.note_locks(outcome.met, now)
        if channel.name.channel in disturbing:
            channel.standing.note_disturbance(now, is_to_blame=True)
    rows = flight.rows_by_work if outcome.setback is None else _rows_by_work(outcome.batch)
    if rows.total():
        contents = outcome.batch.contents if outcome.scanning else ()
        scanning = {content.work for content in contents if not outcome.scanning.isdisjoint(content.shapes)}
        costs.learn(rows, outcome.work_seconds, scanning)
    if outcome.locks:
        costs.learn_locks(rows, outcome.locks)


def learn_from_setback(flight: Flight, setback: Setback, costs: Costs, now: float) -> list[Channel]:
    """Returns the channels that now wait."""
    at_fault = [channel for channel in flight.channels if setback.table in channel.name.names]
    if setback.cause == Cause.PREDECESSOR:
        return []
    if flight.is_shared:
        for channel in at_fault or flight.leads:
            channel.standing.note_disturbance(now, is_to_blame=bool(at_fault))
        return []
    if setback.may_be_size:
        costs.shrink(flight.rows_by_work)
    elif setback.cause == Cause.CATALOG:
        costs.forget(flight.rows_by_work)
    for channel in (waiting := at_fault or [flight.lead]):
        channel.standing.note_setback(setback, now)
    return waiting


def _release(stream: Stream, parts: Sequence[Part], backlog: Backlog, now: float) -> None:
    rows, size = _rows(parts), sum([part.message.size for part in parts if not _is_cut_short(part)])
    stream.channel.settled.count(rows, now)
    stream.depth, stream.bytes = stream.depth - rows, stream.bytes - size
    stream.oldest_accepted_at = parts[-1].message.accepted_at
    if stream.window or stream.flying or stream.window.has_unread or stream.stale:
        stream.window.forget_past_producers()
    else:
        backlog.remove(stream)


def _is_cut_short(part: Part) -> bool:
    return part.stop < part.message.rows


def _rows(parts: Sequence[Part]) -> int:
    return sum([part.stop - part.start for part in parts])


def _rows_by_work(batch: Batch) -> Counter[str]:
    rows = Counter[str]()
    for part in batch.parts:
        rows[part.message.content.work] += part.rows
    return rows
