"""Watches a worker that waits for a lock: says whom it waits for, and ends a wait that it cannot end itself.

A write whose code can catch errors runs with no lock timeout, which that code would swallow. So its wait has to be
cancelled from outside. So has that of a write which waits on purpose, once it is paused or the service stops.
"""

from contextlib import suppress

from psycopg.errors import InsufficientPrivilege

from pgsluice_coordinator.aside.stored import holders_of
from pgsluice_coordinator.database import Database
from pgsluice_writer.api.committing import Session

_CANCEL = """select pg_cancel_backend(pid) from pg_locks
             where pid = %s and not granted and waitstart < clock_timestamp() - %s * interval '1 s'"""


async def attend(database: Database, session: Session, pid: int) -> None:
    """`pid` is the server's process that is waiting for the session."""
    session.blocked_by = " and ".join(map(str, await holders_of(database, [pid])))
    if (seconds := session.cancel_after_lock_seconds) is not None:
        session.was_cancelled = True  # The worker may hear of it before we do.
        with suppress(InsufficientPrivilege):  # The wait then lasts, as it would for the write alone.
            await database.fetch(_CANCEL, pid, seconds)
