"""Waiting for a commit, closely enough to time it."""

import time
from collections.abc import Callable

from pgsluice import Producer, WaitTimeout
from pgsluice_benchmarks.errors import BenchError

# The longest drain takes well under a minute. This only ends a run that is stuck.
STUCK_SECONDS = 600
# A receipt's own wait backs off by a tenth of the time spent, which would blur a rate by as much.
PAUSE_SHARE = 0.01
MIN_PAUSE_SECONDS = 0.002


def when(happened: Callable[[], object], watch: Callable[[], None] = lambda: None) -> float:
    """The time at which `happened` was first true. `watch` raises if there is no use in waiting."""
    started_at = time.monotonic()
    while not happened():
        watch()
        waited = time.monotonic() - started_at
        if waited > STUCK_SECONDS:
            raise BenchError(f"the run did not finish within {STUCK_SECONDS} s: lower --scale")
        time.sleep(max(MIN_PAUSE_SECONDS, waited * PAUSE_SHARE))
    return time.monotonic()


def is_settled(wait: Callable[[float], object]) -> bool:
    try:
        wait(0)
    except WaitTimeout:
        return False
    return True


def when_flushed(db: Producer, watch: Callable[[], None] = lambda: None) -> float:
    return when(lambda: is_settled(lambda timeout: db.flush(timeout, check=False)), watch)
