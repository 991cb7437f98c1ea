"""Repeats a run during which a virtual machine's host kept the processors for itself.

Such pauses last milliseconds. In a run with a percent of them, a p99 measures only the host, and can be tenfold.
"""

import time
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from pgsluice_benchmarks.bench import Bench

T = TypeVar("T")

# Linux counts the stolen time in hundredths of a second.
MAX_STOLEN_SHARE, TICK_SECONDS = 0.003, 0.01
MAX_TRIES = 4


def until_undisturbed(bench: Bench, run: Callable[[], T]) -> list[T]:
    """The result of each run. The least disturbed comes first, whatever its figures."""
    results: list[tuple[float, T]] = []
    for _ in range(bench.scaled(MAX_TRIES, at_least=1)):
        started_at, stolen_before = time.monotonic(), _stolen_seconds()
        result = run()
        share = (_stolen_seconds() - stolen_before) / (time.monotonic() - started_at)
        results.append((share, result))
        if share <= MAX_STOLEN_SHARE:
            break
    return [result for _, result in sorted(results, key=itemgetter(0))]


def _stolen_seconds() -> float:
    counters = Path("/proc/stat")
    return int(counters.read_text().split()[8]) * TICK_SECONDS if counters.exists() else 0.0
