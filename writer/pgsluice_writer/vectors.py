"""One column's values, kept as the bytes that they arrived in for as long as nothing needs to read them. No I/O."""

from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import msgspec

from pgsluice.wire.columns import FIXED, INTEGER_KINDS, UUID_BYTES, Packed, pack_alike, unpack

WIDTHS = {kind: fixed.width for kind, fixed in FIXED.items() if kind != "duration"} | {"uuid": UUID_BYTES}
"""The kinds whose bytes are those that PostgreSQL reads, with the size of one value."""
_WORDS = {1: "B", 2: "H", 4: "I", 8: "Q"}
_SIGN_OF_BYTE = bytes(128) + b"\xff" * 128


class Fixed(msgspec.Struct, frozen=True, gc=False):
    kind: str
    data: bytes
    nulls: bytes = b""
    """As in `Packed`."""

    def __len__(self) -> int:
        return len(self.data) // WIDTHS[self.kind]

    def values(self) -> list[Any]:
        return unpack(Packed(self.kind, len(self), self.data, self.nulls))

    def slice(self, start: int, stop: int) -> "Fixed":
        width = WIDTHS[self.kind]
        return Fixed(self.kind, self.data[start * width : stop * width], self.nulls[start:stop])

    def take(self, indexes: Sequence[int]) -> "Fixed":
        width = WIDTHS[self.kind]
        if word := _WORDS.get(width):
            data = array(word, picked(array(word, self.data), indexes)).tobytes()
        else:
            data = b"".join([self.data[at * width : at * width + width] for at in indexes])
        return Fixed(self.kind, data, _taken_nulls(self.nulls, indexes))

    def planes(self, width: int) -> list[bytes]:
        """Every value's first byte, then every second byte, and so on. Integers may be widened to `width`."""
        own = WIDTHS[self.kind]
        planes = [self.data[at::own] for at in range(own)]
        return [planes[0].translate(_SIGN_OF_BYTE)] * (width - own) + planes if width > own else planes

    def widened(self, kind: str) -> "Fixed":
        if kind == self.kind:
            return self
        return Fixed(kind, bytes(interleaved(self.planes(WIDTHS[kind]), len(self))), self.nulls)


class Texts(msgspec.Struct, frozen=True, gc=False):
    items: list[bytes]
    """Each is valid UTF-8 with no NUL. That of a NULL is empty."""
    nulls: bytes = b""

    def __len__(self) -> int:
        return len(self.items)

    def values(self) -> list[Any]:
        return unpack(Packed("text", len(self), b"\0".join(self.items), self.nulls))

    def slice(self, start: int, stop: int) -> "Texts":
        return Texts(self.items[start:stop], self.nulls[start:stop])

    def take(self, indexes: Sequence[int]) -> "Texts":
        return Texts(picked(self.items, indexes), _taken_nulls(self.nulls, indexes))


class Decoded(msgspec.Struct, frozen=True, gc=False):
    items: list[Any]

    def __len__(self) -> int:
        return len(self.items)

    def values(self) -> list[Any]:
        return self.items.copy()

    def slice(self, start: int, stop: int) -> "Decoded":
        return Decoded(self.items[start:stop])

    def take(self, indexes: Sequence[int]) -> "Decoded":
        return Decoded(picked(self.items, indexes))


Vector = Fixed | Texts | Decoded


def packed(values: Sequence[Any]) -> Vector:
    """As bytes, if they are all of a kind that has such a form."""
    column = pack_alike(values)
    if column and column.kind == "text":
        return Texts(column.data.split(b"\0"), column.nulls)
    return Fixed(column.kind, column.data, column.nulls) if column else Decoded(list(values))


def concatenated(first: Vector, second: Vector) -> Vector:
    if isinstance(first, Texts) and isinstance(second, Texts):
        return Texts(first.items + second.items, _joined_nulls(first, second))
    if isinstance(first, Fixed) and isinstance(second, Fixed):
        kinds = {first.kind, second.kind}
        if len(kinds) == 1 or kinds.issubset(INTEGER_KINDS):
            kind = max(kinds, key=WIDTHS.__getitem__)
            return Fixed(kind, first.widened(kind).data + second.widened(kind).data, _joined_nulls(first, second))
    return Decoded((first.items if isinstance(first, Decoded) else first.values()) + second.values())


def interleaved(planes: Sequence[bytes | int], count: int) -> bytearray:
    """`count` records, each with one byte from every plane. An int is a plane that has that byte throughout."""
    records = bytearray([plane if isinstance(plane, int) else 0 for plane in planes]) * count
    for at, plane in enumerate(planes):
        if not isinstance(plane, int):
            records[at :: len(planes)] = plane
    return records


def picked(items: Sequence[Any], indexes: Sequence[int]) -> list[Any]:
    # One `itemgetter` is the quickest way, but it gives a tuple only for two indexes or more.
    return list(itemgetter(*indexes)(items)) if len(indexes) > 1 else [items[at] for at in indexes]


def _taken_nulls(nulls: bytes, indexes: Sequence[int]) -> bytes:
    return nulls and bytes(picked(nulls, indexes))


def _joined_nulls(first: Fixed | Texts, second: Fixed | Texts) -> bytes:
    if not (first.nulls or second.nulls):
        return b""
    return (first.nulls or bytes(len(first))) + (second.nulls or bytes(len(second)))
