"""What a write method returns: which writes it stands for, and how to wait for them."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec

from pgsluice._send.drafts import Origin, Place
from pgsluice._send.outcomes import first_problem
from pgsluice._send.sender import Port
from pgsluice._send.tokens import Token
from pgsluice.errors import SluiceError
from pgsluice.wire.returned import load_returned
from pgsluice.wire.sends import Span

Values = list[dict[str, Any]] | None
"""The rows that `returning` asked for. It is None if the write did not ask."""
Piece = tuple[Place, int, int]
"""A draft's place, the offset of the receipt's first write in that draft, and how many writes it has there."""


class BaseReceipt(msgspec.Struct, eq=False):
    """A Struct, since a buffer makes one for every write and these are the quickest to make."""

    _port: Port | None
    _pieces: Sequence[Piece]
    _values: Values = None
    _token: Token | None = None
    """The token that it was made from, if any. `_wait` checks its signature."""

    @classmethod
    def _of_token(cls, port: Port, text: str) -> Self:
        token = Token.parse(text)
        return cls(port, list(map(_piece, token.spans)), None, token)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.rows} writes>"

    @property
    def rows(self) -> int:
        """How many writes this receipt stands for."""
        return sum(count for _, _, count in self._pieces)

    @property
    def token(self) -> str:
        """A string from which `receipt()` makes this receipt again, in any process that has the same queue."""
        return (self._token or Token.of(self._spans())).text

    async def _wait(self, timeout: float | None) -> Values:
        if (port := self._port) is not None:
            answers = await port.wait(spans := self._spans(), timeout)
            if self._token:
                answers = list(map(self._token.vetted, answers))
            if problem := first_problem(spans, answers):
                raise problem
            if spans and spans[0].returns:
                self._values = load_returned(answers[0].returned)
            self._port = None  # Committed for good, whatever the queue forgets later.
        return self._values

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
    if failure := place.failure:
        raise type(failure)(str(failure))
    if (origin := place.origin) is None:
        raise SluiceError(
            "this write has not been accepted: wait for it after its buffered() block, in the process that made it"
        )
    first = origin.first + offset
    details = origin.accepted_at, origin.transaction_id, origin.floor, place.returns
    return Span(origin.producer, place.channel, first, first + count - 1, *details)


def _piece(span: Span) -> Piece:
    origin = Origin(span.producer, span.first, span.accepted_at, span.transaction_id, span.floor)
    return Place(span.channel or "", origin, span.returns), 0, span.last - span.first + 1
