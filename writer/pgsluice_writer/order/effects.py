"""Which writes must keep their order. No I/O. When in doubt they conflict: that costs speed, never data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple


class Footprint(NamedTuple):
    """What all writes of one shape have in common. Rows of the same naming conflict if their names are equal."""

    tables: frozenset[Hashable]
    naming: Hashable | None
    """The table and columns that name its rows, or None for the whole table."""
    crowds: bool = False
    """It takes or frees entries in a unique index that its names do not cover."""
    needs: frozenset[Hashable] = frozenset()
    """Tables whose keys it refers to."""
    supplies: bool = False
    """It may create keys."""
    sweeps: frozenset[Hashable] = frozenset()
    """Tables that refer to keys that it may remove."""
    barrier: bool = False
    """Code that we cannot see into runs with it."""


def conflicts(older: Footprint, newer: Footprint) -> bool:
    """Whether every write of `newer` must follow every write of `older`, whatever rows they name."""
    if older.barrier or newer.barrier:
        return True
    if not older.tables.isdisjoint(newer.tables) and (
        newer.naming is None or older.naming != newer.naming or (older.crowds and newer.crowds)
    ):
        return True
    return not (
        (not older.supplies or older.tables.isdisjoint(newer.needs))
        and older.sweeps.isdisjoint(newer.tables)
        and older.sweeps.isdisjoint(newer.sweeps)
        and newer.sweeps.isdisjoint(older.tables)
    )


@dataclass
class Touched:
    """All that one uncommitted batch may touch."""

    footprints: set[Footprint] = field(default_factory=set)
    rows: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    """Names, by naming."""
    keys: set[str] = field(default_factory=set)
    """Digests of idempotency keys."""

    @classmethod
    def everything(cls) -> "Touched":
        return cls({Footprint(frozenset(), None, barrier=True)})

    def shares_a_row_with(self, other: "Touched") -> bool:
        return any(not names.isdisjoint(other.rows.get(naming, ())) for naming, names in self.rows.items())
