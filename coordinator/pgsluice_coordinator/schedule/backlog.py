"""What the coordinator knows of the queue: every stream's extent, and a bounded window of its oldest entries."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pgsluice.wire.message import Priority, Shape, Verdict
from pgsluice.wire.names import StreamName
from pgsluice_coordinator.schedule.pace import Pace
from pgsluice_writer.batch import Entry
from pgsluice_writer.catalog.model import Reach
from pgsluice_writer.errors import Cause


class StreamState(NamedTuple):
    """As a queue reports it."""

    name: str
    rows: int
    bytes: int
    head: int
    last: int
    """The positions of its first and last entries."""
    width: int
    head_accepted_at: float
    additional: bool = False
    """Its rows and bytes are only what was added since the last report."""


class Read(NamedTuple):
    stream: str
    after: int
    last: int
    most_bytes: int
    """May be exceeded by one entry."""
    unread_bytes: int


class Chunk(NamedTuple):
    entries: list[Entry]
    through: int
    """The stream holds nothing else up to this position."""
    may_repeat: bool = False
    """A producer's numbers rise within the stream, so one that does not is a second copy."""


@dataclass(eq=False)
class Channel:
    """A lane and a destination, with the streams that producers have in it."""

    name: StreamName
    pace: Pace = field(default_factory=Pace)
    streams: dict[str, "Stream"] = field(default_factory=dict)
    reach: Reach | None = None
    """None until its tables have been looked up."""
    shapes: set[Shape] = field(default_factory=set)
    """Those read since it was last empty."""
    removes: bool = False
    """Whether any of `shapes` can take away a key that other tables refer to."""
    paused: bool = False
    work: str = ""
    width: int = 1
    """Of the entry that was last seen at its head."""

    @property
    def depth(self) -> int:
        return sum(stream.depth for stream in self.streams.values())

    @property
    def needs_operator(self) -> bool:
        """Waiting will not get it moving."""
        setback = self.pace.setback
        unreadable = all(stream.obstacle and not stream.window for stream in self.streams.values())
        return self.paused or unreadable or (setback is not None and setback.cause == Cause.HELD)

    def follows(self, older: "Channel") -> bool:
        return self.reach is None or older.reach is None or self.reach.follows(older.reach, self.removes)


@dataclass(eq=False, slots=True)
class Stream:
    name: str
    channel: Channel
    owner: str | None
    cursor: int
    """It has been read up to this position."""
    last: int
    oldest_accepted_at: float
    depth: int = 0
    bytes: int = 0
    """Both count all that is not yet acknowledged."""
    window: deque[Entry] = field(default_factory=deque)
    """Read, and not wholly in a batch."""
    window_rows: int = 0
    window_bytes: int = 0
    flying: deque[int] = field(default_factory=deque)
    """For each uncommitted batch that has taken from it, the first position taken."""
    flying_rows: int = 0
    stale: bool = False
    """What is known of it cannot be trusted. Once no batch holds any of it, it is read again from its head."""
    replayed: bool = False
    """It may hold entries that were already applied."""
    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)
    """For those entries, and not yet published."""
    seen: dict[str, int] = field(default_factory=dict)
    """The last sequence number read, by producer."""
    obstacle: str | None = None
    """Why it cannot be read any further."""
    high_until: int = 0
    normal_until: int = 0
    """The positions of its last entries of these priorities."""
    served_at: float = 0.0
    read_at: float = 0.0

    @property
    def unread(self) -> bool:
        return self.cursor < self.last

    @property
    def floor(self) -> float:
        """Nothing of it that is still to be taken lies before this position."""
        if self.stale:
            return 0
        return self.window[0].position if self.window else self.cursor + 1 if self.unread else math.inf

    @property
    def oldest_unfinished(self) -> float:
        return min(self.floor, self.flying[0]) if self.flying else self.floor

    @property
    def waiting_rows(self) -> int:
        return max(self.depth - self.flying_rows, self.window_rows, bool(self.window) or self.unread)

    @property
    def priority(self) -> Priority:
        floor = self.floor
        return "high" if floor <= self.high_until else "normal" if floor <= self.normal_until or self.unread else "low"

    def extend(self, chunk: Chunk) -> None:
        (entries, through, may_repeat), seen, rows, size = chunk, self.seen, 0, 0
        for entry in entries:
            if may_repeat and entry.first <= seen.get(entry.producer, 0):
                entry.done = entry.rows
            else:
                seen[entry.producer] = entry.first + entry.rows - 1
            if entry.priority == "normal":
                self.normal_until = entry.position
            elif entry.priority == "high":
                self.high_until = entry.position
            rows += entry.rows - entry.done
            size += entry.size
        self.window += entries
        self.window_rows, self.window_bytes, self.cursor = (self.window_rows + rows, self.window_bytes + size, through)
        if not self.unread and self.obstacle is None:
            self.replayed = False

    def shed(self) -> None:
        """Give up the window, to read it again later. An entry that a batch ends in must stay."""
        while self.window and not self.window[-1].done:
            entry = self.window.pop()
            self.window_rows, self.window_bytes = (self.window_rows - entry.rows, self.window_bytes - entry.size)
            self.cursor, self.seen[entry.producer], self.replayed = entry.position - 1, entry.first - 1, True


class Backlog:
    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.channels: dict[str, Channel] = {}
        """Those with streams."""
        self.resting: dict[str, Channel] = {}
        """Those that had some lately, whose pace is remembered."""
        self.by_owner: dict[str, set[Stream]] = {}
        self._by_table: dict[Hashable, set[Channel]] = defaultdict(set)

    def update(self, states: Iterable[StreamState], asked: Iterable[str], now: float, replayed: bool) -> None:
        """`asked` were stale, and are replaced by what the survey says of them, if anything."""
        forgotten = {name: self.streams[name] for name in asked if name in self.streams}
        for stale in forgotten.values():
            self.remove(stale)
        for state in states:
            if (stream := self.streams.get(state.name)) is None:
                stream = self._add(state, now)
                stream.replayed = replayed or state.name in forgotten
                if before := forgotten.get(state.name):
                    stream.served_at, stream.depth, stream.bytes = before.served_at, before.depth, before.bytes
            stream.last = max(stream.last, state.last)
            stream.depth = state.rows + stream.depth * state.additional
            stream.bytes = state.bytes + stream.bytes * state.additional

    def remove(self, stream: Stream) -> None:
        channel = stream.channel
        del self.streams[stream.name], channel.streams[stream.name]
        if stream.owner:
            self.by_owner[stream.owner].discard(stream)
            if not self.by_owner[stream.owner]:
                del self.by_owner[stream.owner]
        if not channel.streams:
            self.set_reach(channel, None)
            channel.shapes, channel.removes = set(), False
            self.resting[channel.name.channel] = self.channels.pop(channel.name.channel)

    def set_reach(self, channel: Channel, reach: Reach | None) -> None:
        for table in _indexed_by(channel.reach):
            self._by_table[table].discard(channel)
            if not self._by_table[table]:
                del self._by_table[table]
        channel.reach = reach
        for table in _indexed_by(reach):
            self._by_table[table].add(channel)

    def needed_by(self, lead: Channel) -> set[Channel]:
        """The lead, and every channel whose older writes it may have to follow, directly or not."""
        found, frontier = {lead}, [lead]
        unvisited: dict[Hashable, set[Channel]] = {}
        while frontier:
            channel = frontier.pop()
            for table in _looked_up_by(channel):
                others = unvisited.get(table, self._by_table.get(table, set())) - found
                fresh = set(filter(channel.follows, others))
                unvisited[table] = others - fresh
                found |= fresh
                frontier += fresh
        return found

    def _add(self, state: StreamState, now: float) -> Stream:
        name = StreamName.parse(state.name)
        if (channel := self.channels.get(name.channel)) is None:
            channel = self.resting.pop(name.channel, None) or Channel(name._replace(owner=None), width=state.width)
            channel.pace.waiting_since = now
            self.channels[name.channel] = channel
        stream = Stream(state.name, channel, name.owner, state.head - 1, state.last, state.head_accepted_at)
        stream.served_at = now
        self.streams[state.name] = channel.streams[state.name] = stream
        if name.owner:
            self.by_owner.setdefault(name.owner, set()).add(stream)
        return stream


def _indexed_by(reach: Reach | None) -> frozenset[Hashable]:
    return reach.tables | reach.touches | reach.descendants if reach else frozenset()


def _looked_up_by(channel: Channel) -> frozenset[Hashable]:
    if (reach := channel.reach) is None:
        return frozenset()
    return reach.tables.union(reach.ancestors, reach.touches, reach.descendants if channel.removes else ())
