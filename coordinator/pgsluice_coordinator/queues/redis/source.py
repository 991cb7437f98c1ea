"""Reads and trims Redis Streams. What was applied is known from the marks in the database."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property
from operator import attrgetter

import msgspec

from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import Command, Script
from pgsluice.queues.redis.link import default_queue_bytes
from pgsluice.wire.message import RECEIPT_SECONDS, Result
from pgsluice.wire.returned import RETURNED_SECONDS, ReturnedValues
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.losses import Loss, record_loss
from pgsluice_coordinator.queues import AsideSpan, HighWater, Leadership, Overview, Survey, Watch
from pgsluice_coordinator.queues.redis import entries as stored
from pgsluice_coordinator.queues.redis.acknowledgements import acknowledgement, last_commit
from pgsluice_coordinator.queues.redis.client import RedisClient
from pgsluice_coordinator.queues.redis.erasures import Audit, Holding, Pending
from pgsluice_coordinator.queues.redis.history import Commit, erased_writes
from pgsluice_coordinator.queues.redis.tenancy import SET_FIELD, Tenancy
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_coordinator.schedule.gathering import LOOK_SECONDS
from pgsluice_coordinator.schedule.reads import ROUND_BYTES
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.api.records import array_literal, channel_id
from pgsluice_writer.batch import Message, News, Outcome, Part
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

SURVEY, FIND_ERASED, MEND_ERASED = (
    Script(__package__, f"{name}.lua", "streams.lua") for name in ("survey", "find_erased", "mend_erased")
)
ACKNOWLEDGE = Script(__package__, "acknowledge.lua", "streams.lua", "verdicts.lua")
OVERVIEW = Script(__package__, "overview.lua")

# Well within the silence that a connection allows.
BLOCK_MILLISECONDS = 1000
# A leader vouches for itself in Redis only while the database has confirmed its lease this recently.
VOUCH_SECONDS = 2.0
# Batches are acknowledged nearly in the order of their commits, so the last commit is among the last few.
REMEMBERED_COMMITS = 8
# Values for receipts may take this much beside the queue's default room, and so may verdicts. Then the oldest go early.
RECEIPTS_SHARE = 1 / 8
# A crash leaves less than this untold. A restored Redis can ask for an hour's values, and gets only so many at a time.
MAX_RECALLED_BYTES = 64 << 20
ERASED = b"erased"

_MARKS = """select producer, replace(channel::text, '-', ''), last from {schema}.marks
            join unnest(%s::text[], %s::uuid[]) wanted(producer, channel) using (producer, channel)"""
_RESULTS = """select distinct v.producer, v.first, v.last, sqlstate, message
               from unnest(%s::text[], %s::int8[], %s::int8[]) span(producer, low, high)
               join {schema}.verdicts v on v.producer = span.producer and v.last between low and high"""
_RETURNED = f"""
    select producer, number, data from (
        select r.producer, number, data, sum(octet_length(data)) over (order by stored_at desc rows unbounded preceding)
        from unnest(%s::text[], %s::int8[], %s::int8[]) span(producer, low, high)
        join {{schema}}.returned r on r.producer = span.producer and number between low and high) newest_first
    where sum <= {MAX_RECALLED_BYTES}"""
_LAST_COMMITS = f"""select producer, replace(channel::text, '-', ''), last from {{schema}}.marks
                    order by moved_at desc limit {REMEMBERED_COMMITS}"""


class RedisSource:
    def __init__(self, address: RedisAddress, name: str, database: Database | None) -> None:
        """Only `overview` works without the database."""
        self._address, self._given_database = address, database
        self._redis, self._bell = RedisClient(address, name), RedisClient(address, name)
        self._leadership: Leadership | None = None
        self._commits: deque[Commit] = deque(maxlen=REMEMBERED_COMMITS)
        self._position, self._last_ring, self._asleep = 0, b"0", False
        self._ringing: asyncio.Task[object] | None = None
        """It outlasts a wait that ends first, since giving up a blocked read would close its connection."""

    async def overview(self) -> Overview:
        now, flat = await self._redis.run(OVERVIEW)
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        streams = [
            stored.stream_state(key[7:], 0, value) for key, value in fields.items() if key.startswith(b"stream:")
        ]
        info = self._redis.connection.info
        used, limit = int(fields.get(b"bytes", 0)), int(fields.get(b"limit", default_queue_bytes(info)))
        memory = (int(info.get(name, 0)) or None for name in ("used_memory", "maxmemory", "total_system_memory"))
        return Overview(streams, now / stored.POSITIONS_A_SECOND, used, limit, *memory)

    async def oldest(self, streams: Sequence[str], count: int) -> list[Part]:
        keys = [self._redis.key("stream", stream) for stream in streams]
        replies = await self._redis.execute([("XRANGE", key, "-", "+", "COUNT", count) for key in keys]) if keys else []
        pairs = zip(streams, replies, strict=True)
        parts = [part for stream, reply in pairs for part in stored.parts_of(stream.partition("@")[0], reply)]
        return sorted(parts, key=attrgetter("message.position"))

    async def unrecorded_losses(self) -> list[Loss]:
        return await self._tenancy.unrecorded_losses()

    async def attach(self, leadership: Leadership | None = None, adopt: bool = False) -> None:
        await self._tenancy.attach(leadership, adopt)
        self._leadership = leadership
        for danger in await self._redis.dangers() if leadership else ():
            if danger.kind not in self._address.unchecked:
                log.warning("producers will refuse the queue, because %s", danger)

    async def set_limit(self, queue_bytes: int | None) -> None:
        await self._redis.run(SET_FIELD, "limit", queue_bytes or "")

    async def survey(self, also: Collection[str] = ()) -> Survey:
        tenancy, leadership = self._tenancy, self._leadership
        vouch = leadership is not None and time.monotonic() - leadership.renewed_at < VOUCH_SECONDS
        names = [name.encode("latin-1") for name in also]
        reply = await self._redis.run(SURVEY, tenancy.identity, tenancy.leader, int(vouch), self._position, *names)
        if reply is None:
            raise Setback(Cause.OVERTAKEN, "the queue was emptied, restored or adopted")
        await self._check_erased(reply)
        position, witnessed, now, losses, reported, waits, self._last_ring, *flat = reply
        self._asleep, self._position = position == self._position, position
        if leadership:
            await self._raise_high_water(leadership.high_water, witnessed, position)
            if losses != reported:
                await tenancy.record_forgotten_writes(losses)
        streams = list(map(stored.stream_state, flat[::3], flat[1::3], flat[2::3]))
        return Survey(streams, now / stored.POSITIONS_A_SECOND, losses=losses, waits=waits)

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        self._position = 0
        return (await self.survey()).streams

    async def read(self, reads: Sequence[Read]) -> list[Chunk]:
        ends = {read: read.last for read in reads}
        if long := [read for read in reads if read.unread_bytes > read.most_bytes]:
            fences = await self._redis.execute([self._fences_command(read) for read in long])
            ends |= {r: stored.end_of_read(f, r.most_bytes, r.last) for r, f in zip(long, fences, strict=True)}
        replies = await self._redis.execute(
            [("XRANGE", self._redis.key("stream", read.stream), read.after + 1, ends[read]) for read in reads]
        )
        chunks = []
        for read, entries in zip(reads, replies, strict=True):
            if not entries or stored.position_of(entries[-1]) < ends[read]:
                # The read may end inside a bundle, whose id lies beyond it.
                key = self._redis.key("stream", read.stream)
                entries += (await self._redis.execute([("XRANGE", key, ends[read] + 1, "+", "COUNT", 1)]))[0]
            parts = stored.parts_of(read.stream.partition("@")[0], entries, read.after, ends[read])
            chunks.append(Chunk(parts, ends[read], may_repeat=True))
        return chunks

    async def recall(self, parts: list[Part]) -> tuple[list[Part], list[News]]:
        newest_first = sorted((part.message for part in parts), key=attrgetter("first"), reverse=True)
        firsts = {(message.producer, message.channel): message.first for message in newest_first}
        oldest = {(producer, channel_id(channel)): first for (producer, channel), first in firsts.items()}
        # psycopg takes several times longer to write such arrays, and there can be thousands of producers.
        arrays = [array_literal(column, {str}).decode() for column in zip(*oldest, strict=True)]
        found = await self._database.fetch(_MARKS, *arrays) if parts else []
        marks = {(producer, channel): last for producer, channel, last in found if last >= oldest[producer, channel]}
        if not marks:
            return parts, []
        remaining = []
        for part in parts:
            message = part.message
            applied = marks.get((message.producer, channel_id(message.channel)), 0) - message.first + 1
            remaining.append(Part(message, min(max(applied, 0), message.rows), message.rows))
        spans = [(producer, oldest[producer, channel], last) for (producer, channel), last in marks.items()]
        news = await self._verdicts_in(spans)
        if any(part.message.content.returns for part in parts):
            untold = await self._untold(marks, {channel_id(channel): channel for _, channel in firsts})
            news += await self._returned_in(untold)
        return remaining, news

    async def channels_before(self, calls: Sequence[Message]) -> list[frozenset[str]]:
        records = await self._redis.execute([("HGETALL", self._redis.key("producer", call.producer)) for call in calls])
        return list(map(stored.channels_before, calls, records))

    async def acknowledge(self, outcomes: Sequence[Outcome], aside: Sequence[Message] = ()) -> list[str]:
        self._commits.extend(filter(None, (last_commit(each.batch) for each in outcomes)))
        from_aside = (part for each in outcomes if each.batch.is_from_aside for part in each.batch.parts)
        added, removed = list(map(AsideSpan.of, aside)), [AsideSpan.of(part.message) for part in from_aside]
        news = [each for outcome in outcomes for each in outcome.results]
        return await self._acknowledge(acknowledgement([each.batch for each in outcomes], news, added, removed))

    async def told_aside(self) -> list[AsideSpan]:
        [places] = await self._redis.execute([("ZRANGE", self._redis.key("aside"), 0, -1)])
        names = [place.decode("latin-1") for place in places]
        asked: list[Command] = [("ZRANGE", self._redis.key("aside", name), 0, -1, "WITHSCORES") for name in names]
        replies = await self._redis.execute(asked) if asked else []
        return [span for name, reply in zip(names, replies, strict=True) for span in stored.aside_spans(name, reply)]

    async def release_aside(self, spans: Sequence[AsideSpan]) -> None:
        if spans:
            await self._database.fetch("select {schema}.barrier()")  # Their commits may be visible, and not durable.
            self._database.connection.check_durable()
            numbers = [(each.producer, each.first, each.last) for each in spans]
            news = [*await self._verdicts_in(numbers), *await self._returned_in(numbers)]
            await self._acknowledge(acknowledgement([], news, [], spans))

    async def _acknowledge(self, packed: bytes) -> list[str]:
        if not self._commits:
            # These writes are dropped on the word of earlier commits, which the database must then never lose.
            self._commits.extend(await self._database.fetch(_LAST_COMMITS))
        arguments = packed, RECEIPT_SECONDS, msgspec.msgpack.encode(list(self._commits))
        bounds = RETURNED_SECONDS, int(default_queue_bytes(self._redis.connection.info) * RECEIPTS_SHARE)
        if (strays := await self._redis.run(ACKNOWLEDGE, *arguments, *bounds, repeatable=False)) is None:
            raise Setback(Cause.OVERTAKEN, "something else has changed the queue")
        await self._check_erased(strays)
        return [name.decode("latin-1") for name in strays]

    async def store_high_water(self) -> None:
        if self._leadership:
            await self._tenancy.store(self._leadership.high_water)

    async def wait_for_news(self, watch: Watch) -> None:
        if not self._asleep and watch.patience <= 0:
            return
        if self._ringing is None:
            read = "XREAD", "BLOCK", BLOCK_MILLISECONDS, "STREAMS", self._bell.key("bell"), self._last_ring
            self._ringing = asyncio.create_task(self._bell.execute([read]))
        await asyncio.wait([self._ringing], timeout=None if self._asleep else min(watch.patience, LOOK_SECONDS))
        if self._ringing.done():
            ringing, self._ringing = self._ringing, None
            ringing.result()

    async def needs_marks_of(self, producers: Sequence[str]) -> list[bool]:
        """Redis forgets a producer a day after its last entry is gone, unless its mark is among the last commits."""
        witnesses = {producer for producer, _, _ in (await self._tenancy.read_record()).commits}
        known = await self._redis.execute([("EXISTS", self._redis.key("producer", name)) for name in producers])
        return [bool(exists) or name in witnesses for name, exists in zip(producers, known, strict=True)]

    async def detach(self) -> None:
        await self._tenancy.detach()

    async def close(self) -> None:
        if self._ringing:
            self._ringing.cancel()
            await asyncio.gather(self._ringing, return_exceptions=True)
        self._redis.close()
        self._bell.close()

    @property
    def _database(self) -> Database:
        assert self._given_database is not None
        return self._given_database

    @cached_property
    def _tenancy(self) -> Tenancy:
        return Tenancy(self._redis, self._database)

    async def _verdicts_in(self, spans: Sequence[tuple[str, int, int]]) -> list[News]:
        rows = await self._database.fetch(_RESULTS, *map(list, zip(*spans, strict=True)))
        return [(producer, Result(*result)) for producer, *result in rows]

    async def _returned_in(self, spans: Sequence[tuple[str, int, int]]) -> list[News]:
        rows = await self._database.fetch(_RETURNED, *map(list, zip(*spans, strict=True)))
        return [(producer, ReturnedValues(number, data)) for producer, number, data in rows]

    async def _untold(self, marks: dict[tuple[str, str], int], channels: dict[str, str]) -> list[tuple[str, int, int]]:
        """The numbers up to each mark that are not acknowledged. A long message stays whole until its last write is."""
        asked = [("HGET", self._redis.key("producer", producer), f"done:{channels[key]}") for producer, key in marks]
        told = await self._redis.execute(asked)
        return [(key[0], int(done or 0) + 1, last) for (key, last), done in zip(marks.items(), told, strict=True)]

    async def _raise_high_water(self, mark: HighWater, witnessed: int, position: int) -> None:
        if not self._address.waits_for_every_replica:
            mark.witnessed, mark.position = witnessed, position
        elif (witnessed != mark.witnessed or self._asleep) and await self._redis.has_replicated():
            # What a replaced primary takes is never accepted, so losing it is no loss. Asking also finds its successor.
            mark.witnessed = mark.position = witnessed

    async def _check_erased(self, reply: object) -> None:
        """Raises Setback if a script has found entries missing. A leader first puts that right."""
        if reply != ERASED:
            return
        if self._leadership is None:
            raise Setback(Cause.QUEUE, "entries were erased from the queue, which `pgsluice serve` must record first")
        now, found, pending = await self._redis.run(FIND_ERASED)
        holdings = list(map(Holding.of, found))
        audit = Audit(holdings, list(map(Pending.of, pending)))
        for each in holdings:
            through = max(0, each.head - 1)
            while through < each.last:
                [chunk] = await self.read([Read(each.name, through, each.last, ROUND_BYTES, each.bytes)])
                audit.note(each.name, (part.message for part in chunk.parts))
                through = chunk.through
        if lost_rows := audit.lost_rows():
            await record_loss(self._database, erased_writes(now, lost_rows))
        await self._redis.run(MEND_ERASED, self._tenancy.leader, RECEIPT_SECONDS, audit.repairs(), repeatable=False)
        raise Setback(Cause.OVERTAKEN, "something else has removed entries from the queue")

    def _fences_command(self, read: Read) -> Command:
        count = read.most_bytes // stored.FENCE_BYTES + 1
        key = self._redis.key("fences", read.stream)
        return "ZRANGE", key, read.after + 1, "+inf", "BYSCORE", "LIMIT", 0, count, "WITHSCORES"
