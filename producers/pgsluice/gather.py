"""Gathers many writes into each round trip, for buffers and `*_many` calls."""

import os
from collections.abc import AsyncIterable

from pgsluice.drafts import SEND_BYTES, SEND_MESSAGES, SEND_ROWS, Draft, RowSplitter
from pgsluice.errors import InvalidWrite, SluiceError
from pgsluice.layout import Layout
from pgsluice.message import Priority
from pgsluice.methods import Rows
from pgsluice.receipts import Piece
from pgsluice.sender import Port


class Gatherer:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._pid = os.getpid()
        self._drafts: list[Draft] = []
        self._rows = self._size = self._accepted = 0
        self._stopped: BaseException | None = None
        self.full = False

    def add(self, layout: Layout, row: bytes, priority: Priority, key: str | None) -> Draft:
        """Returns the draft whose last write this is."""
        if self._stopped or self._pid != os.getpid():
            self._check_usable()
        if key is None and self._drafts and (draft := self._drafts[-1]).can_take(layout, priority):
            draft.runs[0][1].append(row)
            draft.rows += 1
            draft.size += len(row)
            self._rows += 1
            self._size += len(row)
            self.full = self._rows >= SEND_ROWS or self._size >= SEND_BYTES
        else:
            draft = Draft(layout.channel, priority, key)
            draft.add(layout, row)
            self.add_draft(draft)
        return draft

    def add_draft(self, draft: Draft) -> None:
        self._check_usable()
        self._drafts.append(draft)
        self._rows += draft.rows
        self._size += draft.size
        self.full = self._rows >= SEND_ROWS or self._size >= SEND_BYTES or len(self._drafts) >= SEND_MESSAGES

    async def add_all(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> list[Piece]:
        starts: dict[Draft, int] = {}

        def add(row: object) -> None:
            layout, values = splitter.split(row)
            draft = self.add(layout, layout.encode(values), priority, None)
            if draft not in starts:
                starts[draft] = draft.rows - 1

        if isinstance(rows, AsyncIterable):
            async for row in rows:
                add(row)
                if self.full:
                    await self.send()
        else:
            for row in rows:
                add(row)
                if self.full:
                    await self.send()
        return [(draft, start, draft.rows - start) for draft, start in starts.items()]

    async def send(self) -> None:
        self._check_usable()
        drafts, rows = self._drafts, self._rows
        self._drafts, self._rows, self._size, self.full = [], 0, 0, False
        try:
            if drafts:
                await self._port.submit(drafts)
        except BaseException as error:
            # Later writes must not be accepted after a gap.
            self._stopped = error
            self.count_into(error)
            raise
        self._accepted += rows

    async def finish(self, error: BaseException | None) -> None:
        """Send what is left, even if `error` ended the gathering, unless sending is what failed."""
        try:
            if error is None or not self._stopped:
                await self.send()
            self.count_into(error)
        finally:
            self._stopped = InvalidWrite("this buffer's block has ended: start another")

    def count_into(self, error: BaseException | None) -> None:
        if isinstance(error, SluiceError):
            error.accepted = self._accepted

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            # What was gathered before a fork is the parent's to send.
            self._pid, self._drafts, self._rows, self._size = os.getpid(), [], 0, 0
        if self._stopped:
            raise self._stopped
