"""What a write method returns: which writes it stands for, and how to wait for them."""

from collections.abc import Sequence

import msgspec

from pgsluice._send.drafts import Draft
from pgsluice._send.outcomes import Span
from pgsluice._send.sender import Port
from pgsluice.errors import SluiceError

Piece = tuple[Draft, int, int]
"""A draft, the offset of the receipt's first write in it, and how many it has there."""


class BaseReceipt(msgspec.Struct, eq=False):
    """A Struct, since a buffer makes one for every write and these are the quickest to make."""

    _port: Port | None
    _pieces: Sequence[Piece]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.rows} writes>"

    @property
    def rows(self) -> int:
        """How many writes this receipt stands for."""
        return sum(count for _, _, count in self._pieces)

    async def _wait(self, timeout: float | None) -> None:
        if self._port is not None:
            await self._port.wait(self._spans(), timeout)
            self._port = None  # Committed for good, whatever the queue forgets later.

    def _spans(self) -> list[Span]:
        spans: list[Span] = []
        for draft, offset, count in self._pieces:
            if (origin := draft.origin) is None:
                raise SluiceError("this write has not been accepted: wait for it after its buffered() block")
            first = draft.first + offset
            span = Span(origin.producer, draft.channel, first, first + count - 1, origin.transaction_id)
            if spans and spans[-1]._replace(first=first, last=span.last) == span and spans[-1].last + 1 == first:
                spans[-1] = spans[-1]._replace(last=span.last)
            else:
                spans.append(span)
        return spans
