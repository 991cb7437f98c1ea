"""Which of a table's triggers, defaults and cascades one statement can set off, by its verb and columns. No I/O.

A counter cache runs `update posts set replies = replies + 1`. That uses no default of `posts`, fires none of its insert
triggers, and removes no key, so none of those is in the closure of the table whose trigger it is.
"""

from typing import NamedTuple

from pgsluice.wire.sql.table_names import Change
from pgsluice_writer.catalog.facts import Facts, Relation, Trigger
from pgsluice_writer.catalog.triggers import assigned_by


class Reach(NamedTuple):
    triggers: list[Trigger]
    defaults: frozenset[str]
    """The columns whose defaults it may use."""
    may_remove_keys: bool


def reach_of(change: Change, relation: Relation, facts: Facts) -> Reach:
    every_column = frozenset(each.column.name for each in relation.attributes)
    if relation.has_rules:  # A view has one too, and a rule may turn one verb into any other.
        return Reach(relation.triggers, every_column, may_remove_keys=True)
    named = set[object](change.columns or ())
    given = frozenset(
        each.column.name for each in relation.attributes if {each.column.name, each.column.number} & named
    )
    triggers = [trigger for trigger in relation.triggers if change.event in trigger.events]
    if change.event == "delete":
        return Reach(triggers, frozenset(), may_remove_keys=True)
    if change.event == "insert":
        return Reach(triggers, every_column - given, may_remove_keys=False)
    if change.columns is None or facts.has_plain_heirs(relation):
        return Reach(relation.triggers, every_column, may_remove_keys=True)
    altered = given | computed_columns(relation, "update", facts)
    if not altered.isdisjoint(relation.partition_columns):  # The row may be deleted, and inserted elsewhere.
        return Reach(relation.triggers, frozenset(), may_remove_keys=True)
    fired = [trigger for trigger in triggers if not trigger.columns or not altered.isdisjoint(trigger.columns)]
    return Reach(fired, frozenset(), may_remove_keys=not altered.isdisjoint(referenced_columns(relation, facts)))


def computed_columns(relation: Relation, event: str, facts: Facts) -> frozenset[str]:
    """Those that are generated, or that triggers may set."""
    computed = {each.column.name for each in relation.attributes if each.column.generated}
    for trigger in relation.triggers:
        if trigger.is_before_row and event in trigger.events and (routine := facts.routine(trigger.routine)):
            computed |= assigned_by(trigger, routine, relation)
    return frozenset(computed)


def referenced_columns(relation: Relation, facts: Facts) -> frozenset[str]:
    graph = facts.graph
    if graph.is_hub(relation.oid):  # Its fingerprint does not show a new foreign key, which may use any unique index.
        return frozenset(name for index in relation.indexes if index.unique for name in index.columns)
    return frozenset(name for key in graph.keys_to[graph.family(relation.oid)] for name in key.referenced)
