"""One channel's recent history, and what follows from it: when it goes next, and with how many workers."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from pgsluice.wire.message import Priority
from pgsluice_writer.errors import Cause, Setback

Trigger = Literal["full", "age", "quiet", "flush", "call"]

# How long a partial batch may wait for company. For "normal", `gathering` decides.
LINGER_SECONDS: dict[Priority, float] = {"high": 0.002, "low": 0.25}
# While one batch is still running, a partial one waits at most this long before it takes another worker.
OVERLAP_SECONDS = 0.1
# When workers are scarce, a priority is worth this much waiting time, and no more, so none starves.
HEAD_START_SECONDS: dict[Priority, float] = {"high": 1.0, "normal": 0.5, "low": 0.0}
# A migration can hold thousands of tables at once. Healthy ones do not wait while each of those has its first try.
HELD_HANDICAP_SECONDS = 30.0
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.05, 2.0
# After batches have collided, their number doubles again this often.
RECOVERY_SECONDS = 30.0
# A batch that can do less than this share before its turn gains nothing from company. Two still overlap
# one's preparation with the other's commit.
MIN_EARLY_SHARE, SERIAL_BATCHES = 0.25, 2
RATE_SECONDS = 5.0
# A try that fails costs more than one that commits, so each takes less than half of what is under suspicion.
NARROWING = 4
# After trouble in a shared commit, a destination goes alone for this long. It is four times longer each time that the
# trouble is back within the last of these.
FIRST_ALONE_SECONDS, MAX_ALONE_SECONDS, PEACE_SECONDS = 0.5, 30.0, 10.0


@dataclass
class Pace:
    flying: int = 0
    waiting_since: float = 0.0
    """When it last became non-empty, or was served."""
    served_at: float = -math.inf
    last_was_full: bool = False
    released: Trigger | None = None
    """Set once a gathering has let its waiting writes go."""
    trigger: Trigger | None = None
    limit: str | None = None
    """Why its last batch went, and what ended that batch."""
    waits_for: str | None = None
    """The destination whose older writes hold it up, and why."""
    blocked_until: float = -math.inf
    """Until then it is taken to be waiting still, without another look."""
    setback: Setback | None = None
    """Its last setback, until a batch commits."""
    strikes: int = 0
    """How many setbacks it has had in a row."""
    held_until: float = -math.inf
    """It is infinite once the trouble has lasted, until `retries` gives the channel a turn."""
    suspect_rows: int = 0
    """One of its next so many writes has met trouble. Its batches narrow down on that one."""
    serial: bool = False
    contended_at: float = -math.inf
    """When a shared commit last gave up waiting for one of its locks."""
    _alone_until: float = -math.inf
    _alone_seconds: float = 0.0
    _collided_at: float = -math.inf
    _after_collision: int = 1
    _rate: float = 0.0
    _rate_at: float = 0.0
    _arrivals: deque[list[int]] = field(default_factory=lambda: deque(maxlen=int(RATE_SECONDS) + 1))
    """Each of the last few whole seconds that had any, and its rows."""

    @property
    def is_retrying(self) -> bool:
        return self.strikes > 0

    @property
    def awaits_turn(self) -> bool:
        return self.held_until == math.inf

    @property
    def most_rows(self) -> float:
        return math.ceil(self.suspect_rows / NARROWING) or math.inf

    def due(self, priority: Priority, gather: bool, now: float) -> Trigger | float:
        """Why a partial batch may go now, or the time at which it may."""
        if not gather:
            return "flush"
        if self.last_was_full:
            return "age"
        linger = LINGER_SECONDS.get(priority, 0.0)
        if self.flying:
            at = self.served_at + max(linger, OVERLAP_SECONDS)
        elif priority == "normal" or self.released == "quiet":
            return self.released or math.inf
        else:
            at = (self.served_at if priority == "high" else self.waiting_since) + linger
        return "age" if now >= at else at

    def is_untroubled(self, now: float) -> bool:
        return not (self.strikes or self.suspect_rows) and now >= self._alone_until

    def go_first(self, now: float) -> None:
        """After a shared commit could not have one of its locks. If going first has not helped, it goes alone."""
        if now - self.contended_at < PEACE_SECONDS:
            self.go_alone(now)
        self.contended_at = now

    def go_alone(self, now: float) -> None:
        is_back = now - self._alone_until < PEACE_SECONDS
        self._alone_seconds = min(MAX_ALONE_SECONDS, 4 * self._alone_seconds) if is_back else FIRST_ALONE_SECONDS
        self._alone_until = now + self._alone_seconds

    def rank(self, priority: Priority, has_held_shape: bool) -> tuple[int, float]:
        """Lowest goes first. Size plays no part, so a small table never waits behind a large one."""
        if has_held_shape and not self.strikes:
            return self.flying, self.waiting_since + HELD_HANDICAP_SECONDS
        return self.flying, self.waiting_since - HEAD_START_SECONDS[priority]

    def most_batches(self, now: float) -> float:
        if self.strikes or self.suspect_rows:
            return 1
        recovered = self._after_collision * 2 ** int(min(16, (now - self._collided_at) / RECOVERY_SECONDS))
        return min(recovered, SERIAL_BATCHES) if self.serial else recovered

    def dispatched(self, trigger: Trigger, limit: str, now: float) -> None:
        self.flying += 1
        self.served_at = self.waiting_since = now
        self.trigger, self.limit, self.waits_for = trigger, limit, None
        self.last_was_full = trigger == "full"

    def committed(self, rows: int, early_share: float | None) -> None:
        """`early_share` is None for a batch that had no other to follow."""
        self.flying, self.suspect_rows = self.flying - 1, max(0, self.suspect_rows - rows)
        if early_share is not None:
            self.serial = early_share < MIN_EARLY_SHARE

    def set_back(self, setback: Setback, rows: int, now: float) -> None:
        """`rows` is 0 if the trouble may have been another destination's."""
        if setback.may_be_one_write:
            self.suspect_rows = rows
        company, self.flying, self.waits_for = self.flying, self.flying - 1, None
        # Later batches may hold what it waited for: a lock, or a pooler's last connection.
        if setback.cause in (Cause.LOCKED, Cause.CONNECTION) and company > 1:
            self._collided_at, self._after_collision = now, company // 2

    def hold(self, setback: Setback, now: float) -> None:
        backoff = FIRST_BACKOFF_SECONDS * 2 ** min(self.strikes, 16)
        self.setback, self.strikes = setback, self.strikes + 1
        is_lasting = setback.cause == Cause.HELD or backoff >= MAX_BACKOFF_SECONDS
        self.held_until = math.inf if is_lasting else now + backoff

    def end_hold(self) -> None:
        """Its trouble is known to be over, so it need not be tried by itself first."""
        self.setback, self.strikes, self.suspect_rows, self.held_until = None, 0, 0, -math.inf

    def count(self, rows: int, now: float) -> None:
        self._rate, self._rate_at = self.rate(now) + rows / RATE_SECONDS, now

    def count_arrivals(self, rows: int, now: float) -> None:
        if not self._arrivals or self._arrivals[-1][0] != int(now):
            self._arrivals.append([int(now), 0])
        self._arrivals[-1][1] += rows

    def arrival_rate(self, now: float) -> float:
        """Rows a second, lately. A burst is forgotten outright, so that its backlog is soon seen to be shrinking."""
        since = int(now - RATE_SECONDS)
        return sum(rows for second, rows in self._arrivals if second >= since) / (now - since)

    def rate(self, now: float) -> float:
        """Rows a second, lately."""
        return self._rate * math.exp(min(0.0, self._rate_at - now) / RATE_SECONDS)
