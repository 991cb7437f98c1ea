"""Keeps the backlog in step with the queue."""

import time
from collections import defaultdict
from collections.abc import Collection

from pgsluice_coordinator.queues import Source, Survey
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_coordinator.schedule.channel import Channel, Stream
from pgsluice_coordinator.schedule.reads import plan_reads, wants_more
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.batch import News


class Intake:
    def __init__(self, scheduler: Scheduler, source: Source) -> None:
        self._scheduler, self._backlog, self._source = scheduler, scheduler.backlog, source
        self.latest: Survey | None = None
        self.surveyed_at = 0.0
        self.strays: set[str] = set()
        """Streams to ask about, though they may not be in the backlog."""
        self.has_replayed = False
        """Since this was last cleared, it has looked again at streams whose batches may have committed unreported."""
        self._fresh: dict[str, tuple[int, Chunk]] = {}
        """The messages that came with the last survey, by stream, and the position after which they begin."""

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
        self.has_replayed |= bool(asked)
        # A queue that has forgotten writes may have been sent some of them again.
        replayed = self.latest is None or survey.losses != self.latest.losses
        has_waiting_caller = self.latest is not None and survey.waits != self.latest.waits
        self.latest, self.surveyed_at = survey, time.monotonic()
        if has_waiting_caller:
            for gathering in self._backlog.gatherings.values():
                gathering.note_waiting_caller(self.surveyed_at)
        grown = [state for state in survey.streams if state.name not in asked]
        self._fresh = {state.name: (self._last_before(state), state.fresh) for state in grown if state.fresh}
        self._backlog.update(survey.streams, asked, self.surveyed_at, replayed)

    async def read(self, needed: Collection[Stream]) -> set[Channel]:
        """Returns the channels that it has read, and that have more to read."""
        reads = plan_reads(self._backlog, needed, self._scheduler.costs, time.monotonic())
        if not reads:
            return set()
        streams = [self._backlog.streams[read.stream] for read in reads]
        chunks = {
            stream: _readable(stream, chunk) for stream, chunk in zip(streams, await self._chunks(reads), strict=True)
        }
        self.has_replayed |= any(stream.replayed for stream in streams)
        chunks |= await self._without_applied({stream: chunk for stream, chunk in chunks.items() if stream.replayed})
        await self._find_earlier_writes({s: c for s, c in chunks.items() if s.channel.name.kind == "call" and c.parts})
        for stream, chunk in chunks.items():
            stream.take_in(chunk)
        return {stream.channel for stream in streams if wants_more(stream, self._scheduler.costs)}

    def _last_before(self, state: StreamState) -> int:
        stream = self._backlog.streams.get(state.name)
        return stream.window.last if stream else state.head - 1

    async def _chunks(self, reads: list[Read]) -> list[Chunk]:
        fresh = {read: self._fresh.pop(read.stream) for read in reads if read.stream in self._fresh}
        chunks = {read: chunk for read, (after, chunk) in fresh.items() if after == read.after}
        if others := [read for read in reads if read not in chunks]:
            chunks |= zip(others, await self._source.read(others), strict=True)
        return [chunks[read] for read in reads]

    async def _without_applied(self, chunks: dict[Stream, Chunk]) -> dict[Stream, Chunk]:
        """A batch may have committed, and not lived to tell the queue."""
        parts, results = await self._source.recall([part for chunk in chunks.values() for part in chunk.parts])
        start, news = 0, defaultdict[str, list[News]](list)
        for each in results:
            news[each[0]].append(each)
        for stream, chunk in chunks.items():
            own, start = parts[start : start + len(chunk.parts)], start + len(chunk.parts)
            chunks[stream] = chunk._replace(parts=own)
            producers = {part.message.producer for part in own if part.start} if results else set()
            stream.results += [each for producer in producers for each in news[producer]]
        return chunks

    async def _find_earlier_writes(self, calls: dict[Stream, Chunk]) -> None:
        """A call follows its producer's writes in the shared streams, which may be too deep to read, or paused."""
        if calls and any(stream.owner is None for stream in self._backlog.streams.values()):
            found = await self._source.channels_before([chunk.parts[-1].message for chunk in calls.values()])
            for stream, channels in zip(calls, found, strict=True):
                stream.earlier_channels = channels


def _readable(stream: Stream, chunk: Chunk) -> Chunk:
    """The chunk up to any message that only a newer service can read. That one holds the rest of its stream."""
    if not any(content.needs_upgrade for content in {part.message.content for part in chunk.parts}):
        return chunk
    index, message = next((at, p.message) for at, p in enumerate(chunk.parts) if p.message.content.needs_upgrade)
    stream.needs_upgrade = message.content.needs_upgrade
    return chunk._replace(parts=chunk.parts[:index], through=message.position - 1)
