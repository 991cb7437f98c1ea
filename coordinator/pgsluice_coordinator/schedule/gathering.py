"""When a lane's partial batches go. They wait for each other, so that many destinations can share one commit.

A commit costs the database as much as dozens of rows do. So there is one rule: a lane's partial batches go 150 ms after
its last ones did. They go sooner if a caller is waiting for one of them, or if they have enough rows to be cheap
already. After a silence that time has long passed, and so a lone write goes at once.
"""

import math
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

Member = TypeVar("Member", bound=Hashable)
Release = Literal["quiet", "waited", "age"]

# This leaves room for the commit itself within 200 ms.
GATHER_SECONDS = 0.15
# With so many rows for each destination, the commit is a small part of their cost.
ENOUGH_ROWS = 100
# Rows are counted this often. A look at the queue for each write would take a fifth of a core.
LOOK_SECONDS = 0.05
# A caller who has waited for one write usually sends the next within this time, and waits for that too.
AWAITED_SECONDS = 0.02


class Gathering(Generic[Member]):
    def __init__(self) -> None:
        self._members: set[Member] = set()
        self._rows, self._had_enough = 0, False
        self._first_at = self._released_at = self._waited_at = -math.inf

    def add(self, member: Member, rows: int, now: float) -> None:
        if not self._members:
            self._first_at = now
        self._members.add(member)
        self._rows += rows

    def note_waiting_caller(self, now: float) -> None:
        self._waited_at = now

    def is_awaited(self, now: float) -> bool:
        return now - self._waited_at < AWAITED_SECONDS

    def due_at(self, now: float) -> float:
        if not self._members:
            return math.inf
        if self.is_awaited(now):
            return now
        return self._released_at + (LOOK_SECONDS if self._has_enough else GATHER_SECONDS)

    def next_look_at(self, looked_at: float) -> float:
        """Until then, only a waiting caller or a write of high priority is a reason to look at the queue.

        It is infinite if any write would go at once.
        """
        ends_at = self._released_at + GATHER_SECONDS
        if looked_at >= ends_at or self.is_awaited(looked_at):
            return math.inf
        return min(ends_at, max(looked_at, self._released_at) + LOOK_SECONDS) if self._had_enough else ends_at

    def release(self, now: float) -> tuple[set[Member], Release]:
        """End the gathering. Returns its members, and why they go."""
        members, follows_silence = self._members, self._first_at - self._released_at > GATHER_SECONDS + LOOK_SECONDS
        self._had_enough = self._has_enough
        self._members, self._rows, self._released_at = set(), 0, now
        return members, "waited" if self.is_awaited(now) else "quiet" if follows_silence else "age"

    @property
    def _has_enough(self) -> bool:
        return self._rows >= ENOUGH_ROWS * len(self._members)
