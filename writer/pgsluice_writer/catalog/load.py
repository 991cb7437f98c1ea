"""Loads tables for the service: all in one snapshot, each with a fingerprint by which a change is noticed."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.errors import UntranslatableCharacter

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name, parse_target
from pgsluice_writer.catalog.model import Table, fingerprints
from pgsluice_writer.catalog.query import missing, query_tables
from pgsluice_writer.ledger.schema import own_sql

_CHECKS = """
    select {schema}.fingerprint(x.schema, x.name, x.relations, x.neighbours, x.routines),
        {schema}.privileges(x.relations[1]),
        array(select privilege from {schema}.written w
              where w.name = x.name
                  and coalesce(w.schema = x.found_in, w.visible))
    from jsonb_to_recordset($1)
        x(schema text, name text, found_in text, relations oid[], neighbours oid[], routines oid[])"""


async def load_tables(connection: AsyncConnection[Any], schema: str, names: Collection[Name]) -> dict[Name, Table]:
    """`schema` is the installation's."""
    fetch = partial(_fetch, connection)
    legal = [name for name in names if await _is_legal(connection, name)]
    async with connection.transaction():
        await fetch("set transaction isolation level repeatable read, read only", [])
        await fetch("set local jit = off", [])
        tables = await query_tables(fetch, legal)
        watched = [_watched(name, table) for name, table in tables.items()]
        checks = await fetch(own_sql(_CHECKS, schema), [json.dumps(watched)])
    for name, watch, (fingerprint, granted, used) in zip(legal, watched, checks, strict=True):
        tables[name] = replace(
            tables[name],
            fingerprint=json.dumps(watch | {"print": fingerprint}).encode(),
            uses_on_record=set(used),
            lost_privileges=frozenset(used) - frozenset(granted),
        )
    return {name: tables.get(name) or missing(name) for name in names}


async def are_current(connection: AsyncConnection[Any], schema: str, tables: Iterable[Table]) -> bool:
    query = own_sql("select {schema}.catalog_is_current($1)", schema)
    return await _fetch(connection, query, [fingerprints(tables).decode()]) == [(True,)]


async def _fetch(connection: AsyncConnection[Any], sql: str, values: Sequence[object]) -> list[Any]:
    cursor = await AsyncRawCursor(connection).execute(sql.encode(), values)
    return await cursor.fetchall() if cursor.description else []


def _watched(name: Name, table: Table) -> dict[str, object]:
    return {
        "schema": name.schema,
        "name": name.name,
        "found_in": table.name.schema,
        "relations": table.relations,
        "neighbours": list(table.reach.descendants | table.reach.ancestors),
        "routines": table.routines,
    }


async def _is_legal(connection: AsyncConnection[Any], name: Name) -> bool:
    try:
        parse_target([part for part in name if part is not None])
        if not name.sql.isascii():
            await connection.execute("select %s", [name.sql])  # The database's encoding may lack a character.
    except (InvalidWrite, UntranslatableCharacter):
        return False
    return True
