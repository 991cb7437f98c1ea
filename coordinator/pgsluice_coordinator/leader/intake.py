"""Keeps the backlog in step with the queue and with the database's catalog."""

import time
from collections.abc import Collection, Iterable

from pgsluice.wire.message import Shape
from pgsluice.wire.names import Name, parse_destination
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.queues import Source, Survey
from pgsluice_coordinator.schedule.backlog import Channel, Chunk, Stream
from pgsluice_coordinator.schedule.reads import plan_reads, wants_more
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.catalog.load import are_current, load_tables
from pgsluice_writer.catalog.model import Reach, Table
from pgsluice_writer.decode.body import NewerFormat, open_bodies
from pgsluice_writer.statement.statement import bind

# Producers choose the names, and the shapes, so both need a bound.
MAX_TABLES, MAX_SHAPES = 20_000, 100_000


class Intake:
    def __init__(self, scheduler: Scheduler, source: Source, database: Database) -> None:
        self._scheduler, self._backlog, self._source = scheduler, scheduler.backlog, source
        self._database, self._name = database, database.installation.name
        self.tables: dict[Name, Table] = {}
        self._checked: set[Channel] = set()
        self.latest: Survey | None = None
        self.surveyed_at = 0.0
        self.strays: set[str] = set()
        """Streams to ask about, though they may not be in the backlog."""

    @property
    def queue_now(self) -> float:
        return self.latest.now + time.monotonic() - self.surveyed_at if self.latest else time.time()

    @property
    def is_complete(self) -> bool:
        """Whether the backlog has all that the last survey could have shown."""
        return self.latest is not None and not (self.latest.more or self.latest.confirming) and not self.to_ask_about

    @property
    def to_ask_about(self) -> set[str]:
        streams = self._backlog.streams
        for name in self.strays & streams.keys():
            streams[name].stale = True
        stale = {name for name, stream in streams.items() if stream.stale and not stream.flying}
        return stale | (self.strays - streams.keys())

    async def survey(self) -> None:
        asked = self.to_ask_about
        survey = await self._source.survey(asked)
        self.strays -= asked
        # A queue that has forgotten writes may have been sent some of them again.
        replayed = self.latest is None or survey.losses != self.latest.losses
        self.latest, self.surveyed_at = survey, time.monotonic()
        self._backlog.update(survey.streams, asked, self.surveyed_at, replayed)

    def forget_tables(self, names: Iterable[Name] | None = None) -> None:
        """All of them by default: what changes one table's foreign keys changes others' reach."""
        for name in list(self.tables) if names is None else names:
            self.tables.pop(name, None)
        if names is None:
            for flight in self._scheduler.flights.values():
                flight.outdated = not flight.is_call
        self.reconsider()

    def reconsider(self) -> None:
        for channel in self._backlog.channels.values():
            self._backlog.set_reach(channel, None)

    async def look_up_tables(self) -> None:
        """Afterwards every channel has its reach, and knows whether it is paused."""
        if len(self.tables) > MAX_TABLES + 2 * len(self._backlog.channels):
            self.forget_tables()
        if all(channel.reach for channel in self._backlog.channels.values()):
            return
        settings = self._scheduler.settings
        paused = [parse_destination(text) for text in settings.paused]
        await self._check_cached(paused)
        channels = [channel for channel in self._backlog.channels.values() if channel.reach is None]
        if unknown := _table_names(channels).union(paused) - self.tables.keys():
            self.tables |= await self._database.run(lambda connection: load_tables(connection, self._name, unknown))
        paused_tables = frozenset().union(*(self.tables[name].reach.tables for name in paused))
        for channel in channels:
            reach = self._reach_of(channel)
            self._backlog.set_reach(channel, reach)
            channel.removes = self._any_removes(channel, channel.shapes)
            by_name = channel.name.kind == "call" and any(
                may_be_one_function(name, channel.name.names[0]) for name in paused
            )
            channel.paused = settings.paused_all or by_name or not reach.tables.isdisjoint(paused_tables)

    async def _check_cached(self, paused: list[Name]) -> None:
        """A batch checks its own tables, but one that is out of date could let another's batch overtake it."""
        channels = self._backlog.channels.values()
        self._checked.intersection_update(channel for channel in channels if channel.reach)
        if len(channels) == 1 and not paused:
            return
        any_new = not self.tables.keys() >= _table_names(channels)
        names = _table_names(channel for channel in channels if any_new or channel not in self._checked)
        cached = [self.tables[name] for name in names.union(paused) if name in self.tables]
        if cached and not await self._database.run(lambda connection: are_current(connection, self._name, cached)):
            self.forget_tables()
        self._checked = set(channels)

    async def read(self, needed: Collection[Stream]) -> set[Channel]:
        """Returns the channels that it has read, and that have more to read."""
        reads = plan_reads(self._backlog, needed, self._scheduler.costs, time.monotonic())
        if not reads:
            return set()
        streams = [self._backlog.streams[read.stream] for read in reads]
        chunks = [_open(*pair) for pair in zip(streams, await self._source.read(reads), strict=True)]
        doubtful = [(stream, chunk) for stream, chunk in zip(streams, chunks, strict=True) if stream.replayed]
        if verdicts := await self._source.recall([entry for _, chunk in doubtful for entry in chunk.entries]):
            for stream, chunk in doubtful:
                producers = {entry.producer for entry in chunk.entries if entry.done}
                stream.verdicts += [verdict for verdict in verdicts if verdict[0] in producers]
        for stream, chunk in zip(streams, chunks, strict=True):
            self._take_in(stream, chunk)
        return {stream.channel for stream in streams if wants_more(stream, self._scheduler.costs)}

    def _take_in(self, stream: Stream, chunk: Chunk) -> None:
        channel, was_empty = stream.channel, not stream.window
        stream.extend(chunk)
        if fresh := {shape for entry in chunk.entries for shape, _ in entry.runs} - channel.shapes:
            channel.shapes |= fresh
            channel.removes = channel.removes or self._any_removes(channel, fresh)
        if len(channel.shapes) > MAX_SHAPES and fresh:
            waiting = (entry for each in channel.streams.values() for entry in each.window)
            channel.shapes = {shape for entry in waiting for shape, _ in entry.runs}
        if was_empty and stream.window:
            channel.work, channel.width = stream.window[0].work, stream.window[0].width
        elif not (stream.window or stream.flying or stream.unread):
            stream.stale = True  # Its entries were taken away by something else.

    def _reach_of(self, channel: Channel) -> Reach:
        reach = Reach()
        for name in _table_names([channel]):
            reach |= self.tables[name].reach
        return reach

    def _any_removes(self, channel: Channel, shapes: Iterable[Shape]) -> bool:
        if not (channel.reach and channel.reach.descendants):
            return False
        return any(bind(shape, self.tables[shape.table]).removes for shape in shapes)


def _table_names(channels: Iterable[Channel]) -> set[Name]:
    return {name for channel in channels if channel.name.kind != "call" for name in channel.name.names}


def _open(stream: Stream, chunk: Chunk) -> Chunk:
    try:
        open_bodies(chunk.entries)
    except NewerFormat as error:
        stream.obstacle = str(error)
        return chunk._replace(entries=chunk.entries[: error.index], through=chunk.entries[error.index].position - 1)
    return chunk


def may_be_one_function(one: Name, other: Name) -> bool:
    return one.name == other.name and (one.schema == other.schema or None in (one.schema, other.schema))
