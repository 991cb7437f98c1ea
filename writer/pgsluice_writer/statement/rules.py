"""What each column rule does: its SQL, and beside that how a hot row's values may be merged.

Writes are merged by *folding* each column's values. That is opt-in: a rule that says nothing about it runs once for
each write, which is always right. To add a rule, write its class here and put it in `RULES`, under the name of its
class in `pgsluice.wire.rules`.
"""

import decimal
from abc import ABC, abstractmethod
from itertools import accumulate
from typing import Any

from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.statement.values import Values, precision_and_scale

_EXACT_SUMS = decimal.Context(prec=decimal.MAX_PREC)


class Rule(ABC):
    @abstractmethod
    def sql(self, old: str, new: str, column: Column) -> str:
        """The column's next value, from the SQL for what the row holds and for the write's value."""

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


REPLACE = Replace()
RULES: dict[str, Rule] = {"": REPLACE, "Add": Add()}
