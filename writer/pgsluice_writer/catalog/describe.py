"""Turns what the catalog says of a relation into a Table. No I/O."""

from collections.abc import Mapping

import msgspec

from pgsluice.names import Name
from pgsluice_writer.catalog.graph import Graph
from pgsluice_writer.catalog.model import Column, Reach, Table, UniqueIndex
from pgsluice_writer.catalog.routines import Routine

SCHEMA_NOTE = "Managed by pgsluice."
"""Marks every installation's schema, so that producers can reach none of them."""


class Index(msgspec.Struct):
    unique: bool
    primary: bool
    deferrable: bool
    plain: bool
    regular: bool
    columns: tuple[str, ...]


class Trigger(msgspec.Struct):
    routine: int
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
    family, reach = graph.family(relation.oid), _reach(relation, graph, vocabulary)
    inherited = relation.kind == "r" and graph.has_heirs(relation.oid)
    unusual = relation.kind not in "rp" or relation.ruled or relation.secured or relation.foreign or inherited
    opaque = unusual or bool(reach.touches)
    keys_from = [key for table in graph.families([relation.oid]) for key in graph.keys_from[table]]
    referencing = frozenset(name for key in keys_from for name in key.referencing)
    computed = _computed(relation)
    return Table(
        name=Name(relation.schema, relation.name),
        reach=reach,
        columns={column.name: column for column in relation.columns},
        unique=tuple(UniqueIndex(i.columns, i.regular, i.primary, i.deferrable) for i in relation.indexes if i.unique),
        referencing=referencing,
        referenced=frozenset(name for key in graph.keys_to[family] for name in key.referenced),
        guarded=_guarded(relation, computed) | referencing,
        computed=computed,
        opaque=opaque,
        has_triggers=bool(relation.triggers),
        one_by_one=opaque or not all(trigger.before_row for trigger in relation.triggers),
        deletes_commute=graph.deletes_commute(family),
        deferrable=relation.deferrable,
        deferred_triggers=any(trigger.deferrable for trigger in relation.triggers),
        relations=(relation.oid, *(graph.members(relation.oid) - {relation.oid})),
        routines=tuple(routine.oid for routine in relation.routines),
        forbidden=is_forbidden(relation.schema, relation.schema_note),
    )


def _reach(relation: Relation, graph: Graph, vocabulary: Vocabulary) -> Reach:
    tables = graph.families([relation.oid])
    descendants = graph.descendants(tables)
    joined = [graph.component(table) for table in tables]
    trigger_routines = {trigger.routine for trigger in relation.triggers}
    named = [found for routine in relation.routines for word in routine.words for found in vocabulary.get(word, ())]
    touches = graph.families([*filter(None, named), *(relation.policy_relations if relation.secured else ())])
    legible = all(routine.is_legible(routine.oid in trigger_routines) for routine in relation.routines)
    cascades = graph.descendants(touches)
    if not legible or None in named or graph.any_triggered((touches | cascades) - tables):
        touches = touches.union(*joined)
    touches |= graph.ancestors(touches) | cascades
    return Reach(tables, graph.ancestors(tables), descendants, touches, frozenset(map(min, joined)))


def _computed(relation: Relation) -> frozenset[str]:
    before_row = {trigger.routine for trigger in relation.triggers if trigger.before_row}
    columns = [(column.name, column.type) for column in relation.columns]
    assigned = [routine.assigned(columns) for routine in relation.routines if routine.oid in before_row]
    return frozenset(column.name for column in relation.columns if column.generated).union(*assigned)


def _guarded(relation: Relation, computed: frozenset[str]) -> frozenset[str]:
    if computed or relation.triggers or not relation.utf8:
        return frozenset(column.name for column in relation.columns)
    indexed = [index.columns for index in relation.indexes if index.unique or not index.plain]
    domains = [column.name for column in relation.columns if column.domain_array_type]
    return frozenset(relation.checked).union(relation.partition_columns, domains, *indexed)
