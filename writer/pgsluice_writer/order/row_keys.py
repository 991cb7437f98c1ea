"""Gives each row a key, such that rows which are equal in the database have equal keys.

Rows that differ may share a key: that only keeps an order which did not matter. The reverse would be a fault, so a
value has a key only where its equality is certain. The text "7" in an integer column is the key 7, but the float
7.2, which the server would round, has none, and may then be any row.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.statement.statement import Statement, remembered

Normaliser = tuple[type | None, Callable[[Any], Hashable | None]]
"""A type whose values are their own keys, and a function that gives the key of any other value, or None."""


def row_keys(statement: Statement, block: Block) -> tuple[list[Hashable | None], bool]:
    """A key for each row, and whether every row has one.

    A key is None where it cannot be told: for NULL, or for a value that the server converts.
    """
    parts, is_complete = [], True
    for at, (natural, normalise_key) in _normalisers(statement):
        values = block.column(at)
        is_known = block.vectors and natural is int and block.holds_only_integers(at)
        if not is_known and set(map(type, values)) != {natural}:
            values = list(map(normalise_key, values))
            is_complete = is_complete and None not in values
        parts.append(values)
    if not parts:
        return [None] * len(block), False
    if len(parts) == 1:
        return parts[0], is_complete
    keys = zip(*parts, strict=True)
    return (list(keys) if is_complete else [None if None in key else key for key in keys]), is_complete


def keys_in(column: Column, values: Sequence[Any]) -> Sequence[Hashable | None] | None:
    """The key of each of one column's values. None for a column whose equality is its own."""
    if (normaliser := _normaliser(column)) is None:
        return None
    natural, normalise_key = normaliser
    return values if set(map(type, values)) == {natural} else list(map(normalise_key, values))


def key_in(column: Column, value: object) -> Hashable | None:
    return (keys_in(column, [value]) or [None])[0]


@remembered
def _normalisers(statement: Statement) -> list[tuple[int, Normaliser]]:
    found = [(at, _normaliser(statement.columns[at])) for at in statement.key_positions or ()]
    if not any(normaliser for _, normaliser in found):
        return []
    # A column with an equality of its own tells no two rows apart, but the key's other columns still can.
    return [(at, normaliser or (None, _any_but_null)) for at, normaliser in found]


def _normaliser(column: Column) -> Normaliser | None:
    """None for a type with an equality of its own, such as citext."""
    rounds = column.modifier != -1
    if column.type in oids.INTEGERS:
        return int, _integer
    if column.type in oids.TEXTS and column.deterministic:
        # char(n) ignores trailing spaces, and varchar(n) drops those beyond its length.
        return (None, _trimmed) if rounds or column.type == oids.BPCHAR else _only(str)
    if column.type == oids.NUMERIC and (not rounds or 0 <= (column.modifier - 4) & 0x7FF < 1024):
        return int, _integer if rounds else _number
    if column.type in (oids.TIMESTAMP, oids.TIMESTAMPTZ) and column.modifier in (-1, 6):
        aware = column.type == oids.TIMESTAMPTZ
        return (None, lambda value: value if type(value) is datetime and (value.tzinfo is not None) == aware else None)
    if column.is_enum:
        return _only(str)
    return _BY_TYPE.get(column.type)


def _only(kind: type) -> Normaliser:
    return kind, lambda value: value if type(value) is kind else None


def _any_but_null(value: object) -> Hashable | None:
    return None if value is None else ()


def _integer(value: object) -> Hashable | None:
    if type(value) is Typed and value.oid in oids.INTEGERS:
        value = value.text
    if type(value) is str and re.fullmatch(r"-?[0-9]{1,19}", value):
        return int(value)
    return value if type(value) is int else None


def _number(value: object) -> Hashable | None:
    return value if type(value) is Decimal and value.is_finite() else _integer(value)


def _trimmed(value: object) -> Hashable | None:
    return value.rstrip(" ") if type(value) is str else None


def _uuid(value: object) -> Hashable | None:
    if type(value) is str and re.fullmatch(r"[0-9a-fA-F]{32}", digits := value.replace("-", "")):
        return int(digits, 16)
    return value.int if type(value) is UUID else None


_BY_TYPE: dict[int, Normaliser] = {
    oids.UUID: (None, _uuid),
    oids.BOOL: _only(bool),
    oids.BYTEA: _only(bytes),
    oids.DATE: _only(date),
}
