"""A table, as far as batching must know it. No I/O."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from pgsluice.wire.names import Name

Family = Hashable
"""Stands for a table together with its partitions, parents and heirs."""


class Column(msgspec.Struct, frozen=True):
    name: str
    type: int
    """Its OID, below any domains."""
    array_type: int = 0
    """The OID of an array of `type`, or 0 if `unnest` cannot carry it: arrays, composites and box."""
    domain_array_type: int = 0
    """If the column is of a domain, the OID of an array of that."""
    modifier: int = -1
    """The length or precision, as the server encodes it."""
    is_enum: bool = False
    deterministic: bool = True
    """Whether its collation tells all different strings apart."""
    not_null: bool = False
    default: Literal["fresh", "clock", "session", "other"] = "other"
    """Fresh never repeats, like a sequence. Clock is the same throughout a transaction. Session is `currval`."""
    generated: bool = False
    always_identity: bool = False
    indexed: bool = False


class UniqueIndex(msgspec.Struct, frozen=True):
    """Or an exclusion constraint."""

    columns: tuple[str, ...]
    """For an irregular one, all that its expressions and predicate read."""
    regular: bool = True
    """Rows conflict exactly if they are equal in `columns`."""
    primary: bool = False
    deferrable: bool = False


@dataclass(frozen=True)
class Reach:
    """The tables that writes to a destination can affect, or be affected by."""

    tables: frozenset[Family] = frozenset()
    ancestors: frozenset[Family] = frozenset()
    descendants: frozenset[Family] = frozenset()
    touches: frozenset[Family] = frozenset()
    """What its triggers, policies and functions may read or write."""
    components: frozenset[Family] = frozenset()
    """Equal for tables that a chain of foreign keys joins."""

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(*(mine | theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def follows(self, older: "Reach", removes: bool) -> bool:
        """Whether a write here must wait for an older one there. `removes`: it may delete or change a key."""
        return not (
            older.tables.isdisjoint(self.tables)
            and older.tables.isdisjoint(self.ancestors)
            and older.tables.isdisjoint(self.touches)
            and older.touches.isdisjoint(self.tables)
            and (older.touches.isdisjoint(self.touches) or older.components.isdisjoint(self.components))
            and (not removes or all(map(self.descendants.isdisjoint, (older.tables, older.descendants))))
        )


@dataclass(frozen=True, eq=False)
class Table:
    name: Name
    """With its schema, if it exists."""
    reach: Reach
    exists: bool = True
    columns: Mapping[str, Column] = field(default_factory=dict)
    unique: tuple[UniqueIndex, ...] = ()
    """The primary key comes first."""
    referencing: frozenset[str] = frozenset()
    """Its columns in foreign keys."""
    referenced: frozenset[str] = frozenset()
    guarded: frozenset[str] = frozenset()
    """Columns where a value of the right type can still be refused, or be noticed after it is overwritten."""
    computed: frozenset[str] = frozenset()
    """Columns that may end with another value than was written: generated ones, and those that triggers set."""
    opaque: bool = False
    """Something may see other rows during a write, so that all order matters."""
    triggered_by: frozenset[str] = frozenset()
    """Of insert, update and delete."""
    stamped: frozenset[str] = frozenset()
    """Columns that a trigger may set to the transaction's time."""
    solo: bool = False
    """Something can tell whether a write has a transaction to itself."""
    cascades_unseen: bool = False
    """Removing a key runs other tables' triggers, which may use any of `reach.touches`."""
    one_by_one: bool = False
    """Something can tell where a statement ends."""
    deletes_commute: bool = True
    """Deleting two rows in one statement is the same as deleting them in turn."""
    deferrable: bool = False
    deferred_triggers: bool = False
    forbidden: bool = False
    lost_privileges: frozenset[str] = frozenset()
    """Those that an earlier write used, and that the service no longer has."""
    uses_on_record: set[str | tuple[str, ...]] = field(default_factory=set)
    """It grows as batches commit."""
    similar: str | None = None
    """For a missing table, one that may have been meant."""
    relations: tuple[int, ...] = ()
    routines: tuple[int, ...] = ()
    """The OIDs that this description rests on. Its own comes first."""
    fingerprint: bytes = b"{}"
    """JSON, from which the database can tell whether all of this still holds."""

    @property
    def has_triggers(self) -> bool:
        return bool(self.triggered_by)

    @property
    def primary_key(self) -> tuple[str, ...]:
        return next((index.columns for index in self.unique if index.primary), ())


def fingerprints(tables: Iterable[Table]) -> bytes:
    return b"[%b]" % b",".join(table.fingerprint for table in tables)
