"""Frames columns as binary COPY data or as a binary array, with no Python step for each value. No I/O.

In both formats a value is its length in four bytes, which is -1 for NULL, and then its bytes. COPY also starts each
row with a count of its values. So a row is a run of bytes of fixed size, broken wherever a value's size varies:

    count | 8, id | 4, n | length of label  ‖  label  ‖  8, at

The fixed bytes are built for all rows at once, from *planes*: a plane is one byte of every row, and is put in place
by a single strided copy. If nothing varies, that is all. Otherwise they are cut wherever a varying value belongs, and
joined with those values. Above, one piece runs from a row's `at` to the next row's length of label.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from operator import mul, sub
from typing import NamedTuple

from pgsluice.wire.columns import INTEGER_KINDS, big_endian
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.decode.columns import FLIPPED
from pgsluice_writer.vectors import WIDTHS, Fixed, Texts, Vector, interleaved

_COPY_HEADER, _COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_KINDS = {
    oids.INT2: "int2",
    oids.INT4: "int4",
    oids.INT8: "int8",
    oids.FLOAT4: "float4",
    oids.FLOAT8: "float8",
    oids.BOOL: "bool",
    oids.DATE: "date",
    oids.TIME: "time",
    oids.TIMESTAMP: "timestamp",
    oids.TIMESTAMPTZ: "timestamptz",
    oids.UUID: "uuid",
}
# Rows are cut apart this many at a time, so that one compiled format serves every batch, and the pieces stay in the
# processor's cache until they are joined.
CUT_ROWS = 256

Plane = bytes | int


class Field(NamedTuple):
    """One column as the server reads it."""

    planes: Sequence[Plane]
    varying: Sequence[bytes] | None = None
    """What follows the planes in each row."""


def passed_through(vector: Vector, column: Column) -> Field | None:
    """None unless the vector's bytes are already values of the column's type."""
    if isinstance(vector, Texts):
        return varying_field(vector.items, vector.nulls) if column.type in oids.TEXTS or column.is_enum else None
    if not isinstance(vector, Fixed) or (kind := _KINDS.get(column.type)) is None:
        return None
    width = WIDTHS[kind]
    is_narrower = {kind, vector.kind}.issubset(INTEGER_KINDS) and WIDTHS[vector.kind] < width
    if vector.kind != kind and not is_narrower:
        return None
    if 1 not in vector.nulls:
        return Field([*width.to_bytes(4), *vector.planes(width)])
    values = chain.from_iterable(_cut(vector.widened(kind).data, (width,)))
    return varying_field(list(map(mul, values, vector.nulls.translate(FLIPPED))), vector.nulls)


def varying_field(items: Sequence[bytes], nulls: bytes) -> Field:
    """The item of a NULL must be empty."""
    lengths = list(map(len, items))
    if 1 in nulls:
        lengths = list(map(sub, lengths, nulls))
    try:
        return Field([0, 0, 0, bytes(lengths)], items)
    except ValueError:  # Some length needs more than its last byte.
        return Field(Fixed("int4", big_endian("i", lengths)).planes(4), items)


def copy_bytes(fields: Sequence[Field], rows: int) -> bytes:
    return b"".join([_COPY_HEADER, *_framed([Field(list(len(fields).to_bytes(2))), *fields], rows), _COPY_TRAILER])


def array_bytes(field: Field, rows: int, element_type: int, has_null: bool) -> bytes:
    dimensions, first_index = 1, 1
    header = struct.pack("!iiIii", dimensions, has_null, element_type, rows, first_index)
    return b"".join([header, *_framed([field], rows)])


def _framed(fields: Iterable[Field], rows: int) -> list[bytes | bytearray]:
    """The rows' bytes, in several stretches."""
    planes: list[Plane] = []
    varying: dict[int, Sequence[bytes]] = {}  # By how many of a row's fixed bytes come before each.
    for field in fields:
        planes += field.planes
        if field.varying is not None:
            varying[len(planes)] = field.varying
    fixed = interleaved(planes, rows)
    if not (varying and rows):
        return [fixed]
    lead = min(varying)  # These first bytes of each row end the piece that began in the row before.
    widths = tuple([stop - start for start, stop in pairwise([*varying, len(planes) + lead])])
    fixed += bytes(lead)  # This stands for a row after the last, and is taken off again below.
    stretches: list[bytes | bytearray] = [fixed[:lead]]
    for number, cuts in enumerate(_cut(memoryview(fixed)[lead:], widths)):
        pieces = [b""] * (2 * len(cuts))
        pieces[1::2] = cuts
        for at, values in enumerate(varying.values()):
            pieces[2 * at :: 2 * len(varying)] = values[number * CUT_ROWS : (number + 1) * CUT_ROWS]
        stretches.append(b"".join(pieces))
    stretches[-1] = stretches[-1][:-lead]
    return stretches


def _cut(data: bytes | memoryview, widths: tuple[int, ...]) -> Iterator[tuple[bytes, ...]]:
    """Cut each row into pieces of these widths. Gives the pieces of CUT_ROWS rows at a time."""
    row_bytes, cutter = sum(widths), _whole_cutter(widths, CUT_ROWS)
    whole = len(data) - len(data) % cutter.size
    yield from cutter.iter_unpack(memoryview(data)[:whole])
    if whole < len(data):
        yield _cutter(widths, (len(data) - whole) // row_bytes).unpack_from(data, whole)


def _cutter(widths: tuple[int, ...], rows: int) -> struct.Struct:
    return struct.Struct("".join(f"{width}s" for width in widths) * rows)


_whole_cutter = lru_cache(maxsize=64)(_cutter)
