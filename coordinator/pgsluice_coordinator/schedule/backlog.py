"""What the leader knows of the queue: every channel, every stream's extent, and how they are related."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pgsluice.wire.message import Priority
from pgsluice.wire.names import LANES, Kind, Name, StreamName
from pgsluice.wire.shape import Shape
from pgsluice_coordinator.schedule.gathering import Gathering
from pgsluice_coordinator.schedule.pace import Pace
from pgsluice_coordinator.schedule.sizing import ANY_WORK, PLAIN_INSERT, PLAIN_SEARCH, Guess
from pgsluice_coordinator.schedule.weight import weight_of
from pgsluice_coordinator.schedule.window import Chunk, Window
from pgsluice_writer.batch import News
from pgsluice_writer.catalog.closure import Packing
from pgsluice_writer.catalog.model import MANY_PARTITIONS, Destinations
from pgsluice_writer.errors import Cause
from pgsluice_writer.order.effects import Effects, must_follow, possible_effects, union
from pgsluice_writer.statement.binding import statement_for
from pgsluice_writer.statement.held import why_held
from pgsluice_writer.statement.statement import Statement

# Producers choose the shapes, so their number needs a bound.
MAX_SHAPES = 100_000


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
    ages: tuple[float, float] = (0.0, 0.0)
    """The seconds since its first new message came, and since the last of any stream did, if the queue can tell."""


class Read(NamedTuple):
    stream: str
    after: int
    last: int
    most_bytes: int
    """The read may exceed this by one message, and by as much as a queue's index of its sizes is coarse."""
    unread_bytes: int


@dataclass(eq=False)
class Channel:
    """A lane and a destination, with the streams that producers have in it."""

    name: StreamName
    pace: Pace = field(default_factory=Pace)
    streams: dict[str, "Stream"] = field(default_factory=dict)
    destinations: Destinations = field(default_factory=dict)
    """It is empty until they have been looked up. Until then nothing is cut."""
    described_after: int = 0
    """All writes up to this position were sent before its destinations were looked up."""
    possible: Effects = field(default_factory=Effects)
    """The most that any of its messages could do."""
    effects: Effects = field(default_factory=Effects)
    """The union of the effects of `shapes`."""
    shapes: set[Shape] = field(default_factory=set)
    """The shapes that have been read since it was last empty."""
    first_guess: Guess = ANY_WORK
    may_share: bool = False
    """These two hold for all of `shapes`. The second says that they can be in one transaction with other tables'."""
    has_held_shape: bool = False
    """One of `shapes` uses a table, a column or a grant that has gone."""
    aliases_needed: frozenset[tuple[Name, str]] = frozenset()
    paused: bool = False
    waits_on: "Channel | None" = None
    """While its pace says that it waits for another channel, this is the one."""
    was_hurried: bool = False
    """Its last batch took one producer's bulk writes out of turn."""
    priorities: set[Priority] = field(default_factory=set)
    """Those that were read since it was last empty. They usually spare finding its priority a look at its streams."""
    work: str = ""
    width: int = 1
    """These two describe the message that was last seen at its head."""

    def __post_init__(self) -> None:
        self.lane = self.name.lane  # Each turn of the loop asks every channel for it, several times.
        self._traits: set[tuple[Guess, bool]] = set()

    @property
    def depth(self) -> int:
        return sum(stream.depth for stream in self.streams.values())

    @property
    def oldest_position(self) -> float:
        return min(stream.oldest_position for stream in self.streams.values())

    @property
    def last_position(self) -> int:
        return max(stream.window.last for stream in self.streams.values())

    @property
    def has_read_writes(self) -> bool:
        return any(stream.window for stream in self.streams.values())

    @property
    def priority(self) -> Priority:
        """The highest among its waiting writes."""
        streams = self.streams.values()
        if "high" in self.priorities and any(stream.window.priority == "high" for stream in streams):
            return "high"
        is_low = "low" in self.priorities and not any(stream.window.priority == "normal" for stream in streams)
        return "low" if is_low else "normal"

    @property
    def needs_operator(self) -> bool:
        """Waiting will not get it moving."""
        setback = self.pace.setback
        is_too_new = all(stream.needs_upgrade and not stream.window for stream in self.streams.values())
        return self.paused or is_too_new or (setback is not None and setback.cause == Cause.HELD)

    @property
    def is_behind_pause(self) -> bool:
        """It waits for a paused channel, directly or through others."""
        channel, seen = self, {self}
        while channel.pace.waits_for and channel.waits_on and channel.waits_on not in seen:
            seen.add(channel := channel.waits_on)
        return channel is not self and channel.paused

    def note_shapes(self, shapes: set[Shape]) -> None:
        if fresh := shapes - self.shapes:
            if len(self.shapes) > MAX_SHAPES:
                windows = (stream.window for stream in self.streams.values())
                self.shapes = {
                    shape for each in windows for part in each.parts for shape in part.message.content.shapes
                }
            self.shapes |= fresh
            self._widen(fresh)

    def describe(self, destinations: Destinations) -> None:
        self.destinations, self.possible = destinations, union(map(possible_effects, destinations.values()))
        # Even a message that cannot be read keeps its place among the writes to its table.
        self.effects, self._traits = Effects(tables=self.possible.tables), set()
        self.aliases_needed, self.has_held_shape = frozenset(), False
        self._widen(self.shapes)
        is_mended = destinations and self.shapes and not self.has_held_shape
        if is_mended and self.pace.setback and self.pace.setback.is_from_description:
            self.pace.end_hold()

    def _widen(self, shapes: set[Shape]) -> None:
        fresh = {statement_for(shape, self.destinations) for shape in shapes} if self.destinations else set()
        self.effects = union({self.effects, *(statement.effects for statement in fresh)})
        self.aliases_needed = self.aliases_needed.union(*(statement.aliases_needed for statement in fresh))
        self.has_held_shape |= any(map(why_held, fresh))
        self._traits |= {(_first_guess(statement), _may_share(statement)) for statement in fresh}
        self.first_guess = min((guess for guess, _ in self._traits), default=ANY_WORK)
        self.may_share = bool(self._traits) and all(may_share for _, may_share in self._traits)


@dataclass(eq=False, slots=True)
class Stream:
    name: str
    channel: Channel
    owner: str | None
    """The one producer that writes to it. It is None for the row stream that all producers share."""
    window: Window
    oldest_accepted_at: float
    depth: int = 0
    bytes: int = 0
    """These two count all that is not yet acknowledged."""
    flying: list[tuple[int, Kind]] = field(default_factory=list)
    """For each uncommitted batch that has taken from it, the first position taken and the kind of that batch."""
    flying_rows: int = 0
    stale: bool = False
    """What is known of it cannot be trusted. Once no batch holds any of it, it is read again from its head."""
    given_back: int = 0
    """If a setback made it stale, the first position that a batch gave back."""
    replayed: bool = False
    """It may hold messages that were already applied."""
    results: list[News] = field(default_factory=list)
    """The results of those messages, until the queue has been told them."""
    needs_upgrade: str | None = None
    """Set if its next message is from a newer producer, so that it cannot be read any further."""
    earlier_channels: frozenset[str] = frozenset()
    """For a stream of calls, the channels in whose shared streams its producer may have earlier writes."""
    read_at: float = 0.0
    tried_in_vain_at: float = -math.inf
    shed_weight: int = 0
    """The weight of its next message, if that was read and then given up for want of room."""

    @property
    def front(self) -> float:
        """Nothing that is still to be taken lies before this position."""
        return self.given_back if self.stale else self.window.front

    @property
    def oldest_position(self) -> float:
        """That of its first message which has not been committed."""
        return min(self.front, *(position for position, _ in self.flying)) if self.flying else self.front

    @property
    def effects(self) -> Effects:
        """What its messages may do, those that have not been read included."""
        return self.channel.possible if self.stale or self.window.has_unread else self.channel.effects

    @property
    def next_weight(self) -> int:
        return weight_of(self.window.head) if self.window else self.shed_weight

    @property
    def waiting_rows(self) -> int:
        has_any = bool(self.window) or self.window.has_unread
        return max(self.depth - self.flying_rows, self.window.rows, 1 if has_any else 0)

    def give_back(self, position: int) -> None:
        self.given_back = min(self.given_back, position) if self.stale else position
        self.stale = True

    def take_in(self, chunk: Chunk) -> None:
        channel, was_empty = self.channel, not self.window
        self.window.extend(chunk)
        self.shed_weight = 0
        contents = {part.message.content for part in chunk.parts}
        channel.priorities.update(content.options.priority for content in contents)
        channel.note_shapes({shape for content in contents for shape in content.shapes})
        if not self.window.has_unread:
            self.replayed = False
        if was_empty and self.window:
            channel.work, channel.width = self.window.head.content.work, self.window.head.content.width
        elif not (self.window or self.flying or self.window.has_unread):
            self.stale = True  # Its messages were taken away by something else.


class Backlog:
    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.channels: dict[str, Channel] = {}
        """The channels that have streams."""
        self.resting: dict[str, Channel] = {}
        """The channels that had some lately, whose pace is remembered."""
        self.by_owner: dict[str, set[Stream]] = {}
        self.gatherings = {lane: Gathering[Channel]() for lane in LANES}
        self.undescribed: set[Channel] = set()
        self.paused_tables: Destinations = {}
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
                stream.channel.pace.released = "age"  # Its writes have done their waiting.
            elif state.last > last:
                arrived = state.rows if state.additional else state.rows - stream.depth
                first_at, last_at = now - state.ages[0], now - state.ages[1]
                self.gatherings[stream.channel.lane].add(stream.channel, arrived, first_at, last_at)
                stream.channel.pace.count_arrivals(0 if replayed else max(0, arrived), now)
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
            channel.shapes, channel.priorities = set(), set()
            self.describe(channel, {})
            self.undescribed.remove(channel)
            self.resting[channel.name.channel] = self.channels.pop(channel.name.channel)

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
        return min((channel.oldest_position for channel in self.undescribed), default=math.inf)

    def bystanders(self, taken: set[Channel], last: int, known_until: int) -> Destinations:
        """The tables whose descriptions a batch must check beside its own, since it may pass their writes.

        Say that a write to `a` waits, `a` gains a trigger that writes `b`, and then a write to `b` is sent. That one
        must now follow. So each description must have held since the batch's own `last` write was sent. Up to
        `known_until`, every write has been seen and its table described.
        """
        if last <= self.checked_until:
            return dict(self.paused_tables)
        outdated = (channel for channel in self.channels.values() if channel.described_after < known_until)
        unchecked = [channel for channel in outdated if channel not in taken]
        return {**self.paused_tables, **{key: table for each in unchecked for key, table in each.destinations.items()}}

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
            channel = self.resting.pop(name.channel, None) or Channel(name._replace(owner=None), width=state.width)
            channel.pace.waiting_since, channel.pace.released = now, None
            self.undescribed.add(channel)
            self.channels[name.channel] = channel
        stream = Stream(state.name, channel, name.owner, Window(state.head, state.last), state.head_accepted_at)
        self.streams[state.name] = channel.streams[state.name] = stream
        if name.owner:
            self.by_owner.setdefault(name.owner, set()).add(stream)
        return stream


def _tables_in(effects: Effects) -> frozenset[Hashable]:
    return frozenset([None]) if effects.unbounded else effects.changes | effects.code_reads


def _first_guess(statement: Statement) -> Guess:
    if not statement.is_plain or statement.table.partitions > MANY_PARTITIONS:
        return ANY_WORK
    return PLAIN_INSERT if statement.verb == "insert" else PLAIN_SEARCH


def _may_share(statement: Statement) -> bool:
    is_alone = why_held(statement) or statement.failure or statement.packing[0] == Packing.TRANSACTION_EACH
    return not is_alone and statement.table.partitions <= MANY_PARTITIONS
