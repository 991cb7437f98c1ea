"""Loads destinations for the service: all in one snapshot, each with a fingerprint by which a change is noticed."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.errors import UntranslatableCharacter

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name, parse_target
from pgsluice_writer.catalog.describe import missing_table
from pgsluice_writer.catalog.facts import Reaches
from pgsluice_writer.catalog.model import FunctionName, Table, fingerprints
from pgsluice_writer.catalog.query import Key, query_destinations
from pgsluice_writer.ledger.schema import own_sql

_CHECKS = """
    select {schema}.fingerprint_of(x.schema, x.name, x.relations, x.neighbours, x.routines, x.types, x.words),
        {schema}.privileges({schema}.find_relation(x.schema, x.name)),
        array(select privilege from {schema}.written w
              where w.name = x.name and coalesce(w.schema = x.found_in, w.visible))
    from jsonb_to_recordset($1) x(
        schema text, name text, found_in text,
        relations oid[], neighbours oid[], routines oid[], types oid[], words name[])"""


async def load_destinations(
    connection: AsyncConnection[Any], schema: str, keys: Collection[Key], reaches: Reaches
) -> dict[Key, Table]:
    """`schema` is the installation's."""
    fetch = partial(_fetch, connection)
    legal = await _legal(connection, keys)
    async with connection.transaction():
        await _begin_snapshot(connection)
        tables = await query_destinations(fetch, legal, reaches)
        watched = {key: _watched(key, table) for key, table in tables.items()}
        checks = await fetch(own_sql(_CHECKS, schema), [json.dumps(list(watched.values()))])
    for (key, watch), (fingerprint, granted, used) in zip(watched.items(), checks, strict=True):
        tables[key] = replace(
            tables[key],
            fingerprint=json.dumps(watch | {"print": fingerprint}).encode(),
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


async def are_current(connection: AsyncConnection[Any], schema: str, tables: Iterable[Table]) -> bool:
    query = own_sql("select {schema}.catalog_is_current($1)", schema)
    return await _fetch(connection, query, [fingerprints(tables).decode()]) == [(True,)]


async def _begin_snapshot(connection: AsyncConnection[Any]) -> None:
    await connection.execute("set transaction isolation level repeatable read, read only; set local jit = off")


async def _fetch(connection: AsyncConnection[Any], sql: str, values: Sequence[object]) -> list[Any]:
    return await (await AsyncRawCursor(connection).execute(sql.encode(), values)).fetchall()


def _watched(key: Key, table: Table) -> dict[str, object]:
    code, name = table.all_code, key if isinstance(key, Name) else None
    return {
        "schema": name and name.schema,
        "name": name and name.name,
        "found_in": table.name.schema,
        "relations": list(table.basis.relations),
        # A new foreign key adds triggers to the tables at both of its ends.
        "neighbours": list(table.descendants | table.ancestors | code.reads | code.writes),
        "routines": list(table.basis.routines),
        "types": list(table.basis.types),
        "words": list(table.basis.words),
    }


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
