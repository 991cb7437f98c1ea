"""Python values as JSON text, with nothing rounded or dropped on the way."""

import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.scalars import built_in, items_of

# Far above real documents, and far below the stack limits of Python, msgspec and PostgreSQL.
MAX_NESTING = 200

_AS_THEY_ARE = frozenset({type(None), bool, int, UUID, date, timedelta, msgspec.Raw})
_encode = msgspec.json.Encoder(decimal_format="number").encode


def to_json(value: object) -> str:
    return _encode(_plain(value, 0)).decode()


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InvalidWrite(f"is nested more than {MAX_NESTING} levels deep, or contains itself: flatten it")


def _plain(value: Any, depth: int) -> object:
    if type(value) in _AS_THEY_ARE or (type(value) is str and value.isascii()):
        return value
    if isinstance(value, Enum):
        return _plain(value.value, depth)
    if isinstance(value, str):
        return msgspec.Raw(json.dumps(value))
    if isinstance(value, float):
        # msgspec would write NaN as null. As "NaN", the server refuses it.
        return float(value) if math.isfinite(value) else msgspec.Raw(json.dumps(value))
    if isinstance(value, Decimal):
        return value
    if type(value) not in (dict, list) and (plain := built_in(value)) is not value:
        return _plain(plain, depth)
    if isinstance(value, date | time):
        return value.isoformat()
    check_nesting(depth)
    if isinstance(value, Mapping):
        return {_key(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return _plain(_unwrap(value), depth + 1)


def _key(key: object) -> str:
    plain = key.value if isinstance(key, Enum) else key
    if isinstance(plain, str):
        try:
            return str.encode(plain).decode()
        except UnicodeEncodeError:
            raise InvalidWrite(f"has the JSON key {key!r}, which is not valid Unicode") from None
    if isinstance(plain, tuple | bytes):
        raise InvalidWrite(f"has a JSON key of type {type(key).__name__}: make it a str")
    return to_json(plain).strip('"')


def _unwrap(value: Any) -> object:
    if hasattr(type(value), "__array__") and hasattr(value, "tolist"):
        return items_of(value)
    if (fields := fields_of(value)) is not None:
        return fields
    if isinstance(value, int):
        return int(value)
    if type(value).__module__ == "ipaddress":
        return str(value)
    raise InvalidWrite(f"holds a {type(value).__name__}, which has no JSON form: convert it first")


def fields_of(record: Any) -> Mapping[str, Any] | None:
    """A mapping, dataclass, Struct, named tuple or Pydantic model by its fields; None for anything else."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, msgspec.Struct):
        fields = msgspec.structs.asdict(record)
        return {name: value for name, value in fields.items() if value is not msgspec.UNSET}
    if isinstance(record, type):
        return None
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    for method in ("model_dump", "_asdict"):
        if hasattr(record, method):
            return dict(getattr(record, method)())
    return None
