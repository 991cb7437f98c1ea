"""Takes a retry's writes a chunk at a time.

While a chunk runs, the service's batches that could meet it wait. `pgsluice_writer.commit.following` says which they
are. So a chunk is sized to last about a quarter of a second, and the two take turns.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import anyio
from psycopg.errors import LockNotAvailable

from pgsluice_ops.target import Connection, Target
from pgsluice_writer.api.committing import Command, Session, server_for_tool
from pgsluice_writer.api.records import own_sql
from pgsluice_writer.api.retrying import Account, Applier, Corrections, Listed, Looker, Mode, Overwrites, Store, Stored

CHUNK_SECONDS, MAX_CHUNK_BYTES = 0.25, 8 << 20
MIN_CHUNK, FIRST_CHUNK, MAX_CHUNK = 8, 250, 2000

# The wait is given up now and then, since a batch may be waiting for another that has queued behind it.
_LOCK = "select pg_advisory_xact_lock({schema}.retry_lock()) from set_config('lock_timeout', '2s', true)"


async def retry(
    target: Target,
    connection: Connection,
    ids: list[int],
    corrections: Corrections,
    mode: Mode,
    account: Account,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Raises Setback. At least what `account` shows by then has been done."""
    session, store = _opened(target, connection, corrections)
    applier, listed = Applier(session, target.ledger(), store.describer, mode, account), await store.in_order(ids)
    account.total, start, count = len(listed), 0, FIRST_CHUNK
    async with target.connection() as lock_holder:
        while chunk := _leading(listed[start : start + count]):
            is_exclusive = not (account.is_rehearsal or chunk[0].is_call)
            async with _keeping_batches_out(target, lock_holder) if is_exclusive else nullcontext():
                began = time.monotonic()
                await applier.apply(await store.read([each.id for each in chunk]))
            scale = min(2.0, CHUNK_SECONDS / (time.monotonic() - began))
            start, count = start + len(chunk), min(MAX_CHUNK, max(MIN_CHUNK, int(len(chunk) * scale)))
            on_progress()
    if not account.is_rehearsal:
        await tidy(target, connection)


async def tidy(target: Target, connection: Connection) -> None:
    """After failed writes have gone."""
    await target.fetch(connection, "select {schema}.tidy_awaiting()")
    await target.fetch(connection, "select {schema}.tidy_followers()")


async def reading(
    target: Target, connection: Connection, ids: list[int], corrections: Corrections
) -> AsyncIterator[tuple[list[Stored], Looker]]:
    """The writes as a retry would find them, a chunk at a time."""
    session, store = _opened(target, connection, corrections)
    listed, start, looker = await store.in_order(ids), 0, Looker(session, target.name)
    while chunk := _leading(listed[start : start + MAX_CHUNK]):
        yield await store.read([each.id for each in chunk]), looker
        start += len(chunk)


async def count_overwrites(
    target: Target, connection: Connection, ids: list[int], corrections: Corrections
) -> tuple[Overwrites, int]:
    """Also returns how many inserts are in doubt."""
    rows, uncounted, in_doubt = {}, 0, 0
    async for writes, looker in reading(target, connection, ids, corrections):
        found = await looker.overwrites(writes)
        rows.update(found.rows)
        uncounted, in_doubt = uncounted + found.uncounted, in_doubt + sum(each.doubt is not None for each in writes)
    return Overwrites(rows, uncounted), in_doubt


def _opened(target: Target, connection: Connection, corrections: Corrections) -> tuple[Session, Store]:
    fetch, describe = partial(target.fetch, connection), partial(target.tables_as_the_service, connection)
    session = Session(connection)
    as_service = Command(own_sql("select {schema}.act_as_service()", target.name).encode())
    return session, Store(session, fetch, server_for_tool(session, describe, target.name, as_service), corrections)


def _leading(listed: list[Listed]) -> list[Listed]:
    """Calls may be long, so they go apart from the writes that keep the service's batches waiting."""
    size = 0
    for count, each in enumerate(listed):
        if count and (each.is_call != listed[0].is_call or size > MAX_CHUNK_BYTES):
            return listed[:count]
        size += each.size
    return listed


@asynccontextmanager
async def _keeping_batches_out(target: Target, holder: Connection) -> AsyncIterator[None]:
    async with holder.transaction():
        while not await _took_lock(target, holder):
            await anyio.sleep(CHUNK_SECONDS)
        yield


async def _took_lock(target: Target, holder: Connection) -> bool:
    try:
        async with holder.transaction():
            await target.fetch(holder, _LOCK)
    except LockNotAvailable:
        return False
    return True
