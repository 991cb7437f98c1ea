"""Applies one message at once, on somebody else's connection, for `pgsluice.testing`."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row

from pgsluice.queues.runtime import Runtime
from pgsluice.wire.message import Message
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.catalog.query import query_tables
from pgsluice_writer.commit.calls import prepare_call
from pgsluice_writer.commit.execute import Execution
from pgsluice_writer.commit.session import Command, Reply, fault_of, reply_of
from pgsluice_writer.commit.transaction import IMMEDIATE, RELEASE, SAVE, UNDO
from pgsluice_writer.decode.body import open_body
from pgsluice_writer.decode.runs import units_of
from pgsluice_writer.errors import Refused
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Failure
from pgsluice_writer.order.plan import Step, in_order

# Checks deferred constraints as a commit would, and leaves them deferred for the rest of the transaction.
_AS_IF_COMMITTED = [SAVE, IMMEDIATE, UNDO, RELEASE]


class Applier:
    def __init__(self, connection: Any, runtime: Runtime) -> None:
        self.connection, self._runtime, self._binder = connection, runtime, Binder(connection)
        self._keys: set[str] = set()

    async def apply(self, message: Message) -> list[Failure]:
        entry = Entry("", message.first, message.rows, message.width, message.body, channel=message.channel)
        open_body(entry)
        whole, (shape, _) = Part(entry, 0, entry.rows), entry.runs[0]
        if shape.operation == "call":
            try:
                command, digest = await prepare_call(self, self._binder, whole)
            except Refused as refused:
                return [Failure(whole, refused.fault)]
            return await self._attempt(whole, digest, [], [command])
        tables = await query_tables(self._fetch, list({shape.table for shape, _ in entry.runs}))
        failures = []
        for unit in units_of([whole], tables):
            if unit.fault:
                failures.append(Failure(unit.part, unit.fault))
            else:
                failures += await self._attempt(unit.part, unit.digest, in_order(unit.runs), [])
        return failures

    async def run(self, commands: Iterable[Command]) -> list[Reply]:
        replies = []
        for command in commands:
            result = self.connection.pgconn.exec_params(command.sql, command.values, command.types, command.formats)
            if result.status == ExecStatus.FATAL_ERROR:
                raise Refused(fault_of(result, False))
            replies.append(reply_of(result))
        return replies

    async def _attempt(
        self, part: Part, digest: str | None, steps: list[Step], commands: list[Command]
    ) -> list[Failure]:
        if digest in self._keys:
            return []
        is_idle = self.connection.pgconn.transaction_status == TransactionStatus.IDLE
        end = [Command(b"commit")] * (is_idle and self.connection.autocommit)
        await self.run([Command(b"begin")] * is_idle + [SAVE])
        depth = 1
        try:
            await Execution(self, self._binder).run(steps, after=commands)
            depth = 2
            await self.run(_AS_IF_COMMITTED)
        except Refused as refused:
            await self.run([UNDO, RELEASE] * depth + end)
            return [Failure(part, refused.fault)]
        await self.run([RELEASE, *end])
        if digest:
            self._keys.add(digest)
        return []

    async def _fetch(self, sql: str, values: Sequence[object]) -> list[Any]:
        kind: Any = psycopg.RawCursor if self._runtime.blocking else psycopg.AsyncRawCursor
        cursor = kind(self.connection, row_factory=tuple_row)
        await self._runtime.result(cursor.execute(sql, values))
        return list(await self._runtime.result(cursor.fetchall()))
