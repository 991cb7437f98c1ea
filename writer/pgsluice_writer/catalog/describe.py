"""Turns the facts about a relation or a function into a Table. No I/O."""

from collections.abc import Iterator, Sequence
from functools import partial

from pgsluice.wire.names import Name
from pgsluice.wire.sql.table_names import EVENTS
from pgsluice.wire.text_forms import FIRST_USER_OID
from pgsluice_writer.catalog.builtins import only_computes
from pgsluice_writer.catalog.closure import Closure, Need, Packing
from pgsluice_writer.catalog.defaults import with_default
from pgsluice_writer.catalog.facts import Facts, Index, Relation, is_forbidden
from pgsluice_writer.catalog.fingerprint import Basis
from pgsluice_writer.catalog.model import ConflictTarget, Overload, Parent, Table, UniqueIndex, Verb
from pgsluice_writer.catalog.reach import computed_columns, referenced_columns
from pgsluice_writer.catalog.trees import Tree
from pgsluice_writer.catalog.walk import Walk, closure_of


def describe_table(relation: Relation, facts: Facts) -> Table:
    """The result is complete only if it adds nothing to `facts.wanted`."""
    graph, oid = facts.graph, relation.oid
    members, families = graph.members(oid), graph.families([oid])
    basis = Basis(relations=set(members), referring=set(graph.ancestors(families)))
    code: dict[Verb, Closure] = {
        event: closure_of(facts, basis, partial(Walk.own_write, relation=relation, event=event)) for event in EVENTS
    }
    columns = [with_default(attribute, relation, facts, basis) for attribute in relation.attributes]
    keys = [key for family in sorted(families) for key in graph.keys_from[family]]
    referencing = frozenset(name for key in keys for name in key.referencing)
    is_rewritten = relation.kind not in "rp" or relation.has_rules or relation.has_foreign_member
    return Table(
        name=Name(relation.schema, relation.name),
        oid=oid,
        root=relation.root,
        families=families,
        ancestors=graph.ancestors(families),
        descendants=graph.descendants(families),
        parents=tuple(
            sorted({Parent(graph.family(key.parent), key.parent, key.referencing, key.referenced) for key in keys})
        ),
        swept=graph.families(graph.swept_by(oid)),
        needed_by_cascades=graph.needed_by_cascades(families),
        columns={column.name: column for column in columns},
        unique=tuple(_unique_index(index, relation) for index in relation.indexes if index.unique),
        referencing=referencing,
        referenced=referenced_columns(relation, facts),
        constrained=_constrained(relation) | referencing,
        watched=_watched(relation) | referencing,
        watched_when_proposed=_watched_when_proposed(relation),
        checks=tuple(relation.checks),
        has_policies=relation.has_active_policies,
        computed={verb: computed_columns(relation, verb, facts) for verb in ("insert", "update")},
        partition_columns=frozenset(relation.partition_columns),
        partitions=len(members) - 1 if relation.partition_columns else 0,
        is_hypertable=relation.is_hypertable,
        has_rules=relation.has_rules,
        passes_writes_on=relation.has_rules or facts.has_plain_heirs(relation),
        is_indirect=is_rewritten or facts.has_plain_heirs(relation),
        has_versions=relation.kind in "rp" and relation.may_read_versions and not relation.has_foreign_member,
        code=code,
        cascade_code=closure_of(facts, basis, lambda walk: walk.cascades_from(oid)),
        read_code=closure_of(facts, basis, lambda walk: walk.read(oid)),
        deletes_commute=graph.deletes_commute(graph.family(oid)),
        needs_every_version=relation.is_published,
        forbidden=is_forbidden(relation.schema, relation.schema_note),
        basis=basis,
    )


def describe_function(name: Name, overloads: Sequence[Overload], facts: Facts) -> Table:
    """`overloads` are in the order of the search path."""

    def call_each(walk: Walk) -> None:
        for overload in allowed:
            walk.call(overload.oid)

    allowed = tuple(each for each in overloads if not is_forbidden(each.schema, each.schema_note))
    basis = Basis(words={name})
    alone = Closure(Need(Packing.TRANSACTION_EACH, "a call is a transaction of its own"))
    return Table(
        name=Name(overloads[0].schema, name.name) if overloads else name,
        exists=bool(overloads),
        code={"call": Closure.union([alone, closure_of(facts, basis, call_each)])},
        overloads=allowed,
        must_qualify=len(allowed) < len(overloads),
        forbidden=bool(overloads) and not allowed,
        basis=basis,
    )


def describe_tree(tree: Tree, facts: Facts) -> Table:
    """For a producer's statement. Only what it names itself is judged: the application's own code may use anything."""
    basis = Basis()
    if refusal := next(_refusals(tree, facts), None):
        return Table(Name(None, ""), refusal=refusal)
    code = closure_of(facts, basis, lambda walk: walk.tree(tree, "the statement"))
    return Table(Name(None, ""), code={"call": code}, basis=basis)


def _refusals(tree: Tree, facts: Facts) -> Iterator[str]:
    relations = [facts.relation(oid) for oid in sorted(tree.relations)]
    routines = [facts.routine(oid) for oid in sorted(tree.routines)]
    for relation in filter(None, relations):
        if is_forbidden(relation.schema, relation.schema_note):
            yield f"{Name(relation.schema, relation.name)} belongs to PostgreSQL or to pgsluice"
    for routine in filter(None, routines):
        if routine.oid < FIRST_USER_OID and not only_computes(routine):
            yield f"the function {routine.name} acts on the session or the server, or reads its catalog"
        elif routine.oid >= FIRST_USER_OID and is_forbidden(routine.schema, routine.schema_note):
            yield f"the function {Name(routine.schema, routine.name)} belongs to PostgreSQL or to pgsluice"


def missing_table(name: Name, similar: str | None = None) -> Table:
    return Table(name, exists=False, families=frozenset([name.name]), similar=similar)


def _unique_index(index: Index, relation: Relation) -> UniqueIndex:
    # A partition may have an index of its own, which a row enters by moving to that partition.
    columns = index.columns if index.is_plain else tuple(sorted({*index.columns, *relation.partition_columns}))
    target = ConflictTarget(index.oid, index.name, index.built_on, index.has_expressions, index.equates_columns)
    usable = target if index.built_on else None
    return UniqueIndex(
        columns, index.is_plain, index.primary, index.deferrable, usable, index.name, index.equates_nulls
    )


def _constrained(relation: Relation) -> frozenset[str]:
    unique = [index.columns for index in relation.indexes if index.unique]
    domains = [each.column.name for each in relation.attributes if each.column.is_domain]
    return frozenset(relation.checked).union(relation.generated_from, relation.partition_columns, domains, *unique)


def _watched(relation: Relation) -> frozenset[str]:
    indexed = (index.columns for index in relation.indexes if index.unique or index.has_expressions)
    return _watched_when_proposed(relation).union(*indexed)


def _watched_when_proposed(relation: Relation) -> frozenset[str]:
    checked = (check.columns for check in relation.checks if not check.is_plain)
    return frozenset(relation.generated_from).union(relation.partition_columns, relation.policy_columns, *checked)
