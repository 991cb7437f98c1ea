"""Loads destinations for the service: all in one snapshot, each with a fingerprint by which a change is noticed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.errors import UntranslatableCharacter

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name, parse_destination, parse_target
from pgsluice_writer.array_text import array_literal
from pgsluice_writer.catalog.aliases import column_aliases, in_order_of_preference, names_of_table
from pgsluice_writer.catalog.describe import missing_table
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.fingerprint import Watched, arguments_of, rank_of, schemas_sql, watched_in
from pgsluice_writer.catalog.model import Destinations, FunctionName, Key, LostUse, Table, Use
from pgsluice_writer.catalog.query import Fetch, find_tables, query_destinations
from pgsluice_writer.resources import own_sql

VERSIONS = f"{{schema}}.versions({schemas_sql('$1')}, $2, $3, $4, $5, $6, $7, {schemas_sql('$8')}, $9)"
# A table's facts are a few lookups by index. Left to itself, the planner reads whole catalogs for each table, or plans
# a function's queries anew for each.
_BEGIN_SNAPSHOT = """
    set transaction isolation level repeatable read, read only; set local jit = off;
    set local enable_seqscan = off; set local enable_hashjoin = off; set local enable_mergejoin = off;
    set local plan_cache_mode = force_generic_plan"""
_RECORDS = """
    select json_build_object(
        'uses', array(
            select json_build_array(privilege, used) from {schema}.uses_of(x.schema, x.names[1:1]) w,
            unnest(array(select jsonb_object_keys(columns)) || ''::text) used where w.relation = x.oid),
        'lost', array(select to_json(lost) from {schema}.lost_uses(x.schema, x.names, nullif(x.oid, 0)) lost),
        'is_awaiting', x.oid <> 0 and {schema}.is_awaiting(x.root),
        'renamed_to', (
            select json_build_array(nspname, relname) from {schema}.uses_of(x.schema, x.names) w
            join pg_class c on c.oid = w.relation join pg_namespace n on n.oid = relnamespace where x.oid = 0 limit 1)
    )::text
    from rows from (json_to_recordset($1) as (schema text, names text[], oid oid, root oid)) with ordinality x
    order by ordinality"""


class _Record(msgspec.Struct):
    """What the service's own tables say of a table."""

    uses: frozenset[Use]
    lost: tuple[LostUse, ...]
    is_awaiting: bool
    renamed_to: Name | None


async def load_destinations(
    connection: AsyncConnection[Any], schema: str, keys: Collection[Key], declared: Declared
) -> dict[Key, Table]:
    """`schema` is the installation's."""
    fetch = partial(_fetch, connection)
    legal = await _legal(connection, keys)
    async with connection.transaction():
        await connection.execute(_BEGIN_SNAPSHOT)
        tables = await _describe(fetch, legal, declared)
        tables |= await _with_records(fetch, schema, {key: tables[key] for key in tables if isinstance(key, Name)})
        watched = {key: watched_in(table.basis) for key, table in tables.items()}
        versions = await _versions(connection, schema, chain.from_iterable(watched.values()))
    for key, table in tables.items():
        tables[key] = replace(table, fingerprint=frozenset((each, versions[each]) for each in watched[key]))
    return {key: tables.get(key) or missing_table(_name_of(key)) for key in keys}


async def load_for_tool(
    connection: AsyncConnection[Any],
    keys: Collection[Key],
    declared: Declared,
    session: Mapping[str, str] | None = None,
) -> dict[Key, Table]:
    """With no fingerprints. `session` has the service's role and search path, to see what the service would."""
    legal = await _legal(connection, keys)
    async with connection.transaction():
        await connection.execute(_BEGIN_SNAPSHOT)
        for name, value in (session or {}).items():
            await connection.execute("select set_config(%s, %s, true)", [name, value])
        tables = await _describe(partial(_fetch, connection), legal, declared)
    return {key: tables.get(key) or missing_table(_name_of(key)) for key in keys}


async def find_changed(connection: AsyncConnection[Any], schema: str, tables: Destinations) -> set[Key]:
    """Those that are no longer as they were described."""
    watched = (each for table in tables.values() for each, _ in table.fingerprint)
    versions = set((await _versions(connection, schema, watched)).items())
    return {key for key, table in tables.items() if not table.fingerprint <= versions}


async def _describe(fetch: Fetch, keys: Collection[Key], declared: Declared) -> dict[Key, Table]:
    """A table that is missing under its key is described under another of its names, if it has one."""
    reaches, aliases = declared.reaches, declared.aliases
    names = {key: names_of_table(key, aliases) for key in keys if isinstance(key, Name)}
    found = await find_tables(fetch, list({name for each in names.values() if len(each) > 1 for name in each}))
    present: dict[Key, Key] = {
        key: next(filter(found.get, in_order_of_preference(key, each)), key) for key, each in names.items()
    }
    described = await query_destinations(fetch, {present.get(key, key) for key in keys}, reaches)
    tables = {key: described[present.get(key, key)] for key in keys}
    for key, each in names.items():
        if any(parse_destination(listed).may_be(tables[key].name) for listed in declared.merge_published):
            tables[key] = replace(tables[key], needs_every_version=False)
        table = tables[key]
        table.basis.names.update(each)
        if aliases:
            spellings = [Name(name.schema or table.name.schema, name.name) for name in each]
            renamed = column_aliases(spellings, table.columns, aliases)
            tables[key] = replace(table, names=tuple(each) if len(each) > 1 else (), column_aliases=renamed)
    return tables


async def _with_records(fetch: Fetch, schema: str, tables: Destinations) -> dict[Key, Table]:
    asked = [
        {"schema": t.name.schema, "names": [name.name for name in (t.name, *t.names)], "oid": t.oid, "root": t.root}
        for t in tables.values()
    ]
    rows = await fetch(own_sql(_RECORDS, schema), [msgspec.json.encode(asked).decode()])
    records = [msgspec.json.decode(document, type=_Record) for (document,) in rows]
    new_names = {record.renamed_to for record in records if record.renamed_to}
    renamed = await query_destinations(fetch, new_names, {}) if new_names else {}
    result = {}
    for (key, table), record in zip(tables.items(), records, strict=True):
        table = replace(table, uses_on_record=record.uses, lost_uses=record.lost, is_awaiting=record.is_awaiting)
        result[key] = _missing_since_renamed(table, renamed[record.renamed_to]) if record.renamed_to else table
    return result


def _missing_since_renamed(missing: Table, renamed: Table) -> Table:
    """Its writes are held. Writes under its new name, and those of its children, must keep their place behind them."""
    shown = renamed.name if missing.name.schema else Name(None, renamed.name.name)
    return replace(
        missing,
        renamed_to=shown,
        families=renamed.families,
        ancestors=renamed.ancestors,
        descendants=renamed.descendants,
    )


async def _versions(connection: AsyncConnection[Any], schema: str, watched: Iterable[Watched]) -> dict[Watched, int]:
    asked = sorted(set(watched), key=rank_of)
    arguments = [array_literal(each, {int, str}).decode() for each in arguments_of(asked)]
    [(versions,)] = await _fetch(connection, own_sql(f"select {VERSIONS}", schema), arguments)
    return dict(zip(asked, versions, strict=True))


async def _fetch(connection: AsyncConnection[Any], sql: str, values: Sequence[object]) -> list[Any]:
    return await (await AsyncRawCursor(connection).execute(sql.encode(), values)).fetchall()


def _name_of(key: Key) -> Name:
    """A tree has none, and is always legal."""
    return key.function if isinstance(key, FunctionName) else key if isinstance(key, Name) else Name(None, "tree")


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
