"""Remembers which rows of a table a batch touches, and in which step, at little cost where the keys rise.

Most large loads have rising keys, so no two of their runs share a row. Putting each key in a dict would show that,
but so does comparing each run's *span*: its least and greatest key. A run with the keys 1 to 500 cannot share a row
with one that has 501 to 900. So a long run is only set aside with its span. Its keys go into the dict when somebody
asks about keys that may lie within that span.
"""

from collections.abc import Hashable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

# For fewer keys, finding the span costs about as much as the dict does.
MIN_SPAN_KEYS = 64
_NO_KEYS: AbstractSet[Hashable] = frozenset()


class Span(NamedTuple):
    least: Any
    greatest: Any

    def is_apart_from(self, other: "Span") -> bool:
        return bool(self.greatest < other.least or other.greatest < self.least)


def span_of(keys: Sequence[Any]) -> Span | None:
    """None if it is not worth finding. Keys that start by falling are likely to be scattered over the table."""
    if len(keys) < MIN_SPAN_KEYS or (first := keys[:MIN_SPAN_KEYS]) != sorted(first):
        return None
    ordered = sorted(keys)  # For keys that are in order already, this is quicker than `min` and `max`.
    return Span(ordered[0], ordered[-1])


class PlacedRows:
    """Always ask `among` or `step_of` about keys before calling `add` with them."""

    __slots__ = ("_aside", "_span", "_steps")

    def __init__(self) -> None:
        self._steps: dict[Hashable, int] = {}
        self._aside: list[tuple[Sequence[Hashable], int]] = []
        self._span: Span | None = None
        """It covers all the keys that are set aside."""

    def among(self, keys: Sequence[Hashable], span: Span | None) -> AbstractSet[Hashable]:
        """Those of `keys` that have been placed."""
        if self._span and not (span and span.is_apart_from(self._span)):
            self._take_in_what_is_aside()
        return self._steps.keys() & keys if self._steps else _NO_KEYS

    def step_of(self, key: Hashable) -> int:
        """The last step that touches the row, or -1."""
        if self._span:
            self._take_in_what_is_aside()
        return self._steps.get(key, -1)

    def add(self, keys: Sequence[Hashable], step: int, span: Span | None) -> None:
        if span is None:
            for key in keys:
                self._steps[key] = step
            return
        self._aside.append((keys, step))
        before = self._span or span
        self._span = Span(min(before.least, span.least), max(before.greatest, span.greatest))

    def shares_a_row_with(self, other: "PlacedRows") -> bool:
        self._take_in_what_is_aside()
        other._take_in_what_is_aside()
        return not self._steps.keys().isdisjoint(other._steps.keys())

    def _take_in_what_is_aside(self) -> None:
        for keys, step in self._aside:
            self.add(keys, step, None)
        self._aside, self._span = [], None
