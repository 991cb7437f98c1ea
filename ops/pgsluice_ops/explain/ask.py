"""Asks the database for what an explanation needs."""

from collections.abc import Iterable

from pgsluice.wire.names import Name
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.ways import recorded_ways
from pgsluice_ops.errors import CommandError
from pgsluice_ops.explain.operations import Explanation, operation_of
from pgsluice_ops.explain.typical import typical_shapes
from pgsluice_ops.target import Connection, Target
from pgsluice_writer.api.tables import FunctionName, Way, bind, suggest, way_of

_NAMES = """select each_one::int8, coalesce(pg_partition_root(each_one), each_one)::text
            from unnest(%s::int8[]::regclass[]) each_one"""


async def explain_destination(target: Target, name: Name) -> Explanation:
    async with target.reading() as (connection, is_installed):
        found = await target.tables_as_the_service(connection, [name, FunctionName(name)])
        table = next((each for each in found.values() if each.exists), None)
        if table is None:
            raise CommandError(f'there is no table or function "{name}"{suggest(found[name].similar)}')
        if table.forbidden:
            raise CommandError(f"{name} belongs to PostgreSQL or to pgsluice, and producers may not use it")
        if records := await recorded_ways(Database(target, connection), table) if is_installed else []:
            names = await names_followed(target, connection, [each.way for each in records])
            return Explanation(str(table.name), True, [operation_of(each.way, names, each) for each in records])
        statements = [bind(shape, table) for shape in typical_shapes(table)]
        ways = [way_of(each, connection.has_strict_default) for each in statements if not each.failure]
        names = await names_followed(target, connection, ways)
        return Explanation(str(table.name), False, [operation_of(way, names) for way in ways])


async def names_followed(target: Target, connection: Connection, ways: Iterable[Way]) -> dict[int, str]:
    oids = {oid for way in ways for tables, _ in way.follows or () for oid in tables}
    return dict(await target.fetch(connection, _NAMES, list(oids)))
