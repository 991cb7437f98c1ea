"""The `unnest` form: one statement, with an array for each column."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from psycopg.pq import Format

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.array_text import array_literal
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.command import MANY_WRITES, Command
from pgsluice_writer.forms.framing import array_bytes, passed_through
from pgsluice_writer.statement.rules import REPLACE
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.statement.values import Values
from pgsluice_writer.vectors import Decoded, Vector

# Values that may be sent in an array of their own type, for the server to convert as it would alone.
_OWN_ARRAYS = {
    (oids.FLOAT8, oids.NUMERIC): 1022,
    (oids.FLOAT8, oids.FLOAT4): 1022,
    **{(oids.FLOAT8, integer): 1022 for integer in oids.INTEGERS},
    **{(oids.FLOAT4, number): 1021 for number in (oids.FLOAT8, oids.NUMERIC)},
    (oids.NUMERIC, oids.FLOAT8): 1231,
    (oids.TIMESTAMP, oids.TIMESTAMPTZ): 1115,
    (oids.TIMESTAMPTZ, oids.TIMESTAMP): 1185,
    (oids.JSONB, oids.JSON): 3807,
}


class _Array(NamedTuple):
    data: bytes
    type: int
    format: Format


def unnest_command(
    statement: Statement, block: Block, report_misses: bool, has_array_nulls: bool = True
) -> Command | None:
    """None if some value might be stored differently than alone."""
    try:
        if block.vectors:
            arrays = [
                _binary_array(statement, at, vector) or _text_array(statement, at, vector.values(), has_array_nulls)
                for at, vector in enumerate(block.vectors)
            ]
        else:
            arrays = [_text_array(statement, at, values, has_array_nulls) for at, values in enumerate(block.columns())]
    except ValueError:
        return None
    data, types, formats = zip(*arrays, strict=True) if arrays else ((), (), ())
    command = Command(sql.unnest(statement, report_misses), data, types, formats, MANY_WRITES)
    command.wants_reply = command.expires = not statement.inserts
    command.is_kept, command.table = statement.has_one_plan, statement.shape.table
    return command


def _binary_array(statement: Statement, at: int, vector: Vector) -> _Array | None:
    """Domains, and lengths that apply only where a row matches, are left to the rules for text below."""
    column = statement.columns[at]
    if isinstance(vector, Decoded) or column.is_domain or not column.array_type:
        return None
    has_null = 1 in vector.nulls
    if (has_null and at in statement.matched) or not (statement.inserts or column.modifier == -1):
        return None
    field = passed_through(vector, column)
    return field and _Array(array_bytes(field, len(vector), column.type, has_null), column.array_type, Format.BINARY)


def _text_array(statement: Statement, at: int, plain: Sequence[Any], has_array_nulls: bool) -> _Array:
    """Raises ValueError if no array can carry the values."""
    values = Values(statement.columns[at], plain)
    if values.column.element_type:
        values = _arrays_as_text(values, statement.inserts)
    if (values.has_null and not has_array_nulls) or not (array_type := _array_type(statement, at, values)):
        raise ValueError("these values need the reference form")
    return _Array(array_literal(values.all, values.classes), array_type, Format.TEXT)


def _array_type(statement: Statement, at: int, values: Values) -> int:
    """The type of the parameter that can carry these values, or 0 if none can."""
    column, is_stored = values.column, statement.rules.get(at) is REPLACE or statement.inserts
    if column.element_type:
        # As with any value below, the column's length is applied only where a row matches.
        return oids.TEXT_ARRAY if is_stored and (statement.inserts or column.modifier == -1) else 0
    if not values.fit_as_text:
        own = next(iter(values.types)) if len(values.types) == 1 else 0
        if not statement.inserts and not (
            values.cast_cannot_fail and not (values.has_null and at in statement.matched)
        ):
            return 0
        if column.type in oids.INTEGERS and values.classes == {float} and any(map(math.isnan, values.present)):
            return 0  # There it stands for NULL.
        return _OWN_ARRAYS.get((own, column.type), 0)
    if not is_stored:
        # It is only compared with the column, or combined with it, so neither a domain nor a length applies.
        return 0 if values.has_null and at in statement.matched else column.array_type
    if column.is_domain and column.modifier != -1 and column.name in statement.shape.newer_by and not statement.inserts:
        return 0  # An array of the domain would round the value before it is compared.
    # An array's elements are read at once, but are cut to the column's length only where a row matches.
    if not (statement.inserts or column.modifier == -1 or column.domain_array_type or values.in_range):
        return 0
    return column.array_type and (column.domain_array_type or column.array_type)


def _arrays_as_text(values: Values, inserts: bool) -> Values:
    """Each list of an array column as its text. Raises ValueError if that might be read differently than the list."""
    column = values.column
    elements = Values(
        Column(column.name, column.element_type),
        [each for value in values.all if type(value) is list for each in value],
    )
    # psycopg gives a list the type of one of its elements, and refuses a list of several types.
    is_uniform = len(elements.classes) <= 1 and elements.classes.isdisjoint((list, Typed))
    if not (values.classes <= {list, str} and is_uniform and elements.fit_as_text):
        raise ValueError("these arrays need the reference form")
    # Alone, a bad array is refused even if its write matches no row. Its text is read only where one does.
    if not (inserts or (str not in values.classes and elements.in_range and not column.is_domain)):
        raise ValueError("these arrays might be refused")
    texts = [array_literal(each, elements.classes).decode() if type(each) is list else each for each in values.all]
    return Values(column, texts)
