"""When one channel's next partial batch is due, and which channel goes first when workers are scarce."""

import math
from typing import Literal

from pgsluice.wire.message import Priority
from pgsluice_coordinator.schedule.gathering import Release

Occasion = Literal["full", "flush", "call", "priority"] | Release

LOW_PRIORITY_SECONDS = 0.25
# A priority is worth this much waiting time, and no more, so that none starves.
HEAD_START_SECONDS: dict[Priority, float] = {"high": 1.0, "normal": 0.5, "low": 0.0}


class Pace:
    def __init__(self) -> None:
        self.flying = 0
        """How many of the batches in flight it leads."""
        self.waiting_since = 0.0
        """When it last became non-empty, or was served."""
        self.occasion: Occasion | None = None
        self.limit: str | None = None
        """Why its last batch went, and what ended that batch."""
        self._released: Release | None = None

    def occasion_at(self, priority: Priority, now: float) -> Occasion | None:
        """Why a partial batch may go now. None if it may not."""
        if self.flying and self.occasion != "full":
            return None  # It would have to wait for that batch's commit anyway, and meanwhile it can grow.
        if priority == "high":
            return "priority"
        if priority == "low" and self._released in ("age", None):
            return "age" if now >= self.waiting_since + LOW_PRIORITY_SECONDS else None
        return self._released

    def due_at(self, priority: Priority) -> float:
        """When a partial batch may go, unless a gathering or a commit decides that."""
        return self.waiting_since + LOW_PRIORITY_SECONDS if priority == "low" and not self.flying else math.inf

    def rank(self, priority: Priority, handicap_seconds: float) -> tuple[int, float]:
        """Lowest goes first. Size plays no part, so a small table never waits behind a large one."""
        return self.flying, self.waiting_since - HEAD_START_SECONDS[priority] + handicap_seconds

    def note_first_write(self, now: float) -> None:
        self.waiting_since, self._released = now, None

    def note_release(self, why: Release) -> None:
        self._released = why

    def note_dispatch(self, occasion: Occasion, limit: str, has_more: bool, now: float) -> None:
        self.flying, self.waiting_since = self.flying + 1, now
        self.occasion, self.limit = occasion, limit
        if not has_more:
            self._released = None

    def note_landing(self) -> None:
        self.flying -= 1
        assert self.flying >= 0
