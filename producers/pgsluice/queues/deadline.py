"""Bounds every wait of one attempt on a queue: for a socket, and for a connection that is being opened."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from pgsluice.queues.runtime import Bell, Runtime
from pgsluice.queues.threads import between_forks, start_thread

T = TypeVar("T")

# A server that says nothing for this long is given up, which leaves time within a timeout to find its successor.
# Only silence counts, so a large message on a slow link takes as long as it needs.
SILENCE_SECONDS = 5.0
# A caller that is waiting shows this often that it is still there, so that others can tell when it has stalled.
PULSE_SECONDS = 0.1


class TimedOut(Exception):
    """Not a TimeoutError, so that it cannot be confused with one that a signal handler raises."""

    def __str__(self) -> str:
        return "it did not answer in time"


class Deadline:
    __slots__ = ("_silence_seconds", "alive_at", "at", "runtime")

    def __init__(self, runtime: Runtime, at: float = math.inf, silence_seconds: float = SILENCE_SECONDS) -> None:
        """`at` is on the monotonic clock."""
        self.runtime, self.at, self._silence_seconds = runtime, at, silence_seconds
        self.alive_at = monotonic()

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.at - monotonic())

    @property
    def seconds_for_a_reply(self) -> float:
        return min(self.seconds_left, self._silence_seconds)

    def pulse(self, until: float = math.inf) -> float:
        """Note that the caller is alive, and return how much time is left. Raises TimedOut if none is."""
        self.alive_at = now = monotonic()
        if (left := min(self.at, until) - now) <= 0:
            raise TimedOut
        return left

    async def ready(self, socket: int, writing: bool = False) -> None:
        silent_at = monotonic() + self._silence_seconds
        while not await self.runtime.ready(socket, writing, min(self.pulse(silent_at), PULSE_SECONDS)):
            pass


class Opener(Generic[T]):
    """Opens connections on a thread, since no library bounds a name lookup and a handshake together.

    An attempt that runs out of time leaves the thread at work, and the next attempt waits for that same thread. So
    short timeouts neither pile up connections, nor keep a slow handshake from ever finishing.
    """

    def __init__(self, connect: Callable[[float], T]) -> None:
        """`connect` is told for how many seconds a server may stay silent."""
        self._connect = connect
        self._opening: _Opening[T] | None = None

    async def open(self, deadline: Deadline) -> T:
        """Raises TimedOut, or whatever `connect` raises."""
        opening = self._opening
        if opening is None or opening.error:
            opening = _Opening(self._connect, deadline)
            self._opening = opening
        opening.bell = bell = deadline.runtime.bell()
        while not (opening.connection or opening.error):
            await bell.wait(min(deadline.pulse(), PULSE_SECONDS))
        self._opening = None
        if opening.error:
            raise opening.error
        return opening.connection.pop()

    def abandon(self) -> None:
        """A connection that arrives after this is closed by its own finaliser."""
        self._opening = None


class _Opening(Generic[T]):
    def __init__(self, connect: Callable[[float], T], deadline: Deadline) -> None:
        self.connection: list[T] = []
        self.error: Exception | None = None
        self.bell: Bell | None = None
        if not start_thread(lambda: self._run(connect, SILENCE_SECONDS)):
            self._run(connect, max(deadline.seconds_for_a_reply, PULSE_SECONDS))

    def _run(self, connect: Callable[[float], T], silence_seconds: float) -> None:
        try:
            with between_forks():
                self.connection.append(connect(silence_seconds))
        except Exception as error:
            self.error = error
        if self.bell:
            self.bell.ring()
