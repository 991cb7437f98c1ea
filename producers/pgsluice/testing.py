"""Producers for an application's own tests, which need no queue and no service."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pgsluice._send.drafts import Parcel, number
from pgsluice._send.outcomes import write_failed
from pgsluice.async_client import AsyncProducer, AsyncWriter
from pgsluice.client import Producer, Writer
from pgsluice.errors import WriteFailed
from pgsluice.queues.runtime import Asyncio, Blocking, Runtime
from pgsluice.wire.message import Body, Envelope, Priority
from pgsluice.wire.names import Lane, StreamName
from pgsluice.wire.rules import RULES_BY_NAME
from pgsluice.wire.sends import Span
from pgsluice.wire.shape import Operation, Shape
from pgsluice.wire.values import JSONB_OID, Typed, decode_rows

__all__ = ["AsyncImmediateProducer", "AsyncRecordingProducer", "ImmediateProducer", "RecordingProducer", "Write"]


@dataclass(frozen=True)
class Write:
    """One accepted write. Only the first four fields count in a comparison."""

    operation: Operation
    destination: str
    values: dict[Any, Any] = field(default_factory=dict)
    """By column. A call's are by name, or by position from 0."""
    where: dict[str, Any] = field(default_factory=dict)
    lane: Lane = field(default="row", compare=False)
    priority: Priority = field(default="normal", compare=False)
    idempotency_key: str | None = field(default=None, compare=False)
    transaction: int | None = field(default=None, compare=False)
    """The same for the writes of one transaction."""
    shape: Shape | None = field(default=None, compare=False, repr=False)
    """Has the options: `key`, `if_newer`, `create` and `ignore_conflict`."""


class _Local:
    """Takes the place of the queue and the service."""

    def __init__(self, runtime: Runtime, connection: Any) -> None:
        self.writes: list[Write] = []
        self._count = self._flushed = 0
        self._failures: dict[int, WriteFailed] = {}
        self._applier = None
        if connection is not None:
            from pgsluice_writer.immediate import Applier

            self._applier = Applier(connection, runtime)

    async def submit(self, parcel: Parcel) -> None:
        if parcel.accepted:
            return
        first = self._count + 1
        for message in number(parcel.drafts, first):
            self._count += message.rows
            self.writes += writes_of(message)
            for part, failure in await self._applier.apply(message) if self._applier else ():
                self._failures[message.first + part.start] = write_failed(failure.sqlstate, failure.message)
        parcel.accept("test", first)

    async def wait(self, spans: list[Span], timeout: float | None) -> None:
        for span in spans:
            self._raise_between(span.first, span.last)

    async def flush(self, timeout: float | None, check: bool) -> None:
        first, self._flushed = self._flushed + 1, self._count
        if check:
            self._raise_between(first, self._count)

    def close(self) -> None:
        """The connection is the test's own."""

    def _raise_between(self, first: int, last: int) -> None:
        if found := next((error for at, error in self._failures.items() if first <= at <= last), None):
            raise found


class RecordingProducer(Producer):
    """Validates writes as a Producer does, and keeps them in `writes`. Every receipt is good at once."""

    def __init__(self) -> None:
        self._start(None)

    def _start(self, connection: Any) -> None:
        self._port = self._backend = local = _Local(Blocking(), connection)
        self.writes = local.writes

    def using(self, connection: object) -> Writer:
        return self


class ImmediateProducer(RecordingProducer):
    """Also applies each write on a psycopg connection, inside any transaction that it has open."""

    def __init__(self, connection: Any) -> None:
        self._start(connection)


class AsyncRecordingProducer(AsyncProducer):
    """As RecordingProducer."""

    def __init__(self) -> None:
        self._start(None)

    def _start(self, connection: Any) -> None:
        self._port = self._backend = local = _Local(Asyncio(), connection)
        self.writes = local.writes

    def using(self, connection: object) -> AsyncWriter:
        return self


class AsyncImmediateProducer(AsyncRecordingProducer):
    """As ImmediateProducer, on an AsyncConnection."""

    def __init__(self, connection: Any) -> None:
        self._start(connection)


def writes_of(message: Envelope) -> list[Write]:
    body, lane = msgspec.msgpack.decode(message.body, type=Body), StreamName.parse(message.channel).lane
    options = body.options
    details = lane, options.priority, options.idempotency_key, message.first if options.atomic else None
    writes = []
    for run in body.runs:
        shape = msgspec.msgpack.decode(run.shape, type=Shape)
        names, count = [name or at for at, name in enumerate(shape.columns)], len(shape.columns)
        for row in decode_rows(run.rows):
            values = dict(zip(names, map(_plain, row[:count]), strict=True))
            for column, rule in zip(shape.columns, shape.rules, strict=False):
                values[column] = RULES_BY_NAME[rule](values[column]) if rule else values[column]
            where = dict(zip(shape.where, map(_plain, row[count:]), strict=True))
            writes.append(Write(shape.operation, str(shape.table), values, where, *details, shape))
    return writes


def _plain(value: object) -> object:
    if isinstance(value, Typed):
        return json.loads(value.text) if value.oid == JSONB_OID else value.text
    return list(map(_plain, value)) if isinstance(value, list) else value
