"""A thread that is there while it has work, and a little longer. Like the rest of the producer, it takes no lock."""

import time
from collections.abc import Awaitable, Callable
from os import getpid

from pgsluice.queues.runtime import Blocking, run_blocking
from pgsluice.queues.threads import between_forks, start_thread

IDLE_SECONDS = 2.0
BLOCKING = Blocking()


class Helper:
    def __init__(
        self,
        has_work: Callable[[], bool],
        work: Callable[[], Awaitable[None]],
        pause_seconds: float,
        period_seconds: float = 0,
    ) -> None:
        """It pauses before each round of work, and starts no more than one in a period."""
        self._has_work, self._work = has_work, work
        self._pause_seconds, self._period_seconds = pause_seconds, period_seconds
        self._pid, self._bell = getpid(), BLOCKING.bell()
        self._running: dict[None, object] = {}
        """The thread claims this itself, so a caller that is interrupted cannot leave it claimed by nobody."""

    def wake(self) -> bool:
        """To be called after making work. False if no thread can be started."""
        if not self._running:
            return start_thread(self._run)
        self._bell.ring()
        return True

    def _run(self) -> None:
        claim = object()
        while self._running.setdefault(None, claim) is claim:
            try:
                run_blocking(self._work_until_idle())
            finally:
                self._running.clear()
            # Work may have come just now, from a caller that saw this thread still running.
            if not self._is_needed():
                return

    async def _work_until_idle(self) -> None:
        worked_at, due_at = time.monotonic(), 0.0
        while (seconds_left := worked_at + IDLE_SECONDS - time.monotonic()) > 0:
            self._bell = bell = BLOCKING.bell()
            if not self._is_needed():
                await bell.wait(seconds_left)
                continue
            time.sleep(max(self._pause_seconds, due_at - time.monotonic()))
            due_at = time.monotonic() + self._period_seconds
            if self._is_needed():
                with between_forks():
                    await self._work()
            worked_at = time.monotonic()

    def _is_needed(self) -> bool:
        return self._pid == getpid() and self._has_work()
