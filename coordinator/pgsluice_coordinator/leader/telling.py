"""Tells the log and the metrics how each batch ended."""

import logging

from pgsluice_coordinator.report import BatchReport, Observer
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

LATENCY_SAMPLES = 32
_LEVELS = {Cause.HELD: logging.ERROR, Cause.CATALOG: logging.INFO, Cause.RESTARTED: logging.INFO}


def tell_commit(flight: Flight, outcome: Outcome, observer: Observer, now: float, queue_now: float) -> None:
    parts = flight.batch.parts
    sample = parts[:: len(parts) // LATENCY_SAMPLES + 1]
    report = BatchReport(
        lane=flight.lane,
        destination=flight.lead.name.destination,
        exists=all(table.exists for table in flight.batch.destinations.values()),
        rows=flight.rows,
        trigger=flight.trigger,
        limit=flight.limit,
        seconds=now - flight.started,
        latencies=[max(0.0, queue_now - part.message.accepted_at) for part in sample],
        outcome=outcome,
    )
    observer.batch(report)
    where = report.destination
    log.debug(
        "%r: %d rows in %.3f s (%s; limited by %s)", where, report.rows, report.seconds, report.trigger, report.limit
    )
    if outcome.failed:
        count, causes = outcome.failed.total(), ", ".join(sorted(outcome.failed))
        log.warning("%r: %d writes failed (SQLSTATE %s): see `pgsluice failed list`", where, count, causes)


def tell_setback(flight: Flight, setback: Setback, observer: Observer) -> None:
    earlier = flight.lead.pace.setback
    observer.retry(setback.cause)
    if setback.cause != Cause.PREDECESSOR and (earlier is None or earlier.reason != setback.reason):
        level = logging.DEBUG if flight.is_narrowed_after(setback) else _LEVELS.get(setback.cause, logging.WARNING)
        log.log(level, "%r waits, and will be tried again: %s", flight.lead.name.destination, setback.reason)
