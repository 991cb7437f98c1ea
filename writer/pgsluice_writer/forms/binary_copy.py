"""The COPY form, for plain inserts. Binary COPY casts nothing, so each value must be of its column's type."""

import io
from collections import deque
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.copy import FileWriter

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.forms.fit import UNKNOWN, Values, by_column
from pgsluice_writer.order.row_keys import Row
from pgsluice_writer.statement.statement import Template

# Checking and encoding take several passes, which are far quicker while the rows stay in the processor's cache.
SLICE_ROWS = 1024
_DUMPED_BY_OWN_TYPE = frozenset(
    {*oids.INTEGERS, oids.BOOL, oids.BYTEA, oids.FLOAT8, oids.NUMERIC, oids.UUID, oids.INTERVAL}
    | {oids.DATE, oids.TIME, oids.TIMESTAMP, oids.TIMESTAMPTZ}
)


def can_copy(template: Template) -> bool:
    """COPY has no ON CONFLICT, overrides GENERATED ALWAYS, and may run triggers ahead of its inserts."""
    plain = template.verb == "insert" and not template.shape.ignore_conflict and not template.table.has_triggers
    return plain and not any(column.always_identity or column.generated for column in template.columns)


def copy_data(connection: Any, template: Template, rows: Sequence[Row]) -> memoryview | None:
    """None if some value might be stored differently than alone."""
    output = io.BytesIO()
    try:
        with psycopg.Copy(connection.cursor(), binary=True, writer=FileWriter(output)) as copy:
            for start in range(0, len(rows), SLICE_ROWS):
                if not _write(copy, template, rows[start : start + SLICE_ROWS]):
                    return None
    except (psycopg.DataError, ValueError, OverflowError):
        return None
    return output.getbuffer()


def _write(copy: psycopg.Copy, template: Template, rows: Sequence[Row]) -> bool:
    columns = by_column(template.columns, rows)
    if not all(types := [_dumper_type(values) for values in columns]):
        return False
    if any(Typed in values.classes for values in columns):
        rows = list(zip(*(_jsonb(each) if Typed in each.classes else each.all for each in columns), strict=True))
    copy.set_types(types)
    deque(map(copy.write_row, rows), maxlen=0)
    return True


def _dumper_type(values: Values) -> int:
    column = values.column
    if not values.types or (values.types == {UNKNOWN} and (column.type in oids.TEXTS or column.is_enum)):
        return oids.TEXT  # The binary form of these is their text.
    if values.types == {oids.JSONB} == {column.type}:
        return oids.TEXT
    if column.type not in _DUMPED_BY_OWN_TYPE or Typed in values.classes or not values.fit_as_they_are:
        return 0
    return column.type if column.type != oids.NUMERIC or values.in_range else 0


def _jsonb(values: Values) -> list[str | None]:
    """Binary jsonb is a version byte, then the text."""
    return [None if value is None else "\x01" + value.text for value in values.all]
