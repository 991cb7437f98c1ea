"""The producer's own connection to PostgreSQL. It is driven through libpq, since psycopg bounds no wait."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from pgsluice.errors import QueueUnavailable
from pgsluice.queues.deadline import SILENCE_SECONDS, Deadline, Opener, TimedOut
from pgsluice.queues.runtime import is_socket_ready

# The server gives a statement up a little before we do. A backend that waits for a lock never notices that its
# client has gone, so otherwise each attempt would leave one behind.
SERVER_SHARE = 0.8
# These are for `send_one`. A table that a vacuum has just emptied would otherwise be read whole, however it then grows.
# The warning is the one by which a commit says that it gave up on its standby.
_SETTINGS = b"""
    select pg_catalog.pg_backend_pid(), pg_catalog.set_config('lock_timeout', $1, $2),
        pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', $2),
        pg_catalog.set_config('enable_seqscan', 'off', $2), pg_catalog.set_config('jit', 'off', $2),
        pg_catalog.set_config('client_min_messages', 'warning', $2)"""
_FOR_TRANSACTION, _FOR_SESSION = b"true", b"false"


class ErrorReply(Exception):
    """The server refused the statement, so nothing was committed."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class NoReply(Exception):
    """The transaction may have committed, or may yet."""


class PostgresConnection:
    def __init__(self, options: dict[str, Any]) -> None:
        self._opener = Opener(partial(_Wire, options))
        self._wire: _Wire | None = None

    async def open(self, deadline: Deadline) -> None:
        """Make sure of a connection. Raises QueueUnavailable, with nothing written."""
        if self._wire is not None and is_ready(self._wire.connection):
            return
        self._drop()
        try:
            self._wire = await self._opener.open(deadline)
        except (psycopg.Error, TimedOut) as error:
            raise QueueUnavailable(f"PostgreSQL cannot be reached: {first_line(error)}") from None

    async def call(self, deadline: Deadline, sql: bytes, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The rows of a statement, in a transaction of its own. A failure closes the connection."""
        # The wire is put back only after its last reply, so whatever interrupts us, nobody reads a stale one.
        wire, self._wire = self._wire, None
        if wire is None:
            raise NoReply("the connection is closed")
        try:
            rows = await wire.transact(sql, values, deadline)
            self._wire = wire
        except (psycopg.OperationalError, TimedOut) as error:
            raise NoReply(first_line(error)) from None
        finally:
            if self._wire is None:
                wire.connection.close()
        return rows

    def close(self) -> None:
        self._opener.abandon()
        self._drop()

    def _drop(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.connection.close()


class _Wire:
    def __init__(self, options: dict[str, Any], silence_seconds: float) -> None:
        if silence_seconds < SILENCE_SECONDS:  # Otherwise the URL's own limit stands, which may be longer.
            options = options | {"connect_timeout": math.ceil(silence_seconds)}
        self.connection = psycopg.connect(autocommit=True, **options)
        self._transformer = Transformer(self.connection)
        self._notices = notices = list[str | None]()
        self.connection.add_notice_handler(lambda notice: notices.append(notice.source_function))
        self._is_direct: bool | None = None
        """Whether no pooler is in between. The first transaction finds out."""
        self._lock_milliseconds = 0
        self._prepared: dict[tuple[bytes, tuple[int, ...] | None], bytes] = {}

    async def transact(self, sql: bytes, values: Sequence[Any], deadline: Deadline) -> list[tuple[Any, ...]]:
        pgconn, transformer = self.connection.pgconn, self._transformer
        milliseconds = max(1, int(deadline.seconds_for_a_reply * SERVER_SHARE * 1000))
        dumped = transformer.dump_sequence(values, [PyFormat.BINARY] * len(values))
        self._notices.clear()
        pgconn.enter_pipeline_mode()
        (self._send_prepared if self._is_direct else self._send_in_block)(sql, dumped, milliseconds)
        pgconn.pipeline_sync()
        results = [result for result in await _results(pgconn, deadline) if result.status == ExecStatus.TUPLES_OK]
        pgconn.exit_pipeline_mode()
        if gave_up_on_standby(self._notices):
            raise NoReply("the wait for the synchronous standby was cancelled")
        if self._is_direct is None:
            self._is_direct = is_own_backend(self.connection, int(results[0].get_value(0, 0) or 0))
        transformer.set_pgresult(results[-1])
        return transformer.load_rows(0, results[-1].ntuples, tuple)

    def _send_in_block(self, sql: bytes, values: Sequence[Any], lock_milliseconds: int) -> None:
        """It leaves nothing in the session, which a pooler may give to another client."""
        pgconn = self.connection.pgconn
        # At a stricter level, which may be the database's default, the functions would act on stale snapshots.
        pgconn.send_query_params(b"begin isolation level read committed", None)
        pgconn.send_query_params(_SETTINGS, [b"%d" % lock_milliseconds, _FOR_TRANSACTION])
        pgconn.send_query_params(sql, values, self._transformer.types, self._transformer.formats)
        pgconn.send_query_params(b"commit", None)

    def _send_prepared(self, sql: bytes, values: Sequence[Any], lock_milliseconds: int) -> None:
        """The session keeps its settings and statements, which spares the server a quarter of a send's cost."""
        pgconn, signature = self.connection.pgconn, (sql, self._transformer.types)
        if not self._lock_milliseconds:
            pgconn.send_query_params(b"set transaction_isolation = 'read committed'", None)
            pgconn.send_query_params(b"set default_transaction_isolation = 'read committed'", None)
            pgconn.send_query_params(_SETTINGS, [b"%d" % lock_milliseconds, _FOR_SESSION])
        if lock_milliseconds != self._lock_milliseconds:
            pgconn.send_query_params(b"set lock_timeout = %d" % lock_milliseconds, None)
            self._lock_milliseconds = lock_milliseconds
        if signature not in self._prepared:
            self._prepared[signature] = b"pgsluice_%d" % len(self._prepared)
            pgconn.send_prepare(self._prepared[signature], *signature)
        pgconn.send_query_prepared(self._prepared[signature], values, self._transformer.formats)


async def _results(pgconn: PGconn, deadline: Deadline) -> list[PGresult]:
    while pgconn.flush():
        await deadline.ready(pgconn.socket, writing=True)
        pgconn.consume_input()
    results: list[PGresult] = []
    while True:
        while pgconn.is_busy():
            await deadline.ready(pgconn.socket)
            pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            if pgconn.status != psycopg.pq.ConnStatus.OK:
                raise NoReply("the connection was lost")
        elif result.status == ExecStatus.PIPELINE_SYNC:
            return results
        elif result.status == ExecStatus.FATAL_ERROR:
            raise _error_of(result)
        else:
            results.append(result)


def _error_of(result: PGresult) -> Exception:
    """Only the server's own refusal, from a backend that lives on, shows that nothing was committed."""
    sqlstate, severity = map(result.error_field, (DiagnosticField.SQLSTATE, DiagnosticField.SEVERITY_NONLOCALIZED))
    message = (result.error_field(DiagnosticField.MESSAGE_PRIMARY) or b"").decode(errors="replace")
    return ErrorReply(sqlstate.decode(), message) if sqlstate and severity == b"ERROR" else NoReply(message)


def gave_up_on_standby(notice_sources: Sequence[str | None]) -> bool:
    """A COMMIT that is cancelled while it waits for a synchronous standby succeeds, with only this warning."""
    return "SyncRepWaitForLSN" in notice_sources


def is_own_backend(connection: psycopg.BaseConnection[Any], backend: int) -> bool:
    """`backend` is what `pg_backend_pid()` gave. A pooler makes up the process id with which it greets its client."""
    return connection.pgconn.backend_pid == backend


def is_ready(connection: psycopg.BaseConnection[Any]) -> bool:
    """An idle connection with something to read has been told goodbye."""
    if connection.closed or connection.pgconn.transaction_status != TransactionStatus.IDLE:
        return False
    return not is_socket_ready(connection.fileno(), False, 0)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
