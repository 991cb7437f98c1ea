"""A write's *tokens* say which rows it touches, creates and refers to. `meetings` compares them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from pgsluice_writer import oids
from pgsluice_writer.block import Row
from pgsluice_writer.catalog.closure import Packing
from pgsluice_writer.catalog.model import Column, Parent, Table
from pgsluice_writer.decode.runs import Returned, Run, StandIn
from pgsluice_writer.order.company import says_now
from pgsluice_writer.order.row_keys import key_in
from pgsluice_writer.statement.effects import Effects
from pgsluice_writer.statement.rules import REPLACE
from pgsluice_writer.statement.statement import Statement, remembered


class Role(Enum):
    TOUCHES = auto()
    CREATES = auto()
    REFERS_TO = auto()


Space = tuple[Hashable, ...]
"""A table's family, and some of its columns, each with a kind of type. Keys are compared only within one."""
Token = tuple[Role, Space, Hashable]

_MATCHES_NOTHING = object()


@dataclass(frozen=True, eq=False)
class Profile:
    """All that matters of a write here, apart from its tokens. Hundreds of shapes can have the same one."""

    table: Table
    verb: str
    effects: Effects
    has_key: bool
    inserts: bool
    removes_keys: bool
    parents: tuple[Parent, ...]
    """Those that it needs."""
    fresh: frozenset[str]
    """The columns that it leaves to a default which never repeats."""
    certain: frozenset[tuple[Role, Space]]
    uncertain: frozenset[tuple[Role, Space]]
    """The tokens that it has, and those that it would have if its values were certain."""
    has_drawn: bool
    has_yet_to_draw: bool
    """These two concern the ids and times that must rise in order."""


_one_of_its_kind = lru_cache(maxsize=4096)(Profile)


def writes_of(run: Run, new_rows: Mapping[Returned, Run]) -> Iterator[tuple[Profile, tuple[Token, ...]]]:
    """`new_rows` has the inserts of its transaction whose values later writes use."""
    statement = run.statement
    is_alone = statement.inserts and statement.need.packing == Packing.TRANSACTION_EACH
    may_read_clock = is_alone or (not statement.failure and says_now(run))
    for row in run.block.rows:
        tokens, uncertain = list[Token](), set[tuple[Role, Space]]()
        for role, space, sources in sources_of(statement):
            key = tuple([_key_from(source, row, role, new_rows) for source in sources])
            if _MATCHES_NOTHING in key:
                continue
            if None in key:
                uncertain.add((role, space))
            else:
                tokens.append((role, space, key))
        yield _profile_of(statement, frozenset(uncertain), may_read_clock), tuple(tokens)


@remembered
def _profile_of(statement: Statement, uncertain: frozenset[tuple[Role, Space]], may_read_clock: bool) -> Profile:
    computed = statement.table.computed.get("insert", ())
    lacks_times = not set(statement.suppliable_times) <= set(statement.supplied)
    return _one_of_its_kind(
        table=statement.table,
        verb=statement.verb,
        effects=statement.effects,
        has_key=statement.key_positions is not None,
        inserts=statement.inserts,
        removes_keys=statement.removes_keys,
        parents=tuple(parents_needed(statement)),
        fresh=frozenset(each.name for each in statement.omitted if each.is_fresh and each.name not in computed),
        certain=frozenset((role, space) for role, space, _ in sources_of(statement)) - uncertain,
        uncertain=uncertain,
        has_drawn=bool(statement.supplied),
        has_yet_to_draw=statement.effects.draws_in_order or lacks_times or may_read_clock,
    )


class _Given(NamedTuple):
    at: int
    column: Column
    if_null: object


def _key_from(source: object, row: Row, role: Role, new_rows: Mapping[Returned, Run]) -> object:
    """None if it is not certain."""
    if not isinstance(source, _Given):
        return source
    if (value := row[source.at]) is None:
        return source.if_null
    if type(value) is StandIn:
        return _key_of_stand_in(value, role, new_rows[value.source]) if value.source in new_rows else None
    key = key_in(source.column, value)
    return key.rstrip(" ") if isinstance(key, str) else key


def _key_of_stand_in(value: StandIn, role: Role, insert: Run) -> object:
    statement = insert.statement
    column = statement.table.columns.get(value.column)
    if column is None or not column.is_fresh or column.name in statement.table.computed.get("insert", ()):
        return None
    if column in statement.supplied:
        return insert.block.rows[0][statement.columns.index(column)]
    # The parent's insert has tokens of its own. But its next id can be guessed, and so can a child's key that has it.
    is_secret = role is Role.REFERS_TO or not column.default_code.draws
    return _MATCHES_NOTHING if column in statement.omitted and is_secret else None


@remembered
def sources_of(statement: Statement) -> list[tuple[Role, Space, tuple[object, ...]]]:
    """Where each column of each of its tokens comes from."""
    table, found = statement.table, list[tuple[Role, Space, tuple[object, ...]]]()
    if statement.failure:
        return found
    if statement.key_positions and statement.verb != "insert":
        given = sorted((_Given(at, statement.columns[at], None) for at in statement.key_positions), key=_name)
        found.append((Role.TOUCHES, space_of(table, [each.column.name for each in given]), tuple(given)))
    for index in (each for each in table.unique if each.is_plain and statement.inserts):
        sources = tuple(_new_value(statement, name, index.equates_nulls) for name in sorted(index.columns))
        found.append((Role.CREATES, space_of(table, index.columns), sources))
    for parent in parents_needed(statement):
        names = [name for _, name in sorted(zip(parent.referenced, parent.columns, strict=True))]
        found.append(
            (Role.REFERS_TO, parent_space(table, parent), tuple(_referring(statement, each) for each in names))
        )
    return found


def _name(given: _Given) -> str:
    return given.column.name


def _new_value(statement: Statement, name: str, equates_nulls: bool) -> object:
    column, if_null = statement.table.columns[name], None if equates_nulls else _MATCHES_NOTHING
    if name in statement.table.computed.get("insert", ()):
        return None
    if column in statement.columns:
        return _Given(statement.columns.index(column), column, if_null)
    if column.is_fresh and not column.default_code.draws:
        return _MATCHES_NOTHING  # Nobody can have guessed it.
    return None if column.has_default else if_null


def _referring(statement: Statement, name: str) -> object:
    table = statement.table
    if name not in table.columns or any(name in computed for computed in table.computed.values()):
        return None
    if (column := table.columns[name]) not in statement.columns:
        return None if column.has_default or statement.verb != "insert" else _MATCHES_NOTHING
    at = statement.columns.index(column)
    is_as_given = statement.verb == "insert" or at in statement.matched or statement.rules.get(at) is REPLACE
    return _Given(at, column, _MATCHES_NOTHING) if is_as_given else None


def parents_needed(statement: Statement) -> list[Parent]:
    parents = statement.table.parents
    return [each for each in parents if statement.inserts or not statement.altered.isdisjoint(each.columns)]


def space_of(table: Table, names: Iterable[str]) -> Space:
    return (min(table.families, key=str), *((name, _kind(table.columns[name])) for name in sorted(names)))


def parent_space(child: Table, parent: Parent) -> Space:
    kinds = (_kind(child.columns[name]) if name in child.columns else None for name in parent.columns)
    return (parent.family, *sorted(zip(parent.referenced, kinds, strict=True)))


def _kind(column: Column) -> Hashable:
    return "integer" if column.type in oids.INTEGERS else "text" if column.type in oids.TEXTS else column.type
