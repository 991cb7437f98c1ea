"""Reads tables from the database's catalog, all in one snapshot, and without waiting for any lock."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import msgspec
from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.errors import UntranslatableCharacter
from psycopg.types.json import Jsonb

from pgsluice.errors import InvalidWrite
from pgsluice.names import Name, parse_target, quote_identifier
from pgsluice_writer.catalog.describe import Relation, Vocabulary, describe
from pgsluice_writer.catalog.graph import Edges, Graph
from pgsluice_writer.catalog.model import Reach, Table, fingerprints
from pgsluice_writer.resources import read_text

_VOCABULARY = """
    select relname, oid::int8 from pg_class
    where relname = any($1::name[]) and relkind in ('r', 'p', 'f', 'v') and oid >= 16384
    union all
    select proname, null from pg_proc
    where proname = any($1::name[]) and oid >= 16384 and provolatile <> 'i' and prorettype <> 'trigger'::regtype
        and prolang <> (select oid from pg_language where lanname = 'c')"""
_USER_TABLES = """
    select nspname, relname, pg_table_is_visible(c.oid) from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p', 'f', 'v') and c.oid >= 16384 and not relispartition and nspname <> $1"""


async def load_tables(
    connection: AsyncConnection[Any], schema: str, names: Collection[Name]
) -> dict[Name, Table]:
    """`schema` is the installation's."""
    tables = {name: _missing(name) for name in names}
    legal = [name for name in tables if await _is_legal(connection, name)]
    async with connection.transaction():
        reader = _Reader(connection, schema)
        await reader.fetch("set transaction isolation level repeatable read, read only")
        await reader.fetch("set local jit = off")
        tables |= await reader.read(legal)
    return tables


async def are_current(connection: AsyncConnection[Any], schema: str, tables: Iterable[Table]) -> bool:
    query = f"select {quote_identifier(schema)}.catalog_is_current(%s::jsonb)"
    cursor = await connection.execute(query, [fingerprints(tables).decode()])
    return await cursor.fetchall() == [(True,)]


class _Reader:
    def __init__(self, connection: AsyncConnection[Any], schema: str) -> None:
        self._cursor, self._name, self._schema = AsyncRawCursor(connection), schema, quote_identifier(schema)

    async def fetch(self, sql: str, *values: object) -> list[Any]:
        await self._cursor.execute(sql.encode(), values)
        return await self._cursor.fetchall() if self._cursor.description else []

    async def read(self, names: list[Name]) -> dict[Name, Table]:
        found = await self.fetch(
            f"select {self._schema}.find_relation(s, n)::int8 from unnest($1::text[], $2::text[]) x(s, n)",
            [name.schema for name in names],
            [name.name for name in names],
        )
        oids = {name: oid for name, (oid,) in zip(names, found, strict=True)}
        [(edges,)] = await self.fetch(read_text(__package__, "graph.sql"))
        graph = Graph(msgspec.json.decode(edges, type=Edges))
        relations = await self._relations(graph, set(filter(None, oids.values())))
        vocabulary = await self._vocabulary(relations.values())
        tables = {
            name: describe(relations[oid], graph, vocabulary) if oid else _missing(name)
            for name, oid in oids.items()
        }
        watched = [_watched(name, tables[name], relations.get(oid), graph) for name, oid in oids.items()]
        checks = await self.fetch(
            f"""select {self._schema}.fingerprint(x.schema, x.name, x.relations, x.neighbours, x.routines),
                {self._schema}.privileges(x.relations[1]),
                array(select privilege from {self._schema}.written w
                      where w.name = x.name and (w.schema = x.found_in or x.found_in is null and w.visible))
            from jsonb_to_recordset($1)
                x(schema text, name text, found_in text, relations oid[], neighbours oid[], routines oid[])""",
            Jsonb(watched),
        )
        known = await self.fetch(_USER_TABLES, self._name) if None in oids.values() else []
        return {
            name: replace(
                table,
                fingerprint=msgspec.json.encode(watch | {"print": fingerprint}),
                uses_on_record=set(used),
                lost_privileges=frozenset(used) - frozenset(granted),
                similar=None if table.exists else _similar(name, known),
            )
            for (name, table), watch, (fingerprint, granted, used) in zip(
                tables.items(), watched, checks, strict=True
            )
        }

    async def _relations(self, graph: Graph, oids: set[int]) -> dict[int, Relation]:
        wanted = [{"oid": oid, "members": list(graph.members(oid))} for oid in oids]
        documents = await self.fetch(read_text(__package__, "relations.sql"), Jsonb(wanted))
        relations = [msgspec.json.decode(document, type=Relation) for (document,) in documents]
        return {relation.oid: relation for relation in relations}

    async def _vocabulary(self, relations: Collection[Relation]) -> Vocabulary:
        words = {word for relation in relations for routine in relation.routines for word in routine.words}
        vocabulary: dict[str, list[int | None]] = {}
        for word, oid in await self.fetch(_VOCABULARY, list(words)) if words else ():
            vocabulary.setdefault(word, []).append(oid)
        return vocabulary


def _watched(name: Name, table: Table, relation: Relation | None, graph: Graph) -> dict[str, object]:
    watched: dict[str, object] = {"schema": name.schema, "name": name.name, "found_in": table.name.schema}
    if relation is None:
        return watched
    return watched | {
        "relations": [relation.oid, *(graph.members(relation.oid) - {relation.oid})],
        "neighbours": list(table.reach.descendants | table.reach.ancestors),
        "routines": [routine.oid for routine in relation.routines],
    }


def _missing(name: Name) -> Table:
    return Table(name, Reach(tables=frozenset([name.name])), exists=False)


async def _is_legal(connection: AsyncConnection[Any], name: Name) -> bool:
    try:
        parse_target([part for part in name if part is not None])
        if not name.sql.isascii():
            await connection.execute("select %s", [name.sql])  # The database's encoding may lack a character.
    except (InvalidWrite, UntranslatableCharacter):
        return False
    return True


def _similar(name: Name, known: list[tuple[str, str, bool]]) -> str | None:
    spellings = {table.lower(): Name(None if visible else schema, table) for schema, table, visible in known}
    close = difflib.get_close_matches(name.name.lower(), spellings, 1)
    return str(spellings[close[0]]) if close else None
