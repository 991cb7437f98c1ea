"""What a write method returns: which writes it stands for, and how to wait for them."""

from collections.abc import Sequence

import msgspec

from pgsluice._send.drafts import Place
from pgsluice._send.sender import Port
from pgsluice.errors import SluiceError
from pgsluice.wire.sends import Span

Piece = tuple[Place, int, int]
"""A draft's place, the offset of the receipt's first write in that draft, and how many writes it has there."""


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
        pieces: list[Piece] = []
        for piece in self._pieces:
            add_piece(pieces, piece)
        return list(map(_span, pieces))


def add_piece(pieces: list[Piece], piece: Piece) -> None:
    """Join accepted neighbours, so that a receipt stays small however often the rows' columns change."""
    if pieces and pieces[-1][0].origin and piece[0].origin:
        before, after = _span(pieces[-1]), _span(piece)
        if (before.producer, before.channel, before.last + 1) == (after.producer, after.channel, after.first):
            place, offset, count = pieces[-1]
            pieces[-1] = place, offset, count + piece[2]
            return
    pieces.append(piece)


def _span(piece: Piece) -> Span:
    place, offset, count = piece
    if (origin := place.origin) is None:
        raise SluiceError("this write has not been accepted: wait for it after its buffered() block")
    first = origin.first + offset
    return Span(origin.producer, place.channel, first, first + count - 1, origin.accepted_at, origin.transaction_id)
