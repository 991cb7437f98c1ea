"""Ends what a lost connection leaves behind, at either end.

A session whose client is dead or frozen keeps its locks, and one frozen inside COPY outlasts every timeout.
A worker whose connection is half open would wait for ever.
"""

import logging
import time
from collections.abc import Mapping

from psycopg.errors import InsufficientPrivilege

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.leader.workers import Task
from pgsluice_writer.connection import Connection

log = logging.getLogger("pgsluice")

# For so long a worker may hear nothing from a server that is not working for it.
SILENT_SECONDS = 5.0

_SESSIONS = """select pid, application_name, coalesce(wait_event_type = 'Client', false) from pg_stat_activity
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
        self._suspects: set[Task] = set()

    async def patrol(self, connection: Connection, tasks: Mapping[int, Task]) -> None:
        prefix = tag_prefix(self._installation.name)
        # By process too, since a function may set application_name to report its progress.
        backends = {task.session.backend: task.job.tag for task in tasks.values() if task.session}
        sessions = await self._installation.fetch(connection, _SESSIONS, prefix, list(backends))
        live = {task.job.tag: task for task in tasks.values()}
        working = {tag if tag in live else backends.get(pid) for pid, tag, is_waiting in sessions if not is_waiting}
        silent = {task for tag, task in live.items() if tag not in working and _is_silent(task)}
        # Twice running, since a long statement may have ended just as we looked.
        for task in silent & self._suspects:
            task.scope.cancel()
        self._suspects = silent
        for pid, tag, _ in sessions:
            if tag.startswith(prefix) and tag not in live:
                await self._end(connection, pid, tag)

    async def _end(self, connection: Connection, pid: int, tag: str) -> None:
        try:
            if await self._installation.fetch(connection, _END, pid, tag, self._holder):
                log.info("ended the abandoned database session %d", pid)
        except InsufficientPrivilege:
            log.warning("the abandoned session %d cannot be ended: run every service as the same role", pid)


def _is_silent(task: Task) -> bool:
    since = task.session.silent_since if task.session else None
    return since is not None and time.monotonic() - since > SILENT_SECONDS
