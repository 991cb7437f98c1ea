"""Many rows as typed columns, whose bytes the service can hand to PostgreSQL without reading each value.

A column is only another way to write its values down. `unpack` gives exactly what `decode_rows` would have given for
the same values sent as rows, so nothing that is promised depends on which way they travelled.

A fixed-width value is in PostgreSQL's own binary form. The column of `[7, None, 300]`, for example, is
`Packed("int2", 3, b"\\x00\\x07\\x00\\x00\\x01\\x2c", nulls=b"\\x00\\x01\\x00")`. A NULL keeps its place in the data,
and what stands there is ignored.
"""

import math
import struct
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, chain, pairwise, repeat
from operator import add, attrgetter, is_, mul, sub
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from pgsluice.wire.values import FLOAT4_OID, Typed, decode_values, encode_row

MICROSECOND = timedelta(microseconds=1)
# PostgreSQL counts days and microseconds from here.
EPOCH = datetime(2000, 1, 1)
EPOCH_IN_UTC = EPOCH.replace(tzinfo=UTC)
# The first and last years are left out, since a change of zone could take them past what Python can hold.
FIRST_MOMENT, LAST_MOMENT = ((datetime(year, 1, 1) - EPOCH) // MICROSECOND for year in (2, 9999))


class Packed(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One column of `count` values."""

    kind: str
    count: int
    data: bytes
    nulls: bytes = b""
    """A byte for each value, which is 1 for NULL. It may be left empty if there is none."""
    children: tuple["Packed", ...] = ()
    """The items of a column of lists, the fields of one of records, or the lengths of one of bytes."""


class Columns(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Stands in a run in place of the array of rows."""

    columns: list[Packed]


class FixedKind(NamedTuple):
    code: str
    """The `array` module's letter for the numbers that it is stored as."""
    width: int
    values_of: Callable[[list[Any]], Iterable[Any]] | None = None
    """Turns those numbers into its values."""
    limits: tuple[int, int] | None = None


def _after(start: date | timedelta, unit: timedelta) -> Callable[[list[int]], Iterable[Any]]:
    return lambda numbers: map(add, repeat(start), map(mul, repeat(unit), numbers))


def _times_of_day(numbers: list[int]) -> Iterable[Any]:
    return map(datetime.time, _after(EPOCH, MICROSECOND)(numbers))


def _float4(number: float) -> Typed | float:
    """Nine digits tell any two apart. A NaN is a plain one, since in most columns it stands for NULL."""
    return number if math.isnan(number) else Typed(FLOAT4_OID, f"{number:.9g}")


_DAYS = (date.min - EPOCH.date()).days, (date.max - EPOCH.date()).days
FIXED = {
    "int1": FixedKind("b", 1),
    "int2": FixedKind("h", 2),
    "int4": FixedKind("i", 4),
    "int8": FixedKind("q", 8),
    "float4": FixedKind("f", 4, lambda numbers: map(_float4, numbers)),
    "float8": FixedKind("d", 8),
    "bool": FixedKind("b", 1, lambda numbers: map(bool, numbers), (0, 1)),
    "date": FixedKind("i", 4, _after(EPOCH.date(), timedelta(days=1)), _DAYS),
    "time": FixedKind("q", 8, _times_of_day, (0, 86_400_000_000 - 1)),
    "timestamp": FixedKind("q", 8, _after(EPOCH, MICROSECOND), (FIRST_MOMENT, LAST_MOMENT)),
    "timestamptz": FixedKind("q", 8, _after(EPOCH_IN_UTC, MICROSECOND), (FIRST_MOMENT, LAST_MOMENT)),
    "duration": FixedKind("q", 8, _after(timedelta(), MICROSECOND)),
}
INTEGER_KINDS = ("int1", "int2", "int4", "int8")
UUID_BYTES = 16


def holds_columns(rows: bytes | msgspec.Raw) -> bool:
    """Columns are a map with one entry, where rows are an array."""
    return bytes(memoryview(rows)[:1]) == b"\x81"


def big_endian(code: str, numbers: Sequence[Any]) -> bytes:
    """Raises `struct.error` for a number that is out of range. An `array` would take twice as long."""
    return struct.pack(f">{len(numbers)}{code}", *numbers)


def swapped(code: str, data: "bytes | array[Any]") -> "array[Any]":
    """Turns big-endian numbers into this machine's, or the reverse."""
    numbers = array(code, data)
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers


def numbers_of(code: str, data: bytes) -> list[Any]:
    return swapped(code, data).tolist()


def integer_kind(least: int, most: int) -> str:
    """The narrowest that holds both, so that small numbers take little room in the queue."""
    bits = max(most, ~least).bit_length() + 1
    return next((kind for kind in INTEGER_KINDS if bits <= 8 * FIXED[kind].width), "int8")


def pack(values: Sequence[Any]) -> Packed:
    """Values of mixed or unusual types are packed as a row's would be. That may raise InvalidWrite."""
    return pack_alike(values) or Packed("values", len(values), encode_row(values))


def pack_alike(values: Sequence[Any]) -> Packed | None:
    classes, present, nulls = set(map(type, values)), values, b""
    if NoneType in classes and len(classes) == 2:
        classes.remove(NoneType)
        filler = next(value for value in values if value is not None)
        filler = "" if type(filler) is str else filler
        present = [filler if value is None else value for value in values]
        nulls = bytes(map(is_, values, repeat(None)))
    if len(classes) == 1 and (packer := _PACKERS.get(classes.pop())):
        try:
            kind, data = packer(present)
            return Packed(kind, len(values), data, nulls)
        except (OverflowError, TypeError, ValueError, struct.error):
            pass  # Some value is out of its kind's range, or times with and without a zone are mixed.
    return None


def pack_rows(rows: Iterable[Iterable[Any]], width: int) -> list[Packed]:
    # `zip` would make an iterator for each row, which sets the garbage collector off.
    values = list(chain.from_iterable(rows))
    return [pack(values[at::width]) for at in range(width)]


def is_within(kind: str, data: bytes) -> bool:
    code, width, _, limits = FIXED[kind]
    if limits is None or not data:
        return True
    if width > 2:
        # The first two bytes of each number are usually enough to tell, and are often the same throughout.
        leading = swapped("h", array("h", data)[:: width // 2])
        distinct = leading[:1] if leading[:1] * len(leading) == leading else set(leading)
        shift = 8 * (width - 2)
        if limits[0] >> shift < min(distinct) and max(distinct) < limits[1] >> shift:
            return True
    numbers = numbers_of(code, data)
    return bool(limits[0] <= min(numbers) and max(numbers) <= limits[1])


def bytes_of_names(column: Packed) -> int:
    """A record's names are sent once and read for every value. They count towards its size as often."""
    own = len(column.data) * abs(column.count) if column.kind == "record" else 0
    return own + sum(map(bytes_of_names, column.children))


def unpack(column: Packed) -> list[Any]:
    """The column must be known to be sound. Lists and records are given as an application would hold them."""
    if fixed := FIXED.get(column.kind):
        values = numbers_of(fixed.code, column.data)
        values = list(fixed.values_of(values)) if fixed.values_of else values
    else:
        values = _UNPACKERS[column.kind](column)
    if 1 in column.nulls:
        return [None if is_null else value for value, is_null in zip(values, column.nulls, strict=True)]
    return values


def _integers(values: Sequence[int]) -> tuple[str, bytes]:
    kind = integer_kind(min(values), max(values))
    return kind, big_endian(FIXED[kind].code, values)


def _texts(values: Sequence[str]) -> tuple[str, bytes]:
    data = "\0".join(values).encode()
    if data.count(0) != len(values) - 1:
        raise ValueError("a value holds the separator")
    return "text", data


def _moments(values: Sequence[datetime]) -> tuple[str, bytes]:
    kind, epoch = ("timestamp", EPOCH) if values[0].utcoffset() is None else ("timestamptz", EPOCH_IN_UTC)
    # Dividing by a timedelta takes twice as long.
    spans = map(sub, values, repeat(epoch))
    data = big_endian("q", [(span.days * 86_400 + span.seconds) * 1_000_000 + span.microseconds for span in spans])
    if not is_within(kind, data):
        raise OverflowError
    return kind, data


def _dates(values: Sequence[date]) -> tuple[str, bytes]:
    return "date", big_endian("i", list(map(sub, map(date.toordinal, values), repeat(EPOCH.toordinal()))))


def _split(column: Packed) -> list[str]:
    return column.data.decode().split("\0") if column.count else []


def _cut(whole: Any, lengths: Iterable[int]) -> list[Any]:
    return [whole[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def _records(column: Packed) -> list[dict[str, Any]]:
    names = column.data.decode().split("\0")
    return [dict(zip(names, fields, strict=True)) for fields in zip(*map(unpack, column.children), strict=True)]


_PACKERS: dict[type, Callable[[Sequence[Any]], tuple[str, bytes]]] = {
    int: _integers,
    str: _texts,
    float: lambda values: ("float8", big_endian("d", values)),
    bool: lambda values: ("bool", bytes(values)),
    datetime: _moments,
    date: _dates,
    UUID: lambda values: ("uuid", b"".join(map(attrgetter("bytes"), values))),
}
_UNPACKERS: dict[str, Callable[[Packed], list[Any]]] = {
    "text": _split,
    "decimal": lambda column: list(map(Decimal, _split(column))),
    "uuid": lambda column: msgspec.convert(_cut(column.data, repeat(UUID_BYTES, column.count)), list[UUID]),
    "bytes": lambda column: _cut(column.data, unpack(column.children[0])),
    "list": lambda column: _cut(unpack(column.children[1]), unpack(column.children[0])),
    "record": _records,
    "values": lambda column: decode_values(column.data),
}
