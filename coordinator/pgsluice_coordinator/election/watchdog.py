"""Looks at the service's sessions from the server's side, and ends what they cannot end themselves.

A session whose client is dead or frozen keeps its locks, and one frozen inside COPY outlasts every timeout. A worker
whose connection is half open would wait for ever.
"""

import logging
import time
from collections.abc import Mapping

from psycopg.errors import InsufficientPrivilege

from pgsluice_coordinator import lock_waits
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.workers import Worker
from pgsluice_writer.connection import Connection

log = logging.getLogger("pgsluice")

# For so long a worker may hear nothing from a server that is not working for it.
SILENT_SECONDS = 5.0

_SESSIONS = """select pid, application_name, wait_event_type from pg_stat_activity
               where datname = current_database() and (starts_with(application_name, %s) or pid = any(%s::int[]))"""
# A process that has lost the lease, and does not know it yet, must not end its successor's sessions.
_END = """select pg_terminate_backend(pid) from pg_stat_activity, {schema}.lease
          where pid = %s and application_name = %s and holder = %s"""


def tag_prefix(name: str) -> str:
    """Starts the application_name of every transaction that writes for this installation."""
    return f"pgsluice:{name}:"


class Watchdog:
    def __init__(self, installation: Installation, holder: str) -> None:
        self._installation, self._holder = installation, holder
        self._suspects: set[str] = set()

    async def patrol(self, connection: Connection, at_work: Mapping[str, Worker]) -> None:
        """`at_work` has the workers by the tags of their batches. It may change while we wait for the server."""
        prefix = tag_prefix(self._installation.name)
        # Sessions are known by their process too, since a function may set application_name to report its progress.
        tags = {worker.session.backend: tag for tag, worker in at_work.items() if worker.session}
        sessions = await self._installation.fetch(connection, _SESSIONS, prefix, list(tags))
        waits = {name if name in at_work else tags.get(pid): (pid, wait) for pid, name, wait in sessions}
        working = {tag for tag, (_, wait) in waits.items() if wait != "Client"}
        silent = {tag for tag, worker in at_work.items() if tag not in working and _is_silent(worker)}
        # It must be so twice running, since a long statement may have ended just as we looked.
        for tag in silent & self._suspects:
            at_work[tag].scope.cancel()
        self._suspects = silent
        for pid, name in [(pid, name) for pid, name, _ in sessions if name.startswith(prefix) and name not in at_work]:
            await self._end(connection, pid, name)
        for name, (pid, wait) in waits.items():
            if wait == "Lock" and name and (worker := at_work.get(name)) and worker.session:
                await lock_waits.attend(Database(self._installation, connection), worker.session, pid)

    async def _end(self, connection: Connection, pid: int, tag: str) -> None:
        try:
            if await self._installation.fetch(connection, _END, pid, tag, self._holder):
                log.info("ended the abandoned database session %d", pid)
        except InsufficientPrivilege:
            log.warning("the abandoned session %d cannot be ended: run every service as the same role", pid)


def _is_silent(worker: Worker) -> bool:
    since = worker.session.silent_since if worker.session else None
    return since is not None and time.monotonic() - since > SILENT_SECONDS
