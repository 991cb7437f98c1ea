"""Opens the service's connections to the database."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import anyio
import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus

from pgsluice.queues.postgres.connection import gave_up_on_standby, is_own_backend
from pgsluice_writer.errors import Cause, Setback

T = TypeVar("T")

CANCEL_SECONDS = 1.0
# One of the service's own connections is taken for dead after this much silence, and is opened again.
SILENCE_SECONDS = 15.0
INCARNATION = "extract(epoch from pg_postmaster_start_time())::text"
"""It changes whenever the database could have gone back in time: at a restart, a failover or a restore."""


class Connection(psycopg.AsyncConnection[Any]):
    silence_seconds: float | None = None
    """If set, a statement is given up when nothing has moved for this long. A slow, steady transfer is not."""
    has_strict_default = False
    """The database's default isolation level is above READ COMMITTED, which the service's own SQL is written for."""
    has_array_nulls = True
    """With `array_nulls` off, NULL in the text of an array is read as a word."""
    is_direct = False
    """No pooler is in between, so prepared statements last."""
    incarnation = ""
    deadlock_seconds = 1.0
    """The server's `deadlock_timeout`."""
    trip_seconds = 0.0
    """How long its first statement took."""
    _standby_was_skipped = False

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        watched = gen if self.silence_seconds is None else _until_silent(gen, self.silence_seconds)
        return await super().wait(watched, interval, timeout)

    async def cancel_safe(self, *, timeout: float = CANCEL_SECONDS) -> None:
        """psycopg calls this when its task is cancelled, and anyio would cancel that too."""
        with anyio.move_on_after(CANCEL_SECONDS, shield=True):
            await super().cancel_safe(timeout=timeout)

    async def close(self) -> None:
        """A backend that waits for a lock does not notice that its client has gone, so its statement is cancelled."""
        try:
            if not self.closed and self.pgconn.transaction_status == TransactionStatus.ACTIVE:
                with suppress(psycopg.Error):
                    await self.cancel_safe()
        finally:
            await super().close()

    @property
    def backslash_escapes(self) -> bool:
        return self.pgconn.parameter_status(b"standard_conforming_strings") != b"on"

    @contextmanager
    def for_own_queries(self) -> Iterator[None]:
        """For psycopg's own methods on a worker's connection, which the watchdog cannot see. Raises Setback."""
        usual, self.silence_seconds = self.silence_seconds, SILENCE_SECONDS
        try:
            yield
        except psycopg.Error as error:
            raise lost_connection(error) from None
        finally:
            self.silence_seconds = usual

    def check_durable(self) -> None:
        """Call it after a COMMIT that anything will rely on."""
        skipped, self._standby_was_skipped = self._standby_was_skipped, False
        if skipped:
            raise Setback(Cause.CONNECTION, "a commit's wait for the synchronous standby was cancelled")

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        self._standby_was_skipped |= gave_up_on_standby([notice.source_function])


async def connect(options: dict[str, Any]) -> Connection:
    """In autocommit mode. Raises Setback."""
    try:
        connection = await Connection.connect(autocommit=True, prepare_threshold=None, **options)
    except psycopg.Error as error:
        raise lost_connection(error) from None
    try:
        await _prepare(connection)
    except BaseException as error:
        await connection.close()
        raise (lost_connection(error) if isinstance(error, psycopg.Error) else error) from None
    return connection


async def _prepare(connection: Connection) -> None:
    connection.add_notice_handler(connection._on_notice)
    await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
    query = f"""select current_setting('default_transaction_isolation') not like 'read %', {INCARNATION},
                extract(epoch from current_setting('deadlock_timeout')::interval)::float8,
                current_setting('array_nulls')::bool, pg_backend_pid()"""
    connection.silence_seconds = float(connection.info.get_parameters().get("connect_timeout", 0)) or None
    started = time.monotonic()
    [row] = await (await connection.execute(query)).fetchall()
    connection.trip_seconds = time.monotonic() - started
    connection.has_strict_default, connection.incarnation, connection.deadlock_seconds, *_ = row
    *_, connection.has_array_nulls, backend = row
    connection.is_direct = is_own_backend(connection, backend)
    connection.prepare_threshold = sys.maxsize  # Only a statement that asks for it is prepared.
    connection.silence_seconds = None


def _until_silent(steps: PQGen[T], seconds: float) -> PQGen[T]:
    """psycopg resumes its generator at each interval, with a true value if the socket is ready."""
    heard_at = time.monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > seconds:
                raise Setback(Cause.CONNECTION, "the database stopped answering")
            wanted = steps.send(ready)
    except StopIteration as finished:
        result: T = finished.value
        return result


def lost_connection(error: Exception) -> Setback:
    text = " ".join(str(error).partition("\n")[0].split())
    # libpq gives no SQLSTATE for a refused connection.
    if re.search("too many (clients|connections)|connection slots are reserved|no more connections", text):
        return Setback(Cause.NO_CONNECTIONS, "the database has no free connection")
    if re.search("authentication failed|no password supplied", text):
        return Setback(Cause.SIGN_IN, text)
    return Setback(Cause.READ_ONLY if "read-only" in text else Cause.CONNECTION, text)
