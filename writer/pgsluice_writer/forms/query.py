"""The text that runs a query.

That is the producer's own, unless something has to be added: a supplied id or time, a guard, or a retry's condition.
Those go into the canonical text. A write that is judged alone has none of them.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from pgsluice.wire.names import quote_identifier
from pgsluice_writer.forms.returned import for_receipt_sql, returning_sql
from pgsluice_writer.forms.sql import stamp_guard, with_few_rows
from pgsluice_writer.query.clauses import Clauses, clauses_of
from pgsluice_writer.query.parse import Parse
from pgsluice_writer.query.text import split_with, with_clock
from pgsluice_writer.statement.query import OWN_TIME, Query
from pgsluice_writer.statement.statement import remembered


@remembered
def query_sql(statement: Query, parse: Parse, returning: tuple[str, ...]) -> bytes:
    """It returns the columns in `returning`, which are for later writes, and then those that its receipt wants."""
    has_additions = statement.supplied or statement.guards_stamps or statement.condition or statement.afterwards
    text = with_additions(statement, parse, statement.guards_stamps) if has_additions else parse.text
    text = _returning(statement, parse, text, returning) if parse.returned else text
    # A prepared statement keeps its constants as it first read them, so each time zone needs one of its own.
    zone = statement.shape.time_zone
    return (f"/* {zone} */ {text}" if zone else text).encode()


def with_additions(statement: Query, parse: Parse, guards_stamps: bool) -> str:
    supplied = {column.name: f"${at}" for at, column in enumerate(statement.supplied, statement.shape.parameters + 1)}
    text = (
        with_clock(parse.canonical, supplied.pop(OWN_TIME.name)) if OWN_TIME in statement.supplied else parse.canonical
    )
    if parse.clauses is None:
        return text
    clauses = clauses_of(text)
    if supplied:
        clauses = _with_columns(clauses, parse, list(map(quote_identifier, supplied)), list(supplied.values()))
    if any(column.always_identity for column in statement.supplied):
        clauses = clauses._replace(source=f"OVERRIDING SYSTEM VALUE {clauses.source}")
    guard = stamp_guard(row=clauses.alias) if guards_stamps else ""
    conditions = filter(None, [clauses.where, guard, statement.condition.format(row=clauses.alias)])
    returned = filter(None, [clauses.returning, statement.afterwards.format(row=clauses.alias)])
    return str(clauses._replace(where=" AND ".join(f"({each})" for each in conditions), returning=", ".join(returned)))


def _with_columns(insert: Clauses, parse: Parse, names: Sequence[str], values: Sequence[str]) -> Clauses:
    if parse.outline.source == "query":
        source = f"SELECT pgsluice_source.*, {', '.join(values)} FROM ({insert.source}) pgsluice_source"
    else:
        source = "VALUES " + ", ".join(f"({', '.join([*row, *values])})" for row in insert.rows)
    return insert._replace(columns=(*insert.columns, *names), source=source)


def _returning(statement: Query, parse: Parse, text: str, for_writes: tuple[str, ...]) -> str:
    """Its RETURNING is read as a table, so that its values come back just as any other write's do."""
    columns = [replace(column, name=f"c{at}") for at, column in enumerate(parse.returned)]
    by_name = {own.name: column for own, column in zip(parse.returned, columns, strict=True)}
    wanted = [returning_sql(by_name[name]) for name in for_writes]
    wanted += map(for_receipt_sql, columns if statement.shape.returning else ())
    ctes, write = split_with(text)
    own = f"{f'{ctes},' if ctes else 'with'} pgsluice_own({', '.join(each.name for each in columns)}) as ({write})"
    select = f"select {', '.join(wanted or ['null'])} from pgsluice_own t"
    if parse.outline.source == "row" or (statement.finds_one_row and not statement.inserts):
        return f"{own} {select}"
    return f"{own}, {with_few_rows(select, len(for_writes), len(wanted) or 1)}"
