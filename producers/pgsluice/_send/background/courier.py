"""Sends the writes of `background()`, in order.

A thread does that within moments, and never gives up: a write is safer in memory than dropped. But the thread has
no part that others cannot play. A call that needs the held writes out of its way sends them itself, side by side with
the thread, and the outbox sees to it that each parcel is accepted once. So nothing waits for a thread that may be
stalled, or that cannot be started.

| The call | Sends what is held, because | If the queue will not take it within the timeout |
| --- | --- | --- |
| A plain write | It must not overtake them | That call fails, and the held writes stay |
| A background write, when the bound is reached | It needs their room | The same |
| `flush`, `close`, exit, or a receipt | It has to say what became of them | All that are held fail |
"""

import atexit
import os
import sys
import time
from weakref import WeakKeyDictionary

from pgsluice._send.background.helper import BLOCKING, Helper
from pgsluice._send.background.termination import before_termination
from pgsluice._send.background.trays import Entry, Load, Tray
from pgsluice._send.delivery import Delivery, error_for
from pgsluice._send.drafts import Parcel
from pgsluice._send.timeout import DEFAULT_TIMEOUT_SECONDS, Timeout
from pgsluice.errors import QueueFull, QueueUnavailable, SluiceError
from pgsluice.queues import Unusable
from pgsluice.queues.runtime import Runtime, run_blocking

MAX_HELD_WRITES = 100_000
MAX_HELD_BYTES = 32 << 20
# Each send takes the interpreter from the application for a moment, so a few writes are let gather first.
GATHER_SECONDS = 0.005
# Trying again cannot help until someone changes a setting, so it is not tried often.
UNUSABLE_PAUSE_SECONDS = 1.0


class Courier:
    def __init__(self, delivery: Delivery, timeout: float) -> None:
        self._delivery, self._timeout, self._pid = delivery, timeout, os.getpid()
        self._head = self.tail = Tray()
        """The first tray that is not settled, and the open one. Each may also be an earlier tray, that leads to it."""
        self._helper = Helper(lambda: not self.is_empty, self._send_on_thread, GATHER_SECONDS)
        self._failures: dict[tuple[int, int], SluiceError] = {}
        """By the numbers of the tray and of its parcel."""
        self._reported = (-1, 0)
        self._has_warned = False

    @property
    def is_empty(self) -> bool:
        return not (self._head.entries or self._head.successor)

    @property
    def has_room(self) -> bool:
        head, last = self._head, self._last_tray()
        rows, size = last.rows_before - head.rows_before, last.size_before - head.size_before
        return rows < MAX_HELD_WRITES and size < MAX_HELD_BYTES

    async def add(self, entry: Entry, rows: int, size: int, runtime: Runtime) -> None:
        """Raises QueueFull or QueueUnavailable if too much is held for the whole timeout."""
        allowed = Timeout(runtime, self._timeout)
        while True:
            tray = self._last_tray()
            if not self.has_room:
                if failure := await self._send_through(self._head, allowed):
                    raise _kept_waiting(failure)
            elif tray.add(entry, rows, size):
                break
            else:
                tray.close()
        if not tray.is_announced:
            if _EXIT.expect(self) and self._helper.wake():
                tray.is_announced = True
            else:
                await self.finish(runtime)

    async def make_way(self, allowed: Timeout) -> SluiceError | None:
        """Send what is held, ahead of a later write. Returns that write's error, if this cannot be done in time."""
        failure = None if self.is_empty else await self._send_through(self._last_tray(), allowed)
        return failure and _kept_waiting(failure)

    async def finish(self, runtime: Runtime, wait: Timeout | None = None) -> None:
        """Afterwards, each write that was held is accepted or has failed. Raises WaitTimeout if `wait` ends first."""
        last = self._last_tray()
        while not (self.is_empty or last.is_settled):
            seconds_left = wait.seconds_left if wait else self._timeout
            allowed = Timeout(runtime, min(seconds_left, self._timeout))
            if (failure := await self._send_through(self._head, allowed)) is None:
                continue
            if wait and seconds_left < self._timeout and not isinstance(failure, Unusable):
                raise wait.wait_is_over(str(failure))
            self._give_up(last, failure)

    def unreported_failure(self) -> SluiceError | None:
        """The first since this was last asked."""
        failures = self._failures.copy()
        news = sorted(number for number in failures if number > self._reported)
        self._reported = max(news, default=self._reported)
        for number in failures:
            self._failures.pop(number, None)
        return failures[news[0]] if news else None

    def _last_tray(self) -> Tray:
        tray = self.tail
        while tray.successor:
            self.tail = tray = tray.successor[None]
        return tray

    async def _send_through(self, last: Tray, allowed: Timeout) -> SluiceError | None:
        """Returns why it had to stop."""
        while (tray := self._head).number <= last.number and not self.is_empty:
            following = tray.close()
            for number, parcel in enumerate(() if tray.is_settled else tray.load().parcels):
                failure = None if parcel.is_over else await self._delivery.keep_trying(parcel, allowed)
                if not parcel.is_over:
                    return failure or QueueUnavailable("sending was interrupted")
                self._settle(tray.load(), parcel, (tray.number, number))
            tray.is_settled, self._head = True, following
        return None

    def _give_up(self, last: Tray, failure: SluiceError) -> None:
        tray, parcels = self._head, list[Parcel]()
        while tray.number <= last.number:
            following = tray.close()
            parcels += tray.load().parcels
            tray = following
        # The last goes first, so that the thread cannot pass over a withdrawn parcel and send a later one.
        for parcel in reversed(parcels):
            parcel.given_up_for = failure
            self._delivery.outbox.withdraw(parcel)

    def _settle(self, load: Load, parcel: Parcel, number: tuple[int, int]) -> None:
        if not parcel.accepted:
            self._delivery.outbox.withdraw(parcel)  # Only after this is it known whether the parcel is in doubt.
        if parcel.accepted:
            load.tell(parcel, None)
            return
        cause, rows = error_for(parcel, parcel.given_up_for), sum(draft.rows for draft in parcel.drafts)
        error = type(cause)(f"{rows:,} background writes could not be sent: {cause}")
        load.tell(parcel, error)
        if self._failures.setdefault(number, error) is error and number > self._reported:
            _log("error", "%s (to %r)", error, sorted({draft.place.channel for draft in parcel.drafts}))

    async def _send_on_thread(self) -> None:
        failure = await self._send_through(self._last_tray(), Timeout(BLOCKING, DEFAULT_TIMEOUT_SECONDS))
        if failure and not self._has_warned and self._pid == os.getpid():
            _log("warning", "background writes are held in memory until they can be sent: %s", failure)
        self._has_warned = failure is not None
        if isinstance(failure, Unusable):
            time.sleep(UNUSABLE_PAUSE_SECONDS)


class _Exit:
    """Sends what every courier of this process still holds, when the program ends."""

    def __init__(self) -> None:
        self._couriers: WeakKeyDictionary[Courier, None] = WeakKeyDictionary()
        self._prepared_pid = self._ended_pid = 0
        atexit.register(self._run)

    def expect(self, courier: Courier) -> bool:
        """False if it is too late, because the program is already ending."""
        self._couriers[courier] = None
        if self._prepared_pid != os.getpid() and (utilities := sys.modules.get("multiprocessing.util")):
            # The children of `multiprocessing` end without running `atexit`.
            utilities.Finalize(None, self._run, exitpriority=0)
            if sys.modules["multiprocessing"].parent_process() is not None:  # Other programs keep their signals.
                before_termination(self._run)
            self._prepared_pid = os.getpid()
        return self._ended_pid != os.getpid()

    def _run(self) -> None:
        self._ended_pid = os.getpid()
        for reference in self._couriers.keyrefs():
            if (courier := reference()) and courier._pid == os.getpid():
                run_blocking(courier.finish(BLOCKING))


_EXIT = _Exit()


def _kept_waiting(failure: SluiceError) -> SluiceError:
    kind = QueueFull if isinstance(failure, QueueFull) else QueueUnavailable
    return kind(f"earlier background writes are still waiting to be sent: {failure}")


def _log(level: str, *message: object) -> None:
    import logging  # It is slow to import, and most programs never come here.

    getattr(logging.getLogger("pgsluice"), level)(*message)
