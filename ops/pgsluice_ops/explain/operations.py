"""How each kind of write to one table runs, and why. No I/O."""

from collections.abc import Hashable, Iterator, Mapping

import msgspec

from pgsluice.wire.shape import Shape
from pgsluice_ops.text import listed
from pgsluice_writer.api.tables import Packing, Reason, Statement, Table, bind, must_follow, possible_effects

WAYS = {
    Packing.SET_STATEMENT: "one statement for many writes",
    Packing.STATEMENT_EACH: "a statement for each write",
    Packing.TRANSACTION_EACH: "a transaction for each write",
}


class Operation(msgspec.Struct):
    operation: str
    runs_as: str
    because: str | None
    """Why it cannot be packed more closely."""
    quicker_if: str | None
    in_parallel: bool
    in_order_because: str | None
    merges_repeats: bool
    unmerged_because: str | None
    waits_for: list[str]
    """Whose older writes it follows, and why."""


class Explanation(msgspec.Struct):
    destination: str
    operations: list[Operation]


def tables_named_by(table: Table) -> frozenset[Hashable]:
    effects = possible_effects(table)
    return effects.changes | effects.needs_keys | effects.code_reads


def explanation_of(table: Table, names: Mapping[Hashable, str], default_is_strict: bool) -> Explanation:
    statements = {label: bind(shape, table) for label, shape in typical_shapes(table)}
    usable = {label: each.with_ids_and_times for label, each in statements.items() if not each.failure}
    return Explanation(str(table.name), [_operation(*each, names, default_is_strict) for each in usable.items()])


def typical_shapes(table: Table) -> Iterator[tuple[str, Shape]]:
    """An insert leaves out the columns whose defaults draw or run something."""
    if table.overloads:
        yield "call", Shape("call", table.name)
        return
    name, columns = table.name, [each for each in table.columns.values() if not each.generated]
    given = tuple(each.name for each in columns if not (each.is_fresh or each.default_code.calls_functions))
    yield "insert", Shape("insert", name, given)
    keyed = [index.columns for index in table.unique if index.is_plain]
    key = keyed[0] if keyed else (columns[0].name,) if columns else ()
    special = table.referenced.union(table.referencing, *(index.columns for index in table.unique)).difference(key)
    plain = tuple(each.name for each in columns if each.name not in special and each.name not in key)
    by = f"by {', '.join(key)}"
    if plain:
        yield f"update {by}", Shape("update", name, plain, key)
    for column in (each.name for each in columns if each.name in special):
        yield f"update of {column}, {by}", Shape("update", name, (column,), key)
    if keyed:
        yield f"upsert {by}", Shape("upsert", name, tuple(dict.fromkeys(key + given)), key=key)
    yield f"delete {by}", Shape("delete", name, where=key)


def lines_of(explanation: Explanation) -> Iterator[str]:
    yield explanation.destination
    for each in explanation.operations:
        yield from ("", each.operation)
        yield f"  Runs as {each.runs_as}" + (f", because {each.because}." if each.because else ".")
        if each.quicker_if:
            yield f"  To make it quicker, {each.quicker_if}."
        order = f"Its writes keep their order, because {each.in_order_because}"
        yield f"  {'Writes to different rows can run on several workers' if each.in_parallel else order}."
        if each.merges_repeats:
            yield "  Repeated writes to one row are merged."
        elif each.unmerged_because:
            yield f"  Repeated writes to one row are not merged, because {each.unmerged_because}."
        yield from (f"  Waits for older writes to {line}." for line in each.waits_for)


def _operation(label: str, statement: Statement, names: Mapping[Hashable, str], default_is_strict: bool) -> Operation:
    packing, because, remedy = statement.need
    if packing < Packing.TRANSACTION_EACH and statement.needs_own_transaction(default_is_strict):
        packing, because = Packing.TRANSACTION_EACH, f"the database's isolation level is strict, and {because}"
    in_order = _why_in_order(statement, packing)
    waits_for = list(_waits(statement, names))
    how = WAYS[packing], because or None, remedy or None
    unmerged = _why_published_stays_unmerged(statement)
    return Operation(label, *how, not in_order, in_order, statement.may_merge, unmerged, waits_for)


def _why_published_stays_unmerged(statement: Statement) -> str | None:
    if not (statement.table.needs_every_version and statement.rules):
        return None
    return "a publication has the table. If its subscribers need only a row's last state, list it in `merge_published`"


def _why_in_order(statement: Statement, packing: Packing) -> str | None:
    if packing == Packing.TRANSACTION_EACH:
        return "each has a transaction of its own"
    reason = must_follow(statement.effects, statement.effects)
    if reason == Reason.SAME_UNIQUE_VALUE:
        return f"they may want the same value in the unique index {listed(statement.contended_indexes)}"
    return reason


def _waits(statement: Statement, names: Mapping[Hashable, str]) -> Iterator[str]:
    effects = statement.effects
    if effects.unbounded:
        yield "every table, since some of its code cannot be read: list that code's tables under `reaches`"
        return
    for families, why in [
        (effects.needs_keys, "which its rows refer to"),
        (effects.cascades_to, "whose rows refer to those that it may remove"),
        (effects.code_reads | effects.code_writes, "which its code uses"),
    ]:
        if others := sorted({names[each] for each in families - effects.tables}):
            yield f"{listed(others)}, {why}"
