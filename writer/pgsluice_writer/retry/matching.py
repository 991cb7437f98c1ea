"""Which followers a failed insert gets, and when it is in doubt. `ledger.followers` has the theory. No I/O.

The server decides what a follower matches. To spare it most of them, one is left out here if it looks for a value
that the new row is certain not to have: the insert gives that column another, and nothing may change it on the way.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from pgsluice_writer.block import Row
from pgsluice_writer.errors import Failure
from pgsluice_writer.ledger.followers import MAX_FOLLOWERS
from pgsluice_writer.ledger.traits import UNFINDABLE, keys_by_id, known_values, trait_of
from pgsluice_writer.order.row_keys import key_in
from pgsluice_writer.retry.stored import IN_DOUBT, Stored, code_of
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement

_Sought = dict[str, Hashable]
_Columns = tuple[str, ...]

NOT_KEPT = Failure(IN_DOUBT, "a later write, trigger or cascade may have changed its row, and could not be kept")
_UNWATCHED = Failure(IN_DOUBT, "later writes may have changed its row, and were not kept when it failed")
_UNCERTAIN_KEY = Failure(IN_DOUBT, "later writes looked for rows by a key whose value in its row is not certain")
CANNOT_FOLLOW = Failure(IN_DOUBT, "a later write may have changed its row, and cannot be run on that row alone")


class Watch(NamedTuple):
    """A row of the table `awaiting`."""

    keys: list[int]
    doubted_until: int


class Followers:
    """Those of one table, by the values that they look for."""

    def __init__(self) -> None:
        self._by_columns = defaultdict[_Columns, list[tuple[_Sought, Stored]]](list)
        self._indexes: dict[tuple[_Columns, _Columns], tuple[int, dict[Hashable, list[Stored]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_columns)

    def add(self, follower: Stored) -> None:
        sought = _sought_by(follower)
        self._by_columns[tuple(sought)].append((sought, follower))

    def that_may_find(self, known: Mapping[str, Hashable]) -> Iterator[Stored]:
        for columns in self._by_columns:
            telling = tuple(name for name in columns if name in known)
            yield from self._index(columns, telling).get(tuple(known[name] for name in telling), ())

    def _index(self, columns: _Columns, telling: _Columns) -> dict[Hashable, list[Stored]]:
        done, index = self._indexes.get((columns, telling), (0, {}))
        for sought, follower in self._by_columns[columns][done:]:
            index.setdefault(tuple(sought[name] for name in telling), []).append(follower)
        self._indexes[columns, telling] = len(self._by_columns[columns]), index
        return index


def followers_of(write: Stored, kept: Mapping[int, list[Followers]], altered: Mapping[int, set[str]]) -> list[Stored]:
    """Both mappings are by a table's root. `altered` has the columns that failed writes may change."""
    found: set[Stored] = set()
    for statement, row in _new_rows(write):
        root = statement.table.root
        if any(kept.get(root, ())):
            found |= _followers_of_row(write, known_values(statement, row), kept[root], altered.get(root, set()))
        if len(found) > MAX_FOLLOWERS:
            break
    return list(found)


def doubt_about(
    write: Stored, watches: Mapping[int, Watch], changed_families: Collection[Hashable] | None
) -> Failure | None:
    """`changed_families` are all that the service's writes have ever been able to change. None stands for all."""
    changing = [*write.runs[1:], *(run for each in write.followers for run in each.runs)]
    altered = altered_by(run.statement for run in changing)
    for statement, row in _new_rows(write):
        table = statement.table
        if (watch := watches.get(table.root)) is None or table.root not in write.creates_in:
            if changed_families is None or not table.families.isdisjoint(changed_families):
                return _UNWATCHED
        elif write.id <= watch.doubted_until or any(write.traits.values()):
            return NOT_KEPT
        elif not all(_is_certain(write, statement, row, key, altered[table.root]) for key in watch.keys):
            return _UNCERTAIN_KEY
    return CANNOT_FOLLOW if write.followers and not _can_follow(write) else None


def is_unwatched(write: Stored) -> bool:
    return any(run.statement.inserts and run.statement.table.root not in write.creates_in for run in write.runs)


def altered_by(statements: Iterable[Statement]) -> defaultdict[int, set[str]]:
    """The columns that they may change in a row which exists, by its table's root."""
    altered = defaultdict[int, set[str]](set)
    for each in set(statements):
        altered[each.table.root] |= each.altered if each.changes_rows else set()
    return altered


def _new_rows(write: Stored) -> Iterator[tuple[Statement, Row]]:
    return ((run.statement, row) for run in write.runs if run.statement.inserts for row in run.block.rows)


def _sought_by(follower: Stored) -> _Sought:
    """It leaves out the values whose equality is not certain."""
    if follower.failure or not (search := search_of(statement := follower.runs[0].statement)):
        return {}
    row, columns = follower.runs[0].block.rows[0], statement.table.columns
    keys = {name: key_in(columns[name], row[at]) for name, at in search.compared.items()}
    return {name: key for name, key in keys.items() if key is not None}


def _followers_of_row(write: Stored, known: _Sought, kept: list[Followers], altered: set[str]) -> set[Stored]:
    """A follower may set what a later one looks for, so it looks again until it finds no more."""
    while True:
        known = {name: key for name, key in known.items() if name not in altered}
        found = set[Stored]()
        for follower in (each for some in kept for each in some.that_may_find(known) if each.place > write.place):
            found.add(follower)
            if len(found) > MAX_FOLLOWERS:
                return found
        altered = set[str]().union(*(run.statement.altered for each in found for run in each.runs))
        if altered.isdisjoint(known):
            return found


def _is_certain(write: Stored, statement: Statement, row: Row, key_id: int, altered: set[str]) -> bool:
    """Whether the writes that were ruled out by this key were all for other rows."""
    key = keys_by_id(statement.table).get(key_id)
    if key is None or not altered.isdisjoint(key):
        return False
    trait = trait_of(statement.table, key, known_values(statement, row))
    return trait is UNFINDABLE or trait in write.traits


def _can_follow(write: Stored) -> bool:
    """The restored rows are known by their places, and code that writes their table could move them unseen."""
    code, followers = code_of([write, *write.followers]), write.followers
    if (
        code.unbounded
        or max(len(followers), write.message.rows) > MAX_FOLLOWERS
        or any(each.failure for each in followers)
    ):
        return False
    if not all(
        run.statement.takes_conditions and run.statement.can_be_judged
        for each in (write, *followers)
        for run in each.runs
    ):
        return False
    tables = {run.statement.table for each in followers for run in each.runs}
    return all(table.has_versions and code.writes.isdisjoint(table.families) for table in tables)
