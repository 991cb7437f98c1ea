"""Column rules: values that are combined with what a row already holds, instead of replacing it.

A rule travels as its class's name in the write's shape, and its value travels in the row like any other. To add a
rule, define its class here, export it from `pgsluice`, and say what it does in `pgsluice_writer.statement.rules`.
"""

from collections.abc import Collection
from typing import Any

from pgsluice.errors import InvalidWrite
from pgsluice.wire.scalars import is_missing

Rules = tuple[str, ...]
"""A rule's name for each column, or "" where the value replaces the old one. It is empty if there are no rules."""

RULES_BY_NAME: dict[str, type["ColumnRule"]] = {}
_RULE_TYPES: set[type] = set()


class ColumnRule:
    """It is not a dataclass, which a JSON value would take in as an object instead of refusing it."""

    def __init__(self, value: Any) -> None:
        """`value` is what a new row gets."""
        self.value = value

    def __init_subclass__(cls) -> None:
        RULES_BY_NAME[cls.__name__] = cls
        _RULE_TYPES.add(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnRule) and (type(self), self.value) == (type(other), other.value)

    def __hash__(self) -> int:
        return hash((type(self), self.value))


class Add(ColumnRule):
    """Add the value to the column, where NULL counts as 0."""

    def __init__(self, value: Any) -> None:
        if type(value) is not int and is_missing(value):
            raise InvalidWrite(f"Add({value}) would erase the column: pass a number")
        self.value = value


class Greatest(ColumnRule):
    """Keep the greater of the column and the value. As in SQL, NULL is ignored."""


class Least(ColumnRule):
    """Keep the lesser of the column and the value. As in SQL, NULL is ignored."""


class Merge(ColumnRule):
    """Put the value's keys into a jsonb column, as SQL's `||` does, where NULL counts as an empty object."""

    def __init__(self, value: Any) -> None:
        if is_missing(value):
            raise InvalidWrite(f"Merge({value}) would erase the column: pass a dict")
        self.value = value


class OnInsert(ColumnRule):
    """In an upsert, give the value to a new row. An existing row keeps its own."""


def split_rules(values: Collection[Any]) -> tuple[Rules, tuple[Any, ...]]:
    """Returns the rules, and the values with their rules taken off."""
    if _RULE_TYPES.isdisjoint(map(type, values)):
        return (), tuple(values)
    rules = tuple(type(value).__name__ if isinstance(value, ColumnRule) else "" for value in values)
    return rules, tuple(value.value if isinstance(value, ColumnRule) else value for value in values)
