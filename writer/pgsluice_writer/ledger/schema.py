"""Creates and migrates the service's tables."""

import zlib
from typing import Any

from psycopg import AsyncConnection
from psycopg.errors import InsufficientPrivilege

from pgsluice.errors import InvalidSetting
from pgsluice.wire.names import quote_identifier
from pgsluice_writer.catalog.describe import SCHEMA_NOTE
from pgsluice_writer.resources import read_text

VERSION = 1

# CREATE SCHEMA IF NOT EXISTS needs CREATE on the database even when a DBA has made the schema.
_CREATE_SCHEMA = f"""do $$ begin if to_regnamespace('{{schema}}') is null then create schema {{schema}}; end if; end $$;
comment on schema {{schema}} is '{SCHEMA_NOTE}';
"""


def own_sql(sql: str, name: str) -> str:
    """Fill in an installation's schema. Its name has been checked to need no escaping."""
    return sql.replace("{schema}", quote_identifier(name)).replace("{name}", name)


def migration_sql(name: str, current: int = 0) -> str:
    """What takes the tables from format `current` to this release's. Run it in one transaction."""
    steps = [read_text(__package__, f"version_{version}.sql") for version in range(current + 1, VERSION + 1)]
    if current == 0:
        steps.insert(0, _CREATE_SCHEMA)
    return own_sql("\n".join([*steps, f"update {{schema}}.installation set version = {VERSION};\n"]), name)


async def installed_version(connection: AsyncConnection[Any], name: str) -> int:
    """0 if there are no tables yet."""
    found = await connection.execute(
        "select from pg_tables where schemaname = %s and tablename = 'installation'", [name]
    )
    if not found.rowcount:
        return 0
    [(version,)] = await (
        await connection.execute(own_sql("select version from {schema}.installation", name))
    ).fetchall()
    return int(version)


async def migrate(connection: AsyncConnection[Any], name: str) -> None:
    """Safe when several processes start together."""
    if _is_current(await installed_version(connection, name), name):
        return
    try:
        async with connection.transaction():
            await connection.execute("set transaction isolation level read committed")
            await connection.execute("select pg_advisory_xact_lock(%s)", [zlib.crc32(f"pgsluice {name}".encode())])
            if not _is_current(current := await installed_version(connection, name), name):
                await _check_schema(connection, name, current)
                await connection.execute(migration_sql(name, current).encode())
    except InsufficientPrivilege:
        raise InvalidSetting(
            f"this role cannot create the tables in the schema {name}: grant it CREATE on the database, "
            "or have the output of `pgsluice schema` run for it"
        ) from None


def _is_current(version: int, name: str) -> bool:
    if version > VERSION:
        raise InvalidSetting(f"the schema {name} has format {version}, from a newer pgsluice: upgrade this one")
    return version == VERSION


async def _check_schema(connection: AsyncConnection[Any], name: str, current: int) -> None:
    query = "select from pg_class join pg_namespace n on n.oid = relnamespace where nspname = %s limit 1"
    if current == 0 and (await connection.execute(query, [name])).rowcount:
        raise InvalidSetting(f"the schema {name} already holds other tables: choose another PGSLUICE_NAME")
