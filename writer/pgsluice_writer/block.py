"""The values of many writes of one shape. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from operator import add, itemgetter
from typing import Any

import msgspec

from pgsluice.wire.columns import INTEGER_KINDS
from pgsluice_writer.vectors import Decoded, Fixed, Vector, concatenated, picked

Row = tuple[Any, ...]


class Block(msgspec.Struct, eq=False, gc=False):
    """A table of values, with a row for each write. Planning and the statement forms see values only through this.

    It holds decoded rows, or the columns that they arrived as. Code that works column by column should ask for
    `column` or `columns`, and leave `rows`, which decodes every value, to the reference form.
    """

    _rows: list[Row] | None
    vectors: Sequence[Vector] = ()
    """There are none unless it holds columns."""

    @classmethod
    def of_vectors(cls, vectors: Sequence[Vector]) -> "Block":
        return cls(None, vectors)

    def __len__(self) -> int:
        return len(self.vectors[0]) if self._rows is None else len(self._rows)

    @property
    def rows(self) -> list[Row]:
        if self._rows is None:
            self._rows = list(zip(*self.columns(), strict=True))
        return self._rows

    def column(self, at: int) -> list[Any]:
        return self.vectors[at].values() if self.vectors else list(map(itemgetter(at), self.rows))

    def holds_only_integers(self, at: int) -> bool:
        """True if that can be told without a look at each value."""
        vector = self.vectors[at] if self.vectors else None
        return type(vector) is Fixed and vector.kind in INTEGER_KINDS and 1 not in vector.nulls

    def columns(self) -> Iterable[Sequence[Any]]:
        return [vector.values() for vector in self.vectors] or zip(*self.rows, strict=True)

    def take(self, indexes: Sequence[int]) -> "Block":
        if self.vectors:
            return Block.of_vectors([vector.take(indexes) for vector in self.vectors])
        return Block(picked(self.rows, indexes))

    def slice(self, start: int, stop: int) -> "Block":
        if start == 0 and stop >= len(self):
            return self
        if self.vectors:
            return Block.of_vectors([vector.slice(start, stop) for vector in self.vectors])
        return Block(self.rows[start:stop])

    def with_columns(self, extra: Sequence[Vector]) -> "Block":
        if self.vectors:
            return Block.of_vectors([*self.vectors, *extra])
        return Block(list(map(add, self.rows, zip(*[vector.values() for vector in extra], strict=False))))

    def only_columns(self, positions: Sequence[int]) -> "Block":
        if self.vectors and positions:
            return Block.of_vectors([self.vectors[at] for at in positions])
        return Block([tuple([row[at] for at in positions]) for row in self.rows])

    def converting(self, at: int, convert: Callable[[Any], Any]) -> "Block":
        if self.vectors:
            converted = Decoded(list(map(convert, self.column(at))))
            return Block.of_vectors([*self.vectors[:at], converted, *self.vectors[at + 1 :]])
        return Block([(*row[:at], convert(row[at]), *row[at + 1 :]) for row in self.rows])

    def extend(self, other: "Block") -> None:
        """Columns stay columns only if both have them."""
        if other.vectors and not self:
            self._rows, self.vectors = None, other.vectors
        elif other.vectors and self.vectors:
            self._rows, self.vectors = None, list(map(concatenated, self.vectors, other.vectors))
        else:
            self.rows.extend(other.rows)
            self.vectors = ()
