"""Gathers many writes into each round trip, for buffers and `*_many` calls."""

from collections.abc import AsyncIterable
from os import getpid

from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, SEND_ROWS, Draft, RowSplitter
from pgsluice._send.encode import Layout
from pgsluice._send.outbox import Parcel
from pgsluice._send.receipts import Piece
from pgsluice._send.sender import Port
from pgsluice.errors import InvalidWrite, SluiceError
from pgsluice.methods import Rows
from pgsluice.wire.message import Priority


class Gatherer:
    def __init__(self, port: Port, insistent: bool = False) -> None:
        """`insistent` is for writes whose calls have returned, which not even a cancellation may drop."""
        self._port, self._insistent = port, insistent
        self._sending: tuple[Parcel, int] | None = None
        self._pid = getpid()
        self._drafts: list[Draft] = []
        self._rows = self._size = self._accepted = 0
        self._open: Layout | None = None
        """The layout of the last draft, if more writes may join it."""
        self._stopped: BaseException | None = None
        self.full = False

    def add(self, layout: Layout, row: bytes, priority: Priority, key: str | None) -> Draft:
        """Returns the draft whose last write this is."""
        if layout is self._open and key is None and self._pid == getpid():
            draft = self._drafts[-1]
            if draft.priority == priority:
                draft.runs[0][1].append(row)
                draft.rows += 1
                draft.size += (size := len(row))
                self._rows += 1
                self._size += size
                self.full = self._size >= SEND_BYTES or self._rows >= SEND_ROWS
                return draft
        draft = Draft(layout.channel, priority, key)
        draft.add(layout, row)
        self.add_draft(draft)
        self._open = layout if key is None else None
        return draft

    def add_draft(self, draft: Draft) -> None:
        self._check_usable()
        self._drafts.append(draft)
        self._rows, self._size, self._open = self._rows + draft.rows, self._size + draft.size, None
        self.full = self._size >= SEND_BYTES or self._rows >= SEND_ROWS or len(self._drafts) >= SEND_MESSAGES

    async def add_all(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> list[Piece]:
        pieces: list[Piece] = []
        starts: dict[Draft, int] = {}

        def add(row: object) -> None:
            layout, values = splitter.split(row)
            draft = self.add(layout, layout.encode(values), priority, None)
            if draft not in starts:
                starts[draft] = draft.rows - 1

        async def send() -> None:
            await self.send()
            _fold(starts, pieces)

        if isinstance(rows, AsyncIterable):
            async for row in rows:
                add(row)
                if self.full:
                    await send()
        else:
            for row in rows:
                add(row)
                if self.full:
                    await send()
        _fold(starts, pieces)
        return pieces

    async def send(self) -> None:
        self._check_usable()
        while self._sending or self._drafts:
            if self._sending is None:
                self._sending = Parcel(self._drafts, self._insistent), self._rows
                self._clear()
            try:
                await self._port.submit(self._sending[0])
            except BaseException as error:
                if isinstance(error, SluiceError) or not self._insistent:
                    self._stopped, self._open = error, None  # Later writes must not be accepted after a gap.
                    self._count_into(error)
                raise
            self._accepted, self._sending = self._accepted + self._sending[1], None

    async def finish(self, error: BaseException | None) -> None:
        """Send what is left, even if `error` ended the gathering, unless sending is what failed."""
        try:
            if error is None or not self._stopped:
                await self.send()
            self._count_into(error)
        finally:
            self._stopped, self._open = InvalidWrite("this buffer's block has ended: start another"), None

    def _clear(self) -> None:
        self._drafts, self._rows, self._size, self._open, self.full = [], 0, 0, None, False

    def _count_into(self, error: BaseException | None) -> None:
        if isinstance(error, SluiceError):
            error.accepted = self._accepted

    def _check_usable(self) -> None:
        if self._pid != getpid():
            self._pid, self._sending = getpid(), None
            self._clear()  # What was gathered before a fork is the parent's to send.
        if self._stopped:
            raise self._stopped


def _fold(starts: dict[Draft, int], pieces: list[Piece]) -> None:
    """Join accepted neighbours, so that a receipt stays small however often the rows' columns change."""
    for draft, start in starts.items():
        piece = draft, start, draft.rows - start
        if pieces and draft.origin:
            before, offset, count = pieces[-1]
            if before.origin == draft.origin and before.first + offset + count == draft.first + start:
                piece = before, offset, pieces.pop()[2] + piece[2]
        pieces.append(piece)
    starts.clear()
