"""Loads destinations for the service: all in one snapshot, each with a fingerprint by which a change is noticed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.errors import UntranslatableCharacter

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name, parse_target
from pgsluice_writer.catalog.describe import missing_table
from pgsluice_writer.catalog.facts import Reaches
from pgsluice_writer.catalog.fingerprint import Watched, arguments_of, name_arrays, rank_of, watched_in
from pgsluice_writer.catalog.model import Destinations, FunctionName, Key, Table
from pgsluice_writer.catalog.query import query_destinations
from pgsluice_writer.forms.arrays import array_literal
from pgsluice_writer.ledger.schema import own_sql

VERSIONS = "{schema}.versions($1, $2, $3, $4, $5, $6, $7, $8, $9)"
# A missing table is on record under the schema that it had.
_PRIVILEGES = """
    select {schema}.privileges({schema}.find_relation(x.schema, x.name)), array(
        select privilege from {schema}.written w where w.name = x.name and w.schema = x.found_in
        union all select privilege from {schema}.written w where x.found_in is null and w.name = x.name and w.visible)
    from unnest($1::text[], $2::text[], $3::text[]) x(schema, name, found_in)"""


async def load_destinations(
    connection: AsyncConnection[Any], schema: str, keys: Collection[Key], reaches: Reaches
) -> dict[Key, Table]:
    """`schema` is the installation's."""
    fetch = partial(_fetch, connection)
    legal = await _legal(connection, keys)
    async with connection.transaction():
        await _begin_snapshot(connection)
        tables = await query_destinations(fetch, legal, reaches)
        names = [key for key in tables if isinstance(key, Name)]
        for name in names:
            tables[name].basis.names.add(name)
        watched = {key: watched_in(table.basis) for key, table in tables.items()}
        versions = await _versions(connection, schema, chain.from_iterable(watched.values()))
        found_in = [tables[name].name.schema for name in names]
        privileges = await fetch(own_sql(_PRIVILEGES, schema), [*name_arrays(names), found_in])
    privileges_of: dict[Key, list[list[str]]] = dict(zip(names, privileges, strict=True))
    for key, table in tables.items():
        granted, used = privileges_of.get(key, ([], []))
        tables[key] = replace(
            table,
            fingerprint=frozenset((each, versions[each]) for each in watched[key]),
            uses_on_record=set(used),
            lost_privileges=frozenset(used) - frozenset(granted),
        )
    return {key: tables.get(key) or missing_table(_name_of(key)) for key in keys}


async def load_tables(connection: AsyncConnection[Any], names: Collection[Name]) -> dict[Name, Table]:
    """For an operator's tool, which needs no fingerprints, and may find the service's tables in an older format."""
    legal = await _legal(connection, names)
    async with connection.transaction():
        await _begin_snapshot(connection)
        tables = await query_destinations(partial(_fetch, connection), legal, {})
    return {name: tables.get(name) or missing_table(name) for name in names}


async def find_changed(connection: AsyncConnection[Any], schema: str, tables: Destinations) -> set[Key]:
    """Those that are no longer as they were described."""
    watched = (each for table in tables.values() for each, _ in table.fingerprint)
    versions = set((await _versions(connection, schema, watched)).items())
    return {key for key, table in tables.items() if not table.fingerprint <= versions}


async def _versions(connection: AsyncConnection[Any], schema: str, watched: Iterable[Watched]) -> dict[Watched, int]:
    asked = sorted(set(watched), key=rank_of)
    arguments = [array_literal(each, {int, str}).decode() for each in arguments_of(asked)]
    [(versions,)] = await _fetch(connection, own_sql(f"select {VERSIONS}", schema), arguments)
    return dict(zip(asked, versions, strict=True))


async def _begin_snapshot(connection: AsyncConnection[Any]) -> None:
    await connection.execute("set transaction isolation level repeatable read, read only; set local jit = off")


async def _fetch(connection: AsyncConnection[Any], sql: str, values: Sequence[object]) -> list[Any]:
    return await (await AsyncRawCursor(connection).execute(sql.encode(), values)).fetchall()


def _name_of(key: Key) -> Name:
    return key.function if isinstance(key, FunctionName) else key


async def _legal(connection: AsyncConnection[Any], keys: Iterable[Key]) -> list[Key]:
    """Leaves out the names that the database could not even be asked about."""
    legal = []
    for key in keys:
        name = _name_of(key)
        try:
            parse_target([part for part in name if part is not None])
            if not name.sql.isascii():
                await connection.execute("select %s", [name.sql])  # The database's encoding may lack a character.
        except (InvalidWrite, UntranslatableCharacter):
            continue
        legal.append(key)
    return legal
