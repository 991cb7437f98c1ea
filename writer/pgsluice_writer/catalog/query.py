"""Asks the catalog about destinations, without waiting for any lock, and with no need of the service's own schema."""

import difflib
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from pgsluice.wire.names import Name, parse_destination
from pgsluice_writer.catalog.describe import describe_function, describe_table, describe_tree, missing_table
from pgsluice_writer.catalog.facts import (
    SCHEMA_NOTE,
    Facts,
    HiddenCall,
    Meaning,
    Reaches,
    Relation,
    Routine,
    Type,
    Wanted,
)
from pgsluice_writer.catalog.fingerprint import name_arrays, schemas_sql
from pgsluice_writer.catalog.graph import Edges, Graph
from pgsluice_writer.catalog.model import FunctionName, Key, Overload, Table
from pgsluice_writer.catalog.trees import Tree
from pgsluice_writer.resources import read_text

T = TypeVar("T")
Fetch = Callable[[str, Sequence[object]], Awaitable[list[Any]]]
"""Runs SQL with $1-style parameters, and returns its rows."""

_FIND = f"""
    select (select found::int8
            from unnest(case when x.schema is null then current_schemas(true) else array[x.schema] end)
                with ordinality path(schema, rank),
            lateral (select oid from pg_class
                where relname = x.name and relnamespace = (select oid from pg_namespace where nspname = path.schema)
                offset 0) c(found)
            order by rank limit 1)
    from unnest({schemas_sql("$1")}, $2::name[]) x(schema, name)"""
_USER_TABLES = """
    select nspname, relname, pg_table_is_visible(c.oid) from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p', 'f', 'v') and c.oid >= 16384 and not relispartition
        and obj_description(n.oid, 'pg_namespace') is distinct from $1"""


async def query_destinations(fetch: Fetch, keys: Collection[Key], reaches: Reaches) -> dict[Key, Table]:
    listed = {parse_destination(name): list(map(parse_destination, tables)) for name, tables in reaches.items()}
    facts = Facts(Graph(Edges()), await _documents(fetch, "hidden_calls.sql", [], HiddenCall), listed)
    oids = await find_tables(fetch, [key for key in keys if isinstance(key, Name)])
    describers: dict[Key, Callable[[], Table | None]] = {
        name: partial(_describe_table, oid, facts) for name, oid in oids.items() if oid
    }
    for key in keys:
        if isinstance(key, FunctionName):
            overloads = await _documents(fetch, "overloads.sql", key.function, Overload)
            describers[key] = partial(describe_function, key.function, overloads, facts)
        elif isinstance(key, Tree):
            describers[key] = partial(describe_tree, key, facts)
    found = await _describe_all(fetch, facts, describers)
    return found | await _missing_tables(fetch, [name for name in oids if name not in found])


async def _describe_all(
    fetch: Fetch, facts: Facts, describers: dict[Key, Callable[[], Table | None]]
) -> dict[Key, Table]:
    """Each round describes what it can, and fetches what that turned out to need, one step deeper."""
    found: dict[Key, Table] = {}
    while describers:
        lacking, incomplete = Wanted(), {}
        for key, describe in describers.items():
            facts.wanted = Wanted()
            table = describe()
            if facts.wanted:
                incomplete[key] = describe
                for kind in Wanted.__struct_fields__:
                    getattr(lacking, kind).update(getattr(facts.wanted, kind))
            elif table:
                found[key] = table
        await _fetch_facts(fetch, facts, lacking)
        describers = incomplete
    return found


def _describe_table(oid: int, facts: Facts) -> Table | None:
    relation = facts.relation(oid)
    return describe_table(relation, facts) if relation else None


async def _fetch_facts(fetch: Fetch, facts: Facts, wanted: Wanted) -> None:
    """What the server does not return is noted as absent, so that it is not asked for again."""
    if wanted.relations:
        [edges] = await _documents(fetch, "graph.sql", [list(wanted.relations)], Edges)
        facts.graph = Graph(facts.graph.edges | edges)
        asked = msgspec.json.encode([{"oid": oid, "members": facts.graph.members(oid)} for oid in wanted.relations])
        relations = await _documents(fetch, "relations.sql", [asked.decode()], Relation)
        facts.relations |= dict.fromkeys(wanted.relations) | {each.oid: each for each in relations}
    if wanted.routines:
        routines = await _documents(fetch, "routines.sql", [list(wanted.routines)], Routine)
        facts.routines |= dict.fromkeys(wanted.routines) | {each.oid: each for each in routines}
    if wanted.types:
        types = await _documents(fetch, "types.sql", [list(wanted.types)], Type)
        facts.types |= dict.fromkeys(wanted.types) | {each.oid: each for each in types}
    if wanted.words:
        facts.meanings |= {word: [] for word in wanted.words}
        for meaning in await _documents(
            fetch, "meanings.sql", [*name_arrays(list(wanted.words)), SCHEMA_NOTE], Meaning
        ):
            facts.meanings.setdefault(meaning.word, []).append(meaning)


async def _documents(fetch: Fetch, filename: str, values: Sequence[object], kind: type[T]) -> list[T]:
    rows = await fetch(read_text(__package__, f"sql/{filename}").replace("{schemas}", schemas_sql("$1")), values)
    return [msgspec.json.decode(document, type=kind) for (document,) in rows]


async def find_tables(fetch: Fetch, names: list[Name]) -> dict[Name, int | None]:
    found = await fetch(_FIND, name_arrays(names)) if names else []
    return {name: oid for name, (oid,) in zip(names, found, strict=True)}


async def _missing_tables(fetch: Fetch, names: list[Name]) -> dict[Key, Table]:
    known = await fetch(_USER_TABLES, [SCHEMA_NOTE]) if names else []
    spellings = {table.lower(): Name(None if visible else schema, table) for schema, table, visible in known}
    closest = {name: difflib.get_close_matches(name.name.lower(), spellings, 1) for name in names}
    return {name: missing_table(name, str(spellings[close[0]]) if close else None) for name, close in closest.items()}
