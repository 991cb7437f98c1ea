"""Keeps each channel's description in step with the database's catalog, and with the pauses.

A description is kept until a batch finds that it no longer holds. The catalog is then asked which tables have changed,
and only those are loaded again. Both questions are `Lookup`s, which run beside the leader's loop, one at a time. Until
a channel is described, nothing is known of what its writes may do, so only older writes than its own can go.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from pgsluice.wire.names import Name, StreamName, parse_destination
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.api.records import find_changed, load_destinations
from pgsluice_writer.api.tables import Declared, Destinations, Key, Table, channel_effects, keys_of

# Producers choose the names, so their number needs a bound.
MAX_TABLES = 20_000
# One lookup then takes about a tenth of a second at most.
CHANNELS_A_LOOKUP = 250


@dataclass
class Lookup:
    suspects: Destinations
    wanted: set[Key]
    settings: Declared
    position: int
    """Every write up to here was sent before it began."""
    changed: set[Key] = field(default_factory=set)
    loaded: Destinations = field(default_factory=dict)
    is_finished: bool = False

    async def run(self, database: Database, on_finished: Callable[[], None]) -> None:
        schema = database.installation.name
        if self.suspects:
            self.changed = await database.run(lambda connection: find_changed(connection, schema, self.suspects))
        if self.wanted:
            self.loaded = await database.run(lambda each: load_destinations(each, schema, self.wanted, self.settings))
        self.is_finished = True
        on_finished()


class _Known(NamedTuple):
    table: Table
    after: int
    """The position of its lookup."""


class Tables:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._backlog = scheduler, scheduler.backlog
        self._known: dict[Key, _Known] = {}
        self._suspects: dict[Key, Table] = {}
        self.found_no_change = False
        """The last batch that found a table changed was not borne out by the leader's own connection."""

    def forget(self, keys: Iterable[Key] | None = None) -> None:
        """By default all are forgotten."""
        forgotten = {key for key in (list(self._known) if keys is None else keys) if self._known.pop(key, None)}
        for flight in self._scheduler.flights:
            flight.outdated |= not forgotten.isdisjoint(flight.batch.destinations)
        self.reconsider(forgotten)

    def reload_before_retry(self, channels: Iterable[Channel]) -> None:
        """What mends a held table, such as a grant on its sequence, need not change its fingerprint."""
        if held := [channel for channel in channels if (setback := channel.standing.setback) and setback.must_reload]:
            self.forget(_keys_of(held))

    def suspect(self, tables: Destinations) -> None:
        """A batch has found that one of these has changed."""
        for key, table in tables.items():
            if key in self._known and self._known[key].table.edition is table.edition:
                self._suspects[key] = self._known[key].table
        self.reconsider(set(self._suspects))

    def reconsider(self, keys: set[Key] | None = None) -> None:
        """Have the channels that use these tables described again. By default, or for a paused table, all are."""
        chosen = None if keys is None or not keys.isdisjoint(self._paused_names) else keys
        for channel in self._backlog.channels.values():
            if chosen is None or not chosen.isdisjoint(channel.destinations):
                self._backlog.describe(channel, {})

    def describe(self) -> None:
        """Give each channel its destinations, if they are known, and tell it whether it is paused."""
        backlog, paused = self._backlog, self._paused_names
        knows_pauses = all(map(self._is_known, paused))
        self._describe_aside(knows_pauses)
        if not backlog.undescribed or not knows_pauses:
            return
        backlog.paused_tables = {name: self._known[name].table for name in paused}
        for channel in [each for each in self._backlog.undescribed if all(map(self._is_known, keys_of(each.name)))]:
            tables = {key: self._known[key].table for key in keys_of(channel.name)}
            self._backlog.describe(channel, tables, after=min(self._known[key].after for key in tables))
            channel.paused = self._is_paused(channel.name, paused)

    def next_lookup(self) -> Lookup | None:
        oldest = heapq.nsmallest(CHANNELS_A_LOOKUP, self._backlog.undescribed, attrgetter("oldest_position"))
        used = _keys_of(oldest) | self._backlog.aside.keys
        wanted = used.union(self._paused_names if used else ()) - self._known.keys()
        if not (wanted or self._suspects):
            return None
        return Lookup(dict(self._suspects), wanted, self._scheduler.settings.of_catalog, self._backlog.last_position)

    def learn(self, lookup: Lookup) -> None:
        for key in lookup.suspects:
            del self._suspects[key]
        if lookup.suspects:
            self.found_no_change = not lookup.changed
        self.forget(lookup.changed)
        if len(self._known) > MAX_TABLES + 2 * len(self._backlog.channels):
            self.forget(self._known.keys() - _keys_of(self._backlog.channels.values()))
        if lookup.settings == self._scheduler.settings.of_catalog:
            self._known |= {key: _Known(table, lookup.position) for key, table in lookup.loaded.items()}

    def _describe_aside(self, knows_pauses: bool) -> None:
        aside, paused = self._backlog.aside, self._paused_names
        is_known = not aside or (knows_pauses and all(map(self._is_known, aside.keys)))
        aside.describe({key: self._known[key].table for key in aside.keys} if is_known else None)
        if is_known:
            channels = aside.by_channel
            self._backlog.paused_aside = {each for each in channels if self._is_paused(StreamName.parse(each), paused)}

    def _is_paused(self, channel: StreamName, paused: list[Name]) -> bool:
        if self._scheduler.settings.paused_all or not paused:
            return self._scheduler.settings.paused_all
        written = channel_effects(channel, {key: self._known[key].table for key in keys_of(channel)}).tables
        by_name = channel.kind == "call" and any(name.may_be(channel.names[0]) for name in paused)
        return by_name or any(not written.isdisjoint(self._known[name].table.families) for name in paused)

    @property
    def _paused_names(self) -> list[Name]:
        return [parse_destination(text) for text in self._scheduler.settings.paused]

    def _is_known(self, key: Key) -> bool:
        return key in self._known and key not in self._suspects


def _keys_of(channels: Iterable[Channel]) -> set[Key]:
    return {key for channel in channels for key in keys_of(channel.name)}
