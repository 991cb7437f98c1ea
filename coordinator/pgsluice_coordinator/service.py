"""One `pgsluice serve` process: it stands by, leads while it holds the lease, and stops cleanly."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

import anyio
import psycopg
from psycopg import AsyncConnection

from pgsluice_coordinator.housekeeping import keep_purging, keep_vacuuming
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.lease import BEAT_SECONDS, LEASE_SECONDS, Lease, running_processes
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.choose import source_of
from pgsluice_coordinator.report import Observer, Report
from pgsluice_coordinator.term import Shared, Term
from pgsluice_coordinator.watchdog import Watchdog, tag_prefix
from pgsluice_writer.faults import Cause, Setback
from pgsluice_writer.ledger.schema import migrate
from pgsluice_writer.session import lost_connection

log = logging.getLogger("pgsluice")

# Within the 30 s that Kubernetes allows by default. What is still running then is rolled back, and stays queued.
STOP_SECONDS = 20.0
BEAT_TIMEOUT_SECONDS = 4.0
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 1.0
# A run that should end by itself gives up on a server that it has never reached.
FIRST_CONTACT_SECONDS = 10.0


class Unreachable(Exception):
    """With `until_empty`, a server could not be reached even once."""


class Service:
    def __init__(
        self,
        installation: Installation,
        observer: Observer | None = None,
        until_empty: bool = False,
        adopt_queue: bool = False,
    ) -> None:
        self._installation, self._until_empty, self._adopt = installation, until_empty, adopt_queue
        self._lease = Lease(installation)
        prefix = f"{tag_prefix(installation.name)}{self._lease.id}:"
        self._shared = Shared(installation, observer or Observer(), prefix, count(1))
        self._watchdog = Watchdog(installation, self._lease.id)
        self._term: Term | None = None
        self._term_scope, self._scope = anyio.CancelScope(), anyio.CancelScope()
        self._elected = anyio.Event()
        self._renewed_at, self._started_at, self._contact = -LEASE_SECONDS, time.monotonic(), False
        self._troubles: dict[str, str] = {}
        self.report = Report()
        """As of the last heartbeat."""
        self.beat_at = time.monotonic()
        """When the heartbeat last ran, whether or not it reached the database."""
        self.drained = True
        """False if `until_empty` left writes behind."""

    @property
    def trouble(self) -> str | None:
        """None while it can reach what it needs, as leader or standby."""
        return next(iter(self._troubles.values()), None) or (
            self.report.trouble if self._contact else "starting"
        )

    def stop(self) -> None:
        """Finish what is in flight, within a deadline, and return from `run`."""
        self._shared.stopping, self.drained = True, not self._until_empty
        self._scope.deadline = min(
            self._scope.deadline, anyio.current_time() + (STOP_SECONDS if self._term else 0)
        )
        if self._term:
            self._term.wake()

    async def run(self) -> None:
        """Raises InvalidSetting or Unreachable. Any other trouble is waited out."""
        try:
            with self._scope, _unwrapped():
                async with anyio.create_task_group() as group:
                    group.start_soon(self._keep_beating)
                    await self._keep_leading()
                    group.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(2, shield=True), contextlib.suppress(Setback, psycopg.Error):
                if self._contact:
                    async with self._connection() as connection:
                        if self._elected.is_set():
                            await self._watchdog.patrol(connection, {})
                        await self._lease.release(connection)

    async def _keep_beating(self) -> None:
        while True:
            try:
                async with self._connection() as connection:
                    await migrate(connection, self._installation.name)
                    while True:
                        await self._beat(connection)
                        await anyio.sleep(BEAT_SECONDS)
            except (Setback, psycopg.Error, TimeoutError) as error:
                self._note_trouble("database", _as_setback(error), self._contact)
                self.beat_at, self.report = time.monotonic(), self._current_report()
                if time.monotonic() - self._renewed_at > LEASE_SECONDS:
                    self._step_down()
            await anyio.sleep(BEAT_SECONDS)

    async def _beat(self, connection: AsyncConnection[Any]) -> None:
        self.beat_at, self.report = time.monotonic(), self._current_report()
        with anyio.fail_after(BEAT_TIMEOUT_SECONDS):
            held, settings = await self._lease.beat(connection, self.report)
            self._clear_trouble("database")
            if settings[0] != self._shared.settings[0] and self._term:
                self._term.wake()
            self._shared.settings, first, self._contact = settings, not self._contact, True
            if held:
                await self._on_lease_held(connection)
                return
        if first:
            log.info("standing by: another process leads")
        self._step_down()
        if self._until_empty:
            await self._stop_if_drained_by_another(connection)

    async def _on_lease_held(self, connection: AsyncConnection[Any]) -> None:
        self._renewed_at, newly = time.monotonic(), not self._elected.is_set()
        if newly:
            log.info("leading")
        if newly or self.report.channels or self._term is None:
            await self._watchdog.patrol(connection, self._shared.tasks)
        self._elected.set()

    async def _stop_if_drained_by_another(self, connection: AsyncConnection[Any]) -> None:
        source = source_of(self._installation, connection)
        try:
            self.drained = not (await source.overview()).streams
        finally:
            await source.close()
        processes = await running_processes(self._installation, connection)
        if self.drained or any(
            each.leader and each.report.only_held and each.silent_seconds < 1 for each in processes
        ):
            self._scope.cancel()

    def _step_down(self) -> None:
        if self._elected.is_set():
            log.warning("standing by: the lease was lost")
            self._elected = anyio.Event()
            self._term_scope.cancel()
            self._troubles.pop("term", None)

    async def _keep_leading(self) -> None:
        pause, attached = FIRST_RETRY_SECONDS, False
        while not self._shared.stopping:
            await self._elected.wait()
            started = time.monotonic()
            try:
                with anyio.CancelScope() as self._term_scope, _unwrapped():
                    return await self._lead()
            except (Setback, psycopg.Error) as error:
                attached = attached or self._term is not None
                self._note_trouble("term", _as_setback(error), attached)
            finally:
                self._term = None
                self._shared.tasks.clear()
            pause = (
                FIRST_RETRY_SECONDS
                if time.monotonic() - started > LEASE_SECONDS
                else min(pause * 2, MAX_RETRY_SECONDS)
            )
            await anyio.sleep(pause)
        return None

    async def _lead(self) -> None:
        async with self._connection() as database:
            source = source_of(self._installation, database)
            try:
                with anyio.move_on_after(LEASE_SECONDS) as scope:
                    await source.attach(self._adopt)
                if scope.cancelled_caught:
                    raise Setback(Cause.CONNECTION, "the database or the queue stopped answering")
                self._adopt = False
                self._clear_trouble("term")
                await self._run_term(source, database)
            finally:
                with anyio.CancelScope(shield=True):
                    await source.close()

    async def _run_term(self, source: Source, database: AsyncConnection[Any]) -> None:
        async with anyio.create_task_group() as group:
            self._term = term = Term(self._shared, source, database, group)
            group.start_soon(term.listen)
            group.start_soon(keep_purging, self._installation)
            if self._installation.redis is None:
                group.start_soon(keep_vacuuming, self._installation, lambda: term.batches_committed)
            await term.run(self._until_empty)
            self.drained, self.report = not self._until_empty or term.is_drained, term.report()
            group.cancel_scope.cancel()

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[AsyncConnection[Any]]:
        # psycopg's own block would try to roll back, and wait on a connection that may be half open.
        connection = await self._installation.connect()
        try:
            yield connection
        finally:
            await connection.close()

    def _current_report(self) -> Report:
        idle = Report(leader=self._elected.is_set(), settings_version=self._shared.settings[0])
        report = self._term.report() if self._term else idle
        report.trouble = next(iter(self._troubles.values()), report.trouble)
        return report

    def _note_trouble(self, part: str, setback: Setback, reached_before: bool) -> None:
        self._shared.observer.retry(setback.cause)
        if (
            self._until_empty
            and not reached_before
            and time.monotonic() - self._started_at > FIRST_CONTACT_SECONDS
        ):
            raise Unreachable(setback.reason)
        if setback.reason not in self._troubles.values():
            log.warning("writes wait: %s", setback.reason)
        self._troubles[part] = setback.reason

    def _clear_trouble(self, part: str) -> None:
        if self._troubles.pop(part, None) and not self._troubles:
            log.info("working again")


def _as_setback(error: Exception) -> Setback:
    if isinstance(error, Setback):
        return error
    return (
        Setback(Cause.CONNECTION, "the database stopped answering")
        if isinstance(error, TimeoutError)
        else lost_connection(error)
    )


@contextlib.contextmanager
def _unwrapped() -> Iterator[None]:
    """A task group raises a group. Its first error is the cause, and any others follow from that."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
