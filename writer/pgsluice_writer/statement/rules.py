"""What each column rule does: its SQL, and beside that how a hot row's values may be merged.

Writes are merged by *folding* each column's values. That is opt-in: a rule that says nothing about it runs once for
each write, which is always right. To add a rule, write its class here and put it in `RULES`, under the name of its
class in `pgsluice.wire.rules`.
"""

import decimal
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import msgspec

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.statement.values import Values, precision_and_scale

_EXACT_SUMS = decimal.Context(prec=decimal.MAX_PREC)

# Python orders these as PostgreSQL does. Text is not among them, since its order is its collation's.
_ORDERED_ALIKE = frozenset(
    {*oids.INTEGERS, oids.NUMERIC, oids.FLOAT8, oids.BOOL, oids.UUID, oids.BYTEA}
    | {oids.DATE, oids.TIME, oids.TIMESTAMP, oids.TIMESTAMPTZ}
)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Rule(ABC):
    sets_column = True
    """Otherwise it is left out of the SET, so that it needs no UPDATE grant and fires no trigger on that column."""
    is_erased_by_null = False
    counts = False
    """It only adds, or takes an extreme, so its writes give the same result in any order."""

    @abstractmethod
    def sql(self, old: str, new: str, column: Column) -> str:
        """The column's next value, from the SQL for what the row holds and for the write's value."""

    def folded_sql(self, old: str, new: str, column: Column) -> str:
        """As `sql`, for a folded value. It must raise an error at a row for which folding is not exact."""
        return self.sql(old, new, column)

    def can_fold(self, values: Values) -> bool:
        """Whether `fold` gives exactly what PostgreSQL would, for any run of these values.

        The caller has checked that each value has the column's own type, or is an int, and could be stored in it. They
        may still be None, or a float's NaN. Python and PostgreSQL also differ in how they round and compare text.
        """
        return False

    def fold(self, values: list[Any]) -> list[Any]:
        """Fewer values with the same effect on one row, whether it exists or is inserted by the first of them."""
        raise NotImplementedError

    def no_change_after(self, value: Any) -> Any:
        """A value that changes nothing once `value` has been applied. It fills in while other columns go on."""
        return value


class Replace(Rule):
    """What a plain value does."""

    def sql(self, old: str, new: str, column: Column) -> str:
        return new

    def can_fold(self, values: Values) -> bool:
        return True

    def fold(self, values: list[Any]) -> list[Any]:
        return values[-1:]


class Add(Rule):
    is_erased_by_null = counts = True

    def sql(self, old: str, new: str, column: Column) -> str:
        zero = "'0'" if column.type in (oids.INTERVAL, oids.MONEY) else "0"
        return f"coalesce({old}, {zero}) + {new}"

    def can_fold(self, values: Values) -> bool:
        column = values.column
        if values.has_null:
            return False
        if column.type != oids.NUMERIC:
            return column.type in oids.INTEGERS  # A sum of floats depends on its order.
        # Alone, each sum is rounded to the column's scale. With no declared scale, the sum keeps the longest of all.
        _, scale = precision_and_scale(column) or (0, 0)
        return scale >= 0 and all(type(value) is int or value.as_tuple().exponent >= -scale for value in values.all)

    def fold(self, values: list[Any]) -> list[Any]:
        """Go to the highest total on the way, then the lowest, then the last, so that an overflow still happens."""
        with decimal.localcontext(_EXACT_SUMS):
            if min(values) >= 0 or max(values) <= 0:
                return [sum(values)]
            totals = list(accumulate(values))
            highest, lowest = max(totals), min(totals)
            return [highest, lowest - highest, totals[-1] - lowest]

    def no_change_after(self, value: Any) -> Any:
        return 0


class Extreme(Rule):
    """Greatest or Least. Rounding to the column's scale keeps the order of values, so it can be left to the end."""

    counts = True

    def __init__(self, function: str, choose: Callable[..., Any]) -> None:
        self._function, self._choose = function, choose

    def sql(self, old: str, new: str, column: Column) -> str:
        return f"{self._function}({old}, {new})"

    def can_fold(self, values: Values) -> bool:
        if float in values.classes and any(map(math.isnan, values.present)):
            return False  # PostgreSQL puts NaN above every number.
        return values.column.type in _ORDERED_ALIKE

    def fold(self, values: list[Any]) -> list[Any]:
        """Of equal values, such as 1.0 and 1.00, both Python and PostgreSQL keep the first."""
        return [self._choose((value for value in values if value is not None), default=None)]


class Merge(Rule):
    is_erased_by_null = True

    def sql(self, old: str, new: str, column: Column) -> str:
        return f"coalesce({old}, '{{}}') || {new}"

    def folded_sql(self, old: str, new: str, column: Column) -> str:
        """Onto anything but an object, `||` appends each value to an array. Asking for its keys raises an error."""
        refuse = f"(select pg_catalog.to_jsonb(count(*)) from pg_catalog.jsonb_object_keys({old}))"
        return (
            f"case when pg_catalog.jsonb_typeof({old}) <> 'object' then {refuse} else {self.sql(old, new, column)} end"
        )

    def can_fold(self, values: Values) -> bool:
        if values.has_null or values.column.type != oids.JSONB:
            return False
        try:
            for value in values.all:
                _decode_object(value.text)
        except msgspec.MsgspecError:
            return False
        return True

    def fold(self, values: list[Any]) -> list[Any]:
        """The members stay as text, so that no number is rounded."""
        members: dict[str, msgspec.Raw] = {}
        for value in values:
            members |= _decode_object(value.text)
        return [Typed(oids.JSONB, msgspec.json.encode(members).decode())]


class OnInsert(Rule):
    sets_column = False

    def sql(self, old: str, new: str, column: Column) -> str:
        return old


REPLACE = Replace()
RULES: dict[str, Rule] = {
    "": REPLACE,
    "Add": Add(),
    "Greatest": Extreme("greatest", max),
    "Least": Extreme("least", min),
    "Merge": Merge(),
    "OnInsert": OnInsert(),
}
