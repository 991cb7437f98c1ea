"""Appends to the queue inside the database, through the functions that `pgsluice serve` creates there."""

import re
import selectors
import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import InsufficientPrivilege, InvalidSchemaName, UndefinedFunction
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from pgsluice._send.outbox import Send
from pgsluice._send.outcomes import Progress, Span
from pgsluice.errors import InvalidSetting, OutcomeUnknown, QueueUnavailable, SluiceError
from pgsluice.queues import Unusable, channel_full
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.message import Verdict
from pgsluice.wire.names import quote_identifier

T = TypeVar("T")

# Without these, a connection whose peer has vanished looks alive for hours.
CONNECTION_DEFAULTS = {
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "target_session_attrs": "read-write",
    "fallback_application_name": "pgsluice",
}
# Weighing the queue reads a sample of it, so a producer does that only this often, or after using this
# share of the room that it saw.
WEIGH_SECONDS = 1.0
ROOM_SHARE = 16
# As the append function counts it.
ROW_OVERHEAD_BYTES = 128


def connection_options(url: str, connect_seconds: float = 5) -> dict[str, Any]:
    # libpq would take the rest of such a password for the host, and repeat it in its errors.
    if re.match(r"\w+://[^/?@]*(@[^/?]*|:[^/?@]*/[^?]*)@", url.strip()):
        raise InvalidSetting("the PostgreSQL URL is ambiguous: percent-encode @ as %40, and / as %2F")
    defaults = CONNECTION_DEFAULTS | {"connect_timeout": round(connect_seconds)}
    try:
        return defaults | conninfo_to_dict(url.strip()) | {"client_encoding": "UTF8"}
    except psycopg.Error:
        # libpq's own message can quote the password.
        raise InvalidSetting(
            "the PostgreSQL URL is malformed: use postgresql://user:password@host/database, percent-encoded"
        ) from None


class Appender:
    """Runs the queue's functions on any psycopg connection, whatever factories it was set up with."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        self._schema, self._runtime = quote_identifier(name), runtime
        self._allowances: dict[str, int] = {}
        """By channel, the bytes that may go before the queue is weighed again."""
        self._weighed_at = 0.0

    def check_connection(self, connection: object) -> None:
        kind = psycopg.Connection if self._runtime.blocking else psycopg.AsyncConnection
        if not isinstance(connection, kind):
            raise InvalidSetting(f"using() takes a psycopg.{kind.__name__}, not {type(connection).__name__}")

    def in_transaction(self, connection: Any) -> bool:
        return connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)

    async def append(self, connection: Any, send: Send) -> tuple[int, int]:
        """Returns the ids of the savepoint and the transaction that hold the messages, if they are the caller's."""
        if (now := time.monotonic()) - self._weighed_at > WEIGH_SECONDS:
            self._allowances, self._weighed_at = {}, now
        allowances = self._allowances
        for message in send.messages:
            allowances[message.channel] = allowances.get(message.channel, 0) - len(message.body) - ROW_OVERHEAD_BYTES
        weigh = any(allowances[message.channel] < 0 for message in send.messages)
        columns = zip(*((m.channel, m.first, m.rows, m.width, m.body) for m in send.messages), strict=True)
        full, room, savepoint_id, transaction_id = await self.call(
            connection,
            "append(%s, %s, %s, %s, %b::text[], %b::bigint[], %b::int[], %b::int[], %b::bytea[])",
            [send.producer, send.previous, send.idle, weigh, *map(list, columns)],
        )
        if full:
            raise channel_full(full)
        if room is not None:
            allowances.update({message.channel: room // ROOM_SHARE for message in send.messages})
        return int(savepoint_id or 0), int(transaction_id or 0)

    async def call(self, connection: Any, function: str, values: list[Any]) -> Any:
        kind: Any = psycopg.Cursor if self._runtime.blocking else psycopg.AsyncCursor
        cursor, result = kind(connection, row_factory=tuple_row), self._runtime.result
        try:
            await result(cursor.execute(f"select * from {self._schema}.{function}", values, prepare=False))
            return await result(cursor.fetchone())
        except (InvalidSchemaName, UndefinedFunction):
            raise Unusable(
                f"there is no queue in the schema {self._schema}: run `pgsluice serve` once to create it"
            ) from None
        except InsufficientPrivilege:
            raise Unusable(
                f"this role may not use the queue: grant it USAGE on the schema {self._schema}, "
                "and EXECUTE on its functions append and progress"
            ) from None
        except psycopg.Error as error:
            # Only the server's own refusal, on a connection that lives on, shows that nothing was committed.
            unclear = connection.broken or connection.info.transaction_status == TransactionStatus.ACTIVE
            kind = OutcomeUnknown if unclear else QueueUnavailable
            raise kind(f"PostgreSQL did not take the write: {_first_line(error)}") from error


class _Connection(psycopg.Connection[Any]):
    """psycopg has no timeout of its own for a server that has stopped answering."""

    attempt_seconds: float

    def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        return super().wait(gen, interval, self.attempt_seconds)


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    attempt_seconds: float

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        return await super().wait(gen, interval, self.attempt_seconds)


class PostgresLink:
    def __init__(self, options: dict[str, Any], name: str, runtime: Runtime, attempt_seconds: float) -> None:
        self._options, self._runtime, self._attempt_seconds = options, runtime, attempt_seconds
        self._appender = Appender(name, runtime)
        self._connection: Any = None

    async def append(self, send: Send) -> None:
        await self._open()
        try:
            await self._appender.append(self._connection, send)
        except QueueUnavailable:
            await self.close()  # The server may have become a standby.
            raise

    async def progress(self, span: Span) -> Progress:
        await self._open()
        try:
            sent, pending, forgotten, transaction, *verdict = await self._appender.call(
                self._connection, "progress(%s, %s, %s, %s, %s)", list(span)
            )
        except SluiceError as error:
            await self.close()
            raise QueueUnavailable(str(error)) from None
        return Progress(sent, pending, forgotten, None if verdict[0] is None else Verdict(*verdict), transaction)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await self._runtime.result(connection.close())

    async def _open(self) -> None:
        if self._connection is not None and is_ready(self._connection):
            return
        await self.close()
        kind: Any = _Connection if self._runtime.blocking else _AsyncConnection
        try:
            self._connection = await self._runtime.result(kind.connect(autocommit=True, **self._options))
            self._connection.attempt_seconds = self._attempt_seconds
        except psycopg.Error as error:
            raise QueueUnavailable(f"PostgreSQL cannot be reached: {_first_line(error)}") from None


def is_ready(connection: psycopg.BaseConnection[Any]) -> bool:
    """An idle connection with something to read has been told goodbye."""
    if connection.closed or connection.pgconn.transaction_status != TransactionStatus.IDLE:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return not selector.select(0)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or "it did not answer in time"
