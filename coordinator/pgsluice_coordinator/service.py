"""One `pgsluice serve` process: it stands by, leads while it holds the lease, and stops cleanly."""

import time
from contextlib import suppress
from itertools import count

import anyio
import psycopg

from pgsluice import __version__
from pgsluice_coordinator.aside.stored import summaries
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.election.heartbeat import Heartbeat
from pgsluice_coordinator.election.watchdog import tag_prefix
from pgsluice_coordinator.health import Health, answered_within, first_error
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.leader.housekeeping import keep_purging, keep_vacuuming
from pgsluice_coordinator.leader.loop import LeaderLoop
from pgsluice_coordinator.lease import BEAT_SECONDS, Lease, running_processes
from pgsluice_coordinator.queues import Leadership, Source
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.report import Observer, Report
from pgsluice_coordinator.shared import Shared
from pgsluice_writer.connection import SILENCE_SECONDS
from pgsluice_writer.errors import Setback
from pgsluice_writer.schema import LEASE_SECONDS, install_functions

# Within the 30 s that Kubernetes allows by default. What is still running then is rolled back, and stays queued.
STOP_SECONDS = 20.0
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 1.0

_NOTE_QUEUE = """update {schema}.installation set queue = %s from set_config('synchronous_commit', 'local', true)
                 where queue is distinct from %s"""
_NOTE_SESSION = "select {schema}.note_session(), set_config('synchronous_commit', 'local', true)"


class Service:
    def __init__(
        self,
        installation: Installation,
        observer: Observer | None = None,
        until_empty: bool = False,
        adopt_queue: bool = False,
    ) -> None:
        self._installation, self._until_empty, self._adopt = installation, until_empty, adopt_queue
        lease = Lease(installation)
        tags = (f"{tag_prefix(installation.name)}{lease.id}:{number}" for number in count(1))
        self._shared = Shared(installation, observer or Observer(), tags, Leadership(lease.id))
        self._health = Health(self._shared.observer, gives_up=until_empty)
        self._heartbeat = Heartbeat(self._shared, lease, self._health, self._current_report, self._on_change)
        self._loop: LeaderLoop | None = None
        self._loop_scope, self._scope = anyio.CancelScope(), anyio.CancelScope()
        self.drained = not until_empty
        """False if `until_empty` left writes behind."""

    @property
    def report(self) -> Report:
        """As of the last heartbeat."""
        return self._heartbeat.report

    @property
    def beat_at(self) -> float:
        """When the heartbeat last ran, whether or not it reached the database."""
        return self._heartbeat.beat_at

    @property
    def trouble(self) -> str | None:
        """None while it can reach what it needs, as leader or standby."""
        return self._health.first or (self.report.trouble if self._heartbeat.has_reached_database else "starting")

    def stop(self) -> None:
        """Finish what is in flight, within a deadline, and return from `run`."""
        self._shared.stopping = True
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + (STOP_SECONDS if self._loop else 0))
        self._on_change()

    async def run(self) -> None:
        """Raises InvalidSetting or Unreachable. Any other trouble is waited out."""
        try:
            with self._scope, first_error():
                async with anyio.create_task_group() as group:
                    group.start_soon(self._heartbeat.run)
                    if self._until_empty:
                        group.start_soon(self._stop_once_drained_by_another)
                    await self._keep_leading()
                    group.cancel_scope.cancel()
        finally:
            await self._heartbeat.leave()

    async def _keep_leading(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._shared.stopping:
            await self._heartbeat.elected.wait()
            started = time.monotonic()
            try:
                with anyio.CancelScope() as self._loop_scope, first_error():
                    await self._lead()
                    return
            except (Setback, psycopg.Error) as error:
                self._health.note("leader", error)
            finally:
                self._loop = None
                self._shared.at_work.clear()
            lasted = time.monotonic() - started > LEASE_SECONDS
            pause = FIRST_RETRY_SECONDS if lasted else min(pause * 2, MAX_RETRY_SECONDS)
            await anyio.sleep(pause)

    async def _lead(self) -> None:
        installation = self._installation
        async with installation.connection(SILENCE_SECONDS) as connection:
            await install_functions(connection, installation.name)
            async with opened_source(installation, database := Database(installation, connection)) as source:
                await source.attach(self._shared.leadership, self._adopt)
                await database.fetch(_NOTE_QUEUE, *["redis" if installation.redis else "postgres"] * 2)
                await database.fetch(_NOTE_SESSION)
                self._adopt = False
                self._health.clear("leader")
                await self._run_loop(source, database)
                await source.detach()

    async def _run_loop(self, source: Source, database: Database) -> None:
        async with anyio.create_task_group() as group:
            self._loop = loop = LeaderLoop(self._shared, source, database, group)
            group.start_soon(loop.listen)
            group.start_soon(keep_purging, self._installation)
            if self._installation.redis is None:
                group.start_soon(keep_vacuuming, self._installation, lambda: loop.batches_committed)
            await loop.run(self._until_empty)
            self.drained, self._heartbeat.report = not self._until_empty or loop.is_drained, loop.report()
            group.cancel_scope.cancel()

    async def _stop_once_drained_by_another(self) -> None:
        installation = self._installation
        while True:
            await anyio.sleep(BEAT_SECONDS)
            if self._heartbeat.elected.is_set() or not self._heartbeat.has_reached_database:
                continue
            with suppress(Setback, psycopg.Error), answered_within(LEASE_SECONDS):
                async with installation.connection() as database, opened_source(installation, database) as source:
                    is_empty = not (await source.overview()).streams  # Writes only ever move from there to aside.
                    self.drained = is_empty and not await summaries(Database(installation, database))
                    others = await running_processes(installation, database)
                if self.drained or any(each.report.only_held and each.silent_seconds < 1 for each in others):
                    self._scope.cancel()

    def _on_change(self) -> None:
        if not self._heartbeat.elected.is_set():
            self._loop_scope.cancel()
            self._health.forget("leader")
        elif self._loop:
            self._loop.wake()

    def _current_report(self) -> Report:
        idle = Report(leader=self._heartbeat.elected.is_set(), settings_version=self._shared.settings_version)
        report = self._loop.report() if self._loop else idle
        report.version = __version__
        report.trouble = self._health.first or report.trouble
        return report
