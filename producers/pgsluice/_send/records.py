"""Turns whatever an application holds a row in into columns and values. No I/O.

A model has a value for every field, though its user may have set only a few. The others must overwrite nothing. So a
record is parted into what was *given* and what is only a *default*, and the write's purpose says what defaults are for.
"""

from collections.abc import Mapping
from typing import Any

from pgsluice._send.orm import model_of
from pgsluice._send.orm.model import FINDING, Fields, Model, Use
from pgsluice._send.orm.pydantic import unset_fields
from pgsluice.errors import InvalidWrite
from pgsluice.wire.json_text import fields_of
from pgsluice.wire.names import parse_target
from pgsluice.wire.rules import OnInsert

Target = Any
"""A name, as "name", "schema.name" or ("schema", "name"); or a Django or SQLAlchemy class, or a `Table`."""
Row = Any
"""A mapping, dataclass, msgspec Struct, named tuple, Pydantic model, or a Django or SQLAlchemy instance."""


def as_row(table: Target, record: Row, use: Use) -> Mapping[str, Any]:
    if type(record) is dict and type(table) is str:
        return record
    if model := model_of(type(record)):
        given, defaults = model.fields_of_instance(record, use, _is_table_of(model, table))
    else:
        given, defaults = fields = _fields(table, record, use)
        if model := model_of(table):
            given, defaults = model.fields_of_mapping(fields, use)
    if not defaults or use.purpose not in ("insert", "upsert"):
        return given
    return {**given, **(defaults if use.purpose == "insert" else {name: OnInsert(defaults[name]) for name in defaults})}


def _is_table_of(model: Model, table: Target) -> bool:
    return (other.table if (other := model_of(table)) else parse_target(table)).name == model.table.name


def _fields(table: Target, record: Row, use: Use) -> Fields:
    if (values := fields_of(record)) is None:
        if hasattr(type(record), "__arrow_c_stream__"):
            raise InvalidWrite(f"{table}: a data frame is not one row: pass each frame to a *_many call of its own")
        role = "`where`" if use.purpose in FINDING else "a row"
        raise InvalidWrite(
            f"{table}: {role} must be a mapping, dataclass, Struct or model, not {type(record).__name__}"
        )
    # Leaving a column out of a `where` would widen it to rows that were not meant.
    if use.purpose in FINDING or not (unset := unset_fields(record)):
        return Fields(values, {})
    return Fields(
        {name: value for name, value in values.items() if name not in unset},
        {name: value for name, value in values.items() if name in unset and value is not None},
    )
