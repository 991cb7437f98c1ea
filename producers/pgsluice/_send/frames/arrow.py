"""Packs an Arrow array as a column of the wire format, with Arrow's own kernels and no Python object for a value.

The result stands for the values that `to_pylist` gives, except that nanoseconds are cut off and a float32 stays one.
A chunk with a value that no typed column can hold, such as text with a NUL, is packed from that very list.
"""

from datetime import date, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pgsluice.errors import InvalidWrite
from pgsluice.wire.columns import (
    EPOCH,
    FIXED,
    MICROSECOND,
    UUID_BYTES,
    Packed,
    integer_kind,
    is_within,
    pack,
    swapped,
)
from pgsluice.wire.json_text import check_nesting

_EPOCH_DAYS = (EPOCH.date() - date(1970, 1, 1)).days
_EPOCH_MICROSECONDS = (EPOCH - datetime(1970, 1, 1)) // MICROSECOND
_MICROSECONDS_IN = {"s": 1_000_000, "ms": 1000, "us": 1}
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_INTEGER_TYPES = {"int1": pa.int8(), "int2": pa.int16(), "int4": pa.int32(), "int8": pa.int64()}


class _NeedsObjects(Exception):
    """Some value is not one that a typed column can hold."""


def check_type(kind: Any, depth: int = 0, in_record: bool = False) -> None:
    """Raises InvalidWrite with the end of a sentence, for the caller to name the column."""
    check_nesting(depth)
    if types.is_dictionary(kind) or _is_list(kind):
        check_type(kind.value_type, depth + 1, in_record)
    elif types.is_map(kind):
        if not (_is_text(kind.key_type) or _is_plain(kind.key_type)):
            raise InvalidWrite(f"has a map whose keys are of the type {kind.key_type}, so it has no JSON form")
        check_type(kind.item_type, depth + 1, in_record=True)
    elif types.is_struct(kind):
        names = [field.name for field in kind]
        if not names or len(set(names)) < len(names):
            raise InvalidWrite("has a struct whose fields have no names of their own, so it has no JSON form")
        for field in kind:
            check_type(field.type, depth + 1, in_record=True)
    elif depth and _extension_of(kind) == "arrow.json":
        raise InvalidWrite("has JSON text inside a list or a struct, where it would be stored as a string: parse it")
    elif _is_bytes(kind):
        if in_record:
            raise InvalidWrite("has bytes inside a struct, which have no JSON form: convert them first")
    elif not (_is_plain(kind) or _is_text(kind) or _extension_of(kind) in ("arrow.uuid", "arrow.json")):
        raise InvalidWrite(f"is of the type {kind}, which cannot be stored: cast it, or leave it out")


def pack_array(array: Any) -> Packed:
    try:
        return _pack(array, is_nested=False)
    except (_NeedsObjects, pa.ArrowInvalid):
        # The last hours of 9999 are beyond Python in a zone to the east.
        has_zone = types.is_timestamp(array.type) and array.type.tz
        return pack(_objects(array.cast(pa.timestamp(array.type.unit, "UTC")) if has_zone else array))


def _objects(array: Any) -> Any:
    try:
        return array.to_pylist(maps_as_pydicts="strict")
    except KeyError:
        raise InvalidWrite("has a map with one key twice, so it has no JSON form") from None


def _pack(array: Any, is_nested: bool) -> Packed:
    kind, count = array.type, len(array)
    if not count:
        return pack([])
    if types.is_dictionary(kind):
        # Arrow cannot take from an array of views.
        choices = array.dictionary.cast(_WITHOUT_VIEWS.get(kind.value_type, kind.value_type))
        return _pack(choices.take(array.indices), is_nested)
    if types.is_map(kind):
        raise _NeedsObjects
    nulls = _raw(pc.is_null(array).cast(pa.int8())) if array.null_count else b""
    if _is_list(kind):
        items = _pack(array.flatten(), is_nested=True)
        return Packed("list", count, b"", nulls, (_lengths(pc.list_value_length(array)), items))
    if types.is_struct(kind):
        if any("\0" in field.name for field in kind):
            raise _NeedsObjects
        fields = tuple([_pack(field, is_nested=True) for field in array.flatten()])
        return Packed("record", count, "\0".join([field.name for field in kind]).encode(), nulls, fields)
    if _is_bytes(kind):
        array = array.cast(pa.large_binary())
        return Packed("bytes", count, _joined(array.fill_null(b""), b""), nulls, (_lengths(pc.binary_length(array)),))
    if is_nested and types.is_timestamp(kind) and kind.tz not in (None, "UTC"):
        raise _NeedsObjects  # JSON shows the offset.
    # As a double, the 0.1 of a float32 would be stored in a numeric column as 0.100000001490116.
    name, data = _fixed("float4", array) if types.is_float32(kind) and not is_nested else _scalars(array)
    return Packed(name, count, data, nulls)


def _scalars(array: Any) -> tuple[str, bytes]:
    kind = array.type
    if extension := _extension_of(kind):
        is_uuid = extension == "arrow.uuid"
        return ("uuid", _raw(array.storage.fill_null(bytes(UUID_BYTES)))) if is_uuid else _scalars(array.storage)
    if _is_text(kind) or types.is_decimal(kind):
        name, filler = ("text", "") if _is_text(kind) else ("decimal", "0")
        data = _joined(array.cast(pa.large_string()).fill_null(filler).cast(pa.large_binary()), b"\0")
        if data.decode().count("\0") != len(array) - 1:
            raise _NeedsObjects
        return name, data
    if types.is_integer(kind):
        return _integers(array)
    if types.is_floating(kind):
        return _fixed("float8", array.cast(pa.float64()))
    if types.is_boolean(kind) or types.is_null(kind):
        return _fixed("bool", array.cast(pa.int8()))
    if types.is_date(kind):
        days = array.cast(pa.date32()).cast(pa.int32())
        return _fixed("date", pc.subtract_checked(days, pa.scalar(_EPOCH_DAYS, pa.int32())))
    if types.is_timestamp(kind):
        moments = pc.subtract_checked(_microseconds(array), _EPOCH_MICROSECONDS)
        return _fixed("timestamptz" if kind.tz else "timestamp", moments)
    return _fixed("time" if types.is_time(kind) else "duration", _microseconds(array))


def _integers(array: Any) -> tuple[str, bytes]:
    extremes = pc.min_max(array).as_py()
    name = integer_kind(extremes["min"] or 0, extremes["max"] or 0)
    return _fixed(name, array.cast(_INTEGER_TYPES[name]))


def _lengths(lengths: Any) -> Packed:
    name, data = _integers(lengths)
    return Packed(name, len(lengths), data)


def _microseconds(array: Any) -> Any:
    unit = array.type.unit
    numbers = array.cast(pa.int32() if array.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    if unit != "ns":
        return pc.multiply_checked(numbers, _MICROSECONDS_IN[unit])
    # Division rounds towards zero, which would move a time before 1970 forwards.
    whole = pc.divide(numbers, 1000)
    return pc.subtract(whole, pc.less(numbers, pc.multiply(whole, 1000)).cast(pa.int64()))


def _fixed(name: str, numbers: Any) -> tuple[str, bytes]:
    data = swapped(FIXED[name].code, _raw(numbers.fill_null(0) if numbers.null_count else numbers)).tobytes()
    if not is_within(name, data):
        raise _NeedsObjects
    return name, data


def _raw(array: Any) -> bytes:
    width = array.type.byte_width
    return bytes(array.buffers()[1].slice(array.offset * width, len(array) * width).to_pybytes())


def _joined(array: Any, separator: bytes) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(array)], array)
    return bytes(pc.binary_join(whole, pa.scalar(separator, pa.large_binary()))[0].as_py())


def _extension_of(kind: Any) -> str:
    return str(getattr(kind, "extension_name", ""))


def _is_plain(kind: Any) -> bool:
    is_time = types.is_temporal(kind) and not types.is_interval(kind)
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    return bool(is_time or is_number or types.is_boolean(kind) or types.is_null(kind))


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(types.is_fixed_size_binary(kind))


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))
