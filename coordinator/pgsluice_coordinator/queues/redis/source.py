"""Reads and trims Redis Streams. What was applied is known from the marks in the database."""

import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any

from psycopg import AsyncConnection
from redis.exceptions import RedisError

from pgsluice.errors import InvalidSetting, QueueUnavailable
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import Command, RedisConnection, Script
from pgsluice.queues.redis.link import default_queue_bytes, durability_problem, too_old
from pgsluice.queues.runtime import Asyncio
from pgsluice.wire.message import RECEIPT_SECONDS, Verdict
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Overview, Settled, Survey
from pgsluice_coordinator.queues.redis import entries as stored
from pgsluice_coordinator.schedule.backlog import Chunk, Read, StreamState
from pgsluice_writer.batch import Entry
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.ledger.records import channel_id

log = logging.getLogger("pgsluice")

SURVEY, ACKNOWLEDGE = (Script(__package__, name, "streams.lua") for name in ("survey.lua", "acknowledge.lua"))
ATTACH, SET_LIMIT, OVERVIEW = (Script(__package__, f"{name}.lua") for name in ("attach", "set_limit", "overview"))

TIMEOUT_SECONDS = 5.0
# Well within the timeout, which redis-py does not extend for a blocking command.
BLOCK_MILLISECONDS = 1000

# The cluster's id tells a database from a copy that was restored elsewhere, and stays through a failover.
_IDENTITY = """select concat_ws(' ', current_database(), (select system_identifier from pg_control_system()), id),
                   exists(select from {schema}.marks)
               from {schema}.installation"""
_MARKS = """select producer, replace(channel::text, '-', ''), last from {schema}.marks
            join unnest(%s::text[], %s::uuid[]) wanted(producer, channel) using (producer, channel)"""
_VERDICTS = """select v.producer, v.first, v.last, sqlstate, message
               from unnest(%s::text[], %s::int8[], %s::int8[]) span(producer, low, high)
               join {schema}.verdicts v on v.producer = span.producer and v.last between low and high"""


_by_first = attrgetter("first")


class RedisSource:
    def __init__(
        self, installation: Installation, address: RedisAddress, database: AsyncConnection[Any] | None
    ) -> None:
        """Only `overview` works without the database."""
        self._installation, self._database = installation, database
        self._redis, self._bell = (
            RedisConnection(address, installation.name, Asyncio(), TIMEOUT_SECONDS) for _ in range(2)
        )
        self._identity, self._position, self._last_ring = b"", 0, b"0"
        self._asleep = False

    async def overview(self) -> Overview:
        async with _trouble():
            await self._redis.open()
            now, flat = await self._redis.run(OVERVIEW)
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        streams = [
            stored.stream_state(key[7:], 0, value) for key, value in fields.items() if key.startswith(b"stream:")
        ]
        limit = int(fields.get(b"limit", default_queue_bytes(self._redis.info)))
        used, losses = (int(fields.get(key, 0)) for key in (b"bytes", b"losses"))
        return Overview(streams, now / stored.POSITIONS_A_SECOND, used, limit, losses)

    async def attach(self, adopt: bool) -> None:
        [(identity, has_marks)] = await self._fetch(_IDENTITY)
        self._identity = identity.encode()
        async with _trouble():
            await self._redis.open()
            if problem := too_old(self._redis.info):
                raise InvalidSetting(problem)
            before = await self._redis.run(ATTACH, self._identity, int(adopt))
        if before not in (None, self._identity) and not adopt:
            raise InvalidSetting(
                f"this queue belongs to another database ({before.decode().rsplit(' ', 2)[0]!r}), or another copy "
                "of this one: check the URLs and the name, or run `pgsluice serve --adopt-queue` to drain it here"
            )
        if before is None and has_marks:
            log.error("the queue is new or was emptied: writes that it held, and that had not committed, are lost")
        if self._redis.address.check_durability and (problem := durability_problem(self._redis.info)):
            log.warning("producers will refuse the queue, because %s", problem)

    async def set_limit(self, queue_bytes: int | None) -> None:
        await self._run(SET_LIMIT, queue_bytes or "")

    async def survey(self, also: Collection[str] = ()) -> Survey:
        names = [name.encode("latin-1") for name in also]
        database, position, now, losses, new_losses, ring, *flat = await self._run(SURVEY, self._position, *names)
        if database != self._identity or position < self._position:
            raise Setback(Cause.OVERTAKEN, "the queue was emptied, restored or adopted")
        if new_losses:
            log.error("the queue forgot writes that it had accepted: those that had not committed are lost")
        self._asleep = position == self._position
        self._position, self._last_ring = position, ring
        streams = list(map(stored.stream_state, flat[::3], flat[1::3], flat[2::3]))
        return Survey(streams, now / stored.POSITIONS_A_SECOND, losses=losses)

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        return (await self.survey()).streams

    async def read(self, reads: Sequence[Read]) -> list[Chunk]:
        ends = {read: read.last for read in reads}
        if long := [read for read in reads if read.unread_bytes > read.most_bytes]:
            fences = await self._execute([self._fences_command(read) for read in long])
            ends |= {r: stored.end_of_read(f, r.most_bytes, r.last) for r, f in zip(long, fences, strict=True)}
        replies = await self._execute(
            [("XRANGE", self._key("stream", read.stream), read.after + 1, ends[read]) for read in reads]
        )
        return [
            Chunk(stored.entries_of(read.stream.partition("@")[0], reply), ends[read], may_repeat=True)
            for read, reply in zip(reads, replies, strict=True)
        ]

    async def recall(self, entries: Sequence[Entry]) -> list[tuple[str, Verdict]]:
        oldest = {
            (entry.producer, entry.channel): entry.first for entry in sorted(entries, key=_by_first, reverse=True)
        }
        wanted = {(producer, channel_id(channel)): first for (producer, channel), first in oldest.items()}
        found = await self._fetch(_MARKS, *map(list, zip(*wanted, strict=True))) if wanted else []
        marks = {(producer, channel): last for producer, channel, last in found if last >= wanted[producer, channel]}
        spans: dict[str, tuple[int, int]] = {}
        for entry in entries if marks else ():
            if (mark := marks.get((entry.producer, channel_id(entry.channel)), 0)) >= entry.first:
                entry.done = min(entry.rows, mark - entry.first + 1)
                low, high = spans.get(entry.producer, (entry.first, 0))
                spans[entry.producer] = min(low, entry.first), max(high, mark)
        rows = await self._fetch(_VERDICTS, list(spans), *map(list, zip(*spans.values(), strict=True))) if spans else []
        return [(producer, Verdict(*verdict)) for producer, *verdict in rows]

    async def acknowledge(self, batches: Sequence[Settled]) -> list[str]:
        strays = await self._run(ACKNOWLEDGE, stored.acknowledgement(batches), RECEIPT_SECONDS)
        if strays is None:
            raise Setback(Cause.OVERTAKEN, "something else has changed the queue")
        return [name.decode("latin-1") for name in strays]

    async def wait_for_news(self) -> None:
        if not self._asleep:
            return
        async with _trouble():
            await self._bell.open()
            key = self._bell.prefix + "bell"
            await self._bell.execute(("XREAD", "BLOCK", BLOCK_MILLISECONDS, "STREAMS", key, self._last_ring))

    async def known_producers(self, producers: Sequence[str]) -> list[bool]:
        """Redis forgets a producer a day after the last of its entries is gone."""
        async with _trouble():
            await self._redis.open()
        return list(map(bool, await self._execute([("EXISTS", self._key("producer", name)) for name in producers])))

    async def close(self) -> None:
        await self._redis.close()
        await self._bell.close()

    def _fences_command(self, read: Read) -> Command:
        count = read.most_bytes // stored.FENCE_BYTES + 1
        key = self._key("fences", read.stream)
        return "ZRANGE", key, read.after + 1, "+inf", "BYSCORE", "LIMIT", 0, count, "WITHSCORES"

    def _key(self, kind: str, name: str) -> bytes:
        return f"{self._redis.prefix}{kind}:{name}".encode("latin-1")

    # These never reconnect: a new connection may reach a Redis with another history.
    async def _run(self, script: Script, *args: object) -> Any:
        async with _trouble():
            return await self._redis.run(script, *args)

    async def _execute(self, commands: Sequence[Command]) -> list[Any]:
        async with _trouble():
            return await self._redis.execute(*commands)

    async def _fetch(self, sql: str, *values: object) -> list[Any]:
        assert self._database is not None
        return await self._installation.fetch(self._database, sql, *values)


@asynccontextmanager
async def _trouble() -> AsyncIterator[None]:
    try:
        yield
    except QueueUnavailable as error:
        raise Setback(Cause.QUEUE, str(error)) from None
    except RedisError as error:
        raise Setback(Cause.QUEUE, f"Redis failed: {error}") from None
