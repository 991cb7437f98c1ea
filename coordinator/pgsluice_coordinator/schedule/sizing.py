"""How many rows go in a batch: the parameter limit, and below it whatever takes about half a second."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pgsluice.wire.message import batch_limit
from pgsluice_writer.decode.body import CALL_WORK

Limit = Literal["width", "time", "growth"]

# Long enough that a commit's fixed cost vanishes, and short enough that nobody notices the locks.
TARGET_SECONDS = 0.5
# Of encoded messages. A worker holds several copies while it decodes and sends them.
MAX_BATCH_BYTES = 4 << 20
# Nothing is known of a new table, whose every row may take seconds. Growth reaches any limit in five batches.
FIRST_ROWS, GROWTH = 32, 8
# How much of the past each new batch leaves. Weighing by rows keeps a small batch from undoing a large one.
MEMORY = 0.5
# A size that the server refused is tried again only after some 700 commits.
CEILING_RISE = 1.001
MAX_KNOWN = 10_000


class Size(NamedTuple):
    rows: int
    limit: Limit


@dataclass
class Cost:
    rows: float
    seconds: float
    """Decayed sums, whose ratio is the time a row takes."""
    fixed_seconds: float
    proven_rows: int
    """The largest batch that has committed."""
    ceiling_rows: float = math.inf
    """Below a size that was too much. It rises a little with each commit."""

    @property
    def row_seconds(self) -> float:
        return max(self.seconds, 1e-9) / self.rows


def size_for(cost: Cost | None, width: int) -> Size:
    sizes = [Size(batch_limit(width), "width")]
    if cost is None:
        return min(*sizes, Size(FIRST_ROWS, "growth"), key=lambda size: size.rows)
    # Where round trips are slow, a longer batch keeps them a small share of the whole.
    seconds = TARGET_SECONDS + 2 * cost.fixed_seconds
    sizes += [
        Size(max(1, int(min(seconds / cost.row_seconds, cost.ceiling_rows))), "time"),
        Size(_grown(cost.proven_rows), "growth"),
    ]
    return min(sizes, key=lambda size: size.rows)


def _grown(proven_rows: int) -> int:
    return max(FIRST_ROWS, proven_rows * GROWTH)


class Costs:
    """What each kind of work has been seen to cost."""

    def __init__(self) -> None:
        self._known: dict[str, Cost] = {}

    def size(self, work: str, width: int) -> Size:
        if work.startswith(CALL_WORK) and work not in self._known:
            return Size(1, "growth")  # A call may run for hours, and its batch's receipts wait for all of it.
        return size_for(self._known.get(work), width)

    def fixed_seconds(self, work: str) -> float:
        return cost.fixed_seconds if (cost := self._known.get(work)) else 0.0

    def learn(self, rows: Mapping[str, int], work_seconds: float, fixed_seconds: float) -> None:
        """A mixed batch's time is shared out as it was expected to be."""
        usual = work_seconds / max(1, sum(rows.values()))
        expected = {
            work: count * (self._known[work].row_seconds if work in self._known else usual)
            for work, count in rows.items()
            if count
        }
        total = sum(expected.values()) or 1.0
        for work, share in expected.items():
            cost = self._known.pop(work, None) or Cost(0, 0, fixed_seconds, 0)
            cost.rows = cost.rows * MEMORY + rows[work]
            cost.seconds = cost.seconds * MEMORY + work_seconds * share / total
            # A busy moment only ever adds to a round trip, so the lowest figure is the truest.
            cost.fixed_seconds = min(fixed_seconds, cost.fixed_seconds * 0.95 + fixed_seconds * 0.05)
            cost.proven_rows = max(cost.proven_rows, rows[work])
            cost.ceiling_rows *= CEILING_RISE
            self._known[work] = cost
        while len(self._known) > MAX_KNOWN:
            del self._known[next(iter(self._known))]

    def shrink(self, rows: Mapping[str, int]) -> None:
        """After a batch that was too much for the server, or that ran too long."""
        for work, count in rows.items():
            smaller = max(1, count // GROWTH)
            self._known[work] = Cost(smaller, TARGET_SECONDS, 0.0, smaller, count / 2)

    def forget(self, rows: Mapping[str, int]) -> None:
        for work in rows:
            self._known.pop(work, None)
