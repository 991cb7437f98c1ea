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

from pgsluice_writer.aside.tokens import Profile, Role, Space, parent_space, parents_needed, sources_of, space_of
from pgsluice_writer.catalog.model import Parent
from pgsluice_writer.statement.effects import code_conflict
from pgsluice_writer.statement.statement import Statement

Meetings = tuple[tuple[Role, Role, Space], ...]
"""The ways in which the tokens of an older write and of a newer could make one follow the other.

Where a function here returns None instead, the newer must follow whatever its tokens are.
"""


@lru_cache(maxsize=16_384)
def meetings_of(older: Profile, newer: Profile) -> Meetings | None:
    one, other = older.statement.effects, newer.statement.effects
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
    one, other = older.statement, newer.statement
    if one.key_positions is None or other.key_positions is None or one.table.name != other.table.name:
        return None
    if has_yet_to_draw(older) and (has_yet_to_draw(newer) or other.supplied):
        return None
    if one.verb == other.verb == "insert":
        return _between_inserts(older, newer)
    if _contend(one, other):
        return None
    roles = [Role.CREATES if each.verb == "insert" else Role.TOUCHES for each in (one, other)]
    shared = _certain(older, roles[0]) & _certain(newer, roles[1])
    return ((roles[0], roles[1], min(shared, key=str)),) if shared else None


def _contend(one: Statement, other: Statement) -> bool:
    """Whether one could take or free a value in a unique index which the other wants. At most one is an insert."""
    if one.verb == other.verb == "delete":
        return False
    if one.effects.keyed_by == other.effects.keyed_by:
        return one.effects.contends_on_unique and other.effects.contends_on_unique
    return any(each.effects.contends_on_unique for each in (one, other) if each.verb != "insert")


def _between_inserts(older: Profile, newer: Profile) -> Meetings | None:
    table, meetings = older.statement.table, list[tuple[Role, Role, Space]]()
    fresh = _fresh(older.statement) & _fresh(newer.statement)
    for index in (each for each in table.unique if not each.is_plain or fresh.isdisjoint(each.columns)):
        if not index.is_plain or space_of(table, index.columns) not in _certain(older, Role.CREATES) & _certain(
            newer, Role.CREATES
        ):
            return None
        meetings.append((Role.CREATES, Role.CREATES, space_of(table, index.columns)))
    return tuple(meetings)


def _by_a_new_parent(older: Profile, newer: Profile) -> Meetings | None:
    child, created = newer.statement, older.statement.effects.creates_keys
    if child.removes_keys or child.table.passes_writes_on or older.statement.table.passes_writes_on:
        return None
    role = Role.CREATES if older.statement.inserts else None
    return _through_parents(older, role, newer, [each for each in parents_needed(child) if each.family in created])


def _by_a_removed_parent(remover: Profile, other: Profile) -> Meetings | None:
    effects, child = remover.statement.effects, other.statement
    # The cascade could also free a value that the child wants, or remove another of its parents.
    is_new = child.verb == "insert" and all(
        each.is_plain and _fresh(child) & {*each.columns} for each in child.table.unique
    )
    if remover.statement.verb != "delete" or not is_new or child.table.passes_writes_on:
        return None
    if any(each.family in effects.cascades_to for each in child.table.parents):
        return None
    parents = [each for each in child.table.parents if each.family in effects.tables]
    return _through_parents(remover, Role.TOUCHES, other, parents)


def _through_parents(parent: Profile, role: Role | None, child: Profile, parents: list[Parent]) -> Meetings | None:
    spaces = {parent_space(child.statement.table, each) for each in parents}
    if not spaces:
        return ()
    if role is None or not spaces <= _certain(parent, role) & _certain(child, Role.REFERS_TO):
        return None
    return tuple((role, Role.REFERS_TO, space) for space in spaces)


def _are_deletes_that_commute(older: Profile, newer: Profile) -> bool:
    one, other = older.statement, newer.statement
    return one.verb == other.verb == "delete" and one.table.name == other.table.name and one.table.deletes_commute


def _reversed(meetings: Meetings | None) -> Meetings | None:
    return meetings and tuple((other, one, space) for one, other, space in meetings)


def _certain(profile: Profile, role: Role) -> set[Space]:
    spaces = {space for each, space, _ in sources_of(profile.statement) if each is role}
    return {space for space in spaces if (role, space) not in profile.uncertain}


def _fresh(statement: Statement) -> set[str]:
    computed = statement.table.computed.get("insert", ())
    return {each.name for each in statement.omitted if each.is_fresh and each.name not in computed}


def has_yet_to_draw(profile: Profile) -> bool:
    statement = profile.statement
    lacks_times = not set(statement.suppliable_times) <= set(statement.supplied)
    return statement.effects.draws_in_order or lacks_times or profile.reads_clock
