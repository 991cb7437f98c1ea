"""Writes a list as the text of a PostgreSQL array."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from pgsluice.wire.values import Typed

_JSON_IS_ARRAY_SYNTAX = {int, bool, float, str, Decimal, UUID, date, datetime}


def array_literal(values: Sequence[Any], classes: set[type]) -> bytes:
    """Raises ValueError for text that cannot be sent."""
    if classes <= _JSON_IS_ARRAY_SYNTAX:
        # Many times quicker, and the same but for escapes, and for NaN, which it writes as null.
        encoded = msgspec.json.encode(values)
        if b"\\" not in encoded and (float not in classes or encoded.count(b"null") == values.count(None)):
            return b"{%b}" % encoded[1:-1]
    text = ",".join(["NULL" if value is None else _quote(_text(value)) for value in values])
    if "\0" in text:
        raise ValueError("NUL")
    return b"{%b}" % text.encode()


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _text(value: Any) -> str:
    if type(value) is Typed:
        return value.text
    if type(value) is bytes:
        return "\\x" + value.hex()
    if type(value) is timedelta:
        # Each sign is explicit, or IntervalStyle=sql_standard would spread the first.
        return f"{value.days:+} days +{value.seconds}.{value.microseconds:06} seconds"
    return str(value)
