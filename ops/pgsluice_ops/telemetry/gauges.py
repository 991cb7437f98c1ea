"""Metrics of how things stand.

The backlog is read from the servers at each scrape, as `status` reads it. The service's own view is empty
during a database outage, which is when the backlog grows.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import anyio
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pgsluice.wire.names import LANES
from pgsluice_coordinator.service import Service
from pgsluice_ops.status.look import look
from pgsluice_ops.status.model import QueueStatus, Status
from pgsluice_ops.target import Target
from pgsluice_ops.telemetry.labels import OTHER, BoundedLabel

# A look is reused for this many times as long as it took, so that scrapes cannot keep the servers busy.
REUSE_FACTOR = 10
# A destination that is held from the start has had no batch to show that it exists.
MAX_HELD_DESTINATIONS = 50
# A tenth of these may be admitted at one scrape, so that one bad deploy does not use them all up.
MAX_FAILED_DESTINATIONS = 200


class Gauges(Collector):
    def __init__(self, target: Target, service: Service, destinations: BoundedLabel) -> None:
        self._target, self._service, self._destinations = target, service, destinations
        self._held, self._failed = BoundedLabel(MAX_HELD_DESTINATIONS), BoundedLabel(MAX_FAILED_DESTINATIONS)
        self._lock, self._fresh_until = threading.Lock(), 0.0
        self._status: Status | None = None
        self._last_read: Status | None = None
        """The last look that reached the database. An alert on losses or failures must not end for want of a look."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Runs in a thread of the HTTP server."""
        yield from self._of_process()
        with self._lock:
            status = self._look()
            # A standby knows few destinations by name, and would repeat the leader's backlog as "(other)".
            speaks = status.room and (self._service.report.leader or not status.running)
            backlog = list(self._of_backlog(status)) if speaks else []
            is_read = status.failed is not None and status.losses is not None
            self._last_read = records = status if is_read else self._last_read or status
            failed = list(self._of_failed(records))
        yield _single("database_readable", "0 if the figures from the database are the last that were read.", is_read)
        yield from _of_installation(status, records)
        yield from failed
        yield from backlog

    def _look(self) -> Status:
        if self._status is None or time.monotonic() >= self._fresh_until:
            started = time.monotonic()
            self._status = anyio.run(look, self._target)
            self._fresh_until = started + (time.monotonic() - started) * REUSE_FACTOR
        return self._status

    def _of_process(self) -> Iterator[GaugeMetricFamily]:
        report = self._service.report
        yield _single("leader", "1 if this process leads.", report.leader)
        yield _single("ready", "1 if this process can reach what it needs.", self._service.trouble is None)
        for name, field, meaning in [
            ("workers_running", "workers", "Workers with a connection."),
            ("workers_wanted", "wanted", "Workers that the lane should have."),
            ("workers_busy", "busy", "Workers with a batch."),
        ]:
            values = {(lane,): getattr(report.lanes.get(lane), field, 0) for lane in LANES}
            yield _labelled(name, meaning, ["lane"], values)

    def _of_backlog(self, status: Status) -> Iterator[GaugeMetricFamily]:
        groups = defaultdict[tuple[str, ...], list[QueueStatus]](list, {(lane, OTHER): [] for lane in LANES})
        for queue in status.queues + status.keeping_up:
            groups[queue.lane, self._label(queue)].append(queue)
        place = ["lane", "destination"]
        depths = {key: sum(queue.depth for queue in group) for key, group in groups.items()}
        ages = {key: max((queue.oldest_seconds for queue in group), default=0) for key, group in groups.items()}
        held = {key: any(queue.held and not queue.is_planned for queue in group) for key, group in groups.items()}
        paused = {key: any(queue.is_planned for queue in group) for key, group in groups.items()}
        yield _labelled("queue_depth_rows", "Rows accepted, and not yet committed or failed.", place, depths)
        yield _labelled("queue_oldest_age_seconds", "The age of the oldest of those.", place, ages)
        aside = {key: sum(queue.aside for queue in group) for key, group in groups.items()}
        waits = {key: max((queue.aside_seconds for queue in group), default=0) for key, group in groups.items()}
        yield _labelled("aside_rows", "Those of them that are aside, waiting for a locked row.", place, aside)
        yield _labelled("aside_oldest_age_seconds", "The longest that one has been aside.", place, waits)
        yield _labelled("queue_held", "1 if something other than a pause holds the backlog.", place, held)
        yield _labelled("queue_paused", "1 if a pause holds the backlog, even another destination's.", place, paused)

    def _of_failed(self, status: Status) -> Iterator[GaugeMetricFamily]:
        """The destinations with the most keep their names. A misspelled one is just what an operator needs to see."""
        if status.failed_by_destination is not None:
            counts = Counter({(OTHER,): 0})
            for rank, (destination, count) in enumerate(status.failed_by_destination.items()):
                counts[
                    (self._failed.admit if rank < MAX_FAILED_DESTINATIONS // 10 else self._failed.get)(destination),
                ] += count
            yield _labelled("failed_writes_by_destination", "Writes in the failed table.", ["destination"], counts)

    def _label(self, queue: QueueStatus) -> str:
        label = self._destinations.get(queue.destination)
        if label == OTHER:
            return (self._held.admit if queue.held else self._held.get)(queue.destination)
        return label


def _of_installation(status: Status, records: Status) -> Iterator[GaugeMetricFamily]:
    """What could never be read is left out, rather than shown as zero."""
    if room := status.room:
        yield _single("queue_used_bytes", "The bytes that queued writes take.", room.used_bytes)
        yield _single("queue_limit_bytes", "The bytes that they may take.", room.limit_bytes)
    if records.losses is not None:
        yield _single(
            "queue_losses", "Losses, of the queue or the database, not yet acknowledged.", len(records.losses)
        )
    if records.failed is not None:
        yield _single("failed_writes", "Writes in the failed table.", records.failed)
    limits = {(name,): lane.max for name, lane in status.lanes.items() if lane.max is not None}
    yield _labelled("workers_max", "The lane's upper bound.", ["lane"], limits)


def _single(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"pgsluice_{name}", meaning, value)


def _labelled(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"pgsluice_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
