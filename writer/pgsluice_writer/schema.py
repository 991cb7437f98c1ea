"""Creates and migrates the service's tables, and installs its functions.

A change to the tables is a new format, with a file that never changes once it is released. The functions are
replaced whenever a leader finds others than its own, so fixing one needs no new format.

A service of the last release cannot work on migrated tables, and nothing migrates them back. So only the process that
holds the lease migrates. The tables `lease`, `processes` and `history` keep their columns from format to format, which
lets a newer process stand by, and take the lease, on tables that it has not migrated yet.
"""

import hashlib
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection
from psycopg.errors import InsufficientPrivilege

from pgsluice.errors import InvalidSetting
from pgsluice.wire.sends import FIRST_ENLISTED
from pgsluice_writer.catalog.facts import SCHEMA_NOTE
from pgsluice_writer.ledger.followers import MAX_FOLLOWER_BYTES, MAX_FOLLOWERS, MAX_WIDE_FOLLOWERS
from pgsluice_writer.resources import own_sql, read_text

VERSION = 3
# Long enough for a leader that is busy with one huge message, and short enough for a takeover within 15 s.
LEASE_SECONDS = 10.0
# In the order in which they are run, since a function in SQL can only name one that exists.
_FUNCTION_FILES = (
    *(
        f"ledger/functions/{name}"
        for name in ("catalog", "uses", "claims", "drawing", "aside", "followers", "retrying")
    ),
    *(f"postgres_queue/{name}" for name in ("placing", "producing", "receipts")),
)

# CREATE SCHEMA IF NOT EXISTS needs CREATE on the database even when a DBA has made the schema.
_CREATE_SCHEMA = f"""do $$ begin if to_regnamespace('{{schema}}') is null then create schema {{schema}}; end if; end $$;
comment on schema {{schema}} is '{SCHEMA_NOTE}';
"""
# The lock also keeps anyone from taking the lease until the migration has ended.
_KEEP_LEADERS_OUT = f"""do $$ begin
    perform from {{schema}}.lease for update;
    if exists(select from {{schema}}.lease
            where holder <> '{{holder}}' and renewed_at > now() - interval '{LEASE_SECONDS} s') then
        raise 'a pgsluice service leads, and could not work on migrated tables: stop it first';
    end if;
end $$;
"""

# For functions that read tables whose rows come and go. Statistics count live rows, and only those of the last ANALYZE.
# To find a producer's newest row, the planner may then choose to fetch all of its rows and sort them, which under an
# open snapshot means one for every send. These settings leave it only walks along an index, which stop at the first.
_BY_LOOKUP = """set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off"""


def migration_sql(name: str, current: int = 0, holder: str = "") -> str:
    """What takes the tables from format `current` to this release's. Run it in one transaction.

    It fails while a process leads, other than `holder`.
    """
    steps = [read_text(__package__, f"ledger/version_{version}.sql") for version in range(current + 1, VERSION + 1)]
    if current == 0:
        steps.insert(0, _CREATE_SCHEMA)
    elif current < VERSION:
        steps.insert(0, _KEEP_LEADERS_OUT.replace("{holder}", holder))
    steps += [_functions_sql(), f"update {{schema}}.installation set version = {VERSION};\n"]
    return own_sql("\n".join(steps), name)


def _functions() -> tuple[str, str]:
    """Their SQL, and its digest."""
    sql = "\n".join(read_text(__package__, f"{name}.sql") for name in _FUNCTION_FILES)
    constants = {
        "by_lookup": _BY_LOOKUP,
        "first_enlisted": FIRST_ENLISTED,
        "max_followers": MAX_FOLLOWERS,
        "max_wide_followers": MAX_WIDE_FOLLOWERS,
        "max_follower_bytes": MAX_FOLLOWER_BYTES,
    }
    for name, value in constants.items():
        sql = sql.replace(f"{{{name}}}", str(value))
    return sql, hashlib.sha256(sql.encode()).hexdigest()


def _functions_sql() -> str:
    sql, digest = _functions()
    return f"{sql}\nupdate {{schema}}.installation set functions = '{digest}';"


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


async def create_if_missing(connection: AsyncConnection[Any], name: str) -> int:
    """Returns the format that the tables have. Safe when several processes start together."""
    if not (version := await installed_version(connection, name)):
        async with _changing(connection, name):
            if not (version := await installed_version(connection, name)):
                await _check_is_empty(connection, name)
                await connection.execute(migration_sql(name).encode())
    return version or VERSION


async def migrate(connection: AsyncConnection[Any], name: str, holder: str) -> None:
    """For the holder of the lease."""
    async with _changing(connection, name):
        if not is_current(current := await installed_version(connection, name), name):
            await connection.execute(migration_sql(name, current, holder).encode())


async def install_functions(connection: AsyncConnection[Any], name: str) -> None:
    """Only a leader does this, so that a standby of another release does not replace what the leader uses."""
    query = own_sql("select from {schema}.installation where functions = %s", name)
    if not (await connection.execute(query, [_functions()[1]])).rowcount:
        async with _changing(connection, name):
            if is_current(await installed_version(connection, name), name):
                await connection.execute(own_sql(_functions_sql(), name).encode())


@asynccontextmanager
async def _changing(connection: AsyncConnection[Any], name: str) -> AsyncIterator[None]:
    try:
        async with connection.transaction():
            await connection.execute("set transaction isolation level read committed")
            await connection.execute("select pg_advisory_xact_lock(%s)", [zlib.crc32(f"pgsluice {name}".encode())])
            yield
    except InsufficientPrivilege:
        raise InvalidSetting(
            f"this role cannot create or upgrade the tables in the schema {name}: use the role that owns them, "
            "grant it CREATE on the database, or have the output of `pgsluice schema` run for it"
        ) from None


def is_current(version: int, name: str) -> bool:
    """Raises InvalidSetting if the tables are newer than this release."""
    if version > VERSION:
        raise InvalidSetting(f"the schema {name} has format {version}, from a newer pgsluice: upgrade this one")
    return version == VERSION


async def _check_is_empty(connection: AsyncConnection[Any], name: str) -> None:
    query = "select from pg_class join pg_namespace n on n.oid = relnamespace where nspname = %s limit 1"
    if (await connection.execute(query, [name])).rowcount:
        raise InvalidSetting(f"the schema {name} already holds other tables: choose another PGSLUICE_NAME")
