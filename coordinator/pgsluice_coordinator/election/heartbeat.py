"""Twice a second: renews or seeks the lease, publishes the report, and fetches the settings. A new leader migrates."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

import anyio
import psycopg

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.election.watchdog import Watchdog
from pgsluice_coordinator.health import Health, answered_within, first_error
from pgsluice_coordinator.lease import BEAT_SECONDS, Beat, Lease
from pgsluice_coordinator.queues.postgres.high_water import check_high_water
from pgsluice_coordinator.report import Report
from pgsluice_coordinator.shared import Shared
from pgsluice_writer.connection import SILENCE_SECONDS, Connection
from pgsluice_writer.errors import Setback
from pgsluice_writer.schema import LEASE_SECONDS, VERSION, create_if_missing, is_current, migrate

log = logging.getLogger("pgsluice")

# Leaves time for a second try within the lease.
ANSWER_SECONDS = 4.0
FAREWELL_SECONDS = 2.0


class Heartbeat:
    def __init__(
        self,
        shared: Shared,
        lease: Lease,
        health: Health,
        current_report: Callable[[], Report],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the lease is lost, and when the settings or the database server change."""
        self._shared, self._lease, self._health = shared, lease, health
        self._current_report, self._on_change = current_report, on_change
        self._watchdog = Watchdog(shared.installation, lease.id)
        self.elected = anyio.Event()
        self.report, self.beat_at = Report(), time.monotonic()

    @property
    def has_reached_database(self) -> bool:
        return "database" in self._health.has_worked

    async def run(self) -> None:
        installation = self._shared.installation
        while True:
            try:
                async with installation.connection(SILENCE_SECONDS) as connection:
                    is_current(await create_if_missing(connection, installation.name), installation.name)
                    await installation.check_queue(connection)
                    await self._keep_beating(connection)
            except (Setback, psycopg.Error) as error:
                self._health.note("database", error)
                self.beat_at, self.report = time.monotonic(), self._current_report()
                if self.beat_at - self._shared.leadership.renewed_at > LEASE_SECONDS:
                    self._step_down()
            await anyio.sleep(BEAT_SECONDS)

    async def leave(self) -> None:
        """End whatever this process still has running, and let a standby take over at once."""
        with anyio.move_on_after(FAREWELL_SECONDS, shield=True), suppress(Setback, psycopg.Error):
            if self.has_reached_database:
                async with self._shared.installation.connection() as connection:
                    if self.elected.is_set():
                        await self._watchdog.patrol(connection, {})
                    await self._lease.release(connection)

    async def _keep_beating(self, connection: Connection) -> None:
        while True:
            with answered_within(ANSWER_SECONDS):
                self.beat_at, self.report = time.monotonic(), self._current_report()
                beat = await self._lease.beat(connection, self.report)
                await self._follow(connection, beat)
            if beat.leads and beat.format < VERSION:
                await self._migrate(beat.format)
            else:
                await anyio.sleep(BEAT_SECONDS)

    async def _migrate(self, current: int) -> None:
        """It may take minutes, or wait that long for the application's locks, so it shows that the process lives."""

        async def keep_showing_life() -> None:
            while True:
                self.beat_at = time.monotonic()
                await anyio.sleep(BEAT_SECONDS)

        installation = self._shared.installation
        log.info("migrating the tables from format %d to %d, which older releases cannot use", current, VERSION)
        with first_error():
            async with installation.connection() as connection, anyio.create_task_group() as group:
                group.start_soon(keep_showing_life)
                await migrate(connection, installation.name, self._lease.id)
                group.cancel_scope.cancel()

    async def _follow(self, connection: Connection, beat: Beat) -> None:
        shared, is_first = self._shared, not self.has_reached_database
        is_migrated = is_current(beat.format, shared.installation.name)
        self._health.clear("database")
        if [beat.incarnation] != shared.leadership.incarnations[-1:]:
            shared.leadership.incarnations.append(beat.incarnation)
            self._on_change()
        if is_migrated and shared.installation.redis is None:
            await self._follow_high_water(connection, beat)
        if beat.settings_version != shared.settings_version:
            shared.settings_version, shared.settings = beat.settings_version, beat.settings
            self._on_change()
        if not beat.leads:
            if is_first:
                log.info("standing by: another process leads")
            self._step_down()
            return
        shared.leadership.renewed_at = time.monotonic()
        # Looking costs the database more than a commit does, and there is nothing to see unless something is waiting.
        if shared.at_work or not self.report.lanes or any(channel.held for channel in self.report.channels.values()):
            await self._watchdog.patrol(connection, shared.at_work)
        if is_migrated and not self.elected.is_set():
            log.info("leading")
            self.elected.set()

    async def _follow_high_water(self, connection: Connection, beat: Beat) -> None:
        mark = self._shared.leadership.high_water
        await check_high_water(Database(self._shared.installation, connection), mark, beat.incarnation)
        mark.position = max(mark.position, beat.applied_position)

    def _step_down(self) -> None:
        if self.elected.is_set():
            log.warning("standing by: the lease was lost")
            self.elected = anyio.Event()
            self._on_change()
