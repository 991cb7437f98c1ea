"""Asks the catalog about tables, without waiting for any lock, and with no need of the service's own schema."""

import difflib
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from pgsluice.wire.names import Name
from pgsluice_writer.catalog.describe import SCHEMA_NOTE, Relation, Vocabulary, describe
from pgsluice_writer.catalog.graph import Edges, Graph
from pgsluice_writer.catalog.model import Reach, Table
from pgsluice_writer.resources import read_text

Fetch = Callable[[str, Sequence[object]], Awaitable[list[Any]]]
"""Runs SQL with $1-style parameters."""

_FIND = """
    select (select c.oid::int8 from pg_class c join pg_namespace n on n.oid = relnamespace
            where relname = x.name and coalesce(nspname = x.schema, pg_table_is_visible(c.oid)))
    from unnest($1::name[], $2::name[]) x(schema, name)"""
_VOCABULARY = """
    select relname, oid::int8 from pg_class
    where relname = any($1::name[]) and relkind in ('r', 'p', 'f', 'v') and oid >= 16384
    union all
    select proname, null from pg_proc
    where proname = any($1::name[]) and oid >= 16384 and provolatile <> 'i' and prorettype <> 'trigger'::regtype
        and prolang <> (select oid from pg_language where lanname = 'c')"""
_USER_TABLES = """
    select nspname, relname, pg_table_is_visible(c.oid) from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p', 'f', 'v') and c.oid >= 16384 and not relispartition
        and obj_description(n.oid, 'pg_namespace') is distinct from $1"""


async def query_tables(fetch: Fetch, names: Sequence[Name]) -> dict[Name, Table]:
    found = await fetch(_FIND, [[name.schema for name in names], [name.name for name in names]])
    oids = {name: oid for name, (oid,) in zip(names, found, strict=True)}
    [(edges,)] = await fetch(read_text(__package__, "graph.sql"), [])
    graph = Graph(msgspec.json.decode(edges, type=Edges))
    relations = await _relations(fetch, graph, set(filter(None, oids.values())))
    vocabulary = await _vocabulary(fetch, relations.values())
    known = await fetch(_USER_TABLES, [SCHEMA_NOTE]) if None in oids.values() else []
    spellings = {table.lower(): Name(None if visible else schema, table) for schema, table, visible in known}
    return {
        name: describe(relations[oid], graph, vocabulary)
        if oid in relations
        else replace(missing(name), similar=_similar(name, spellings))
        for name, oid in oids.items()
    }


def missing(name: Name) -> Table:
    return Table(name, Reach(tables=frozenset([name.name])), exists=False)


async def _relations(fetch: Fetch, graph: Graph, oids: set[int]) -> dict[int, Relation]:
    wanted = [{"oid": oid, "members": graph.members(oid), "swept": graph.swept_by(oid)} for oid in oids]
    documents = await fetch(read_text(__package__, "relations.sql"), [msgspec.json.encode(wanted).decode()])
    relations = [msgspec.json.decode(document, type=Relation) for (document,) in documents]
    return {relation.oid: relation for relation in relations}


async def _vocabulary(fetch: Fetch, relations: Collection[Relation]) -> Vocabulary:
    words = {word for relation in relations for routine in relation.routines for word in routine.words}
    vocabulary: dict[str, list[int | None]] = {}
    for word, oid in await fetch(_VOCABULARY, [list(words)]) if words else ():
        vocabulary.setdefault(word, []).append(oid)
    return vocabulary


def _similar(name: Name, spellings: dict[str, Name]) -> str | None:
    close = difflib.get_close_matches(name.name.lower(), spellings, 1)
    return str(spellings[close[0]]) if close else None
