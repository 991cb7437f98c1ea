"""Keeps the service's own tables bounded, and repeats in the log what nobody has acknowledged."""

import contextlib
import logging
from collections.abc import Callable

import anyio
import psycopg

from pgsluice.wire.returned import RETURNED_SECONDS
from pgsluice.wire.sends import FIRST_ENLISTED
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.losses import log_loss, recorded_losses
from pgsluice_coordinator.queues.redis.source import RedisSource
from pgsluice_coordinator.ways import IS_SURPLUS
from pgsluice_writer.api.records import own_sql
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Setback

log = logging.getLogger("pgsluice")

KEY_LIFETIME = "2 days"
# Also how old a copy of Redis may be and still be restored with nothing applied twice.
MARK_LIFETIME = "7 days"
OVERWRITTEN_LIFETIME = "30 days"
FIRST_PURGE_SECONDS, PURGE_SECONDS = 5.0, 600.0
# Autovacuum looks only once a minute, by when a busy queue is mostly dead rows.
VACUUM_SECONDS = 10.0
# Under an open snapshot each takes longer than the last, and removes nothing. So their share of time is bounded.
MAX_VACUUM_SHARE = 0.02
# Keeps each purge's transaction short.
PURGE_ROWS = 10_000


def _purging(table: str, condition: str) -> str:
    return f"""with gone as (
                   delete from {{schema}}.{table} where ctid = any(array(
                       select ctid from {{schema}}.{table} old where {condition} limit {PURGE_ROWS})) returning 1)
               select count(*) from gone"""


_PURGES = [
    _purging("returned", f"stored_at < now() - interval '{RETURNED_SECONDS} seconds'"),
    # This must go before the verdicts do, or a write whose failure was forgotten would read as committed.
    _purging(
        "enlisted",
        f"""appended_at < now() - interval '{KEY_LIFETIME}' and not exists(
                select from {{schema}}.queue q
                where q.producer = old.producer and q.first between old.first and old.last)
            and not exists(select from {{schema}}.aside where producer = old.producer)""",
    ),
    _purging("idempotency_keys", f"claimed_at < now() - interval '{KEY_LIFETIME}'"),
    # A retry's transaction matters only to writes that had failed before it.
    _purging("retried", "version < all(select coalesce(min(horizon), 1::int8 << 62) from {schema}.failed)"),
    "select {schema}.tidy_awaiting()",
    "select {schema}.tidy_followers()",
    _purging("overwritten", f"overwritten_at < now() - interval '{OVERWRITTEN_LIFETIME}'"),
    f"""with gone as (
            delete from {{schema}}.verdicts where ctid = any(array(
                select ctid from {{schema}}.verdicts
                where decided_at < now() - interval '{MARK_LIFETIME}' limit {PURGE_ROWS})) returning producer, last),
        noted as (
            update {{schema}}.producers set forgotten = greatest(forgotten, last), seen_at = now()
            from (select producer, max(last) as last from gone where last < {FIRST_ENLISTED} group by 1) latest
            where id = producer)
        select count(*) from gone""",
    _purging(
        "producers",
        f"""seen_at < now() - interval '{MARK_LIFETIME}'
            and not exists(select from {{schema}}.queue where producer = old.id)
            and not exists(select from {{schema}}.aside where producer = old.id)""",
    ),
    _purging("ways", IS_SURPLUS),
    _purging("processes", "seen_at < now() - interval '1 hour'"),
]
_VACUUM = """vacuum (skip_locked, index_cleanup on)
             {schema}.queue, {schema}.unconfirmed, {schema}.producers, {schema}.placed"""
_OLD = f"moved_at < now() - interval '{MARK_LIFETIME}'"
_OLD_MARKS = f"""select distinct producer from {{schema}}.marks
                 where {_OLD} and producer > %s order by 1 limit {PURGE_ROWS}"""
_PURGE_MARKS = f"""
    with gone as (delete from {{schema}}.marks where {_OLD} and producer = any(%s) returning producer, channel)
    delete from {{schema}}.first_marks where (producer, channel) in (select producer, channel from gone)"""


async def keep_purging(installation: Installation) -> None:
    await anyio.sleep(FIRST_PURGE_SECONDS)
    while True:
        try:
            async with installation.connection(PURGE_SECONDS) as connection:
                for loss in await recorded_losses(Database(installation, connection)):
                    log_loss(loss)
                await purge(installation, connection)
        except (Setback, psycopg.Error) as error:
            log.warning("old marks and keys were not purged, and will be next time: %s", type(error).__name__)
        await anyio.sleep(PURGE_SECONDS)


async def purge(installation: Installation, connection: Connection) -> None:
    for sql in _PURGES:
        while await installation.fetch(connection, sql) == [(PURGE_ROWS,)]:
            pass
    if installation.redis:
        source = RedisSource(installation.redis, installation.name, Database(installation, connection))
        try:
            await _purge_marks(installation, connection, source)
        finally:
            await source.close()


async def _purge_marks(installation: Installation, connection: Connection, source: RedisSource) -> None:
    """Age alone is not enough: the entries may still be there, if the service was stopped for a week."""
    after = ""
    while old := [producer for (producer,) in await installation.fetch(connection, _OLD_MARKS, after)]:
        gone = [name for name, known in zip(old, await source.needs_marks_of(old), strict=True) if not known]
        await installation.fetch(connection, _PURGE_MARKS, gone)
        after = old[-1]


async def keep_vacuuming(installation: Installation, batches_committed: Callable[[], int]) -> None:
    vacuumed_after, seconds = 0, 0.0
    while True:
        await anyio.sleep(max(VACUUM_SECONDS, min(PURGE_SECONDS, seconds / MAX_VACUUM_SHARE)))
        started = anyio.current_time()
        if (committed := batches_committed()) != vacuumed_after:
            with contextlib.suppress(Setback, psycopg.Error):  # Autovacuum still does it, only later.
                async with installation.connection(PURGE_SECONDS) as connection:
                    await connection.execute(own_sql(_VACUUM, installation.name))
            vacuumed_after = committed
        seconds = anyio.current_time() - started
