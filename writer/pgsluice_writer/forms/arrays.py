"""The `unnest` form: one statement, with a text array for each column."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.commit.session import Command
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.fit import Values
from pgsluice_writer.statement.statement import Template

_JSON_IS_ARRAY_SYNTAX = {int, bool, float, str, Decimal, UUID, date, datetime}
# Values that an insert may send in an array of their own type, for the column to convert as it would alone.
_OWN_ARRAYS = {
    (oids.FLOAT8, oids.NUMERIC): 1022,
    (oids.FLOAT8, oids.FLOAT4): 1022,
    (oids.NUMERIC, oids.FLOAT8): 1231,
    (oids.TIMESTAMP, oids.TIMESTAMPTZ): 1115,
    (oids.TIMESTAMPTZ, oids.TIMESTAMP): 1185,
    (oids.JSONB, oids.JSON): 3807,
}


def unnest_command(template: Template, columns: Sequence[Values], report_misses: bool) -> Command | None:
    """None if some value might be stored differently than alone."""
    types = [_array_type(template, at, values) for at, values in enumerate(columns)]
    if not all(types):
        return None
    try:
        arrays = [array_literal(values.all, values.classes) for values in columns]
    except ValueError:
        return None
    return Command(sql.unnest(template, report_misses), arrays, types)


def _array_type(template: Template, at: int, values: Values) -> int:
    column = values.column
    if not values.fit_as_text:
        own = next(iter(values.types)) if template.inserts and len(values.types) == 1 else 0
        return _OWN_ARRAYS.get((own, column.type), 0)
    if not template.inserts:
        if at in template.matched:
            return 0 if values.has_null else column.array_type
        if template.adds:
            return column.array_type
        # An array's elements are read at once, but are cut to the column's length only where a row matches.
        if column.modifier != -1 and not column.domain_array_type and not values.in_range:
            return 0
    return column.array_type and (column.domain_array_type or column.array_type)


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
