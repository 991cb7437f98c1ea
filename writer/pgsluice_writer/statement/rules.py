"""The SQL of each column rule.

To add a rule, write its class here and put it in `RULES`, under the name of its class in `pgsluice.wire.rules`.
"""

from abc import ABC, abstractmethod

from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column


class Rule(ABC):
    sets_column = True
    """Otherwise it is left out of the SET, so that it needs no UPDATE grant and fires no trigger on that column."""
    is_erased_by_null = False
    counts = False
    """It only adds, or takes an extreme, so its writes give the same result in any order."""

    @abstractmethod
    def sql(self, old: str, new: str, column: Column) -> str:
        """The column's next value, from the SQL for what the row holds and for the write's value."""


class Replace(Rule):
    """What a plain value does."""

    def sql(self, old: str, new: str, column: Column) -> str:
        return new


class Add(Rule):
    is_erased_by_null = counts = True

    def sql(self, old: str, new: str, column: Column) -> str:
        if column.type in oids.POINTS_IN_TIME:  # They have no zero, so NULL stays NULL.
            return f"{old} + {new}"
        zero = "'0'" if column.type in (oids.INTERVAL, oids.MONEY) else "0"
        return f"coalesce({old}, {zero}) + {new}"


class Extreme(Rule):
    counts = True

    def __init__(self, function: str) -> None:
        self._function = function

    def sql(self, old: str, new: str, column: Column) -> str:
        return f"{self._function}({old}, {new})"


class Merge(Rule):
    is_erased_by_null = True

    def sql(self, old: str, new: str, column: Column) -> str:
        empty = "" if column.is_hstore else "{}"
        return f"coalesce({old}, '{empty}') || {new}"


class OnInsert(Rule):
    sets_column = False

    def sql(self, old: str, new: str, column: Column) -> str:
        return old


REPLACE, ADD = Replace(), Add()
RULES: dict[str, Rule] = {
    "": REPLACE,
    "Add": ADD,
    "Greatest": Extreme("greatest"),
    "Least": Extreme("least"),
    "Merge": Merge(),
    "OnInsert": OnInsert(),
}
