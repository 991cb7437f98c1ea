"""How the service learns that the queue inside the database has news.

NOTIFY makes commits take turns, and a look for each write would cost the database more than the write itself. So the
service tells producers, through the sequence `asleep`, which writes it wants to hear of.

| The writes come | It hears of | And looks |
| --- | --- | --- |
| One at a time | Each, and a caller who waits | Seldom, for a notice that it missed or that PgBouncer dropped |
| In a crowd, which is gathered anyway | Those of `high` priority, and a caller who waits | As each gathering ends |
| In a crowd of `high` priority, or whose callers wait | None | All the time |
"""

import math
import time
from enum import IntEnum

import anyio

from pgsluice_coordinator.installation import Installation
from pgsluice_writer.connection import SILENCE_SECONDS, Connection

# A crowd is over when none has been seen for this long.
CROWD_SECONDS = 0.2
HURRIED_POLL_SECONDS, CROWD_POLL_SECONDS, IDLE_POLL_SECONDS = 0.003, 0.02, 0.25

_TELL_PRODUCERS = "select setval('{schema}.asleep', %s), set_config('synchronous_commit', 'off', true)"


class Wanted(IntEnum):
    """The values of `asleep`."""

    NONE = 0
    ALL = 1
    HIGH = 2


class Listener:
    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._connection: Connection | None = None
        self._wanted: Wanted | None = None
        self._active_at = self._crowded_at = self._hurried_at = -math.inf
        self._unsettled = 0

    def note_placed(self, messages: int, urgent: int) -> None:
        now, self._unsettled = time.monotonic(), self._unsettled + messages
        self._active_at = now
        if self._unsettled > 1:
            self._crowded_at = now
        if urgent > 1:
            self._hurried_at = now

    def note_settled(self) -> None:
        self._unsettled = 0

    async def connection(self) -> Connection:
        if self._connection is None:
            self._connection, self._wanted = await self._installation.connect(), None
            self._connection.silence_seconds = SILENCE_SECONDS
            await self._installation.fetch(self._connection, "listen {schema}")
        return self._connection

    async def wait(self, patience: float, is_awaited: bool) -> None:
        connection, now = await self.connection(), time.monotonic()
        is_crowded = now - self._crowded_at < CROWD_SECONDS
        if now - self._hurried_at < CROWD_SECONDS or (is_crowded and is_awaited):
            wanted = Wanted.NONE
        else:
            wanted = Wanted.HIGH if is_crowded else Wanted.ALL
        if wanted != self._wanted:
            # One more survey follows, for what was appended just before producers could see this.
            await self._installation.fetch(connection, _TELL_PRODUCERS, int(wanted))
            self._wanted = wanted
        elif wanted == Wanted.NONE:
            await anyio.sleep(HURRIED_POLL_SECONDS)
        else:
            seconds = min(max(self._poll_seconds(wanted, now), patience), IDLE_POLL_SECONDS)
            async for _ in connection.notifies(timeout=seconds, stop_after=1):
                pass

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    def _poll_seconds(self, wanted: Wanted, now: float) -> float:
        quiet_seconds = now - self._active_at
        if wanted == Wanted.ALL:
            return max(quiet_seconds, CROWD_POLL_SECONDS)
        # As soon as a crowd is over, producers must be told to ring for each write again.
        seconds_left = self._crowded_at + CROWD_SECONDS - now
        return max(min(quiet_seconds, seconds_left), CROWD_POLL_SECONDS)
