"""The producer's own connection to PostgreSQL. It is driven through libpq, since psycopg bounds no wait."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from pgsluice.errors import QueueUnavailable
from pgsluice.queues.deadline import Deadline, Opener, TimedOut
from pgsluice.queues.runtime import is_socket_ready

# The server gives a statement up a little before we do. A backend that waits for a lock never notices that its
# client has gone, so otherwise each attempt would leave one behind.
SERVER_SHARE = 0.8
_BEGIN = b"begin isolation level read committed"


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

    async def call(self, deadline: Deadline, sql: bytes, values: Sequence[Any]) -> tuple[Any, ...]:
        """The one row of a statement, in a transaction of its own. A failure closes the connection."""
        # The wire is put back only after its last reply, so whatever interrupts us, nobody reads a stale one.
        wire, self._wire = self._wire, None
        if wire is None:
            raise NoReply("the connection is closed")
        try:
            row = await wire.transact(sql, values, deadline)
            self._wire = wire
        except (psycopg.OperationalError, TimedOut) as error:
            raise NoReply(first_line(error)) from None
        finally:
            if self._wire is None:
                wire.connection.close()
        return row

    def close(self) -> None:
        self._opener.abandon()
        self._drop()

    def _drop(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.connection.close()


class _Wire:
    def __init__(self, options: dict[str, Any]) -> None:
        self.connection = psycopg.connect(autocommit=True, **options)
        self._transformer = Transformer(self.connection)
        self._notices = notices = list[str | None]()
        self.connection.add_notice_handler(lambda notice: notices.append(notice.source_function))

    async def transact(self, sql: bytes, values: Sequence[Any], deadline: Deadline) -> tuple[Any, ...]:
        pgconn, transformer = self.connection.pgconn, self._transformer
        milliseconds = max(1, int(deadline.seconds_for_a_reply * SERVER_SHARE * 1000))
        dumped = transformer.dump_sequence(values, [PyFormat.BINARY] * len(values))
        self._notices.clear()
        pgconn.enter_pipeline_mode()
        # At a stricter level, which may be the database's default, the functions would act on stale snapshots.
        pgconn.send_query_params(_BEGIN, None)
        pgconn.send_query_params(b"set local lock_timeout = %d" % milliseconds, None)
        pgconn.send_query_params(sql, dumped, transformer.types, transformer.formats)
        pgconn.send_query_params(b"commit", None)
        pgconn.pipeline_sync()
        results = await _results(pgconn, deadline)
        pgconn.exit_pipeline_mode()
        if gave_up_on_standby(self._notices):
            raise NoReply("the wait for the synchronous standby was cancelled")
        transformer.set_pgresult(results[2])
        return transformer.load_row(0, tuple) or ()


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


def is_ready(connection: psycopg.BaseConnection[Any]) -> bool:
    """An idle connection with something to read has been told goodbye."""
    if connection.closed or connection.pgconn.transaction_status != TransactionStatus.IDLE:
        return False
    return not is_socket_ready(connection.fileno(), False, 0)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
