"""Whether a row's repeated writes may be merged.

The server does the merging: it locks the row, applies each write to variables in turn, tests the row's checks after
each, and stores the row once. `forms.merge` has that loop. It is exact for any expression that reads only its own row.
So the question is only whether something else could notice a value on the way, which is never stored.
"""

from collections.abc import Iterator

from pgsluice_writer.catalog.closure import Packing
from pgsluice_writer.statement.query import ParsedQuery, Query
from pgsluice_writer.statement.statement import Statement, remembered


@remembered
def why_unmerged(statement: Statement) -> str | None:
    """It ends the sentence "they are not merged, because …". None if they may be."""
    if statement.failure or statement.verb not in ("update", "upsert"):
        return "only updates and upserts can be"
    reasons = (_of_its_code, _of_its_query, _of_its_key, _of_its_columns)
    return next((reason for find in reasons for reason in find(statement)), None)


def _of_its_code(statement: Statement) -> Iterator[str]:
    table, code = statement.table, statement.code
    if table.needs_every_version:
        yield "a publication has the table. If subscribers need only a row's last state, list it in `merge_published`"
    if statement.need.packing == Packing.TRANSACTION_EACH:
        yield statement.need.reason
    if code.need.packing > Packing.SET_STATEMENT:
        yield code.need.reason
    if code.notices_each_write:
        yield "a trigger must fire for each of them"
    if statement.computes_rising_values:
        yield "each draws a value that must rise in order"
    if statement.shape.returning or statement.shape.guard:
        yield "each returns values, or guards its transaction"
    if not table.has_versions:
        yield f"the service may not select all of {table.name}"


def _of_its_query(statement: Statement) -> Iterator[str]:
    if not isinstance(statement, Query):
        return
    if not isinstance(statement, ParsedQuery) or not (statement.takes_conditions and statement.lead.clauses):
        yield statement.need.reason
        return
    for outline in statement.outlines:
        if not outline.is_simple or outline.source not in (None, "row"):
            yield "it has a subquery, another table or several rows"
        if outline.may_fail_when_planned:
            yield "it computes something from its parameters alone, which could fail where no row matches"
        if outline.defaulted or outline.overrides or outline.uses_whole_row:
            yield "it uses DEFAULT, OVERRIDING or a whole row"
        if outline.sets_part_of_a_column:
            yield "it sets only a part of a column"


def _of_its_key(statement: Statement) -> Iterator[str]:
    table, key = statement.table, set(statement.conflict_target)
    if not statement.sets_columns:
        yield "it sets no column"
    if statement.verb == "update":
        if not statement.key_positions:
            yield "it does not find its row by `column = value`, for a column that it leaves as it is"
        return
    is_plain = any(each.is_plain and not each.deferrable and set(each.columns) == key for each in table.unique)
    if statement.defined_target or not is_plain or not key <= statement.inserted:
        yield "its ON CONFLICT is not on the columns of a plain unique index, with a value for each"
    if any(table.columns[name].element_type or not table.columns[name].array_type for name in key):
        yield "its key has an array or a composite"
    if deferrable := [each.name for each in table.unique if each.deferrable]:
        yield f"the unique index {deferrable[0]} is deferrable"


def _of_its_columns(statement: Statement) -> Iterator[str]:
    table, changed = statement.table, statement.updated | statement.code.stamps
    if watched := changed & table.watched:
        yield f"they change {min(watched)}, which an index, a foreign key, a policy or a generated column depends on"
    if compared := statement.code.stamps.intersection(statement.shape.where):
        yield f"they compare {min(compared)}, which a trigger stamps"
    if statement.verb == "update":
        return
    # The server judges the row that an upsert proposes, even if it then updates another.
    varying = statement.inserted.difference(statement.conflict_target)
    if watched := varying & table.watched_when_proposed:
        yield f"each proposes a row whose {min(watched)} a policy, a partition or a generated column depends on"
    unknown = {each.name for each in statement.omitted if each.has_default or each.generated} - statement.inserted
    read = statement.read_from_proposed.union(
        *(each.columns for each in table.checks if not varying.isdisjoint(each.columns))
    )
    if needed := unknown & read:
        yield f"each proposes a row, in which the default of {min(needed)} is read"
