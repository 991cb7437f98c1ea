"""Reads the queue inside the database. A batch deletes its own messages, so there is nothing to acknowledge."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import anyio
from psycopg import AsyncConnection

from pgsluice.errors import InvalidSetting
from pgsluice.queues.postgres.link import connection_options
from pgsluice.queues.redis.link import DEFAULT_QUEUE_BYTES
from pgsluice.wire.message import Verdict
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Overview, Settled, Survey
from pgsluice_coordinator.schedule.backlog import Chunk, Read, StreamState
from pgsluice_writer.batch import Entry
from pgsluice_writer.commit.session import connect
from pgsluice_writer.errors import Setback

# Each takes the database a few tens of milliseconds.
PLACE_MESSAGES = 4096
READ_MESSAGES = 4096
# NOTIFY makes commits take turns, so producers send one only while the service sleeps. It still polls then,
# for the notice that it missed, or that PgBouncer dropped.
AWAKE_SECONDS = 0.2
AWAKE_POLL_SECONDS = 0.003
ASLEEP_POLL_SECONDS = 0.25

_STATE = """sum(rows - done)::int8, sum(size)::int8, coalesce(min(position), 0), coalesce(max(position), 0), max(width),
            extract(epoch from min(accepted_at))::float8"""
_IN_STREAM = "hashtextextended(stream, 0) = hashtextextended(wanted.name, 0) and stream = wanted.name"
_ALL = f"select stream, {_STATE} from {{schema}}.queue where position <= %s group by 1"
# Only its two ends: counting a deep stream at each retry would hold up every other.
_NAMED = f"""
    select name, 0, 0, head.position, tail.position, head.width, extract(epoch from head.accepted_at)::float8, true
    from unnest(%s::text[]) wanted(name),
    lateral (select * from {{schema}}.queue where {_IN_STREAM} and position > 0 order by position limit 1) head,
    lateral (select * from {{schema}}.queue where {_IN_STREAM} and position <= %s
        order by position desc limit 1) tail"""
_OVERVIEW = f"select channel, {_STATE} from {{schema}}.queue group by 1"
_READ = f"""
    select number, producer, first, rows, width, body, position, extract(epoch from accepted_at)::float8,
        channel, size, ''::bytea, done
    from unnest(%s::text[], %s::int8[], %s::int8[], %s::int8[]) with ordinality wanted(name, after, last, most, number),
    lateral (
        select *, sum(size) over (order by position) - size as before from {{schema}}.queue
        where {_IN_STREAM} and position > after and position <= last order by position limit {READ_MESSAGES}) message
    where before < most"""


class PostgresSource:
    def __init__(self, installation: Installation, database: AsyncConnection[Any]) -> None:
        self._installation, self._database = installation, database
        self._listener: AsyncConnection[Any] | None = None
        self._position: int | None = None
        self._clock_offset = self._active_at = 0.0
        self._asleep = False

    async def overview(self) -> Overview:
        streams = [StreamState(*row) for row in await self._fetch(_OVERVIEW)]
        [(limit, now)] = await self._fetch(
            "select queue_bytes, extract(epoch from clock_timestamp())::float8 from {schema}.installation"
        )
        return Overview(streams, now, sum(stream.bytes for stream in streams), limit or DEFAULT_QUEUE_BYTES)

    async def attach(self, adopt: bool) -> None:
        identity = "select id, current_database() from {schema}.installation"
        installation = self._installation
        if installation.queue_url == installation.database_url:
            return
        async with await connect(connection_options(installation.queue_url)) as other:
            found = await installation.fetch(other, "select to_regclass('{schema}.installation') is not null")
            if found != [(True,)] or await installation.fetch(other, identity) != await self._fetch(identity):
                raise InvalidSetting("a PostgreSQL queue must be in the database that it writes: use one URL for both")

    async def set_limit(self, queue_bytes: int | None) -> None:
        sql = "update {schema}.installation set queue_bytes = %s where queue_bytes is distinct from %s::int8"
        await self._fetch(sql, queue_bytes, queue_bytes)

    async def survey(self, also: Collection[str] = ()) -> Survey:
        known: list[Any] = []
        if self._position is None:
            [(self._position, now)] = await self._fetch(
                "select position, extract(epoch from clock_timestamp())::float8 from {schema}.installation"
            )
            self._clock_offset = now - time.monotonic()
            known = await self._fetch(_ALL, self._position)
        elif also:
            known = await self._fetch(_NAMED, list(also), self._position)
        placed = await self._fetch("select * from {schema}.place_messages(%s, %s)", self._position, PLACE_MESSAGES)
        streams = [StreamState(*row) for row in known] + [StreamState._make([*row, True]) for row in placed]
        before = self._position or 0
        self._position = max([before, *(stream.last for stream in streams)])
        if placed:
            self._active_at = time.monotonic()
        return Survey(streams, time.monotonic() + self._clock_offset, self._position - before == PLACE_MESSAGES)

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        while not leader_runs and (await self.survey()).more:
            pass
        return [StreamState(*row) for row in await self._fetch(_ALL, 1 << 62)]

    async def read(self, reads: Sequence[Read]) -> list[Chunk]:
        columns = zip(*((read.stream, read.after, read.last, read.most_bytes) for read in reads), strict=True)
        found: list[list[Entry]] = [[] for _ in reads]
        for number, *fields in await self._fetch(_READ, *map(list, columns)):
            found[number - 1].append(Entry(*fields))
        for entries in found:
            entries.sort(key=lambda entry: entry.position)
        return [
            Chunk(entries, entries[-1].position if entries else read.last)
            for read, entries in zip(reads, found, strict=True)
        ]

    async def recall(self, entries: Sequence[Entry]) -> list[tuple[str, Verdict]]:
        return []

    async def acknowledge(self, batches: Sequence[Settled]) -> list[str]:
        return []

    async def wait_for_news(self) -> None:
        if self._listener is None:
            try:
                self._listener = await self._installation.connect()
            except Setback:
                return await anyio.sleep(ASLEEP_POLL_SECONDS)
            await self._installation.fetch(self._listener, "listen {schema}")
        asleep = time.monotonic() - self._active_at > AWAKE_SECONDS
        if asleep != self._asleep:
            # Then one more survey, for what was appended just before producers could see this.
            await self._installation.fetch(self._listener, "select setval('{schema}.asleep', %s)", int(asleep))
            self._asleep = asleep
        elif asleep:
            async for _ in self._listener.notifies(timeout=ASLEEP_POLL_SECONDS, stop_after=1):
                pass
        else:
            await anyio.sleep(AWAKE_POLL_SECONDS)
        return None

    async def close(self) -> None:
        if self._listener is not None:
            await self._listener.close()

    async def _fetch(self, sql: str, *values: object) -> list[Any]:
        return await self._installation.fetch(self._database, sql, *values)
