"""What `background()` returns: write methods that hand each write to the courier."""

from collections.abc import Sequence
from typing import Any, Literal

from pgsluice._send.background.helper import BLOCKING
from pgsluice._send.background.lingering import Gathering
from pgsluice._send.background.trays import Entry
from pgsluice._send.context import Context
from pgsluice._send.drafts import Draft, Parcel, Place, Single
from pgsluice._send.encode import Layout
from pgsluice._send.receipts import BaseReceipt, Values
from pgsluice._send.sender import Backend, Sender
from pgsluice._send.timeout import Timeout
from pgsluice._send.writers import BaseWriter, ReceiptType
from pgsluice.errors import InvalidSetting, SluiceError
from pgsluice.methods import Returns
from pgsluice.queues.runtime import Runtime, run_blocking
from pgsluice.wire.message import Priority
from pgsluice.wire.sends import Progress, Span

WhenFull = Literal["wait", "drop"]


def drops_when_full(when_full: WhenFull) -> bool:
    if when_full not in ("wait", "drop"):
        raise InvalidSetting(f'when_full is "wait" or "drop", not {when_full!r}')
    return when_full == "drop"


class HandOver:
    """A port that accepts a parcel by holding it."""

    def __init__(self, sender: Sender, drops: bool) -> None:
        self.sender, self.drops = sender, drops

    async def submit(self, parcel: Parcel) -> None:
        try:
            await self._hold(parcel, self.sender.runtime)
        except SluiceError:
            parcel.withdrawn = True
            if not parcel.accepted:  # The thread that watches bulk calls may have found room for it.
                raise

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        return await self.sender.wait(spans, timeout)

    def watch(self, gathering: Gathering) -> None:
        self.sender.process.lingering.watch(gathering, self._hold_if_there_is_room)

    async def add(self, entry: Entry, rows: int, size: int, runtime: Runtime) -> None:
        if refusal := self.sender.refusal():
            raise refusal
        await self.sender.process.courier.add(entry, rows, size, runtime, self.drops)

    async def _hold(self, parcel: Parcel, runtime: Runtime) -> None:
        if not parcel.accepted:
            rows, size = sum(draft.rows for draft in parcel.drafts), sum(draft.size for draft in parcel.drafts)
            for draft in parcel.drafts:
                draft.may_be_dropped = self.drops
            await self.add(parcel, rows, size, runtime)
            parcel.accepted = True

    async def _hold_if_there_is_room(self, parcel: Parcel) -> None:
        # It must not wait for room, since its owner may give the parcel up meanwhile.
        if not (parcel.withdrawn or self.sender.refusal()) and self.sender.process.courier.has_room:
            await self._hold(parcel, BLOCKING)


class BaseBackgroundReceipt(BaseReceipt):
    """Its writes may not have been sent yet."""

    @property
    def token(self) -> str:
        """A token names the writes' place in the queue, so this sends them first if they are still held."""
        run_blocking(self._until_sent(Timeout(BLOCKING, None), BLOCKING))
        return super().token

    async def _wait(self, timeout: float | None) -> Values:
        if isinstance(port := self._port, HandOver):
            wait = Timeout(port.sender.runtime, timeout)
            if await self._until_sent(wait, port.sender.runtime):
                timeout = timeout and round(wait.seconds_left, 3)
        return await super()._wait(timeout)

    async def _until_sent(self, wait: Timeout, runtime: Runtime) -> bool:
        """Returns whether it had to send."""
        is_held = not all(place.origin or place.failure for place, _, _ in self._pieces)
        if is_held and isinstance(self._port, HandOver):
            await self._port.sender.process.courier.finish(runtime, wait)
        return is_held


class BaseBackground(BaseWriter[Returns, ReceiptType]):
    _port: HandOver
    _backend: Backend

    def __init__(self, sender: Sender, context: Context, when_full: WhenFull) -> None:
        self._sender = self._backend = sender
        self._port, self._context = HandOver(sender, drops_when_full(when_full)), context

    def _write(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Single:
        row, size = layout.hold(values)
        if priority != "normal" or key is not None:
            key = Draft(layout.channel, priority, key).key  # It checks both.
        place = Place(layout.channel, None, bool(layout.shape.returning))
        return Single(layout, row, size, priority, key, self._context, place, self._port.drops)

    def _add_at_once(self, write: Single) -> bool:
        tray = self._port.sender.process.courier.tail
        return tray.is_announced and tray.add(write, 1, write.size + write.context.size)

    async def _add(self, write: Single) -> ReceiptType:
        if not self._add_at_once(write):
            await self._port.add(write, 1, write.size + write.context.size, self._port.sender.runtime)
        return self._receipt(self._port, ((write.place, 0, 1),))
