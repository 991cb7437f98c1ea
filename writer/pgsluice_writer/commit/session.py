"""A worker's connection, driven through libpq's pipeline mode.

psycopg's own `executemany` cannot say which of its statements failed. It also keeps named prepared statements, which
go stale and which PgBouncer loses. Here a statement is prepared for one round trip only, unless `kept` has it.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import psycopg
from msgspec.structs import replace
from psycopg.abc import Buffer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from pgsluice.queues.postgres.connection import is_ready
from pgsluice_writer.commit.kept import KeptStatements, Signature
from pgsluice_writer.connection import Connection, connect, lost_connection
from pgsluice_writer.errors import TRANSACTION_TIMEOUT, Cause, Failed, Failure, Setback
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply

# This many statements are sent before the event loop gets a turn, and an early error can stop the rest.
COMMANDS_BETWEEN_LOOKS = 256
CANCEL_AGAIN_SECONDS = 0.1
# PgBouncer sets these for its client with SET, so RESET ALL loses them.
_CLIENT_SETTINGS = ("client_encoding", "TimeZone", "DateStyle", "IntervalStyle", "standard_conforming_strings")
DEALLOCATE = Command(b"deallocate all", replan=True)
_SYNC, _ERROR, _TUPLES = map(int, (ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR, ExecStatus.TUPLES_OK))


class Runner(Protocol):
    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        """Run the commands in order, and add to `replies` for those that want one. Raises Failed at the first error."""


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._pgconn = connection, connection.pgconn
        self.trips = 0
        """How many round trips it has made."""
        self.trip_seconds = connection.trip_seconds
        """The quickest of them."""
        self.cancel_at = math.inf
        """Whatever the server is still running for it at this time is cancelled."""
        self.backend = 0
        """The server process of its last transaction. Behind a pooler this changes."""
        self.silent_since: float | None = None
        """While it waits for the server, this is when it last heard from it or could send to it."""
        self.cancel_after_lock_seconds: float | None = None
        """If set, its statements have no lock timeout, and the watchdog is to cancel one that waits this long."""
        self.was_cancelled = False
        self.blocked_by = ""
        """The sessions that the watchdog last saw it wait for."""
        self.reserved_prefixes: tuple[float, set[str]] = (-math.inf, set())
        """When it last asked which prefixes of settings are the server's or an extension's, and the answer."""
        self.kept = KeptStatements()
        self.reset_commands = _reset_commands(connection)

    @classmethod
    async def open(cls, options: dict[str, Any]) -> Self:
        return cls(await connect(options))

    @property
    def usable(self) -> bool:
        return is_ready(self.connection) and not self._pgconn.pipeline_status

    @property
    def is_idle(self) -> bool:
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    def take_cancellation(self) -> bool:
        """Whether the watchdog has cancelled a statement since this was last asked."""
        was_cancelled, self.was_cancelled = self.was_cancelled, False
        return was_cancelled

    async def close(self) -> None:
        await self.connection.close()

    async def run(self, commands: Iterable[Command], replies: list[Reply], by_name: bool = False) -> None:
        """As `Runner.run`, in one round trip. `by_name` suits commands that alternate among a few statements."""
        exchange = _Exchange(self, replies, by_name)
        await self._round_trip([(exchange, commands)])
        if by_name:
            self.kept.clear(is_certain=not exchange.failed)
        if exchange.error:
            raise exchange.error

    async def replies(self, commands: Iterable[Command], by_name: bool = False) -> list[Reply]:
        await self.run(commands, replies := list[Reply](), by_name)
        return replies

    async def run_apart(self, groups: Sequence[Iterable[Command]]) -> list[Failed | None]:
        """Run each group, even after an error in another, all in one round trip. Returns the error of each."""
        exchanges = [_Exchange(self, [], by_name=False) for _ in groups]
        await self._round_trip(list(zip(exchanges, groups, strict=True)))
        return [exchange.error for exchange in exchanges]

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
            failure = failure_of(result, False)
            # Data that no longer fits a column's type reads as a protocol violation, though the connection is sound.
            raise Failed(replace(failure, sqlstate="22P03") if failure.sqlstate == "08P01" else failure, MANY_WRITES)

    async def rollback(self) -> None:
        """A session that was interrupted in mid-statement is closed instead."""
        status, self.cancel_after_lock_seconds = self._pgconn.transaction_status, None
        if self._pgconn.pipeline_status or status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
            await self.close()
        elif status != TransactionStatus.IDLE:
            await self.run([Command(b"rollback")], [])

    async def _round_trip(self, groups: Sequence[tuple["_Exchange", Iterable[Command]]]) -> None:
        started, self.trips = time.monotonic(), self.trips + 1
        try:
            self._pgconn.enter_pipeline_mode()
            for exchange, commands in groups:
                await self._send(exchange, commands, is_next_to_answer=exchange is groups[0][0])
                self._pgconn.pipeline_sync()
            await self._flush()
            for exchange, _ in groups:
                while not exchange.collect():
                    await self._wait()
            self._pgconn.exit_pipeline_mode()
        except psycopg.OperationalError as error:
            raise lost_connection(error) from None
        self.trip_seconds = min(self.trip_seconds, time.monotonic() - started)

    async def _send(self, exchange: "_Exchange", commands: Iterable[Command], is_next_to_answer: bool) -> None:
        try:
            for count, command in enumerate(commands, 1):
                exchange.send(command)
                if count % COMMANDS_BETWEEN_LOOKS == 0 and is_next_to_answer:
                    await self._flush()
                    await asyncio.sleep(0)
                    exchange.collect()
                    if exchange.failed:
                        return
        except Failed as failed:
            exchange.unsent = failed
        if exchange.by_name:
            # It must come last. PgBouncer forgets every name when the reply passes, even those sent after it.
            exchange.send(DEALLOCATE)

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
            await (ready.wait() if self.cancel_at == math.inf else self._wait_and_cancel(ready))
        finally:
            self.silent_since = None
            loop.remove_reader(socket)
            if writing:
                loop.remove_writer(socket)

    async def _wait_and_cancel(self, ready: asyncio.Event) -> None:
        """The server ignores a cancel that comes between two statements, so it is repeated."""
        if time.monotonic() >= self.cancel_at:
            await self.connection.cancel_safe()
        while not ready.is_set():
            try:
                async with asyncio.timeout(max(self.cancel_at - time.monotonic(), CANCEL_AGAIN_SECONDS)):
                    await ready.wait()
            except TimeoutError:
                await self.connection.cancel_safe()


class _Exchange:
    """Sends a pipeline's commands up to one Sync, and matches its results to them."""

    def __init__(self, session: Session, replies: list[Reply], by_name: bool) -> None:
        self._pgconn: Any = session.connection.pgconn
        self._replies, self.by_name, self._kept = replies, by_name, session.kept
        self._may_keep = session.connection.is_direct and not by_name
        self._unnamed: Signature | None = None
        self._names: dict[Signature, bytes] = {}
        self._expected: deque[tuple[Command, bool]] = deque()
        """The command of each result to come, and whether that result is only of parsing it."""
        self.failed: Failed | None = None
        self.unsent: Failed | None = None
        """It comes after everything that was sent, so it counts only if all of that succeeded."""

    @property
    def error(self) -> Failed | None:
        return self.failed or self.unsent

    def send(self, command: Command) -> None:
        statement, name = (command.sql, command.types), b""
        if (self.by_name or (command.is_kept and self._may_keep)) and not command.replan:
            if not (name := self._names.get(statement) or self._kept.names.get(statement, b"")):
                name = self._names[statement] = self._kept.new_name()
                self._prepare(name, command)
        elif command.replan or self._unnamed != statement:
            self._unnamed = statement
            self._prepare(name, command)
        if command.only_describes:
            self._pgconn.send_describe_prepared(name)
        else:
            self._pgconn.send_query_prepared(name, command.values, command.formats, command.has_binary_reply)
        self._expected.append((command, False))

    def collect(self) -> bool:
        """Take the results that have arrived. True after the last."""
        pgconn, expected, was_none = self._pgconn, self._expected, False
        pgconn.consume_input()
        while not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:
                if was_none:  # One None ends a command's results, and two mean that nothing more is due.
                    break
                was_none = True
                continue
            was_none, status = False, result.status
            if status == _SYNC:
                return True
            command, is_parsing = expected.popleft() if expected else (DEALLOCATE, False)
            if status == _ERROR:
                self.failed = self.failed or Failed(failure_of(result, is_parsing), command.write, command.table)
            elif self.failed:
                continue
            elif is_parsing and command.is_kept and self._may_keep and not command.replan:
                statement = command.sql, command.types
                self._kept.add(statement, self._names[statement], command.expires)
            elif command.wants_reply and not is_parsing:
                self._replies.append(reply_of(command, result))
            elif command.take_rows and not is_parsing:
                reply_of(command, result)
        return False

    def _prepare(self, name: bytes, command: Command) -> None:
        self._pgconn.send_prepare(name, command.sql, command.types)
        self._expected.append((command, True))


def reply_of(command: Command, result: PGresult) -> Reply:
    columns = range(result.nfields)
    if command.only_describes:
        parameters: list[bytes | None] = [b"%d" % result.param_type(at) for at in range(result.nparams)]
        return Reply(0, [parameters, [b"%d" % result.ftype(at) for at in columns], list(map(result.fname, columns))])
    if result.status != _TUPLES:
        return Reply(result.command_tuples or 0)
    rows = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    return command.reply(result.ntuples, rows)


def failure_of(result: PGresult, is_parsing: bool) -> Failure:
    """Raises Setback if the error has ended the connection."""

    def field(code: DiagnosticField) -> str | None:
        value = result.error_field(code)
        return None if value is None else value.decode(errors="replace")

    sqlstate, context = field(DiagnosticField.SQLSTATE), field(DiagnosticField.CONTEXT)
    if sqlstate == TRANSACTION_TIMEOUT:  # It ends the connection too.
        raise Setback(Cause.RESOURCES, f"the transaction timed out (SQLSTATE {sqlstate})", may_be_size=True)
    if sqlstate is None or field(DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
        raise Setback(Cause.CONNECTION, f"the database closed the connection (SQLSTATE {sqlstate or 'none'})")
    source = field(DiagnosticField.SOURCE_FUNCTION)
    lacks_grant = source == "aclcheck_error" and context is None
    return Failure(
        sqlstate,
        field(DiagnosticField.MESSAGE_PRIMARY) or "",
        field(DiagnosticField.MESSAGE_DETAIL),
        field(DiagnosticField.MESSAGE_HINT),
        is_general=is_parsing or lacks_grant,
        is_of_parent="FOR KEY SHARE OF x" in (context or ""),
        is_outage=source in ("GetNewMultiXactId", "GetNewTransactionId"),
    )


def _reset_commands(connection: Connection) -> list[Command]:
    """What undoes all that users' code may leave in a session. DISCARD ALL cannot run in a pipeline."""
    values = [connection.pgconn.parameter_status(name.encode()) for name in _CLIENT_SETTINGS]
    restore = ", ".join(f"pg_catalog.set_config('{name}', ${at}, false)" for at, name in enumerate(_CLIENT_SETTINGS, 1))
    resets = (b"reset session authorization", b"reset role", b"reset all", b"close all", b"discard temp")
    return [*map(Command, resets), Command(f"select pg_catalog.pg_advisory_unlock_all(), {restore}".encode(), values)]
