"""Asks the database for what an explanation needs."""

from pgsluice.wire.names import Name
from pgsluice_ops.errors import CommandError
from pgsluice_ops.explain.operations import Explanation, explanation_of, tables_named_by
from pgsluice_ops.target import Target
from pgsluice_writer.api.tables import FunctionName, suggest

_NAMES = """select each_one::int8, coalesce(pg_partition_root(each_one), each_one)::text
            from unnest(%s::int8[]::regclass[]) each_one"""


async def explain_destination(target: Target, name: Name) -> Explanation:
    async with target.reading() as (connection, _):
        found = await target.tables_as_the_service(connection, [name, FunctionName(name)])
        table = next((each for each in found.values() if each.exists), None)
        if table is None:
            raise CommandError(f'there is no table or function "{name}"{suggest(found[name].similar)}')
        if table.forbidden:
            raise CommandError(f"{name} belongs to PostgreSQL or to pgsluice, and producers may not use it")
        names = dict(await target.fetch(connection, _NAMES, list(tables_named_by(table))))
    return explanation_of(table, names, connection.has_strict_default)
