"""Applies one message at once, on somebody else's connection, for `pgsluice.testing`."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row

from pgsluice.queues.runtime import Runtime
from pgsluice.wire.message import Envelope
from pgsluice.wire.returned import ReturnedValues
from pgsluice_writer.batch import Message, Part
from pgsluice_writer.catalog.model import Destinations, Key, keys_of_shape
from pgsluice_writer.catalog.query import query_destinations
from pgsluice_writer.commit.definitions import with_definitions
from pgsluice_writer.commit.execute import Execution, Tally
from pgsluice_writer.commit.parser import Server
from pgsluice_writer.commit.parsing import with_parses
from pgsluice_writer.commit.savepoints import AS_IF_COMMITTED, RELEASE, SAVE, UNDO
from pgsluice_writer.commit.session import failure_of, reply_of
from pgsluice_writer.commit.settings import FIND_RESERVED_PREFIXES, failing_reserved_settings, prefixes_in, set_local
from pgsluice_writer.decode.body import open_body
from pgsluice_writer.decode.runs import Unit, units_of
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.ledger.returned import values_for_receipts
from pgsluice_writer.statement.binding import statement_for


class Applier:
    def __init__(self, connection: Any, runtime: Runtime) -> None:
        self.connection, self._runtime, self._binder = connection, runtime, Binder(connection)
        self._taken: set[str] = set()

    async def apply(self, envelope: Envelope) -> tuple[list[FailedWrite], list[ReturnedValues]]:
        content = open_body(envelope.body, envelope.rows, envelope.channel)
        message = Message("", envelope.first, envelope.rows, envelope.body, content, envelope.channel)
        destinations = await self._describe({key for shape in content.shapes for key in keys_of_shape(shape)})
        statements = [statement_for(shape, destinations) for shape in content.shapes]
        destinations = await with_definitions(destinations, statements, self._replies)
        parts, failed, tally = [Part(message, 0, message.rows)], [], Tally()
        backslash_escapes = self.connection.pgconn.parameter_status(b"standard_conforming_strings") != b"on"
        destinations = await with_parses(destinations, parts, Server(self._ask, self._describe, "", backslash_escapes))
        if content.options.settings:
            parts = failing_reserved_settings(parts, prefixes_in(*await self._replies([FIND_RESERVED_PREFIXES])))
        for unit in units_of(parts, destinations):
            if unit.digest not in self._taken and (failure := unit.failure or await self._attempt(unit, tally)):
                failed.append(FailedWrite(unit.part, failure))
        return failed, [values for _, values in values_for_receipts(parts, failed, tally.returned)]

    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        for each in commands:
            pgconn = self.connection.pgconn
            if not each.only_describes:
                result = pgconn.exec_params(
                    each.sql, each.values, each.types or None, each.formats, each.has_binary_reply
                )
            elif (result := pgconn.prepare(b"", each.sql, each.types)).status != ExecStatus.FATAL_ERROR:
                result = pgconn.describe_prepared(b"")
            if result.status == ExecStatus.FATAL_ERROR:
                raise Failed(failure_of(result, False), each.write)
            if each.wants_reply:
                replies.append(reply_of(each, result))

    async def _describe(self, keys: Collection[Key]) -> Destinations:
        """The server would take seconds to compile the catalog's queries, which run in milliseconds."""
        is_local = not self.connection.autocommit or self.connection.pgconn.transaction_status != TransactionStatus.IDLE
        set_jit = "select set_config('jit', $1, $2)"
        [(usual,)] = await self._fetch("select current_setting('jit')", [])
        await self._fetch(set_jit, ["off", is_local])
        try:
            return await query_destinations(self._fetch, keys, {})
        finally:
            if self.connection.pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS):
                await self._fetch(set_jit, [usual, is_local])

    async def _save(self) -> list[Command]:
        """Sets a savepoint, in a transaction of its own if need be. Returns what ends that."""
        is_idle = self.connection.pgconn.transaction_status == TransactionStatus.IDLE
        await self.run([Command(b"begin"), SAVE] if is_idle else [SAVE], [])
        return [Command(b"commit")] if is_idle and self.connection.autocommit else []

    async def _ask(self, commands: list[Command]) -> list[Reply]:
        end = await self._save()
        try:
            return await self._replies(commands)
        finally:
            await self.run([UNDO, RELEASE, *end], [])

    async def _attempt(self, unit: Unit, tally: Tally) -> Failure | None:
        end = await self._save()
        restore = await self._restoring(unit.runs[0].settings)
        execution, savepoints = Execution(self, self._binder), 1
        try:
            await execution.add_in_order([(0, unit)])
            tally.returned |= (await execution.finish()).returned
            savepoints = 2
            await self.run(AS_IF_COMMITTED, [])
        except Failed as failed:
            await self.run([UNDO, RELEASE] * savepoints + end, [])
            return failed.failure
        await self.run([*restore, RELEASE, *end], [])
        if unit.digest:
            self._taken.add(unit.digest)
        return None

    async def _restoring(self, settings: Collection[str]) -> list[Command]:
        """The caller's transaction goes on after the write, and may have values of its own for these."""
        asked = [Command(b"select current_setting($1, true)", [name.encode()], wants_reply=True) for name in settings]
        values = [reply.rows[0][0] for reply in await self._replies(asked)]
        before = {name: None if value is None else value.decode() for name, value in zip(settings, values, strict=True)}
        return [set_local(before, None)] if before else []

    async def _replies(self, commands: Iterable[Command]) -> list[Reply]:
        await self.run(commands, replies := list[Reply]())
        return replies

    async def _fetch(self, sql: str, values: Sequence[object]) -> list[Any]:
        kind: Any = psycopg.RawCursor if self._runtime.blocking else psycopg.AsyncRawCursor
        cursor = kind(self.connection, row_factory=tuple_row)
        await self._runtime.result(cursor.execute(sql, values))
        return list(await self._runtime.result(cursor.fetchall()))
