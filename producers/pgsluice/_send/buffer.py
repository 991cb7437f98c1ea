"""Gathers many writes into each round trip, for buffers and `*_many` calls.

A buffered call returns before its write is sent, so no interruption may drop it. A write joins the buffer by one
append to a list. A parcel stays in the buffer until it is accepted, and submitting it again does no harm.
"""

from collections.abc import AsyncIterable
from os import getpid
from typing import NamedTuple

from pgsluice._send.context import Context
from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, SEND_ROWS, Draft, Parcel, Place
from pgsluice._send.encode import Layout, Rows, RowSplitter
from pgsluice._send.receipts import Piece, add_piece
from pgsluice._send.sender import Port
from pgsluice.errors import InvalidWrite, OutcomeUnknown, SluiceError
from pgsluice.wire.message import Priority


class _Contents(NamedTuple):
    accepted_rows: int = 0
    unsent: tuple[Parcel, ...] = ()
    """There are several only after an interrupted send, whose parcel can take no more writes."""


class Gatherer:
    def __init__(self, port: Port, insistent: bool = False) -> None:
        """`insistent` is for writes whose calls have returned, which not even a cancellation may drop."""
        self._port, self._insistent, self._pid = port, insistent, getpid()
        self._contents = _Contents()
        self._open: tuple[Layout, Draft, list[bytes], Parcel] | None = None
        """The last draft and its rows, if more writes may join it."""
        self._rows = self._size = 0
        """These only decide when to send, so an interruption may leave them a little out."""
        self._stopped: BaseException | None = None
        self.full = False

    def add(self, layout: Layout, row: bytes, priority: Priority, key: str | None, context: Context) -> Piece:
        if (last := self._open) and last[0] is layout and key is None and self._pid == getpid():
            _, draft, rows, parcel = last
            if draft.priority == priority and (draft.context is context or draft.context == context):
                offset = len(rows)
                rows.append(row)
                if parcel.sealed or len(rows) != offset + 1:
                    raise _shared()
                draft.size += (size := len(row))
                self._rows += 1
                self._size += size
                self.full = self._size >= SEND_BYTES or self._rows >= SEND_ROWS
                return draft.place, offset, 1
        draft = Draft(layout.channel, priority, key, context)
        draft.add(layout, row)
        parcel = self.add_draft(draft)
        if key is None and parcel.drafts[-1] is draft:
            self._open = layout, draft, draft.runs[0][1], parcel
        return draft.place, 0, 1

    def add_draft(self, draft: Draft) -> Parcel:
        self._check_usable()
        self._open = None
        accepted_rows, unsent = self._contents
        if not unsent or unsent[-1].sealed:
            unsent += (Parcel([], self._insistent),)
            self._contents = _Contents(accepted_rows, unsent)
        parcel = unsent[-1]
        parcel.drafts.append(draft)
        if parcel.sealed or parcel not in self._contents.unsent:
            raise _shared()
        self._rows, self._size = self._rows + draft.rows, self._size + draft.size
        self.full = self._size >= SEND_BYTES or self._rows >= SEND_ROWS or len(parcel.drafts) >= SEND_MESSAGES
        return parcel

    async def add_all(self, splitter: RowSplitter, rows: Rows, priority: Priority, context: Context) -> list[Piece]:
        pieces: list[Piece] = []
        firsts: dict[Place, int] = {}
        lasts: dict[Place, int] = {}

        def add(row: object) -> None:
            layout, values = splitter.split(row)
            place, offset, _ = self.add(layout, layout.encode(values), priority, None, context)
            firsts.setdefault(place, offset)
            lasts[place] = offset

        def note_pieces() -> None:
            for place, first in firsts.items():
                add_piece(pieces, (place, first, lasts[place] - first + 1))
            firsts.clear()
            lasts.clear()

        if isinstance(rows, AsyncIterable):
            async for row in rows:
                add(row)
                if self.full:
                    await self.send()
                    note_pieces()
        else:
            for row in rows:
                add(row)
                if self.full:
                    await self.send()
                    note_pieces()
        note_pieces()
        return pieces

    async def send(self) -> None:
        self._check_usable()
        self._open, self._rows, self._size, self.full = None, 0, 0, False
        while self._contents.unsent:
            parcel = self._contents.unsent[0]
            parcel.sealed = True
            try:
                if parcel.drafts:
                    await self._port.submit(parcel)
            except BaseException as error:
                if parcel.is_withdrawn:
                    self._stopped, self._open = error, None  # Later writes must not be accepted after a gap.
                    self._count_into(error)
                raise
            accepted_rows, unsent = self._contents
            if unsent and unsent[0] is parcel:
                self._contents = _Contents(accepted_rows + sum(draft.rows for draft in parcel.drafts), unsent[1:])

    async def finish(self, error: BaseException | None) -> None:
        """Send what is left, even if `error` ended the gathering, unless sending is what failed."""
        try:
            if error is None or not self._stopped:
                await self.send()
            self._count_into(error)
        finally:
            self._stopped, self._open = InvalidWrite("this buffer's block has ended: start another"), None

    def _count_into(self, error: BaseException | None) -> None:
        if isinstance(error, SluiceError):
            error.accepted = self._contents.accepted_rows

    def _check_usable(self) -> None:
        if self._pid != getpid():
            # What was gathered before a fork is the parent's to send.
            self._contents, self._open = _Contents(self._contents.accepted_rows), None
            self._pid = getpid()
        if self._stopped:
            raise self._stopped


def _shared() -> SluiceError:
    return OutcomeUnknown("another thread or a signal handler used this buffer in mid-call: give each its own")
