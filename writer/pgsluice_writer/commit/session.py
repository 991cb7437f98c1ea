"""A worker's connection, driven through libpq's pipeline mode.

psycopg's own `executemany` cannot say which of its statements failed, and keeps named prepared statements,
which go stale and which PgBouncer loses. Here only the unnamed statement is ever used.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import msgspec
import psycopg
from msgspec.structs import replace
from psycopg.abc import Buffer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from pgsluice.queues.postgres.connection import is_ready
from pgsluice_writer.connection import Connection, connect, lost_connection
from pgsluice_writer.errors import Cause, Fault, Refused, Setback

# How many statements are sent before the event loop gets a turn, and an early error can stop the rest.
STRETCH = 256


class Command(msgspec.Struct, gc=False):
    sql: bytes
    values: Sequence[Buffer | None] = ()
    types: Sequence[int] = ()
    formats: Sequence[int] | None = None
    replan: bool = False
    """Parse it again even if the last command was the same."""


class Reply(msgspec.Struct, gc=False):
    count: int
    rows: Sequence[list[bytes | None]] = ()


class Runner(Protocol):
    async def run(self, commands: Iterable[Command]) -> list[Reply]: ...


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._pgconn = connection, connection.pgconn
        self.trips = 0
        """Round trips so far."""
        self.backend = 0
        """The server process of its last transaction. Behind a pooler it changes."""
        self.silent_since: float | None = None
        """While it waits for the server, when it last heard from it or could send to it."""

    @classmethod
    async def open(cls, options: dict[str, Any]) -> Self:
        return cls(await connect(options))

    @property
    def usable(self) -> bool:
        return is_ready(self.connection) and not self._pgconn.pipeline_status

    async def close(self) -> None:
        await self.connection.close()

    async def run(self, commands: Iterable[Command]) -> list[Reply]:
        """Run commands in order, in one round trip, up to the first that fails or that `commands` refuses."""
        exchange = _Exchange(self._pgconn)
        self.trips += 1
        try:
            self._pgconn.enter_pipeline_mode()
            try:
                for command in commands:
                    exchange.send(command)
                    if exchange.sent % STRETCH == 0:
                        await self._flush()
                        await asyncio.sleep(0)
                        exchange.collect()
                        if exchange.refused:
                            break
            except Refused as refused:
                exchange.unsent = Refused(refused.fault, exchange.sent)
            exchange.sync()
            await self._flush()
            while not exchange.collect():
                await self._wait()
            self._pgconn.exit_pipeline_mode()
        except psycopg.OperationalError as error:
            raise lost_connection(error) from None
        if failure := exchange.refused or exchange.unsent:
            raise failure
        return exchange.replies

    async def copy(self, sql: bytes, data: Buffer) -> None:
        pgconn = self._pgconn
        self.trips += 2
        try:
            pgconn.send_query_params(sql, None)
            result = await self._result()
            if result is not None and result.status == ExecStatus.COPY_IN:
                while not pgconn.put_copy_data(data):
                    await self._flush()
                while not pgconn.put_copy_end():
                    await self._flush()
                result = await self._result()
            while await self._result() is not None:
                pass
        except psycopg.OperationalError as error:
            raise lost_connection(error) from None
        if result is not None and result.status != ExecStatus.COMMAND_OK:
            fault = fault_of(result, False)
            # Data that no longer fits a column's type reads as a protocol violation, though the connection is sound.
            raise Refused(replace(fault, sqlstate="22P03") if fault.sqlstate == "08P01" else fault)

    async def rollback(self) -> None:
        """One that was interrupted in mid-statement is closed instead."""
        status = self._pgconn.transaction_status
        if self._pgconn.pipeline_status or status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
            await self.close()
        elif status != TransactionStatus.IDLE:
            await self.run([Command(b"rollback")])

    async def _result(self) -> PGresult | None:
        await self._flush()
        while self._pgconn.is_busy():
            await self._wait()
            self._pgconn.consume_input()
        return self._pgconn.get_result()

    async def _flush(self) -> None:
        while self._pgconn.flush():
            await self._wait(writing=True)
            self._pgconn.consume_input()  # Or the server, unable to write, would stop reading.

    async def _wait(self, writing: bool = False) -> None:
        loop, socket, ready = asyncio.get_running_loop(), self._pgconn.socket, asyncio.Event()
        loop.add_reader(socket, ready.set)
        if writing:
            loop.add_writer(socket, ready.set)
        self.silent_since = time.monotonic()
        try:
            await ready.wait()
        finally:
            self.silent_since = None
            loop.remove_reader(socket)
            if writing:
                loop.remove_writer(socket)


class _Exchange:
    """Matches one pipeline's results to its commands."""

    def __init__(self, pgconn: Any) -> None:
        self._pgconn = pgconn
        self._prepared: tuple[bytes, Sequence[int]] = (b"", ())
        self._expected: deque[bool] = deque()
        """For each result to come, whether it is only the parse of a command."""
        self.sent = 0
        self.replies: list[Reply] = []
        self.refused: Refused | None = None
        self.unsent: Refused | None = None

    def send(self, command: Command) -> None:
        if command.replan or self._prepared != (command.sql, command.types):
            self._prepared = (command.sql, command.types)
            self._pgconn.send_prepare(b"", command.sql, command.types)
            self._expected.append(True)
        self._pgconn.send_query_prepared(b"", command.values, command.formats)
        self._expected.append(False)
        self.sent += 1

    def sync(self) -> None:
        self._pgconn.pipeline_sync()

    def collect(self) -> bool:
        """Take the results that have arrived. True after the last."""
        pgconn, expected = self._pgconn, self._expected
        pgconn.consume_input()
        gap = False
        while not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:
                if gap:  # One None ends a command's results; two mean that nothing more is due.
                    break
                gap = True
                continue
            gap, status = False, result.status
            if status == _SYNC:
                return True
            parsing = expected.popleft() if expected else False
            if status == _ERROR:
                self.refused = self.refused or Refused(fault_of(result, parsing), len(self.replies))
            elif not parsing and not self.refused:
                self.replies.append(reply_of(result))
        return False


_SYNC, _ERROR, _TUPLES = map(int, (ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR, ExecStatus.TUPLES_OK))


def reply_of(result: PGresult) -> Reply:
    if result.status != _TUPLES:
        return Reply(result.command_tuples or 0)
    columns = range(result.nfields)
    return Reply(
        result.ntuples, [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    )


def fault_of(result: PGresult, parsing: bool) -> Fault:
    def field(code: DiagnosticField) -> str | None:
        value = result.error_field(code)
        return None if value is None else value.decode(errors="replace")

    sqlstate, context = field(DiagnosticField.SQLSTATE), field(DiagnosticField.CONTEXT)
    if sqlstate is None or field(DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
        raise Setback(Cause.CONNECTION, f"the database closed the connection (SQLSTATE {sqlstate or 'none'})")
    lacks_grant = field(DiagnosticField.SOURCE_FUNCTION) == "aclcheck_error" and context is None
    return Fault(
        sqlstate,
        field(DiagnosticField.MESSAGE_PRIMARY) or "",
        field(DiagnosticField.MESSAGE_DETAIL),
        field(DiagnosticField.MESSAGE_HINT),
        general=parsing or lacks_grant,
        about_a_value=_is_about_a_value(context, field(DiagnosticField.SOURCE_FILE)),
    )


def _is_about_a_value(context: str | None, source_file: str | None) -> bool:
    # The server's words depend on its language, but a parameter's number does not.
    in_parameter = re.fullmatch(r"[^\n\"]*\$\d+( = '.*')?", context or "", re.DOTALL)
    return bool(in_parameter or re.match("lwgeom|gserialized|geography|postgis|rtpg", source_file or ""))
