"""A shape, bound to its table: what each value of a row is for, and which rows it can touch. No I/O."""

import difflib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from pgsluice.wire.message import Shape
from pgsluice_writer.catalog.model import Column, Table, UniqueIndex
from pgsluice_writer.errors import Fault
from pgsluice_writer.order.effects import Footprint, conflicts

Verb = Literal["insert", "upsert", "update", "delete"]
Positions = tuple[int, ...]

MAX_INDEX_COLUMNS = 32
_VERBS: dict[str, Verb] = {
    "insert": "insert",
    "upsert": "upsert",
    "update": "update",
    "increment": "update",
    "delete": "delete",
}
_PRIVILEGES = {
    "insert": frozenset({"insert"}),
    "upsert": frozenset({"insert", "update", "select"}),
    "update": frozenset({"update", "select"}),
    "delete": frozenset({"delete", "select"}),
}


@dataclass(frozen=True, eq=False)
class Template:
    shape: Shape
    table: Table
    verb: Verb
    """The SQL statement's. An increment is an update or an upsert that adds."""
    columns: tuple[Column, ...] = ()
    """One for each value in a row."""
    matched: Positions = ()
    """What the WHERE compares, or what an upsert conflicts on."""
    changed: Positions = ()
    """What the SET assigns."""
    key: tuple[str, ...] = ()
    """An upsert's conflict target, which may include columns that the row leaves out."""
    refusal: Fault | None = None
    nameless: bool = False
    """For rows whose key cannot be told from their values."""

    @property
    def adds(self) -> bool:
        return self.shape.operation == "increment"

    @property
    def inserts(self) -> bool:
        return self.verb in ("insert", "upsert")

    @property
    def privileges(self) -> frozenset[str]:
        return _PRIVILEGES[self.verb if self.changed or self.verb != "upsert" else "insert"]

    @cached_property
    def uses(self) -> frozenset[str | tuple[str, ...]]:
        """What the ledger notes of it: its privileges, and the columns that it searches by, which may lack an index."""
        compared = sorted(self.columns[at].name for at in self.matched)
        is_keyed = any(index.regular and set(compared).issuperset(index.columns) for index in self.table.unique)
        return self.privileges | (set() if self.inserts or is_keyed else {tuple(compared[:MAX_INDEX_COLUMNS])})

    @cached_property
    def without_names(self) -> "Template":
        return replace(self, nameless=True)

    @cached_property
    def naming(self) -> Positions | None:
        """The values that tell its rows from others. Empty for rows that are all new; None if nothing does."""
        table, positions = self.table, {column.name: at for at, column in enumerate(self.columns)}
        if self.refusal or self.nameless or table.opaque:
            return None
        if self.verb != "insert":
            positions = {self.columns[at].name: at for at in self.matched}
        usable = positions.keys() - self._altered
        for index in table.unique:
            is_target = self.verb != "upsert" or set(index.columns) == set(self.key)
            if index.regular and is_target and usable.issuperset(index.columns):
                return tuple(positions[name] for name in index.columns)
        if self.verb == "insert":
            return ()
        return None if self.verb == "upsert" else tuple(positions[name] for name in sorted(usable)) or None

    @cached_property
    def names_one_row(self) -> bool:
        named = {self.columns[at].name for at in self.naming or ()}
        return any(index.regular and named.issuperset(index.columns) for index in self.table.unique)

    @cached_property
    def removes(self) -> bool:
        """Whether it may take away a key that other rows refer to."""
        if self.table.opaque or self.verb == "delete":
            return bool(self.table.reach.descendants)
        return self.verb != "insert" and not self._altered.isdisjoint(self.table.referenced)

    @cached_property
    def footprint(self) -> Footprint:
        table, reach, nothing = self.table, self.table.reach, frozenset[object]()
        named = None if self.naming is None else tuple(self.columns[at].name for at in self.naming)
        refers = self.inserts or not self._altered.isdisjoint(table.referencing)
        return Footprint(
            tables=reach.tables,
            naming=None if named is None else (table.name, named),
            crowds=any(self._competes_in(index, named or ()) for index in table.unique),
            needs=reach.ancestors if refers else nothing,
            supplies=self.inserts,
            sweeps=reach.descendants if self.removes else nothing,
            barrier=table.opaque or (self.removes and (table.cascades_unseen or not table.deletes_commute)),
        )

    @cached_property
    def commutes(self) -> bool:
        """Whether its writes to different rows may run in any order."""
        return not conflicts(self.footprint, self.footprint)

    @cached_property
    def one_by_one(self) -> bool:
        """Whether a statement of several rows could end differently than one statement for each."""
        if self.refusal or self.table.one_by_one or not self.columns:
            return True
        if self.verb == "insert":
            return False
        if self.naming is None or (self.removes and not (self.verb == "delete" and self.table.deletes_commute)):
            return True
        # UPDATE ... FROM takes rows in any order, and a unique index is checked after each. A deferrable one is
        # checked only when the statement ends, by when a later row may have made way.
        if self.verb == "upsert":
            return any(index.deferrable for index in self.table.unique)
        return any(not self._altered.isdisjoint(index.columns) for index in self.table.unique)

    @cached_property
    def mergeable(self) -> bool:
        """Whether nothing in the table can notice a value that a later write of this shape replaces."""
        if self.verb not in ("update", "upsert") or self.one_by_one or not self.commutes or self.shape.if_newer:
            return False
        compared = {self.columns[at].name for at in self.matched}
        return not self.table.has_triggers and self._altered.isdisjoint(self.table.guarded | compared)

    @cached_property
    def draws_defaults(self) -> bool:
        return self.inserts and any(column.default == "fresh" for column in self._omitted)

    @cached_property
    def solo(self) -> bool:
        """It needs a transaction of its own: code can tell, or a collision in time would pass for a duplicate."""
        skips = [each for each in self._keyed_by_clock if self.shape.ignore_conflict or set(each) == set(self.key)]
        return self.table.solo or bool(skips)

    @cached_property
    def sees_its_transaction(self) -> bool:
        """Whether it might fail in a batch, and pass in a transaction of its own."""
        verbs = {"insert", "update"} if self.verb == "upsert" else {self.verb}
        return bool(self.footprint.barrier or self._keyed_by_clock or verbs & self.table.triggered_by)

    @cached_property
    def _keyed_by_clock(self) -> list[tuple[str, ...]]:
        """Unique columns in which rows that would differ by their own transactions' time could collide."""
        timed = self.table.stamped.union(column.name for column in self._omitted if column.default == "clock")
        fresh = {column.name for column in self._omitted if column.default == "fresh"}
        unique = [index.columns for index in self.table.unique] if self.inserts else []
        return [columns for columns in unique if fresh.isdisjoint(columns) and not timed.isdisjoint(columns)]

    @cached_property
    def _altered(self) -> frozenset[str]:
        computed = frozenset() if self.verb == "delete" else self.table.computed
        return computed.union(self.columns[at].name for at in self.changed)

    @cached_property
    def _omitted(self) -> list[Column]:
        given = {column.name for column in self.columns}
        return [column for column in self.table.columns.values() if column.name not in given]

    def _competes_in(self, index: UniqueIndex, named: tuple[str, ...]) -> bool:
        """Whether two rows with different names could want, or free, the same entry."""
        if index.regular and named and set(index.columns).issuperset(named):
            return False
        if not self._altered.isdisjoint(index.columns):
            return True
        fresh = any(column.default == "fresh" and column.name in index.columns for column in self._omitted)
        return self.verb == "delete" or (self.inserts and not (index.regular and fresh))


@lru_cache(maxsize=8192)
def bind(shape: Shape, table: Table) -> Template:
    names, count = shape.columns + shape.where, len(shape.columns)
    verb = "upsert" if shape.create else _VERBS[shape.operation]
    keyed = verb == "upsert" or (verb == "update" and not shape.where)
    key = (shape.where or shape.key or table.primary_key) if keyed else ()
    if refusal := _refusal(shape, table, keyed, key):
        return Template(shape, table, verb, refusal=refusal)
    matched = [at for at, name in enumerate(names) if (at >= count if shape.where else name in key)]
    changed = [] if verb == "insert" else [at for at in range(count) if at not in matched]
    return Template(
        shape, table, verb, tuple(table.columns[name] for name in names), tuple(matched), tuple(changed), key
    )


def _refusal(shape: Shape, table: Table, keyed: bool, key: tuple[str, ...]) -> Fault | None:
    """What is wrong with every row of this shape, with the SQLSTATE that the server would give."""
    name = shape.table
    if not table.exists:
        return Fault("42P01", f'there is no table "{name}"{suggest(table.similar)}')
    if table.forbidden:
        return Fault("42501", f"{name} belongs to PostgreSQL or to pgsluice, and producers may not write it")
    for column in (*shape.columns, *shape.where, *shape.key, *filter(None, [shape.if_newer])):
        if column not in table.columns:
            spellings = {known.lower(): known for known in table.columns}
            close = difflib.get_close_matches(column.lower(), spellings, 1)
            return Fault("42703", f'{name} has no column "{column}"{suggest(spellings[close[0]] if close else None)}')
    if keyed and not key:
        return Fault("42P10", f"{name} has no primary key: pass key=")
    if keyed and shape.operation == "update":
        if missing := [column for column in key if column not in shape.columns]:
            return Fault("42703", f'the row for {name} lacks its key column "{missing[0]}"')
        if set(key).issuperset(shape.columns):
            return Fault("42601", f"the row for {name} has only its key, and nothing to update")
    return None


def suggest(name: str | None) -> str:
    return f' (did you mean "{name}"?)' if name else ""
