"""How many rows go in a batch: it grows until it takes about half a second, within the limits of width and locks.

The time of a row is learned for each kind of work. That would mislead where a statement scans a large table, since
a scan takes as long for one row as for thousands. The planner says which statements do, and their batches go whole.

One refusal is no proof that a batch was too large, since an outage looks the same. So after the first, batches grow
back at once. Each time that they are refused again on the way, they stay small for four times as long.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pgsluice.wire.message import batch_limit
from pgsluice_writer.api.messages import CALL_WORK
from pgsluice_writer.batch import LockUse

Limit = Literal["width", "time", "growth", "locks"]

# Long enough that a commit's fixed cost vanishes, and short enough that nobody notices the locks.
TARGET_SECONDS = 0.5
# Of encoded messages. A worker holds several copies while it decodes and sends them.
MAX_BATCH_BYTES = 4 << 20
# This reaches any limit in five batches.
GROWTH = 8
# How much of the past each new batch leaves. Weighing by rows keeps a small batch from undoing a large one.
MEMORY = 0.5
# The share of the server's supply of locks that one batch may take. Two such batches may run at once.
LOCK_SHARE = 1 / 8
# Producers choose the shapes and the names, so the number that is remembered needs a bound.
MAX_REMEMBERED = 100_000


class Size(NamedTuple):
    rows: int
    limit: Limit
    row_seconds: float
    """What a row is expected to take."""


class Guess(NamedTuple):
    """What is assumed of work that has not been timed yet. The more careful guess is the lesser."""

    rows: int
    row_seconds: float


# A row may take seconds, unless its statement runs no function and finds it by a unique key.
ANY_WORK, PLAIN_WORK = Guess(32, TARGET_SECONDS / 32), Guess(1024, 20e-6)


@dataclass
class Cost:
    rows: float
    seconds: float
    """Decayed sums, whose ratio is the time a row takes."""
    proven_rows: int = 0
    """The largest batch that has committed."""
    scans: bool = False
    refused_rows: int = 0
    """The size of the last batch that was too much."""
    refusals: int = 0
    """How often that has happened since a batch as large has committed. Those with no commit between count once."""
    commits_since_refusal: int = 0
    lock_share: float = 0.0
    """The share of the server's locks that its last large batch took."""
    rows_by_locks: float = math.inf

    @property
    def row_seconds(self) -> float:
        return max(self.seconds, 1e-9) / self.rows

    @property
    def rows_below_refusal(self) -> float:
        stays_small = self.refusals and self.commits_since_refusal < 4 ** min(self.refusals - 1, 5)
        return self.refused_rows / 2 if stays_small else math.inf


def size_for(cost: Cost | None, width: int, guess: Guess) -> Size:
    limits: dict[Limit, float] = {"width": batch_limit(width)}
    if cost is None:
        limits["growth"], row_seconds = guess
    elif cost.scans:
        limits |= {"time": cost.rows_below_refusal, "locks": cost.rows_by_locks}
        row_seconds = TARGET_SECONDS / limits["width"]
    else:
        row_seconds = cost.row_seconds
        limits["time"] = min(TARGET_SECONDS / row_seconds, cost.rows_below_refusal)
        limits |= {"growth": max(guess.rows, GROWTH * cost.proven_rows), "locks": cost.rows_by_locks}
    limit = min(limits, key=limits.__getitem__)
    return Size(max(1, int(limits[limit])), limit, row_seconds)


class Costs:
    """What each kind of work has been seen to cost."""

    def __init__(self) -> None:
        self._known: dict[str, Cost] = {}

    def size(self, work: str, width: int, guess: Guess = ANY_WORK) -> Size:
        if work.startswith(CALL_WORK) and work not in self._known:
            return Size(1, "growth", TARGET_SECONDS)  # A call may run for hours, and its batch's receipts wait for it.
        return size_for(self._known.get(work), width, guess)

    def is_known(self, work: str) -> bool:
        return work in self._known

    def scans(self, work: str) -> bool:
        return work in self._known and self._known[work].scans

    def most_batches(self, work: str) -> float:
        """How many of its batches are worth running at once, and the server has locks for."""
        if self.scans(work):
            return 1  # Several would only repeat the scan.
        share = self._known[work].lock_share if work in self._known else 0.0
        return max(1, round(2 * LOCK_SHARE / share)) if share else math.inf

    def learn(self, rows: Mapping[str, int], seconds: float, scanning: Collection[str] = ()) -> None:
        """Each row of a mixed batch gets an equal share of its time, unless a scan accounts for that."""
        row_seconds = 0.0 if scanning else seconds / sum(rows.values())
        for work in filter(rows.get, rows):
            cost = self._known[work] = self._known.pop(work, Cost(0, 0))
            cost.rows = cost.rows * MEMORY + rows[work]
            cost.seconds = cost.seconds * MEMORY + rows[work] * row_seconds
            cost.proven_rows, cost.scans = max(cost.proven_rows, rows[work]), work in scanning
            cost.commits_since_refusal += 1
            if rows[work] >= cost.refused_rows:
                cost.refusals = 0
        while len(self._known) > MAX_REMEMBERED:
            del self._known[next(iter(self._known))]

    def learn_locks(self, rows: Mapping[str, int], locks: LockUse) -> None:
        """Twice the rows never take more than twice the locks, so a size that is scaled from these is safe."""
        for cost, count in [(self._known[work], count) for work, count in rows.items() if work in self._known]:
            by_locks = max(ANY_WORK.rows, count * LOCK_SHARE / locks.share)
            cost.lock_share, cost.rows_by_locks = locks.share, by_locks if locks.grows_with_rows else math.inf

    def shrink(self, rows: Mapping[str, int]) -> None:
        """After a batch that was too much for the server."""
        for work, count in rows.items():
            smaller, before = max(1, count // GROWTH), self._known.get(work)
            refusals = before.refusals + bool(before.commits_since_refusal) if before else 1
            self._known[work] = Cost(smaller, TARGET_SECONDS, smaller, refused_rows=count, refusals=refusals)

    def forget(self, rows: Mapping[str, int]) -> None:
        for work in rows:
            self._known.pop(work, None)
