"""The evidence as a table. No I/O."""

from collections.abc import Iterator

from pgsluice_benchmarks.fit.slo import Slo
from pgsluice_benchmarks.fit.verdict import Evidence, Load, Trial, misses
from pgsluice_benchmarks.report import Table, number
from pgsluice_benchmarks.servers import QUEUE_NAMES


def evidence_table(slo: Slo, evidence: Evidence) -> Table:
    heading = ["Queue", "Load", "Asked/s", "Committed/s", "p99", "Queries slower by", "SLO"]
    return [heading, *(row for trial in evidence.trials for row in _rows(slo, trial))]


def crash_notes(evidence: Evidence) -> list[str]:
    return [
        f"{QUEUE_NAMES[trial.queue]}, with the service killed under load: every write was committed once, "
        f"and the longest wait was {number(trial.crash.longest_wait_seconds)} s."
        for trial in evidence.trials
        if trial.crash.longest_wait_seconds is not None
    ]


def _rows(slo: Slo, trial: Trial) -> Iterator[list[str]]:
    queue = QUEUE_NAMES[trial.queue].removesuffix(" queue")
    yield [queue, "stated", *_cells(slo, trial.stated)]
    if trial.peak:
        yield [queue, "headroom", *_cells(slo, trial.peak)]


def _cells(slo: Slo, load: Load) -> list[str]:
    return [
        f"{load.asked_per_second:,.0f}",
        f"{load.committed_per_second:,.0f}",
        f"{number(load.p99_ms)} ms",
        f"{load.query_slowdown_percent:.0f}%",
        "MISSED" if misses(slo, load) else "met",
    ]
