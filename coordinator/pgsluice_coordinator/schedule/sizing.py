"""How many rows go in a batch: the parameter limit, and below it whatever takes about half a second.

A batch costs a fixed part, and a part for each row. The fixed part is mostly round trips, but a statement can have
one too: an update by a column with no index scans its whole table, however few its rows. Batches of about one size
cannot tell the two apart, since a scan's time varies as much as their rows' does. So a slow batch that is not
understood is followed by a *trial*, of an eighth of its rows. If 256 rows took 0.6 s and 32 take 0.5 s, the time is
fixed, and batches grow to spread it thin. If it is long, they run one at a time: several would only repeat the scan.

There is a trial if the first batch is slow, whenever the size has halved since the last trial, and now and then for
as long as a long time is believed to be fixed, since a trial too can be unlucky.

A trial's few rows may also scan less than hundreds do, as when each reads only its own partition. The difference would
pass for the time of the rows. So each time that batches have doubled, the fixed part is worked out again from the
larger ones. The batch after each new figure runs alone, since batches side by side slow each other down.

Nor is one refusal proof that a batch was too large, since an outage or one slow row looks the same. After the first,
batches grow back at once. Each time that they are refused again on the way, they stay small for longer.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pgsluice.wire.message import batch_limit
from pgsluice_coordinator.schedule.ramp import Ramp
from pgsluice_writer.batch import LockUse
from pgsluice_writer.decode.body import CALL_WORK

Limit = Literal["width", "time", "growth", "locks"]

# Long enough that a commit's fixed cost vanishes, and short enough that nobody notices the locks.
TARGET_SECONDS = 0.5
# Of encoded messages. A worker holds several copies while it decodes and sends them.
MAX_BATCH_BYTES = 4 << 20
# Nothing is known of a new table, whose every row may take seconds. Growth reaches any limit in five batches.
FIRST_ROWS, GROWTH = 32, 8
# A batch that is quicker than this is followed by one of the full growth, whatever its time goes on.
SLOW_SECONDS = TARGET_SECONDS / GROWTH
# With a fixed part this long, batches side by side would mostly repeat each other's work.
LONG_FIXED_SECONDS = TARGET_SECONDS / 2
# A trial wastes one scan, so this many other batches come between two.
RETRIAL_COMMITS = 16
# How much of the past each new batch leaves. Weighing by rows keeps a small batch from undoing a large one.
MEMORY = 0.5
# After each refusal in a series, batches stay below that size for so many commits.
CEILING_COMMITS = (1, 4, 16, 64, 256, 1024)
MAX_KNOWN = 10_000
# The shares of the server's supply of locks that one batch, and all of one destination's, may take.
BATCH_LOCK_SHARE, DESTINATION_LOCK_SHARE = 1 / 8, 1 / 4


class Size(NamedTuple):
    rows: int
    limit: Limit
    row_seconds: float
    fixed_seconds: float = 0.0
    """What a row is expected to take, and a statement whatever its rows."""
    full_seconds: float = TARGET_SECONDS
    """A batch is full when its rows are expected to take this long."""


class Guess(NamedTuple):
    """What is assumed of work that has not been timed yet. The more careful guess is the lesser."""

    rows: int
    row_seconds: float


# A statement that runs no function is quick, unless it has to wait for the disk to find its rows.
ANY_WORK, PLAIN_SEARCH, PLAIN_INSERT = (
    Guess(FIRST_ROWS, TARGET_SECONDS / FIRST_ROWS),
    Guess(256, 200e-6),
    Guess(1024, 5e-6),
)


class Timing(NamedTuple):
    rows: int
    seconds: float

    @property
    def is_slow(self) -> bool:
        return self.seconds > SLOW_SECONDS


@dataclass
class Cost:
    rows: float
    seconds: float
    """Decayed sums, whose ratio is the time a row takes."""
    fixed_seconds: float
    proven_rows: int
    """The largest batch that has committed."""
    statement_seconds: float = 0.0
    """The time that its statements take whatever their size."""
    has_new_fixed_part: bool = False
    """No batch has run since `statement_seconds` was worked out, so the true figure may be far longer."""
    on_trial: Timing | None = None
    """A slow batch, until a far smaller one has shown how much of its time was fixed."""
    compared_with: Timing | None = None
    """The larger of the two batches from which `statement_seconds` was last worked out."""
    understood_rows: int = 0
    """The largest batch since the last trial. It is 0 until a quick batch or a trial has shown what a row costs."""
    commits_since_trial: int = 0
    refused_rows: int = 0
    """The size of the last batch that was too much."""
    refusals: int = 0
    """How often that has happened since a batch as large has committed. Those with no commit between count once."""
    commits_since_refusal: int = 0
    lock_share: float = 0.0
    """The share of the server's locks that its last large batch took."""
    rows_by_locks: int | None = None
    ramp: Ramp = field(default_factory=Ramp)

    @property
    def ceiling_rows(self) -> float:
        commits = CEILING_COMMITS[min(self.refusals, len(CEILING_COMMITS)) - 1] if self.refusals else 0
        return self.refused_rows / 2 if self.commits_since_refusal < commits else math.inf

    @property
    def row_seconds(self) -> float:
        return max(self.seconds, 1e-9) / self.rows

    @property
    def full_seconds(self) -> float:
        """For a batch's rows. Where the fixed part is long, a longer batch keeps it a small share of the whole."""
        return TARGET_SECONDS + 2 * self.fixed_seconds + self.statement_seconds

    @property
    def has_long_fixed_part(self) -> bool:
        return self.statement_seconds > LONG_FIXED_SECONDS

    @property
    def rows_in_time(self) -> float:
        return self.full_seconds / self.row_seconds

    @property
    def needs_trial(self) -> bool:
        if self.on_trial:
            return False
        if self.has_long_fixed_part and self.commits_since_trial >= RETRIAL_COMMITS:
            return True
        return not self.understood_rows or self.rows_in_time <= self.understood_rows / 2


def size_for(cost: Cost | None, width: int, guess: Guess) -> Size:
    limits: dict[Limit, int] = {"width": batch_limit(width)}
    if cost is None:
        limits["growth"] = guess.rows
        return Size(*_least(limits), guess.row_seconds, fixed_seconds=TARGET_SECONDS if guess == ANY_WORK else 0.0)
    trial_rows = cost.on_trial.rows // GROWTH if cost.on_trial else math.inf
    by_time = max(1, int(min(cost.rows_in_time, cost.ceiling_rows, trial_rows)))
    grown = max(FIRST_ROWS if cost.refusals else guess.rows, cost.proven_rows * GROWTH)
    is_known = cost.understood_rows and not cost.has_new_fixed_part
    limits |= {"time": by_time, "growth": grown} if is_known else {"growth": min(by_time, grown)}
    if cost.rows_by_locks:
        limits["locks"] = cost.rows_by_locks
    return Size(*_least(limits), cost.row_seconds, cost.statement_seconds, cost.full_seconds)


def _least(limits: Mapping[Limit, int]) -> tuple[int, Limit]:
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit


def fixed_part(large: Timing, small: Timing) -> float:
    """The time that two batches show not to depend on their size. It is 0 if that is little, or the lesser part."""
    small_seconds = min(small.seconds, large.seconds)  # Fewer rows only take longer by chance.
    row_seconds = (large.seconds - small_seconds) / (large.rows - small.rows)
    seconds = small_seconds - small.rows * row_seconds
    return seconds if seconds > max(small_seconds, SLOW_SECONDS) / 2 else 0.0


def _believe(cost: Cost, statement_seconds: float, large: Timing) -> None:
    """What was known of a row's time rested on another fixed part, so it starts again from one batch."""
    cost.statement_seconds, cost.compared_with = statement_seconds, large
    cost.has_new_fixed_part = statement_seconds > 0
    cost.rows, cost.seconds, cost.proven_rows = large.rows, large.seconds - statement_seconds, large.rows


def _refine_fixed_part(cost: Cost, timing: Timing) -> None:
    if cost.statement_seconds and (earlier := cost.compared_with) and timing.rows >= 2 * earlier.rows:
        if (seconds := fixed_part(timing, earlier)) > cost.statement_seconds:
            _believe(cost, seconds, timing)
        cost.compared_with = timing


def _end_trial(cost: Cost, large: Timing, small: Timing) -> None:
    if (seconds := fixed_part(large, small)) or cost.statement_seconds:
        _believe(cost, seconds, large)
    if not cost.statement_seconds:
        _add_time(cost, small)
    cost.on_trial, cost.commits_since_trial, cost.understood_rows = None, 0, small.rows


def _add_time(cost: Cost, timing: Timing) -> None:
    cost.statement_seconds = min(cost.statement_seconds, timing.seconds) if timing.is_slow else 0.0
    cost.rows = cost.rows * MEMORY + timing.rows
    cost.seconds = cost.seconds * MEMORY + timing.seconds - cost.statement_seconds
    cost.commits_since_trial += 1


def _open_trial_if_needed(cost: Cost, timing: Timing) -> None:
    if not timing.is_slow:
        cost.on_trial = None  # There is no long fixed part to find.
    if timing.is_slow and timing.rows > 1 and cost.needs_trial:
        cost.on_trial = timing
    else:
        cost.understood_rows = max(cost.understood_rows, timing.rows)


def _learn(cost: Cost, timing: Timing) -> None:
    cost.has_new_fixed_part = False
    # A batch may be too large to be the trial: it was cut earlier, or is one transaction.
    if cost.on_trial and 2 * timing.rows <= cost.on_trial.rows:
        _end_trial(cost, cost.on_trial, timing)
    else:
        _add_time(cost, timing)
        _refine_fixed_part(cost, timing)
        _open_trial_if_needed(cost, timing)
    cost.proven_rows = max(cost.proven_rows, timing.rows)
    cost.commits_since_refusal += 1
    if timing.rows >= cost.refused_rows:
        cost.refusals = 0


class Costs:
    """What each kind of work has been seen to cost."""

    def __init__(self) -> None:
        self._known: dict[str, Cost] = {}

    def size(self, work: str, width: int, guess: Guess = ANY_WORK) -> Size:
        if work.startswith(CALL_WORK) and work not in self._known:
            return Size(
                1, "growth", TARGET_SECONDS
            )  # A call may run for hours, and its batch's receipts wait for it all.
        return size_for(self._known.get(work), width, guess)

    def most_batches(self, work: str) -> float:
        """How many of its batches are worth running at once, and the server has locks for."""
        if (cost := self._known.get(work)) is None:
            return math.inf
        if cost.has_long_fixed_part:
            return 1
        return max(1, round(DESTINATION_LOCK_SHARE / cost.lock_share)) if cost.lock_share else math.inf

    def ramp(self, work: str) -> Ramp:
        return cost.ramp if (cost := self._known.get(work)) else Ramp()

    def fixed_seconds(self, work: str) -> float:
        return cost.fixed_seconds if (cost := self._known.get(work)) else 0.0

    def patience(self, work: str) -> int:
        """How many times longer than usual a batch may run. If the last was given up, it may hold one slow row."""
        cost = self._known.get(work)
        return 4 if cost and (cost.refusals or cost.has_long_fixed_part) else 1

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
            _learn(cost, Timing(rows[work], work_seconds * share / total))
            # A busy moment only ever adds to a round trip, so the lowest figure is the truest.
            cost.fixed_seconds = min(fixed_seconds, cost.fixed_seconds * 0.95 + fixed_seconds * 0.05)
            self._known[work] = cost
        while len(self._known) > MAX_KNOWN:
            del self._known[next(iter(self._known))]

    def learn_locks(self, rows: Mapping[str, int], locks: LockUse) -> None:
        """Twice the rows never take more than twice the locks, so a size that is scaled from these is safe."""
        for cost, count in [(self._known[work], count) for work, count in rows.items() if work in self._known]:
            cost.lock_share = locks.share
            cost.rows_by_locks = (
                max(FIRST_ROWS, int(count * BATCH_LOCK_SHARE / locks.share)) if locks.grows_with_rows else None
            )

    def shrink(self, rows: Mapping[str, int]) -> None:
        """After a batch that was too much for the server, or that ran too long."""
        for work, count in rows.items():
            smaller, before = max(1, count // GROWTH), self._known.get(work)
            refusals = before.refusals + bool(before.commits_since_refusal) if before else 1
            cost = Cost(smaller, TARGET_SECONDS, 0.0, smaller, refused_rows=count, refusals=refusals)
            cost.on_trial = before.on_trial if before else None  # The refused batch may have been its trial.
            self._known[work] = cost

    def forget(self, rows: Mapping[str, int]) -> None:
        for work in rows:
            self._known.pop(work, None)
