"""Turns a flight into a worker's task, and its result into what the queue, the log and metrics are told."""

import logging

from pgsluice_coordinator.leader.commit_order import Turn
from pgsluice_coordinator.leader.workers import Task
from pgsluice_coordinator.queues import Settled
from pgsluice_coordinator.report import BatchReport
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.shared import Shared
from pgsluice_writer.batch import Outcome
from pgsluice_writer.commit.transaction import Job
from pgsluice_writer.decode.runs import Tables
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

# A locked table must not pin workers. A call that is restarted loses more, so it waits longer.
LOCK_SECONDS, CALL_LOCK_SECONDS = 1.0, 30.0
# Many times what a batch should take: its table has become far slower than it was.
PATIENCE_SECONDS = 5.0
LATENCY_SAMPLES = 32
_LEVELS = {Cause.HELD: logging.ERROR, Cause.CATALOG: logging.INFO, Cause.RESTARTED: logging.INFO}


def task_for(flight: Flight, tables: Tables, shared: Shared, incarnation: str) -> Task:
    batch = flight.batch
    names = () if flight.is_call else {name for channel in flight.channels for name in channel.name.names}
    divisible = len(batch.parts) > 1 or (flight.rows > 1 and not batch.parts[0].entry.whole)
    job = Job(
        batch.parts,
        {name: tables[name] for name in names},
        shared.installation.ledger,
        f"{shared.tag_prefix}{flight.number}",
        CALL_LOCK_SECONDS if flight.is_call else LOCK_SECONDS,
        PATIENCE_SECONDS + 20 * shared.costs.fixed_seconds(batch.lead.work) if divisible else None,
        incarnation,
    )
    after, beside = ([shared.tasks[other.number].turn for other in each] for each in (flight.after, flight.beside))
    return Task(flight, job, Turn(after, beside))


def settled(task: Task, outcome: Outcome) -> Settled:
    """Verdicts from before a crash go with the first acknowledgement that could pass their writes."""
    flight, verdicts = task.flight, list(outcome.verdicts)
    for stream in flight.batch.by_stream:
        verdicts += stream.verdicts
        stream.verdicts = []
    return Settled(task.job.tag, {stream.name: parts for stream, parts in flight.batch.by_stream.items()}, verdicts)


def tell_commit(task: Task, outcome: Outcome, shared: Shared, now: float, queue_now: float) -> None:
    flight, parts = task.flight, task.job.parts
    report = BatchReport(
        lane=flight.lane,
        destination=flight.batch.lead.name.destination,
        exists=all(table.exists for table in task.job.tables.values()) and not (flight.is_call and outcome.failed),
        rows=flight.rows,
        trigger=flight.trigger,
        limit=flight.batch.limit,
        seconds=now - flight.started,
        latencies=[max(0.0, queue_now - p.entry.accepted_at) for p in parts[:: len(parts) // LATENCY_SAMPLES + 1]],
        outcome=outcome,
    )
    shared.observer.batch(report)
    where = report.destination
    log.debug(
        "%r: %d rows in %.3f s (%s; limited by %s)", where, report.rows, report.seconds, report.trigger, report.limit
    )
    if outcome.failed:
        count, causes = outcome.failed.total(), ", ".join(sorted(outcome.failed))
        log.warning("%r: %d writes failed (SQLSTATE %s): see `pgsluice failed list`", where, count, causes)


def tell_setback(flight: Flight, setback: Setback, shared: Shared) -> None:
    lead, earlier = flight.batch.lead, flight.batch.lead.pace.setback
    shared.observer.retry(setback.cause)
    if setback.cause != Cause.PREDECESSOR and (earlier is None or earlier.reason != setback.reason):
        level = _LEVELS.get(setback.cause, logging.WARNING)
        log.log(level, "%r waits, and will be tried again: %s", lead.name.destination, setback.reason)
