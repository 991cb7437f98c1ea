"""Whether a later write must follow one that is aside.

`statement.effects` compares statements, which serves to regroup a batch: keeping an order that does not matter costs
little there. Here it would make a whole table wait for one row. So where that rule finds a reason, the two writes'
values may still rule it out.

| The reason | Is ruled out if |
| --- | --- |
| They may write the same rows | They differ in a key that both have, and no other unique index can come between them |
| They may want the same unique value | Both only insert, and differ in every unique index. Or both only delete |
| Generated values must rise | The older has drawn its own already |
| It may need a row that the older creates | Each of its foreign keys to that table has another value |
| One may remove a row that the other refers to | One deletes by its key, and the other adds a child of another row |
| Both may remove rows that a table refers to | Both delete from one table, whose deletes commute |

Nothing rules out a reason that comes from users' code, or a value whose equality is not certain.
"""

from functools import lru_cache

from pgsluice_writer.aside.tokens import Profile, Role, Space, parent_space, space_of
from pgsluice_writer.catalog.model import Parent
from pgsluice_writer.statement.effects import code_conflict

Meetings = tuple[tuple[Role, Role, Space], ...]
"""The ways in which the tokens of an older write and of a newer could make one follow the other.

Where a function here returns None instead, the newer must follow whatever its tokens are.
"""


@lru_cache(maxsize=16_384)
def meetings_of(older: Profile, newer: Profile) -> Meetings | None:
    one, other = older.effects, newer.effects
    if code_conflict(one, other):
        return None
    ways = [
        () if one.tables.isdisjoint(other.tables) else _in_one_table(older, newer),
        () if one.creates_keys.isdisjoint(other.needs_keys) else _by_a_new_parent(older, newer),
        () if one.cascades_to.isdisjoint(other.tables) else _by_a_removed_parent(older, newer),
        () if other.cascades_to.isdisjoint(one.tables) else _reversed(_by_a_removed_parent(newer, older)),
        () if one.cascades_to.isdisjoint(other.cascades_to) or _are_deletes_that_commute(older, newer) else None,
    ]
    return None if None in ways else tuple(meeting for way in ways for meeting in way or ())


def _in_one_table(older: Profile, newer: Profile) -> Meetings | None:
    if not (older.has_key and newer.has_key) or older.table.name != newer.table.name:
        return None
    if older.has_yet_to_draw and (newer.has_yet_to_draw or newer.has_drawn):
        return None
    if older.verb == newer.verb == "insert":
        return _between_inserts(older, newer)
    if _contend(older, newer):
        return None
    roles = [Role.CREATES if each.verb == "insert" else Role.TOUCHES for each in (older, newer)]
    shared = _certain(older, roles[0]) & _certain(newer, roles[1])
    return ((roles[0], roles[1], min(shared, key=str)),) if shared else None


def _contend(one: Profile, other: Profile) -> bool:
    """Whether one could take or free a value in a unique index which the other wants. At most one is an insert."""
    if one.verb == other.verb == "delete":
        return False
    if one.effects.keyed_by == other.effects.keyed_by:
        return one.effects.contends_on_unique and other.effects.contends_on_unique
    return any(each.effects.contends_on_unique for each in (one, other) if each.verb != "insert")


def _between_inserts(older: Profile, newer: Profile) -> Meetings | None:
    table, fresh = older.table, older.fresh & newer.fresh
    indexes = [each for each in table.unique if not each.is_plain or fresh.isdisjoint(each.columns)]
    if not all(each.is_plain for each in indexes):
        return None
    spaces = {space_of(table, each.columns) for each in indexes}
    is_certain = spaces <= _certain(older, Role.CREATES) & _certain(newer, Role.CREATES)
    return tuple((Role.CREATES, Role.CREATES, space) for space in spaces) if is_certain else None


def _by_a_new_parent(older: Profile, child: Profile) -> Meetings | None:
    if child.removes_keys or child.table.passes_writes_on or older.table.passes_writes_on:
        return None
    parents = [each for each in child.parents if each.family in older.effects.creates_keys]
    return _through_parents(older, Role.CREATES if older.inserts else None, child, parents)


def _by_a_removed_parent(remover: Profile, child: Profile) -> Meetings | None:
    effects, table = remover.effects, child.table
    # The cascade could also free a value that the child wants, or remove another of its parents.
    is_new = child.verb == "insert" and all(each.is_plain and child.fresh & {*each.columns} for each in table.unique)
    if remover.verb != "delete" or not is_new or table.passes_writes_on:
        return None
    if any(each.family in effects.cascades_to for each in table.parents):
        return None
    parents = [each for each in table.parents if each.family in effects.tables]
    return _through_parents(remover, Role.TOUCHES, child, parents)


def _through_parents(parent: Profile, role: Role | None, child: Profile, parents: list[Parent]) -> Meetings | None:
    spaces = {parent_space(child.table, each) for each in parents}
    if not spaces:
        return ()
    if role is None or not spaces <= _certain(parent, role) & _certain(child, Role.REFERS_TO):
        return None
    return tuple((role, Role.REFERS_TO, space) for space in spaces)


def _are_deletes_that_commute(older: Profile, newer: Profile) -> bool:
    is_one_table = older.table.name == newer.table.name
    return older.verb == newer.verb == "delete" and is_one_table and older.table.deletes_commute


def _reversed(meetings: Meetings | None) -> Meetings | None:
    return meetings and tuple((other, one, space) for one, other, space in meetings)


def _certain(profile: Profile, role: Role) -> set[Space]:
    return {space for each, space in profile.certain if each is role}
