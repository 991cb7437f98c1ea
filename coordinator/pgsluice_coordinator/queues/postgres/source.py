"""Reads the queue inside the database. A batch deletes its own messages, and leaves a row in `unconfirmed`.

Other sessions can see that commit before it is durable, so receipts wait until the row is removed. Normally the batch
has seen its COMMIT succeed, and is acknowledged. A row that nobody acknowledges is removed after a barrier.
"""

import time
from collections.abc import Collection, Sequence
from typing import Any

import anyio
import psycopg

from pgsluice.errors import InvalidSetting
from pgsluice.queues.postgres.options import connection_options
from pgsluice.queues.redis.link import DEFAULT_QUEUE_BYTES
from pgsluice.wire.message import Result
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.losses import Loss
from pgsluice_coordinator.queues import Leadership, Overview, Settled, Survey
from pgsluice_coordinator.queues.postgres.high_water import check_high_water, publish_high_water
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.batch import Message, Part
from pgsluice_writer.connection import Connection, connect
from pgsluice_writer.decode.body import ContentReader
from pgsluice_writer.errors import Setback

# Each takes the database a few tens of milliseconds.
PLACE_MESSAGES = 4096
READ_MESSAGES = 4096
# NOTIFY makes commits take turns, so producers send one only while the service sleeps. It still polls then,
# for the notice that it missed, or that PgBouncer dropped.
AWAKE_SECONDS = 0.2
AWAKE_POLL_SECONDS = 0.003
ASLEEP_POLL_SECONDS = 0.25
# How often it looks for commits that their own batch did not live to confirm.
ORPHAN_SECONDS = 2.0
# The first survey counts the whole queue, which may be huge.
COUNT_SECONDS = 300.0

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
    select number, position, producer, first, rows, body, extract(epoch from accepted_at)::float8, size, done
    from unnest(%s::text[], %s::int8[], %s::int8[], %s::int8[]) with ordinality wanted(name, after, last, most, number),
    lateral (
        select *, sum(size) over (order by position) - size as before from {{schema}}.queue
        where {_IN_STREAM} and position > after and position <= last order by position limit {READ_MESSAGES}) message
    where before < most"""

_CHANNELS_BEFORE = """
    select array(
        select distinct channel from {schema}.queue q
        where q.producer = call.producer and q.position < call.position and stream = channel)
    from unnest(%s::text[], %s::int8[]) with ordinality call(producer, position, number) order by number"""
_SET_ASLEEP = "select setval('{schema}.asleep', %s), set_config('synchronous_commit', 'off', true)"
# If a crash undoes this, a barrier removes the rows again.
_CONFIRM = """delete from {schema}.unconfirmed using set_config('synchronous_commit', 'off', true)
              where batch = any(%s::text[]) or id = any(%s::int8[]) returning id"""


class PostgresSource:
    def __init__(self, database: Database) -> None:
        self._installation, self._database, self._fetch = database.installation, database, database.fetch
        self._leadership: Leadership | None = None
        self._listener: Connection | None = None
        self._orphans: set[int] = set()
        self._orphans_sought_at = 0.0
        self._position: int | None = None
        self._published = 0
        self._clock_offset = self._active_at = 0.0
        self._asleep: bool | None = None

    async def overview(self) -> Overview:
        streams = [StreamState(*row) for row in await self._fetch(_OVERVIEW)]
        [(limit, now)] = await self._fetch(
            "select queue_bytes, extract(epoch from clock_timestamp())::float8 from {schema}.installation"
        )
        return Overview(streams, now, sum(stream.bytes for stream in streams), limit or DEFAULT_QUEUE_BYTES)

    async def unrecorded_losses(self) -> list[Loss]:
        return []

    async def attach(self, leadership: Leadership | None = None, adopt: bool = False) -> None:
        await self._check_same_database()
        self._leadership = leadership
        if leadership:
            await check_high_water(self._database, leadership.high_water, self._database.connection.incarnation)

    async def set_limit(self, queue_bytes: int | None) -> None:
        sql = """update {schema}.installation set queue_bytes = %s from set_config('synchronous_commit', 'off', true)
                 where queue_bytes is distinct from %s::int8"""
        await self._fetch(sql, queue_bytes, queue_bytes)

    async def survey(self, also: Collection[str] = ()) -> Survey:
        known: list[Any] = []
        if self._position is None:
            [(self._position, now)] = await self._fetch(
                "select position, extract(epoch from clock_timestamp())::float8 from {schema}.installation"
            )
            self._clock_offset = now - time.monotonic()
            known = await self._count_streams(self._position)
        elif also:
            known = await self._fetch(_NAMED, list(also), self._position)
        placed = await self._fetch("select * from {schema}.place_messages(%s, %s)", self._position, PLACE_MESSAGES)
        streams = [StreamState(*row) for row in known] + [StreamState._make([*row, True]) for row in placed]
        before = self._position or 0
        self._position = max([before, *(stream.last for stream in streams)])
        if placed:
            self._active_at = time.monotonic()
        if known or also or time.monotonic() - self._orphans_sought_at > ORPHAN_SECONDS:
            self._orphans = {each for (each,) in await self._fetch("select id from {schema}.unconfirmed")}
            self._orphans_sought_at = time.monotonic()
        more = self._position - before == PLACE_MESSAGES
        return Survey(streams, time.monotonic() + self._clock_offset, more, confirming=bool(self._orphans))

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        while not leader_runs and (await self.survey()).more:
            pass
        return [StreamState(*row) for row in await self._count_streams(1 << 62)]

    async def read(self, reads: Sequence[Read]) -> list[Chunk]:
        columns = zip(*((read.stream, read.after, read.last, read.most_bytes) for read in reads), strict=True)
        found: list[list[Any]] = [[] for _ in reads]
        for row in await self._fetch(_READ, *map(list, columns)):
            found[row[0] - 1].append(row)
        return list(map(_chunk, reads, found))

    async def recall(self, parts: list[Part]) -> tuple[list[Part], list[tuple[str, Result]]]:
        return parts, []  # What was applied is no longer in the queue.

    async def channels_before(self, calls: Sequence[Message]) -> list[frozenset[str]]:
        rows = await self._fetch(_CHANNELS_BEFORE, [call.producer for call in calls], [call.position for call in calls])
        return [frozenset(channels) for (channels,) in rows]

    async def acknowledge(self, settled: Sequence[Settled]) -> list[str]:
        confirmed = await self._fetch(_CONFIRM, [batch.tag for batch, _ in settled], [])
        self._orphans.difference_update(each for (each,) in confirmed)
        if self._leadership:
            mark = self._leadership.high_water
            mark.position = max(mark.position, *(batch.parts[-1].message.position for batch, _ in settled))
        return []

    async def store_high_water(self) -> None:
        if self._leadership and (position := self._leadership.high_water.position) > self._published:
            await publish_high_water(self._database, position)
            self._published = position

    async def wait_for_news(self) -> None:
        try:
            if self._listener is None:
                self._listener, self._asleep = await self._installation.connect(), None
                await self._installation.fetch(self._listener, "listen {schema}")
            await (self._confirm_orphans if self._orphans else self._listen)(self._listener)
        except (Setback, psycopg.Error):
            # Polling finds the same news, and the next call opens another connection.
            await self.close()
            await anyio.sleep(ASLEEP_POLL_SECONDS)

    async def detach(self) -> None:
        """The lease is the only claim on this queue."""

    async def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            await listener.close()

    async def _listen(self, listener: Connection) -> None:
        asleep = time.monotonic() - self._active_at > AWAKE_SECONDS
        if asleep != self._asleep:
            # Then one more survey, for what was appended just before producers could see this.
            await self._installation.fetch(listener, _SET_ASLEEP, int(asleep))
            self._asleep = asleep
        elif asleep:
            async for _ in listener.notifies(timeout=ASLEEP_POLL_SECONDS, stop_after=1):
                pass
        else:
            await anyio.sleep(AWAKE_POLL_SECONDS)

    async def _confirm_orphans(self, connection: Connection) -> None:
        """This waits for as long as the standby is away, and so does not use the leader's own connection."""
        seen_before_barrier = list(self._orphans)
        await self._installation.fetch(connection, "select {schema}.barrier()")
        connection.check_durable()
        await self._installation.fetch(connection, _CONFIRM, [], seen_before_barrier)
        self._orphans.difference_update(seen_before_barrier)

    async def _count_streams(self, through: int) -> list[Any]:
        connection = self._database.connection
        usual, connection.silence_seconds = connection.silence_seconds, COUNT_SECONDS
        try:
            return await self._fetch(_ALL, through)
        finally:
            connection.silence_seconds = usual

    async def _check_same_database(self) -> None:
        identity = "select id, current_database() from {schema}.installation"
        installation = self._installation
        if installation.queue_url == installation.database_url:
            return
        async with await connect(connection_options(installation.queue_url)) as other:
            found = await installation.fetch(other, "select to_regclass('{schema}.installation') is not null")
            if found != [(True,)] or await installation.fetch(other, identity) != await self._fetch(identity):
                raise InvalidSetting("a PostgreSQL queue must be in the database that it writes: use one URL for both")


def _chunk(read: Read, rows: list[Any]) -> Chunk:
    channel, parts = read.stream.partition("@")[0], []
    content_of = ContentReader(channel).content_of
    for _, position, producer, first, count, body, accepted_at, size, done in sorted(rows):
        message = Message(producer, first, count, body, content_of(body, count), channel, position, accepted_at, size)
        parts.append(Part(message, done, count))
    return Chunk(parts, parts[-1].message.position if parts else read.last)
