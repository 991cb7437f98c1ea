"""Reads the queue inside the database. A batch deletes its own messages, and leaves a row in `unconfirmed`.

Other sessions can see that commit before it is durable, so receipts wait until the row is removed. Normally the batch
has seen its COMMIT succeed, and is acknowledged. A row that nobody acknowledges is removed after a barrier.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import anyio
import psycopg
from psycopg.types.multirange import Int8Multirange

from pgsluice.errors import InvalidSetting
from pgsluice.queues.postgres.options import connection_options
from pgsluice.queues.redis.link import DEFAULT_QUEUE_BYTES
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Frequent, closing
from pgsluice_coordinator.losses import Loss
from pgsluice_coordinator.queues import AsideSpan, Leadership, Overview, Survey, Watch
from pgsluice_coordinator.queues.postgres.high_water import check_high_water, publish_high_water
from pgsluice_coordinator.queues.postgres.listener import IDLE_POLL_SECONDS, Listener
from pgsluice_coordinator.queues.postgres.unseen import Unseen
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.api.messages import ContentReader
from pgsluice_writer.batch import Message, News, Outcome, Part
from pgsluice_writer.connection import SILENCE_SECONDS, Connection, connect
from pgsluice_writer.errors import Setback

# Each takes the database a few tens of milliseconds.
PLACE_MESSAGES = 4096
READ_MESSAGES = 4096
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
_PLACE = Frequent("select * from {schema}.place_messages(%s, %s, %s, %s, %s::int8[])")
_OVERVIEW = f"select channel, {_STATE} from {{schema}}.queue group by 1"
_OLDEST = """
    select channel, coalesce(position, 0), producer, first, rows, body, extract(epoch from accepted_at)::float8,
        size, done
    from {schema}.queue q where channel = any(%s::text[]) order by q.position, id limit %s"""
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
_CONFIRM = Frequent("select {schema}.confirm_batches(%s)")
_CONFIRM_ORPHANS = """delete from {schema}.unconfirmed using set_config('synchronous_commit', 'off', true)
                      where id = any(%s::int8[])"""


class PostgresSource:
    def __init__(self, database: Database) -> None:
        self._installation, self._database, self._fetch = database.installation, database, database.fetch
        self._leadership: Leadership | None = None
        self._listener, self._unseen = Listener(self._installation), Unseen()
        self._orphans: set[int] = set()
        self._orphans_sought_at = 0.0
        self._position: int | None = None
        self._published = self._waits = 0
        self._clock_offset = 0.0

    async def overview(self) -> Overview:
        streams = [StreamState(*row) for row in await self._fetch(_OVERVIEW)]
        [(limit, now)] = await self._fetch(
            "select queue_bytes, extract(epoch from clock_timestamp())::float8 from {schema}.installation"
        )
        return Overview(streams, now, sum(stream.bytes for stream in streams), limit or DEFAULT_QUEUE_BYTES)

    async def oldest(self, streams: Sequence[str], count: int) -> list[Part]:
        rows = await self._fetch(_OLDEST, list(streams), count)
        return [part for channel, *row in rows for part in _chunk(channel, 0, [row]).parts]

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
                "select position, extract(epoch from clock_timestamp())::float8 from {schema}.placed"
            )
            self._clock_offset = now - time.monotonic()
            known = await self._count_streams(self._position)
        elif also:
            known = await self._fetch(_NAMED, list(also), self._position)
        before = self._position or 0
        streams = [StreamState(*row) for row in known]
        self._unseen.note_streams({stream.name: stream.last for stream in streams}, also)
        streams += await self._place(before)
        self._position = max([before, *(stream.last for stream in streams)])
        if known or also or time.monotonic() - self._orphans_sought_at > ORPHAN_SECONDS:
            self._orphans = {each for (each,) in await self._fetch("select id from {schema}.unconfirmed")}
            self._orphans_sought_at = time.monotonic()
        more = self._position - before == PLACE_MESSAGES
        return Survey(
            streams, time.monotonic() + self._clock_offset, more, waits=self._waits, confirming=bool(self._orphans)
        )

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        while not leader_runs and (await self.survey()).more:
            pass
        return [StreamState(*row) for row in await self._count_streams(1 << 62)]

    async def read(self, reads: Sequence[Read]) -> list[Chunk]:
        columns = zip(*((read.stream, read.after, read.last, read.most_bytes) for read in reads), strict=True)
        found: list[list[Any]] = [[] for _ in reads]
        for row in await self._fetch(_READ, *map(list, columns)):
            found[row[0] - 1].append(row[1:])
        return [_chunk(read.stream, read.last, sorted(rows)) for read, rows in zip(reads, found, strict=True)]

    async def recall(self, parts: list[Part]) -> tuple[list[Part], list[News]]:
        return parts, []  # What was applied is no longer in the queue.

    async def channels_before(self, calls: Sequence[Message]) -> list[frozenset[str]]:
        rows = await self._fetch(_CHANNELS_BEFORE, [call.producer for call in calls], [call.position for call in calls])
        return [frozenset(channels) for (channels,) in rows]

    async def acknowledge(self, outcomes: Sequence[Outcome], aside: Sequence[Message] = ()) -> list[str]:
        confirmed = await self._fetch(_CONFIRM, [each.batch.tag for each in outcomes])
        self._orphans.difference_update(each for (each,) in confirmed)
        self._listener.note_settled()
        for stream, parts in (each for outcome in outcomes for each in outcome.batch.by_stream.items()):
            if parts[-1].stop == parts[-1].message.rows:
                self._unseen.note_applied(stream, parts[-1].message.position)
        if self._leadership:
            mark = self._leadership.high_water
            streams = [parts for each in outcomes for parts in each.batch.by_stream.values()]
            mark.position = max([mark.position, *(parts[-1].message.position for parts in streams)])
        return []

    async def told_aside(self) -> list[AsideSpan]:
        return []

    async def release_aside(self, spans: Sequence[AsideSpan]) -> None:
        """Receipts look at the table itself."""

    async def store_high_water(self) -> None:
        if self._leadership and (position := self._leadership.high_water.position) > self._published:
            await publish_high_water(self._database, position)
            self._published = position

    async def wait_for_news(self, watch: Watch) -> None:
        try:
            if self._orphans:
                await self._confirm_orphans(await self._listener.connection())
            else:
                await self._listener.wait(watch.patience, watch.is_awaited)
        except (Setback, psycopg.Error):
            # Polling finds the same news, and the next call opens another connection.
            await self.close()
            await anyio.sleep(IDLE_POLL_SECONDS)

    async def detach(self) -> None:
        """The lease is the only claim on this queue."""

    async def close(self) -> None:
        await self._listener.close()

    async def _place(self, position: int) -> list[StreamState]:
        unseen = self._unseen
        where = Int8Multirange(unseen.ids), unseen.bulk_floor(), unseen.awaited_xids
        *rows, (*_, ids, highest_id, own_xid, open_xids, self._waits) = await self._fetch(
            _PLACE, position, PLACE_MESSAGES, *where
        )
        if open_xids is None:
            return []
        if ids is None:
            unseen.unpark(open_xids)
            return await self._place(position)
        by_stream: dict[str, list[Any]] = {}
        for row in sorted(rows, key=itemgetter(3)):
            by_stream.setdefault(row[0], []).append(row)
        streams = [_placed_stream(each) for each in by_stream.values()]
        count = max(stream.last for stream in streams) - position
        self._unseen.note(ids, highest_id, own_xid, open_xids, found_all=count < PLACE_MESSAGES)
        self._unseen.note_streams({stream.name: stream.last for stream in streams})
        parts = [part for stream in streams if stream.fresh for part in stream.fresh.parts]
        self._listener.note_placed(count, sum(part.message.content.options.priority == "high" for part in parts))
        return streams

    async def _confirm_orphans(self, connection: Connection) -> None:
        """This cannot finish while the standby is away, and so does not use the leader's own connection."""
        seen_before_barrier = list(self._orphans)
        await self._installation.fetch(connection, "select {schema}.barrier()")
        connection.check_durable()
        await self._installation.fetch(connection, _CONFIRM_ORPHANS, seen_before_barrier)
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
        async with closing(await connect(connection_options(installation.queue_url))) as other:
            other.silence_seconds = SILENCE_SECONDS
            found = await installation.fetch(other, "select to_regclass('{schema}.installation') is not null")
            if found != [(True,)] or await installation.fetch(other, identity) != await self._fetch(identity):
                raise InvalidSetting("a PostgreSQL queue must be in the database that it writes: use one URL for both")


def _placed_stream(rows: list[Any]) -> StreamState:
    """From the rows of `place_messages` for one stream, which are either its totals or its messages."""
    names, counts, sizes, heads, lasts, widths, times, producers, firsts, bodies, *_ = zip(*rows, strict=True)
    messages = zip(heads, producers, firsts, counts, bodies, times, sizes, repeat(0))
    fresh = None if bodies[0] is None else _chunk(names[0], lasts[-1], messages)
    extent = sum(counts), sum(sizes), heads[0], lasts[-1], max(widths), min(times)
    return StreamState(names[0], *extent, additional=True, fresh=fresh)


def _chunk(stream: str, last: int, rows: Iterable[Sequence[Any]]) -> Chunk:
    """`last` is how far the stream was read, if that found nothing."""
    channel, parts = stream.partition("@")[0], []
    content_of = ContentReader(channel).content_of
    for position, producer, first, count, body, accepted_at, size, done in rows:
        message = Message(producer, first, count, body, content_of(body, count), channel, position, accepted_at, size)
        parts.append(Part(message, done, count))
    return Chunk(parts, parts[-1].message.position if parts else last)
