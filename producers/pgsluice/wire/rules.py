"""Column rules: values that are combined with what a row already holds, instead of replacing it.

A rule travels as its class's name in the write's shape, and its value travels in the row like any other. To add a
rule, define its class here, export it from `pgsluice`, and say what it does in `pgsluice_writer.statement.rules`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pgsluice.errors import InvalidWrite

Rules = tuple[str, ...]
"""A rule's name for each column, or "" where the value replaces the old one. It is empty if there are no rules."""

RULES_BY_NAME: dict[str, type["ColumnRule"]] = {}
_RULE_TYPES: set[type] = set()


@dataclass(frozen=True)
class ColumnRule:
    value: Any
    """What a new row gets."""

    def __init_subclass__(cls) -> None:
        RULES_BY_NAME[cls.__name__] = cls
        _RULE_TYPES.add(cls)


@dataclass(frozen=True)
class Add(ColumnRule):
    """Add the value to the column, where NULL counts as 0."""

    def __post_init__(self) -> None:
        if self.value is None:
            raise InvalidWrite("Add(None) would erase the column: pass a number")


def split_rules(values: Collection[Any]) -> tuple[Rules, tuple[Any, ...]]:
    """Returns the rules, and the values with their rules taken off."""
    if _RULE_TYPES.isdisjoint(map(type, values)):
        return (), tuple(values)
    rules = tuple(type(value).__name__ if isinstance(value, ColumnRule) else "" for value in values)
    return rules, tuple(value.value if isinstance(value, ColumnRule) else value for value in values)
