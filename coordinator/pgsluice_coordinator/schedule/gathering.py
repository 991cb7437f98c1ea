"""When a lane's partial batches go. They wait for each other, so that many destinations can share one commit.

A commit costs the database as much as dozens of rows do. So writes that keep arriving are gathered for up to
150 ms, or until there are enough to make each destination's statement worth its cost. Three rules keep that from
slowing callers who wait for each write before sending the next.

1. The first write after a silence goes at once.
2. A gathering ends when writes stop arriving, since their senders may all be waiting.
3. After a gathering that was in vain, the next few go at once. `passes` says when that is.

A gathering is *steady* if it runs its full time with writes still arriving. The next one then starts as it ends, with
no look at the queue to find its first write. On the PostgreSQL queue that leaves one look for each commit.
"""

import math
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

from pgsluice_coordinator.schedule.passes import Passes

Member = TypeVar("Member", bound=Hashable)
Release = Literal["quiet", "age"]

# The longest leaves room for the commit itself within 200 ms.
MIN_SECONDS, MAX_SECONDS = 0.02, 0.15
# Writes have stopped if none has come for this long, and for so many times their usual gap, which chance seldom gives.
LULL_SECONDS, LULL_GAPS = 0.03, 8
# The share of the usual gap that each new one replaces.
GAP_WEIGHT = 0.1
# A quick stream is cheap for each row already, so it goes with fewer if it has them early in the gathering.
ENOUGH_ROWS_EACH, ENOUGH_EARLY_ROWS_EACH, EARLY_SECONDS = 100, 40, 0.05
# A look at the queue for each write would take a fifth of a core. Looks this far apart still show a lull. After a
# steady gathering the next is likely to be steady too, and looking that often would double the service's CPU.
LOOK_SECONDS, STEADY_LOOK_SECONDS = 0.01, 0.05
# The queue is looked at this long before a gathering ends, so that its batch has the latest writes too.
LAST_LOOK_SECONDS = 0.004
# Fewer than this may come from one caller, who waits for each write and then works for a while.
MIN_STEADY_ROWS = 4


class Gathering(Generic[Member]):
    def __init__(self) -> None:
        self._members: set[Member] = set()
        self._rows = 0
        self._started_at = self._arrived_at = -math.inf
        self._follows_silence, self._usual_gap = False, 0.0
        self._passes = Passes()
        self._has_grown = False
        """Writes have joined those that were found first."""
        self.follows_steady = False
        """The last gathering was steady, so this one has started, even if it has no member yet."""
        self.is_beside_backlog = False
        """Full batches are running. They delay this one anyway, and beside them its commits cost next to nothing."""

    @property
    def due_at(self) -> float:
        if not self._members:
            return self._started_at + MAX_SECONDS if self.follows_steady else math.inf
        if self._goes_at_once:
            return self._started_at
        rows_each = ENOUGH_EARLY_ROWS_EACH if self._arrived_at - self._started_at < EARLY_SECONDS else ENOUGH_ROWS_EACH
        has_enough = self.is_beside_backlog or self._rows >= rows_each * len(self._members)
        return min(
            self._started_at + (MIN_SECONDS if has_enough else MAX_SECONDS), self._arrived_at + self._lull_seconds
        )

    @property
    def is_awaited(self) -> bool:
        """Callers seem to be waiting for their writes, so gatherings are skipped."""
        return self._passes.left > 0

    @property
    def look_seconds(self) -> float:
        """How often to look at a queue that costs the database nothing."""
        if self.is_awaited:
            return 0.0
        return STEADY_LOOK_SECONDS if self.follows_steady else LOOK_SECONDS

    def next_look_at(self, now: float) -> float:
        """When the queue must next be looked at for it. This is infinite while there is no gathering."""
        last_look_at = self.due_at - LAST_LOOK_SECONDS
        return last_look_at + MAX_SECONDS if now >= last_look_at and self._is_steady else last_look_at

    def add(self, member: Member, rows: int, first_at: float, last_at: float) -> None:
        """The rows arrived between these two times."""
        if not self._members:
            self._has_grown = self.follows_steady
            self._passes.note_first_write(first_at)
            if not self.follows_steady:
                self._started_at, self._follows_silence = first_at, first_at - self._arrived_at > MAX_SECONDS
        elif last_at > self._arrived_at:
            self._usual_gap += GAP_WEIGHT * (last_at - self._arrived_at - self._usual_gap)
            self._has_grown = True
        elif not self.follows_steady:
            self._started_at = min(self._started_at, first_at)
        # One look at a queue that can tell when writes came may show what several looks would have.
        self._has_grown |= last_at - first_at > LOOK_SECONDS
        self._members.add(member)
        self._rows, self._arrived_at = self._rows + rows, max(self._arrived_at, last_at)

    def release(self) -> tuple[set[Member], Release]:
        """End the gathering. Returns its members, and why they go."""
        members, went_at_once, was_steady = self._members, self._goes_at_once, self._is_steady
        if members:
            self._judge()
        self._members, self._rows, self.follows_steady = set(), 0, was_steady
        if was_steady:
            self._started_at = max(self._started_at + MAX_SECONDS, self._arrived_at)  # The loop may have stalled.
        return members, "quiet" if went_at_once else "age"

    def _judge(self) -> None:
        if self._goes_at_once:
            self._passes.use()
        elif not self._has_grown:
            self._passes.note_in_vain()
            self._usual_gap = 0.0
        elif self.due_at >= self._arrived_at + min(self._lull_seconds, MAX_SECONDS / 2):
            self._passes.note_stopped(until=self.due_at)
        else:
            self._passes.note_useful()

    @property
    def _lull_seconds(self) -> float:
        return max(LULL_SECONDS, LULL_GAPS * self._usual_gap)

    @property
    def _is_steady(self) -> bool:
        """Callers who wait for each write send the next one early in a gathering, so late arrivals rule them out."""
        has_late_arrivals = self._arrived_at > self._started_at + MAX_SECONDS / 2
        return self._rows >= MIN_STEADY_ROWS and has_late_arrivals and self.due_at == self._started_at + MAX_SECONDS

    @property
    def _goes_at_once(self) -> bool:
        return self._follows_silence or self.is_awaited
