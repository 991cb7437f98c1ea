"""What can be said of a column's values without asking the server."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from operator import attrgetter
from types import NoneType
from typing import Any
from uuid import UUID

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column

UNKNOWN, OTHER = 0, -1
"""UNKNOWN is the type of a str, which the server reads as the column's own text form. OTHER has no one type."""

_NATURAL = {
    str: UNKNOWN,
    int: oids.INT8,
    bool: oids.BOOL,
    float: oids.FLOAT8,
    Decimal: oids.NUMERIC,
    UUID: oids.UUID,
    date: oids.DATE,
    timedelta: oids.INTERVAL,
    bytes: oids.BYTEA,
}
_BY_ZONE = {None: oids.TIMESTAMP, UTC: oids.TIMESTAMPTZ}
_TIMES = frozenset({oids.TIMESTAMP, oids.TIMESTAMPTZ})
_HOLD_INTEGERS = frozenset({*oids.INTEGERS, oids.NUMERIC, oids.FLOAT8})
_ALWAYS_IN_RANGE = frozenset(
    {oids.BOOL, oids.FLOAT8, oids.UUID, oids.DATE, oids.TIME, oids.TIMESTAMP, oids.TIMESTAMPTZ, oids.BYTEA}
)
# These are NUL, a surrogate, a number that JSON lacks, and one that is too large.
_JSONB_MAY_REFUSE = re.compile(r"\\u0000|\\u[dD][89a-fA-F]|NaN|Infinity|\d[eE][+-]?\d{4}")


class Values:
    """One column's values in one statement."""

    __slots__ = ("all", "classes", "column", "has_null", "present", "types")

    def __init__(self, column: Column, values: Sequence[Any]) -> None:
        self.column, self.all = column, values
        self.classes = set(map(type, values))
        self.has_null = NoneType in self.classes
        self.classes.discard(NoneType)
        self.present = [value for value in values if value is not None] if self.has_null else values
        self.types = {oid for kind in self.classes for oid in self._types_of(kind)}
        """The PostgreSQL types that they would be bound as."""

    def _types_of(self, kind: type) -> set[int]:
        if kind not in (datetime, time, Typed):
            return {_NATURAL.get(kind, OTHER)}
        chosen = self.present if len(self.classes) == 1 else [v for v in self.present if type(v) is kind]
        if kind is Typed:
            return set(map(attrgetter("oid"), chosen))
        zones = set(map(attrgetter("tzinfo"), chosen))
        if kind is time:
            return {oids.TIME if zone is None else OTHER for zone in zones}
        return {_BY_ZONE.get(zone, OTHER) for zone in zones}

    @property
    def fit_as_text(self) -> bool:
        """Reading each one's text as the column's type gives what binding it alone would."""
        kind = self.column.type
        return self.types <= {UNKNOWN, kind, oids.INT8 if kind in _HOLD_INTEGERS else kind}

    @property
    def fit_as_they_are(self) -> bool:
        """None of them is text that the server would have to parse."""
        return self.fit_as_text and (UNKNOWN not in self.types or self.column.type in oids.TEXTS)

    @property
    def cast_cannot_fail(self) -> bool:
        """Alone, a cast that fails is refused at planning, even if the write would match no row."""
        is_a_time = self.column.type in _TIMES and self.types <= _TIMES  # Python's times are well within range.
        return is_a_time or (self.types <= {UNKNOWN, self.column.type} and self.column.modifier == -1) or self.in_range

    @property
    def in_range(self) -> bool:
        kind, values = self.column.type, self.present
        if not values:
            return True
        if not self.fit_as_they_are:
            return False
        if kind == oids.JSONB:
            return not any(_JSONB_MAY_REFUSE.search(value.text) for value in values)
        if Typed in self.classes:
            return False
        if kind in oids.INTEGERS:
            return bool(-oids.INTEGERS[kind] <= min(values) and max(values) < oids.INTEGERS[kind])
        if kind in oids.TEXTS:
            short = self.column.modifier == -1 or max(map(len, values)) <= self.column.modifier - 4
            return short and not re.search("[\0\ud800-\udfff]", "".join(values))
        if kind == oids.NUMERIC:
            return self._numbers_in_range()
        return kind in _ALWAYS_IN_RANGE and (int not in self.classes or max(map(abs, values)) < 1 << 63)

    def _numbers_in_range(self) -> bool:
        precision, scale = precision_and_scale(self.column) or (1000, 0)
        numbers = self.present if self.classes == {Decimal} else list(map(Decimal, self.present))
        if not all(map(Decimal.is_finite, numbers)):
            return False
        magnitudes = list(map(Decimal.adjusted, numbers))
        if max(magnitudes) == precision - scale - 1:  # Rounding could carry into one more digit.
            return scale >= 0 and max(map(Decimal.copy_abs, numbers)) <= 10 ** (precision - scale) - 1
        return min(magnitudes) > -1000 and max(magnitudes) < precision - scale


def precision_and_scale(column: Column) -> tuple[int, int] | None:
    if column.modifier == -1:
        return None
    packed = column.modifier - 4
    return packed >> 16, ((packed & 0x7FF) ^ 1024) - 1024
