"""A table, column or grant that writes have used, and that has gone, is taken for a migration. Those writes wait."""

import shlex
from collections.abc import Iterator

from pgsluice_writer.catalog.model import LostUse, Table
from pgsluice_writer.errors import NO_COLUMN, NO_PRIVILEGE, NO_TABLE, Failure
from pgsluice_writer.query.text import names_in
from pgsluice_writer.statement.query import ParsedQuery, Query
from pgsluice_writer.statement.statement import Statement


def why_held(statement: Statement) -> str | None:
    """It ends with the command that would release the writes."""
    if isinstance(statement, Query):
        return next(_why_query_is_held(statement), None)
    table, name = statement.table, str(statement.shape.table)
    for lost in table.lost_uses:
        is_gone = not table.exists or (lost.is_missing and lost.column in statement.shape.column_names)
        if is_gone or (lost.privilege, lost.column) in statement.uses_by_table[table]:
            return described(lost, table, name)
    return None


def _why_query_is_held(query: Query) -> Iterator[str]:
    """Only the server can say that it needs what has gone: another table may have a column of that name."""
    codes = {each.sqlstate for each in query.parses.values() if isinstance(each, Failure)}
    for name, table in query.tables:
        for lost in table.lost_uses:
            if not table.exists:
                is_needed = NO_TABLE in codes
            elif lost.is_missing:
                is_dropped = table.column_aliases.get(lost.column, "") is None
                is_needed = NO_COLUMN in codes and not is_dropped and lost.column in names_in(query.shape.query)
            elif isinstance(query, ParsedQuery):
                is_needed = (lost.privilege, lost.column) in query.uses_by_table.get(table, ())
            else:
                is_needed = NO_PRIVILEGE in codes
            if is_needed:
                yield described(lost, table, str(name))


def described(lost: LostUse, table: Table, name: str) -> str:
    """`name` is how the table is spelled."""
    if not table.exists:
        what = f"the table {name} was written before, and is now missing"
        if table.renamed_to:
            return f"{what}: if it was renamed, run {_command('alias', name, '--table', str(table.renamed_to))}"
        return f"{what}: restore it, or run {_command('evict', name)}"
    if lost.is_missing:
        what = f'the column "{lost.column}" of {name} was used before, and is now missing'
        rename = _command("alias", name, "--column", f"{lost.column}={lost.renamed_to or 'NEW'}")
        drop = "" if lost.renamed_to else f", and if it was dropped, {_command('alias', name, '--drop', lost.column)}"
        return f"{what}: if it was renamed, run {rename}{drop}"
    grant = "grant on the sequence of" if lost.privilege == "sequence" else f"{lost.privilege.upper()} grant on"
    return f"the service has lost its {grant} {name}{lost.column and '.'}{lost.column}: run `{lost.grant_sql}`"


def _command(*words: str) -> str:
    return f"`pgsluice {shlex.join(words)}`"
