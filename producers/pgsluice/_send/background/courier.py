"""Sends the writes of `background()`, in order.

A thread does that within moments, and never gives up: a write is safer in memory than dropped. But the thread has
no part that others cannot play. A call that needs the held writes out of its way sends them itself, side by side with
the thread, and the outbox sees to it that each parcel is accepted once. So nothing waits for a thread that may be
stalled, or that cannot be started.

| The call | Sends what is held, because | If the queue will not take it within the timeout |
| --- | --- | --- |
| A plain write | It must not overtake them | That call fails, and the held writes stay |
| A background write, at the bound | It needs their room | The same, unless it may be dropped at once |
| `flush`, `close`, exit, or a receipt | It has to say what became of them | Those that cannot be sent fail |
"""

import os
import time

from pgsluice._send.background.exiting import EXIT
from pgsluice._send.background.helper import BLOCKING, Helper
from pgsluice._send.background.trays import Entry, Load, Tray
from pgsluice._send.background.unsent import Unsent, could_not_be_sent, log
from pgsluice._send.delivery import Delivery, error_for
from pgsluice._send.drafts import Parcel
from pgsluice._send.timeout import DEFAULT_TIMEOUT_SECONDS, Timeout
from pgsluice.errors import QueueFull, QueueUnavailable, SluiceError
from pgsluice.queues import Unusable
from pgsluice.queues.runtime import Runtime

MAX_HELD_WRITES = 100_000
MAX_HELD_BYTES = 32 << 20
# Each send takes the interpreter from the application for a moment, so a few writes are let gather first.
GATHER_SECONDS = 0.005
# A send wakes a thread and the queue, and syncs a disk, whatever it holds. So steady traffic is sent only this often.
SEND_PERIOD_SECONDS = 0.05
# Trying again cannot help until someone changes a setting, so it is not tried often.
UNUSABLE_PAUSE_SECONDS = 1.0


class Courier:
    def __init__(self, delivery: Delivery, timeout: float) -> None:
        self._delivery, self._timeout, self.pid = delivery, timeout, os.getpid()
        self._head = self.tail = Tray()
        """The first tray that is not settled, and the open one. Each may also be an earlier tray, that leads to it."""
        self.unsent = Unsent()
        self._helper = Helper(self._has_work, self._send_on_thread, GATHER_SECONDS, SEND_PERIOD_SECONDS)
        self._has_warned = False

    @property
    def is_empty(self) -> bool:
        return not (self._head.entries or self._head.successor)

    @property
    def has_room(self) -> bool:
        head, last = self._head, self._last_tray()
        rows, size = last.rows_before - head.rows_before, last.size_before - head.size_before
        return rows < MAX_HELD_WRITES and size < MAX_HELD_BYTES

    async def add(self, entry: Entry, rows: int, size: int, runtime: Runtime, may_be_dropped: bool) -> None:
        """Raises QueueFull or QueueUnavailable if too much is held for the whole timeout."""
        allowed = Timeout(runtime, self._timeout)
        while True:
            tray = self._last_tray()
            if not self.has_room:
                if may_be_dropped:
                    self.turn_away(
                        entry, QueueFull("this producer holds as many as it may, and was told to drop the rest")
                    )
                    return
                if failure := await self._send_through(self._head, allowed):
                    raise _kept_waiting(failure)
            elif tray.add(entry, rows, size):
                break
            else:
                tray.close()
        if not tray.is_announced:
            if EXIT.expect(self) and self._helper.wake():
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
            patience = EXIT.patience(self._timeout)
            seconds_left = wait.seconds_left if wait else patience
            if (failure := await self._send_through(self._head, Timeout(runtime, min(seconds_left, patience)))) is None:
                continue
            if wait and seconds_left < patience and not isinstance(failure, Unusable):
                raise wait.wait_is_over(str(failure))
            EXIT.note_waited_in_vain()
            if isinstance(failure, QueueFull):
                failure = await self._send_what_fits(last, runtime)
            if failure:
                self._give_up(last, failure)
        self.unsent.log()

    def turn_away(self, entry: Entry, cause: SluiceError) -> None:
        """Drop a write that was never held, and account for it."""
        places = [draft.place for draft in entry.drafts] if isinstance(entry, Parcel) else [entry.place]
        rows = sum(draft.rows for draft in entry.drafts) if isinstance(entry, Parcel) else 1
        error = type(cause)(could_not_be_sent(rows, cause))
        for place in places:
            place.failure = error
        self.unsent.note_turned_away(error)
        self.unsent.count(rows, {place.channel for place in places}, cause)
        if self.unsent.has_more_to_log and EXIT.expect(self):
            self._helper.wake()

    def _has_work(self) -> bool:
        return not self.is_empty or self.unsent.has_more_to_log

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

    async def _send_what_fits(self, last: Tray, runtime: Runtime) -> SluiceError | None:
        for parcel in self._parcels_through(last):
            for draft in parcel.drafts:
                draft.may_be_dropped = True
        return await self._send_through(last, Timeout(runtime, 0))

    def _give_up(self, last: Tray, failure: SluiceError) -> None:
        # The last goes first, so that the thread cannot pass over a withdrawn parcel and send a later one.
        for parcel in reversed(self._parcels_through(last)):
            parcel.given_up_for = failure
            self._delivery.outbox.withdraw(parcel)

    def _parcels_through(self, last: Tray) -> list[Parcel]:
        tray, parcels = self._head, list[Parcel]()
        while tray.number <= last.number:
            following = tray.close()
            parcels += tray.load().parcels
            tray = following
        return parcels

    def _settle(self, load: Load, parcel: Parcel, number: tuple[int, int]) -> None:
        if not parcel.accepted:
            self._delivery.outbox.withdraw(parcel)  # Only after this is it known whether the parcel is in doubt.
        if not (unsent := [draft for draft in parcel.drafts if draft.place.origin is None]):
            load.tell(parcel, None)
            return
        cause = error_for(parcel, parcel.given_up_for or unsent[0].dropped_for)
        rows = sum(draft.rows for draft in unsent)
        error = type(cause)(could_not_be_sent(rows, cause))
        load.tell(parcel, error)
        self.unsent.note_failure(number, error)
        if load.logged.setdefault(parcel, error) is error:
            self.unsent.count(rows, {draft.place.channel for draft in unsent}, cause)

    async def _send_on_thread(self) -> None:
        failure = await self._send_through(self._last_tray(), Timeout(BLOCKING, DEFAULT_TIMEOUT_SECONDS))
        if failure and not self._has_warned and self.pid == os.getpid():
            log("warning", "background writes are held in memory until they can be sent: %s", failure)
        self._has_warned = failure is not None
        self.unsent.log_if_due()
        if isinstance(failure, Unusable):
            time.sleep(UNUSABLE_PAUSE_SECONDS)


def _kept_waiting(failure: SluiceError) -> SluiceError:
    kind = QueueFull if isinstance(failure, QueueFull) else QueueUnavailable
    return kind(f"earlier background writes are still waiting to be sent: {failure}")
