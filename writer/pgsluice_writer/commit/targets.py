"""Fetches the definition of a partial or expression index, which ON CONFLICT has to repeat.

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

_with_definitions = WeakKeyDictionary[Table, Table]()


async def with_targets(
    destinations: Destinations,
    statements: Iterable[Statement],
    ask: Callable[[list[Command]], Awaitable[Sequence[Reply]]],
) -> Destinations:
    """The tables, with the definitions that these statements need. It is the same mapping if none ever has."""
    for table in {each.table for each in statements if each.defined_target and each.table not in _with_definitions}:
        oids = [index.target.oid for index in table.unique if index.target and index.target.needs_definition]
        replies = await ask([Command(_DEFINITION, [b"%d" % oid], wants_reply=True) for oid in oids])
        definitions = dict(zip(oids, map(_definition_in, replies), strict=True))
        _with_definitions.setdefault(table, replace(table, target_sql=definitions))
    if not any(table in _with_definitions for table in destinations.values()):
        return destinations
    return {key: _with_definitions.get(table, table) for key, table in destinations.items()}


def _definition_in(reply: Reply) -> str:
    if not reply.rows or (definition := reply.rows[0][0]) is None:
        raise Setback(Cause.CATALOG, "an index was dropped")
    return definition.decode()
