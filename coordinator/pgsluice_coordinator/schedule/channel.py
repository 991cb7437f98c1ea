"""What the leader knows of one channel, and of each of its streams."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice.wire.message import Priority
from pgsluice.wire.names import Kind, Name, StreamName
from pgsluice.wire.shape import Shape
from pgsluice_coordinator.schedule.meter import Meter
from pgsluice_coordinator.schedule.pace import Pace
from pgsluice_coordinator.schedule.sizing import ANY_WORK, MAX_REMEMBERED, PLAIN_WORK, Guess
from pgsluice_coordinator.schedule.standing import Standing
from pgsluice_coordinator.schedule.weight import weight_of
from pgsluice_coordinator.schedule.window import Chunk, Window
from pgsluice_writer.api.tables import (
    MANY_PARTITIONS,
    Destinations,
    Effects,
    Packing,
    Reason,
    Statement,
    channel_effects,
    statement_for,
    union,
    why_held,
)
from pgsluice_writer.batch import News
from pgsluice_writer.errors import Cause


class Obstacle(NamedTuple):
    """Another channel's older writes, which cannot go now, and which this one's must follow."""

    channel: "Channel"
    reason: Reason

    def __str__(self) -> str:
        return f"waiting for older writes to {self.channel.name.destination}, because {self.reason}"


@dataclass(eq=False)
class Channel:
    """A lane and a destination, with the streams that producers have in it."""

    name: StreamName
    pace: Pace = field(default_factory=Pace)
    standing: Standing = field(default_factory=Standing)
    arrived: Meter = field(default_factory=Meter)
    settled: Meter = field(default_factory=Meter)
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
    obstacle: Obstacle | None = None
    blocked_until: float = -math.inf
    """Until then its obstacle is taken to be there still, without another look."""
    was_hurried: bool = False
    """Its last batch took one producer's bulk writes out of turn."""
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
    def has_more(self) -> bool:
        """Whether it has writes that no batch has taken."""
        return any(stream.window or stream.window.has_unread for stream in self.streams.values())

    @property
    def priority(self) -> Priority:
        """The highest among its waiting writes."""
        found = {stream.window.priority for stream in self.streams.values()}
        return "high" if "high" in found else "normal" if "normal" in found else "low"

    @property
    def needs_operator(self) -> bool:
        """Waiting will not get it moving."""
        setback = self.standing.setback
        is_too_new = all(stream.needs_upgrade and not stream.window for stream in self.streams.values())
        return self.paused or is_too_new or (setback is not None and setback.cause == Cause.HELD)

    @property
    def is_behind_pause(self) -> bool:
        """It waits for a paused channel, directly or through others."""
        channel, seen = self, {self}
        while channel.obstacle and channel.obstacle.channel not in seen:
            seen.add(channel := channel.obstacle.channel)
        return channel is not self and channel.paused

    def note_shapes(self, shapes: set[Shape]) -> None:
        if fresh := set(map(_without_text, shapes)) - self.shapes:
            if len(self.shapes) > MAX_REMEMBERED:
                windows = (stream.window for stream in self.streams.values())
                self.shapes = {
                    _without_text(shape)
                    for each in windows
                    for part in each.parts
                    for shape in part.message.content.shapes
                }
            self.shapes |= fresh
            self._widen(fresh)

    def describe(self, destinations: Destinations) -> None:
        self.destinations = destinations
        self.possible = channel_effects(self.name, destinations) if destinations else Effects()
        # Even a message that cannot be read keeps its place among the writes to its table.
        self.effects, self._traits = Effects(tables=self.possible.tables), set()
        self.aliases_needed, self.has_held_shape = frozenset(), False
        self._widen(self.shapes)
        is_mended = destinations and self.shapes and not self.has_held_shape
        if is_mended and self.standing.setback and self.standing.setback.is_from_description:
            self.standing.note_mended()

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

    def give_back(self, position: int) -> None:
        self.given_back = min(self.given_back, position) if self.stale else position
        self.stale = True

    def take_in(self, chunk: Chunk) -> None:
        channel, was_empty = self.channel, not self.window
        self.window.extend(chunk)
        self.shed_weight = 0
        contents = {part.message.content for part in chunk.parts}
        channel.note_shapes({shape for content in contents for shape in content.shapes})
        if not self.window.has_unread:
            self.replayed = False
        if was_empty and self.window:
            channel.work, channel.width = self.window.head.content.work, self.window.head.content.width
        elif not (self.window or self.flying or self.window.has_unread):
            self.stale = True  # Its messages were taken away by something else.


def _without_text(shape: Shape) -> Shape:
    """The leader goes by a statement's names alone, and a program may send a million texts that have the same."""
    return replace(shape, query="", parameters=0) if shape.query else shape


def _first_guess(statement: Statement) -> Guess:
    return PLAIN_WORK if statement.is_plain and statement.table.partitions <= MANY_PARTITIONS else ANY_WORK


def _may_share(statement: Statement) -> bool:
    is_alone = why_held(statement) or statement.failure or statement.need.packing == Packing.TRANSACTION_EACH
    return not is_alone and statement.table.partitions <= MANY_PARTITIONS
