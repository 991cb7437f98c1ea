"""Metrics of what this process has done."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from pgsluice.wire.names import LANES, Lane
from pgsluice_coordinator.report import BatchReport, Observer
from pgsluice_ops.telemetry.labels import OTHER, BoundedLabel
from pgsluice_writer.errors import Cause

# With two lanes and seven series each, a few thousand series at worst.
MAX_DESTINATIONS = 200
# A function can raise any code that it likes.
MAX_SQLSTATES = 50
ROW_BUCKETS = (1, 4, 16, 64, 256, 1024, 4096, 16_384, 65_535)
BATCH_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
LATENCY_SECONDS_BUCKETS = (*BATCH_SECONDS_BUCKETS, 60, 300, 1800)


class Counters(Observer):
    def __init__(self, registry: CollectorRegistry) -> None:
        self.destinations, self._sqlstates = BoundedLabel(MAX_DESTINATIONS), BoundedLabel(MAX_SQLSTATES)
        common: dict[str, Any] = {"namespace": "pgsluice", "registry": registry}
        place = ["lane", "destination"]
        self._committed = Counter("rows_committed", "Rows committed.", place, **common)
        self._failed = Counter("rows_failed", "Rows moved to the failed table.", place, **common)
        self._deduplicated = Counter("rows_deduplicated", "Rows skipped for a used idempotency key.", place, **common)
        self._unmatched = Counter("rows_unmatched", "Updates and deletes that matched no row.", place, **common)
        self._failures = Counter("failures", "Failed rows, by SQLSTATE.", ["sqlstate"], **common)
        self._retries = Counter("retries", "Attempts that will be repeated, by cause.", ["cause"], **common)
        self._resizes = Counter("pool_resizes", "Changes of a lane's wanted workers.", ["lane"], **common)
        self._rows = Histogram("batch_rows", "Rows in a batch.", ["lane"], buckets=ROW_BUCKETS, **common)
        self._seconds = Histogram(
            "batch_duration_seconds",
            "From dispatch to commit.",
            ["lane"],
            buckets=BATCH_SECONDS_BUCKETS,
            **common,
        )
        self._latency = Histogram(
            "commit_latency_seconds",
            "From acceptance to commit, for a sample of each batch's messages.",
            ["lane"],
            buckets=LATENCY_SECONDS_BUCKETS,
            **common,
        )
        self._start_at_zero()

    def batch(self, report: BatchReport) -> None:
        lane = report.lane
        for each in report.destinations:
            label = (self.destinations.admit if each.exists else self.destinations.get)(each.destination)
            self._committed.labels(lane, label).inc(each.rows - each.failed - each.deduplicated)
            self._failed.labels(lane, label).inc(each.failed)
            self._deduplicated.labels(lane, label).inc(each.deduplicated)
            self._unmatched.labels(lane, label).inc(each.unmatched)
        for (_, sqlstate), rows in report.outcome.failed.items():
            self._failures.labels(self._sqlstates.admit(sqlstate)).inc(rows)
        self._rows.labels(lane).observe(report.rows)
        self._seconds.labels(lane).observe(report.seconds)
        latency = self._latency.labels(lane)
        for seconds in report.latencies:
            latency.observe(seconds)

    def retry(self, cause: Cause) -> None:
        self._retries.labels(cause.value).inc()

    def resize(self, lane: Lane, workers: int, reason: str) -> None:
        self._resizes.labels(lane).inc()

    def _start_at_zero(self) -> None:
        # Prometheus's rate() misses what a series counted before it was first scraped.
        for lane in LANES:
            for counter in (self._committed, self._failed, self._deduplicated, self._unmatched):
                counter.labels(lane, OTHER)
            for metric in (self._resizes, self._rows, self._seconds, self._latency):
                metric.labels(lane)
        for cause in Cause:
            self._retries.labels(cause.value)
        self._failures.labels(OTHER)
