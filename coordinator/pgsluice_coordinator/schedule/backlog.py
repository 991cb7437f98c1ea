"""What the leader knows of the queue: every channel, every stream's extent, and how they are related."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pgsluice.wire.names import LANES, StreamName
from pgsluice_coordinator.schedule.channel import Channel, Stream
from pgsluice_coordinator.schedule.gathering import Gathering
from pgsluice_coordinator.schedule.window import Chunk, Window
from pgsluice_writer.api.messages import Aside
from pgsluice_writer.api.tables import Destinations, Effects, must_follow


class StreamState(NamedTuple):
    """A stream, as a queue reports it."""

    name: str
    rows: int
    bytes: int
    head: int
    last: int
    """The positions of its first and last messages."""
    width: int
    head_accepted_at: float
    additional: bool = False
    """Its rows and bytes are only what was added since the last report."""
    fresh: Chunk | None = None
    """The very messages that were added, if the queue has them to hand."""
    partial: int = 0
    """How many rows of its first message are applied, and so are not among `rows`."""


class Read(NamedTuple):
    stream: str
    after: int
    last: int
    most_bytes: int
    """The read may exceed this by one message, and by as much as a queue's index of its sizes is coarse."""
    unread_bytes: int


class Backlog:
    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.channels: dict[str, Channel] = {}
        """The channels that have streams."""
        self.emptied: dict[str, Channel] = {}
        """The channels that had some lately, whose standing is remembered."""
        self.by_owner: dict[str, set[Stream]] = {}
        self.gatherings = {lane: Gathering[Channel]() for lane in LANES}
        self.undescribed: set[Channel] = set()
        self.paused_tables: Destinations = {}
        self.aside = Aside()
        self.paused_aside: set[str] = set()
        self.being_swept: set[str] = set()
        """The channels whose writes aside are paused, and those whose are being tried just now."""
        self.last_position = self.weight_in_flight = 0
        self.checked_until = 0
        """Since the write at this position was sent, the tables of all earlier ones that wait have been checked."""
        self._by_table: dict[Hashable, set[Channel]] = defaultdict(set)
        """The channels that may use each table. Those that may use any table are under None."""

    def update(self, states: Iterable[StreamState], asked: Iterable[str], now: float, replayed: bool) -> None:
        """The `asked` streams were stale, and are replaced by what the survey says of them, if anything."""
        forgotten = {name: self.streams[name] for name in asked if name in self.streams}
        for stale in forgotten.values():
            self.remove(stale)
        for state in states:
            stream = self.streams.get(state.name)
            last = stream.window.last if stream else 0
            if stream is None:
                stream = self._add(state, now)
                stream.replayed = replayed or state.name in forgotten
                if before := forgotten.get(state.name):
                    stream.depth, stream.bytes = before.depth, before.bytes
            if state.name in forgotten:
                stream.channel.pace.note_release("age")  # Its writes have done their waiting.
            elif state.last > last:
                arrived = state.rows if state.additional else state.rows - stream.depth
                self.gatherings[stream.channel.lane].add(stream.channel, arrived, now)
                if arrived > 0 and not replayed:
                    stream.channel.arrived.count(arrived, now)
            if not state.additional:
                stream.depth = stream.bytes = 0
            stream.window.last = max(stream.window.last, state.last)
            self.last_position = max(self.last_position, state.last)
            stream.depth, stream.bytes = stream.depth + state.rows, stream.bytes + state.bytes

    def remove(self, stream: Stream) -> None:
        channel = stream.channel
        del self.streams[stream.name], channel.streams[stream.name]
        if stream.owner:
            self.by_owner[stream.owner].discard(stream)
            if not self.by_owner[stream.owner]:
                del self.by_owner[stream.owner]
        if not channel.streams:
            channel.shapes = set()
            self.describe(channel, {})
            self.undescribed.remove(channel)
            self.emptied[channel.name.channel] = self.channels.pop(channel.name.channel)

    def describe(self, channel: Channel, destinations: Destinations, after: int = 0) -> None:
        """Give a channel its tables as they were `after` a position, or with none, have them looked up again."""
        for table in _tables_in(channel.possible):
            self._by_table[table].discard(channel)
            if not self._by_table[table]:
                del self._by_table[table]
        channel.describe(destinations)
        channel.described_after = after
        for table in _tables_in(channel.possible):
            self._by_table[table].add(channel)
        (self.undescribed.discard if destinations else self.undescribed.add)(channel)

    @property
    def horizon(self) -> float:
        """The position of the oldest write of which nothing is known yet. Any later one may have to follow it."""
        if not self.aside.is_described:
            return 0
        return min((channel.oldest_position for channel in self.undescribed), default=math.inf)

    def bystanders(self, taken: set[Channel], last: int, known_until: int) -> Destinations:
        """The tables whose descriptions a batch must check beside its own, since it may pass their writes.

        Say that a write to `a` waits, `a` gains a trigger that writes `b`, and then a write to `b` is sent. That one
        must now follow. So each description must have held since the batch's own `last` write was sent. Up to
        `known_until`, every write has been seen and its table described.
        """
        always = {**self.paused_tables, **self.aside.tables}
        if last <= self.checked_until:
            return always
        outdated = (channel for channel in self.channels.values() if channel.described_after < known_until)
        unchecked = [channel for channel in outdated if channel not in taken]
        return {**always, **{key: table for each in unchecked for key, table in each.destinations.items()}}

    def meets_locks(self, channel: Channel, now: float) -> bool:
        """Its batches then start nothing early, and so go one at a time, and by themselves."""
        return channel.name.channel in self.aside.by_channel or bool(channel.standing.caution(now))

    def needed_by(self, leads: Iterable[Channel]) -> set[Channel]:
        """The leads, and every channel whose older writes they may have to follow, directly or through others."""
        found = set(leads)
        frontier, unvisited = list(found), dict[Hashable, set[Channel]]()
        while frontier:
            effects = frontier.pop().effects
            if effects.unbounded:
                return set(self.channels.values())
            for table in (None, *_tables_in(effects), *effects.needs_keys):
                others = unvisited.get(table, self._by_table.get(table, set())) - found
                fresh = {other for other in others if must_follow(other.possible, effects)}
                unvisited[table] = others - fresh
                found |= fresh
                frontier += fresh
        return found

    def _add(self, state: StreamState, now: float) -> Stream:
        name = StreamName.parse(state.name)
        if (channel := self.channels.get(name.channel)) is None:
            channel = self.emptied.pop(name.channel, None) or Channel(name._replace(owner=None), width=state.width)
            channel.pace.note_first_write(now)
            self.undescribed.add(channel)
            self.channels[name.channel] = channel
        stream = Stream(state.name, channel, name.owner, Window(state.head, state.last), state.head_accepted_at)
        self.streams[state.name] = channel.streams[state.name] = stream
        if name.owner:
            self.by_owner.setdefault(name.owner, set()).add(stream)
        return stream


def _tables_in(effects: Effects) -> frozenset[Hashable]:
    return frozenset([None]) if effects.unbounded else effects.changes | effects.code_reads
