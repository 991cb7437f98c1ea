"""Rows as MessagePack, keeping each value's type, so that the service binds what psycopg would have."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from msgspec.msgpack import Ext, decode, encode

from pgsluice.errors import InvalidWrite
from pgsluice.wire.json_text import check_nesting, fields_of, to_json
from pgsluice.wire.rules import ColumnRule
from pgsluice.wire.scalars import built_in, items_of
from pgsluice.wire.text_forms import JSONB_OID as JSONB_OID
from pgsluice.wire.text_forms import text_form_of

FLOAT4_OID, TEXT_OID = 700, 25


class Code:
    """MessagePack extension types. Left to itself, msgspec would turn most of these into strings."""

    DECIMAL = 1
    UUID = 2
    DATE = 3
    TIME = 4
    DATETIME = 5
    INTERVAL = 6
    BIG_INTEGER = 7
    BROKEN_TEXT = 8
    TYPED = 9
    REFERENCE = 10


class Typed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Any other value: its built-in type, and its text form."""

    oid: int
    text: str
    is_declared: bool = False
    """The caller asked for jsonb, with psycopg's `Jsonb`. Any other JSON takes its column's type."""


class Reference(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A column of the row that an earlier write in the same transaction returns."""

    write: int
    column: str


def encode_row(values: Sequence[Any]) -> bytes:
    """Raises InvalidWrite with the end of a sentence, for the caller to name the column."""
    try:
        # A datetime in UTC, the commonest value that needs a look, is passed without a call.
        return encode(
            [
                value
                if (kind := type(value)) in _NATIVE or (kind is datetime and value.tzinfo is UTC)
                else _to_wire(value, 0)
                for value in values
            ]
        )
    except (OverflowError, UnicodeEncodeError):
        return encode([_to_wire(value, 0) for value in values])


def with_its_type(value: Any) -> Any:
    """A statement can tell `Int8(5)`, or NumPy's, from 5, which psycopg binds as a smallint."""
    if isinstance(value, list):
        return value if OWN_CLASSES.issuperset(map(type, value)) else _with_their_types(value)
    is_integer = hasattr(type(value), "__index__") and not getattr(value, "ndim", 0)
    return _by_its_text(value, keeps_type=True) if is_integer and type(value) not in OWN_CLASSES else value


def _with_their_types(items: list[Any]) -> list[Any]:
    """A list of lists is left for `encode_row`, which bounds its depth."""
    return [each if isinstance(each, list) else with_its_type(each) for each in items]


def _to_wire(value: Any, depth: int) -> object:
    if depth and type(value) is datetime:
        return _iso(Code.DATETIME, value)  # A list may become JSON, which shows the offset.
    if convert := _CONVERTERS.get(type(value)):
        return convert(value)
    if isinstance(value, list):
        check_nesting(depth)
        if _SAFE_IN_LIST.issuperset(map(type, value)):
            return list(value)
        return [_to_wire(item, depth + 1) for item in value]
    if isinstance(value, ColumnRule):
        raise InvalidWrite(f"is {type(value).__name__}(...), which only an update or an upsert can apply to a column")
    if isinstance(value, Mapping):
        return _typed(Typed(JSONB_OID, to_json(value)))
    if (plain := built_in(value)) is not value:
        return _to_wire(plain, depth)
    if getattr(type(value), "__array__", None) and getattr(value, "ndim", 0):
        return _to_wire(items_of(value), depth)
    return _to_wire(_by_its_text(value), depth)


def _by_its_text(value: Any, keeps_type: bool = False) -> object:
    """For enums, addresses, ranges, NumPy scalars, subclasses and the drivers' own wrappers."""
    if (form := text_form_of(value)) is None:
        if fields_of(value) is not None:
            return Typed(JSONB_OID, to_json(value))
        raise InvalidWrite(
            f"is a {type(value).__name__}, which cannot be stored: pass a built-in type, or its text form"
        )
    oid, text = form
    if text is None or not oid:
        return text
    if (oid in _PLAIN_TYPES and not keeps_type) or (oid, text.lower()) == (FLOAT4_OID, "nan"):
        return _PLAIN_TYPES.get(oid, float)(text)
    return Typed(oid, text, is_declared=oid == JSONB_OID)


def _extension(code: int, value: object) -> Ext:
    return Ext(code, encode(value))


def _typed(value: Typed) -> Ext:
    return _extension(Code.TYPED, value if value.is_declared else (value.oid, value.text))


def _iso(code: int, value: date | time) -> Ext:
    return Ext(code, value.isoformat().encode())


def _datetime(value: datetime) -> object:
    # MessagePack's own timestamp is in UTC, where the first and last years can overflow.
    if value.utcoffset() is not None and 1 < value.year < 9999:
        return value
    return _iso(Code.DATETIME, value)


def _integer(value: int) -> object:
    if -(1 << 63) <= value < 1 << 64:
        return value
    return Ext(Code.BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def _text(value: str) -> object:
    try:
        value.encode()
    except UnicodeEncodeError:
        # It fails as it would alone, and is kept in the failed table.
        return Ext(Code.BROKEN_TEXT, value.encode(errors="surrogatepass"))
    return value


def _as_it_is(value: object) -> object:
    return value


def _from_wire(code: int, data: memoryview) -> object:
    if code not in _READERS:
        raise ValueError(f"unknown extension type {code}")
    return _READERS[code](data)


_NATIVE = frozenset({type(None), bool, int, float, str, bytes})
_SAFE_IN_LIST = _NATIVE - {int, str}
_PLAIN_TYPES: dict[int, Callable[[str], object]] = {16: lambda text: text == "t", 20: int, 21: int, 23: int, 701: float}
_CONVERTERS: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys(_SAFE_IN_LIST, _as_it_is),
    int: _integer,
    str: _text,
    bytearray: bytes,
    memoryview: bytes,
    Decimal: lambda value: Ext(Code.DECIMAL, str(value).encode()),
    UUID: lambda value: Ext(Code.UUID, value.bytes),
    date: partial(_iso, Code.DATE),
    time: partial(_iso, Code.TIME),
    datetime: _datetime,
    timedelta: lambda value: _extension(Code.INTERVAL, (value.days, value.seconds, value.microseconds)),
    Typed: _typed,
    Reference: partial(_extension, Code.REFERENCE),
}
OWN_CLASSES = frozenset(_CONVERTERS)
"""They travel as they are."""

_READERS: dict[int, Callable[[memoryview], object]] = {
    Code.DECIMAL: lambda data: Decimal(str(data, "ascii")),
    Code.UUID: lambda data: msgspec.convert(bytes(data), UUID),
    Code.DATE: lambda data: date.fromisoformat(str(data, "ascii")),
    Code.TIME: lambda data: time.fromisoformat(str(data, "ascii")),
    Code.DATETIME: lambda data: datetime.fromisoformat(str(data, "ascii")),
    Code.INTERVAL: lambda data: timedelta(*decode(data, type=tuple[int, int, int])),
    Code.BIG_INTEGER: lambda data: int.from_bytes(data, signed=True),
    Code.BROKEN_TEXT: lambda data: str(data, "utf-8", "surrogatepass"),
    Code.TYPED: msgspec.msgpack.Decoder(Typed).decode,
    Code.REFERENCE: msgspec.msgpack.Decoder(Reference).decode,
}

decode_rows = msgspec.msgpack.Decoder(list[tuple[Any, ...]], ext_hook=_from_wire).decode
decode_values = msgspec.msgpack.Decoder(list[Any], ext_hook=_from_wire).decode
UNDECODABLE = (msgspec.MsgspecError, ValueError, ArithmeticError, RecursionError, TypeError)
"""What decoding raises on bytes that no producer of this version wrote."""
