"""The writes that are aside, as the leader knows them. Workers only read this."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from pgsluice.wire.names import StreamName
from pgsluice_writer.aside.drawn import with_drawn
from pgsluice_writer.aside.footprints import Footprint, Footprints, footprint_of
from pgsluice_writer.batch import AsideWrite, Message, Number, Part
from pgsluice_writer.catalog.model import Destinations, Key, keys_of
from pgsluice_writer.decode.runs import units_of
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.statement.effects import Effects, code_writes_what_is_used, must_follow
from pgsluice_writer.statement.held import why_held

# The leader holds them all in memory. One destination may take half, which leaves room for the others.
MAX_WRITES, MAX_BYTES = 20_000, 32 << 20


@dataclass(eq=False)
class Entry:
    write: AsideWrite
    footprint: Footprint
    since: float
    tried_at: float
    waited_at: float = -math.inf
    """When a batch last tried it, and when one last waited for its lock."""
    is_taken: bool = False
    setback: Setback | None = None
    """What keeps it, if that is more than a lock or an earlier write."""
    held: str | None = None
    """Set if it uses a table, a column or a grant that has gone."""
    awaits_parse: bool = False
    """It has a query that no batch has parsed since its tables were described, so all must follow it."""

    @property
    def is_broken(self) -> bool:
        return self.setback is not None and self.setback.cause == Cause.HELD


class Aside:
    def __init__(self) -> None:
        self.entries: dict[Number, Entry] = {}
        """In the order in which they were set aside."""
        self.footprints, self.by_channel, self._bytes = Footprints(), Counter[str](), Counter[str]()
        self.tables: Destinations = {}
        self.is_described = True
        """Nothing may be cut unless `tables` has each table's present description, which the footprints rest on."""
        self._described_by: dict[str, list[object] | None] = {}
        """By channel, the tables' editions. None if its footprints do not all rest on the same."""
        self._untold: list[Entry] = []
        self._oldest: dict[tuple[str, Effects], Message] | None = None

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries.values())

    @property
    def keys(self) -> set[Key]:
        return {key for channel in self.by_channel for key in _keys_of(channel)}

    def has_room_for(self, writes: Iterable[AsideWrite]) -> bool:
        counts, sizes = Counter[str](), Counter[str]()
        for message, _ in writes:
            counts[message.channel] += 1
            sizes[message.channel] += len(message.body)
        return _fits(self.by_channel, counts, MAX_WRITES) and _fits(self._bytes, sizes, MAX_BYTES)

    def add(self, write: AsideWrite, tables: Destinations | None, now: float) -> None:
        """`tables` are those of the batch that set it aside. With none, it has no footprint until `describe`."""
        channel = write.message.channel
        if not (entry := self.entries.get(write.number)):
            entry = self.entries[write.number] = Entry(write, Footprint((), None), now, now)
            self.by_channel[channel] += 1
            self._bytes[channel] += len(write.message.body)
            self._untold.append(entry)
        own = None if tables is None else [tables[key].edition for key in _keys_of(channel)]
        if self._described_by.setdefault(channel, own) != own or own is None:
            self._described_by[channel] = None
        if tables is not None:
            self._find_footprint(entry, tables)

    def note_parses(self, entry: Entry, tables: Destinations) -> None:
        """The leader parses no query, and so takes one to touch any row until a batch has."""
        message = entry.write.message
        if any(shape in tables for shape in message.content.shapes):
            self.add(entry.write, tables, entry.since)

    def remove(self, number: Number) -> None:
        if entry := self.entries.pop(number, None):
            channel = entry.write.message.channel
            self.footprints.remove(entry.footprint)
            self._bytes[channel], self._oldest = self._bytes[channel] - len(entry.write.message.body), None
            self.by_channel[channel] -= 1
            if not self.by_channel[channel]:
                del self.by_channel[channel], self._bytes[channel], self._described_by[channel]

    def take_untold(self) -> list[Entry]:
        """Those that were added since it was last asked."""
        untold, self._untold = self._untold, []
        return [each for each in untold if self.entries.get(each.write.number) is each]

    def describe(self, tables: Destinations | None) -> None:
        """`tables` has all of its `keys`, or is None if they are not all known."""
        self.is_described, self.tables = tables is not None, tables or {}
        if tables is None:
            return
        current = {channel: [tables[key].edition for key in _keys_of(channel)] for channel in self.by_channel}
        if outdated := {channel for channel, own in current.items() if self._described_by[channel] != own}:
            for entry in (each for each in self if each.write.message.channel in outdated):
                self._find_footprint(entry, tables)
            self._described_by.update(current)

    def holding_call(self, producer: str, position: float, effects: Effects) -> str | None:
        """The channel of a write that the call must wait for. Calls never go aside."""
        if self._oldest is None:
            self._oldest = {}
            for entry in reversed(self.entries.values()):
                for profile, _ in entry.footprint.writes:
                    self._oldest[entry.write.message.producer, profile.effects] = entry.write.message
        for (sender, older), message in self._oldest.items():
            is_followed = message.position < position and (sender == producer or must_follow(older, effects))
            if is_followed or code_writes_what_is_used(older, effects):
                return message.channel
        return None

    def _find_footprint(self, entry: Entry, tables: Destinations) -> None:
        message = entry.write.message
        [unit] = units_of([Part(message, 0, message.rows)], tables)
        self.footprints.remove(entry.footprint)
        entry.held = next(filter(None, (why_held(run.statement) for run in unit.runs)), None)
        entry.awaits_parse = any(shape.query and shape not in tables for shape in message.content.shapes)
        # A held write keeps its place, though it cannot be bound as its table now is.
        entry.footprint = footprint_of(with_drawn(unit, entry.write.drawn), even_if_failing=bool(entry.held))
        self.footprints.add(entry.footprint)
        self._oldest = None


@lru_cache(maxsize=4096)
def _keys_of(channel: str) -> list[Key]:
    return list(keys_of(StreamName.parse(channel)))


def _fits(held: Counter[str], added: Counter[str], most: int) -> bool:
    return held.total() + added.total() <= most and all(held[name] + added[name] <= most // 2 for name in added)
