"""Keeps each channel's description in step with the database's catalog, and with the pauses."""

from collections.abc import Iterable

from pgsluice.wire.names import Name, parse_destination
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.schedule.backlog import Channel
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.catalog.load import are_current, load_destinations
from pgsluice_writer.catalog.model import Table, keys_of
from pgsluice_writer.catalog.query import Key

# Producers choose the names, so their number needs a bound.
MAX_TABLES = 20_000


class Tables:
    def __init__(self, scheduler: Scheduler, database: Database) -> None:
        self._scheduler, self._backlog, self._database = scheduler, scheduler.backlog, database
        self._known: dict[Key, Table] = {}
        self._checked: set[Channel] = set()

    def forget(self, keys: Iterable[Key] | None = None) -> None:
        """By default all are forgotten, since a change to one table's foreign keys changes what others can reach."""
        for key in list(self._known) if keys is None else keys:
            self._known.pop(key, None)
        if keys is None:
            for flight in self._scheduler.flights:
                flight.outdated = True
        self.reconsider()

    def reconsider(self) -> None:
        for channel in self._backlog.channels.values():
            self._backlog.describe(channel, {})

    async def look_up(self) -> None:
        """Afterwards every channel has its destinations, and knows whether it is paused."""
        if len(self._known) > MAX_TABLES + 2 * len(self._backlog.channels):
            self.forget()
        if all(channel.destinations for channel in self._backlog.channels.values()):
            return
        settings = self._scheduler.settings
        paused = [parse_destination(text) for text in settings.paused]
        await self._check_known(paused)
        channels = [channel for channel in self._backlog.channels.values() if not channel.destinations]
        if unknown := _keys_of(channels).union(paused) - self._known.keys():
            schema = self._database.installation.name
            self._known |= await self._database.run(lambda c: load_destinations(c, schema, unknown, settings.reaches))
        paused_tables = frozenset().union(*(self._known[name].families for name in paused))
        for channel in channels:
            self._backlog.describe(channel, {key: self._known[key] for key in keys_of(channel.name)})
            is_call = channel.name.kind == "call"
            by_name = is_call and any(name.may_be(channel.name.names[0]) for name in paused)
            channel.paused = settings.paused_all or by_name or not channel.possible.tables.isdisjoint(paused_tables)

    async def _check_known(self, paused: list[Name]) -> None:
        """A batch checks its own tables, but one that is out of date could let another's batch overtake it."""
        channels = self._backlog.channels.values()
        self._checked.intersection_update(channel for channel in channels if channel.destinations)
        if len(channels) == 1 and not paused:
            return
        any_new = not self._known.keys() >= _keys_of(channels)
        keys = _keys_of(channel for channel in channels if any_new or channel not in self._checked)
        known, schema = (
            [self._known[key] for key in keys.union(paused) if key in self._known],
            self._database.installation.name,
        )
        if known and not await self._database.run(lambda connection: are_current(connection, schema, known)):
            self.forget()
        self._checked = set(channels)


def _keys_of(channels: Iterable[Channel]) -> set[Key]:
    return {key for channel in channels for key in keys_of(channel.name)}
