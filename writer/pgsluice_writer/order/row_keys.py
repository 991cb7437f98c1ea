"""Names rows by their key, so that keys which are equal in the database have equal names. No I/O.

Keys that differ may share a name: that only keeps an order which did not matter.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from operator import itemgetter
from typing import Any
from uuid import UUID

from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.statement.statement import Template

Row = tuple[Any, ...]
Speller = tuple[type | None, Callable[[Any], Hashable | None]]
"""A type whose values are their own names, and what names any other value, or gives None."""


def name_rows(template: Template, rows: Sequence[Row]) -> list[Hashable | None]:
    """A name for each row, or None where its key cannot be told: NULL, or a value that the server converts."""
    parts = []
    for getter, (natural, spell) in _spellers(template):
        values = list(map(getter, rows))
        parts.append(values if set(map(type, values)) == {natural} else list(map(spell, values)))
    if len(parts) == 1:
        return parts[0]
    return [None if None in name else name for name in zip(*parts, strict=True)] if parts else [None] * len(rows)


@lru_cache(maxsize=4096)
def _spellers(template: Template) -> list[tuple[Callable[[Row], Any], Speller]]:
    spellers = [(at, _speller(template.columns[at])) for at in template.naming or ()]
    if not any(speller for _, speller in spellers):
        return []
    return [(itemgetter(at), speller or (None, _any_but_null)) for at, speller in spellers]


def _speller(column: Column) -> Speller | None:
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


def _only(kind: type) -> Speller:
    return kind, lambda value: value if type(value) is kind else None


def _any_but_null(value: object) -> Hashable | None:
    return None if value is None else ()


def _integer(value: object) -> Hashable | None:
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


_BY_TYPE: dict[int, Speller] = {
    oids.UUID: (None, _uuid),
    oids.BOOL: _only(bool),
    oids.BYTEA: _only(bytes),
    oids.DATE: _only(date),
}
