"""The COPY form, for plain inserts. Binary COPY casts nothing, so each value must be of its column's type."""

from types import NoneType
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.pq import Format

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.forms.framing import Field, copy_bytes, passed_through, varying_field
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.statement.values import UNKNOWN, Values
from pgsluice_writer.vectors import packed

_DUMPED_BY_OWN_TYPE = frozenset(
    {*oids.INTEGERS, oids.BOOL, oids.BYTEA, oids.FLOAT8, oids.NUMERIC, oids.UUID, oids.INTERVAL}
    | {oids.DATE, oids.TIME, oids.TIMESTAMP, oids.TIMESTAMPTZ}
)


def can_copy(statement: Statement) -> bool:
    """COPY is not INSERT. It has no ON CONFLICT, and may run triggers ahead of its inserts."""
    if statement.verb != "insert" or statement.shape.ignore_conflict or statement.code.has_triggers:
        return False
    if statement.table.has_policies:
        return False
    given = [column for column in statement.columns if column not in statement.supplied]
    # It also overrides GENERATED ALWAYS, and does not check the domain of a column that it is not given.
    overrides = any(column.always_identity or column.generated for column in given)
    return not (overrides or any(column.is_domain for column in statement.omitted))


def copy_data(connection: Any, statement: Statement, block: Block) -> Buffer | None:
    """None if some value might be stored differently than alone."""
    fields = []
    try:
        for vector, column in zip(block.vectors or map(packed, block.columns()), statement.columns, strict=True):
            if not (field := passed_through(vector, column) or _dumped(connection, Values(column, vector.values()))):
                return None
            fields.append(field)
    except (psycopg.DataError, ValueError, OverflowError):
        return None
    return copy_bytes(fields, len(block))


def _dumped(connection: Any, values: Values) -> Field | None:
    if not (dumper_type := _dumper_type(values)):
        return None
    dump = connection.adapters.get_dumper_by_oid(dumper_type, Format.BINARY)(NoneType, connection).dump
    plain = _jsonb(values) if Typed in values.classes else values.all
    items = [b"" if value is None else bytes(dump(value) or b"") for value in plain]
    return varying_field(items, bytes([value is None for value in plain]) if values.has_null else b"")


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
