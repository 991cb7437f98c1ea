"""When a lane's partial batches go. They wait for each other, so that many destinations can share one commit.

A commit costs the database as much as dozens of rows do. So writes that keep arriving are gathered for up to
140 ms, or until there are enough to make each destination's statement worth its cost. Three rules keep that from
slowing a caller who waits for each write before sending the next.

1. The first write after a silence goes at once.
2. A gathering ends when writes stop arriving, since their senders may all be waiting.
3. If nothing joined the first arrival, the wait was in vain. The next few then go at once, and more each time.
"""

import math
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

Member = TypeVar("Member", bound=Hashable)
Release = Literal["quiet", "age"]

# The longest leaves room for the commit itself within 200 ms.
MIN_SECONDS, MAX_SECONDS = 0.02, 0.14
# Writes have stopped if none has come for this long, and for so many times their usual gap, which chance seldom gives.
LULL_SECONDS, LULL_GAPS = 0.03, 8
# The share of the usual gap that each new one replaces.
GAP_WEIGHT = 0.1
# A quick stream is cheap for each row already, so it goes with fewer if it has them early in the gathering.
ENOUGH_ROWS_EACH, ENOUGH_EARLY_ROWS_EACH, EARLY_SECONDS = 100, 40, 0.05
# A look at the queue for each write would take a fifth of a core. Looks this far apart still show a lull. Once a
# gathering has run its full time, the next is likely to as well, and looking that often would double the service's CPU.
LOOK_SECONDS, STEADY_LOOK_SECONDS = 0.01, 0.05
FIRST_PASSES, MAX_PASSES = 4, 64


class Gathering(Generic[Member]):
    def __init__(self) -> None:
        self._members: set[Member] = set()
        self._rows = 0
        self._started_at = self._arrived_at = -math.inf
        self._follows_silence, self._usual_gap = False, 0.0
        self._passes, self._next_passes = 0, FIRST_PASSES
        """How many gatherings are still to be skipped, and how many will be if the next is in vain."""
        self.look_seconds = LOOK_SECONDS
        """How often the queue should be looked at while it gathers, where looking costs the database nothing."""
        self.is_beside_backlog = False
        """Full batches are running. They delay this one anyway, and beside them its commits cost next to nothing."""

    @property
    def due_at(self) -> float:
        if not self._members:
            return math.inf
        if self._goes_at_once:
            return self._started_at
        rows_each = ENOUGH_EARLY_ROWS_EACH if self._arrived_at - self._started_at < EARLY_SECONDS else ENOUGH_ROWS_EACH
        has_enough = self.is_beside_backlog or self._rows >= rows_each * len(self._members)
        lull = max(LULL_SECONDS, LULL_GAPS * self._usual_gap)
        return min(self._started_at + (MIN_SECONDS if has_enough else MAX_SECONDS), self._arrived_at + lull)

    def add(self, member: Member, rows: int, now: float) -> None:
        if not self._members:
            self._started_at, self._follows_silence = now, now - self._arrived_at > MAX_SECONDS
        elif now > self._arrived_at:
            self._usual_gap += GAP_WEIGHT * (now - self._arrived_at - self._usual_gap)
        self._members.add(member)
        self._rows, self._arrived_at = self._rows + rows, now

    def release(self) -> tuple[set[Member], Release]:
        """End the gathering. Returns its members, and why they go."""
        members, went_at_once = self._members, self._goes_at_once
        self.look_seconds = STEADY_LOOK_SECONDS if self.due_at == self._started_at + MAX_SECONDS else LOOK_SECONDS
        if went_at_once:
            self._passes = max(0, self._passes - 1)
        elif self._arrived_at == self._started_at:
            self._passes, self._next_passes = self._next_passes, min(MAX_PASSES, 4 * self._next_passes)
            self._usual_gap = 0.0
        else:
            self._next_passes = FIRST_PASSES
        self._members, self._rows = set(), 0
        return members, "quiet" if went_at_once else "age"

    @property
    def _goes_at_once(self) -> bool:
        return self._follows_silence or self._passes > 0
