"""Turns what the catalog says of a relation into a Table. No I/O."""

from collections.abc import Mapping

import msgspec

from pgsluice.wire.names import Name
from pgsluice_writer import oids
from pgsluice_writer.catalog.graph import Graph
from pgsluice_writer.catalog.model import Column, Reach, Table, UniqueIndex
from pgsluice_writer.catalog.routines import Routine

SCHEMA_NOTE = "Managed by pgsluice."
"""Marks every installation's schema, so that producers can reach none of them."""
_EVENTS = {4: "insert", 8: "delete", 16: "update"}


class Index(msgspec.Struct):
    unique: bool
    primary: bool
    deferrable: bool
    plain: bool
    regular: bool
    columns: tuple[str, ...]


class Trigger(msgspec.Struct):
    routine: int
    events: int
    before_row: bool
    deferrable: bool


class Relation(msgspec.Struct):
    """As relations.sql returns it."""

    oid: int
    schema: str
    name: str
    kind: str
    schema_note: str | None
    utf8: bool
    ruled: bool
    secured: bool
    foreign: bool
    deferrable: bool
    columns: list[Column]
    indexes: list[Index]
    checked: list[str]
    partition_columns: list[str]
    triggers: list[Trigger]
    policy_relations: list[int]
    routines: list[Routine]


Vocabulary = Mapping[str, list[int | None]]
"""For a word in some routine, the relations of that name, and None for each user's function of that name."""


def is_forbidden(schema: str, note: str | None) -> bool:
    return schema.startswith("pg_") or schema == "information_schema" or note == SCHEMA_NOTE


def describe(relation: Relation, graph: Graph, vocabulary: Vocabulary) -> Table:
    family, tables = graph.family(relation.oid), graph.families([relation.oid])
    own = [routine for routine in relation.routines if not routine.cascaded]
    touches = _touched_by(own, relation, graph, vocabulary)
    cascaded = _touched_by([each for each in relation.routines if each.cascaded], relation, graph, vocabulary)
    components = frozenset(min(graph.component(table)) for table in tables)
    solo = any(routine.sees_transaction for routine in own) or graph.any_deferred_trigger(touches - tables)
    inherited = relation.kind == "r" and graph.has_heirs(relation.oid)
    unusual = relation.kind not in "rp" or relation.ruled or relation.secured or relation.foreign or inherited
    opaque = unusual or solo or bool(touches)
    keys_from = [key for table in tables for key in graph.keys_from[table]]
    referencing = frozenset(name for key in keys_from for name in key.referencing)
    computed = _computed(relation)
    return Table(
        name=Name(relation.schema, relation.name),
        reach=Reach(tables, graph.ancestors(tables), graph.descendants(tables), touches | cascaded, components),
        columns={column.name: column for column in relation.columns},
        unique=tuple(UniqueIndex(i.columns, i.regular, i.primary, i.deferrable) for i in relation.indexes if i.unique),
        referencing=referencing,
        referenced=frozenset(name for key in graph.keys_to[family] for name in key.referenced),
        guarded=_guarded(relation, computed) | referencing,
        computed=computed,
        opaque=opaque,
        triggered_by=frozenset(
            verb for bit, verb in _EVENTS.items() for each in relation.triggers if each.events & bit
        ),
        stamped=_stamped(relation),
        solo=solo,
        cascades_unseen=bool(cascaded),
        one_by_one=opaque or not all(trigger.before_row for trigger in relation.triggers),
        deletes_commute=graph.deletes_commute(family),
        deferrable=relation.deferrable,
        deferred_triggers=any(trigger.deferrable for trigger in relation.triggers),
        relations=(relation.oid, *(graph.members(relation.oid) - {relation.oid})),
        routines=tuple(routine.oid for routine in relation.routines),
        forbidden=is_forbidden(relation.schema, relation.schema_note),
    )


def _touched_by(routines: list[Routine], relation: Relation, graph: Graph, vocabulary: Vocabulary) -> frozenset[int]:
    """The families that these may use. Where that cannot be told, all that foreign keys join to the relation."""
    tables, of_triggers = graph.families([relation.oid]), {trigger.routine for trigger in relation.triggers}
    named = [found for routine in routines for word in routine.words for found in vocabulary.get(word, ())]
    touches = graph.families([*filter(None, named), *(relation.policy_relations if relation.secured else ())])
    cascades = graph.descendants(touches)
    legible = all(routine.is_legible(routine.cascaded or routine.oid in of_triggers) for routine in routines)
    uses_session = any(column.default == "session" for column in relation.columns)
    if not legible or uses_session or None in named or graph.any_triggered((touches | cascades) - tables):
        touches = touches.union(*map(graph.component, tables))
    return touches | graph.ancestors(touches) | cascades


def _before_row(relation: Relation) -> list[Routine]:
    wanted = {trigger.routine for trigger in relation.triggers if trigger.before_row}
    return [routine for routine in relation.routines if routine.oid in wanted]


def _computed(relation: Relation) -> frozenset[str]:
    columns = [(column.name, column.type) for column in relation.columns]
    assigned = [routine.assigned(columns) for routine in _before_row(relation)]
    return frozenset(column.name for column in relation.columns if column.generated).union(*assigned)


def _stamped(relation: Relation) -> frozenset[str]:
    times = [(each.name, each.type) for each in relation.columns if each.type in (oids.TIMESTAMP, oids.TIMESTAMPTZ)]
    return frozenset().union(*(routine.assigned(times) for routine in _before_row(relation) if routine.reads_clock))


def _guarded(relation: Relation, computed: frozenset[str]) -> frozenset[str]:
    if computed or relation.triggers or not relation.utf8:
        return frozenset(column.name for column in relation.columns)
    indexed = [index.columns for index in relation.indexes if index.unique or not index.plain]
    domains = [column.name for column in relation.columns if column.domain_array_type]
    return frozenset(relation.checked).union(relation.partition_columns, domains, *indexed)
