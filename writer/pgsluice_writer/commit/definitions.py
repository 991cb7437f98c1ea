"""Fetches the SQL of a partial or expression index, which ON CONFLICT repeats, and of checks, which a merge does.

The server locks a table to print one of its expressions. Loading the catalog must wait for no lock, so it is left to
the first batch that needs the definition, which would have to wait for that table anyway.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from pgsluice_writer.catalog.model import Destinations, Table
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.statement.statement import Statement

_DEFINITION = b"""
    select (select '(' || string_agg('(' || pg_get_indexdef(indexrelid, at, false) || ')', ', ' order by at) || ')'
            from generate_series(1, indnkeyatts) at) || coalesce(' where ' || pg_get_expr(indpred, indrelid), '')
    from pg_catalog.pg_index where indexrelid = $1"""

_CHECK = b"select pg_get_expr(conbin, conrelid) from pg_catalog.pg_constraint where oid = $1"

_defined = WeakKeyDictionary[Table, Table]()


async def with_definitions(
    destinations: Destinations,
    statements: Iterable[Statement],
    ask: Callable[[list[Command]], Awaitable[Sequence[Reply]]],
) -> Destinations:
    """The tables, with the definitions that these statements need. It is the same mapping if none ever has."""
    needing = (each for each in statements if each.defined_target or (each.table.checks and each.changes_rows))
    for table in {each.table for each in needing if each.table not in _defined and not each.table.definitions}:
        targets = (index.target for index in table.unique if index.target and index.target.needs_definition)
        asked = {each.oid: _DEFINITION for each in targets} | {each.oid: _CHECK for each in table.checks}
        replies = await ask([Command(sql, [b"%d" % oid], wants_reply=True) for oid, sql in asked.items()])
        definitions = dict(zip(asked, map(_definition_in, replies), strict=True))
        _defined.setdefault(table, replace(table, definitions=definitions))
    if not any(table in _defined for table in destinations.values()):
        return destinations
    return {key: _defined.get(table, table) for key, table in destinations.items()}


def _definition_in(reply: Reply) -> str:
    if not reply.rows or (definition := reply.rows[0][0]) is None:
        raise Setback(Cause.CATALOG, "an index or a check was dropped")
    return definition.decode()
