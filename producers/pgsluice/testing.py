"""Producers for an application's own tests, which need no queue and no service."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pgsluice._send.background.writer import WhenFull, drops_when_full
from pgsluice._send.context import Context
from pgsluice._send.drafts import Parcel, accept, number
from pgsluice._send.outcomes import error_for
from pgsluice.async_client import AsyncProducer, AsyncWriter
from pgsluice.client import Producer, Writer
from pgsluice.errors import InvalidSetting
from pgsluice.queues.runtime import Asyncio, Blocking, Runtime
from pgsluice.wire.columns import Columns, holds_columns, unpack
from pgsluice.wire.message import Body, Envelope, Priority, Result, Tag
from pgsluice.wire.names import Lane, StreamName
from pgsluice.wire.returned import pack_returned
from pgsluice.wire.rules import RULES_BY_NAME
from pgsluice.wire.sends import SIGNING_KEY, Progress, Span
from pgsluice.wire.shape import Operation, Shape
from pgsluice.wire.values import JSONB_OID, Typed, decode_rows, decode_values, encode_row

__all__ = ["AsyncImmediateProducer", "AsyncRecordingProducer", "ImmediateProducer", "RecordingProducer", "Write"]


@dataclass(frozen=True)
class Write:
    """One accepted write. Only the first four fields count in a comparison."""

    operation: Operation
    destination: str
    values: dict[Any, Any] = field(default_factory=dict)
    """By column. A call's are by name or by position, and a statement's by position, from 0."""
    where: dict[str, Any] = field(default_factory=dict)
    lane: Lane = field(default="row", compare=False)
    priority: Priority = field(default="normal", compare=False)
    idempotency_key: str | None = field(default=None, compare=False)
    transaction: int | None = field(default=None, compare=False)
    """The same for the writes of one transaction."""
    shape: Shape | None = field(default=None, compare=False, repr=False)
    """Has the method's options, such as `key`, `if_newer`, `guard` and `returning`, and a statement's `query`."""
    application: str = field(default="", compare=False)
    settings: dict[str, str] = field(default_factory=dict, compare=False)
    tags: dict[str, Tag] = field(default_factory=dict, compare=False)


class _Local:
    """Takes the place of the queue and the service."""

    def __init__(self, runtime: Runtime, connection: Any) -> None:
        self.writes: list[Write] = []
        self._count = self._flushed = 0
        self._failures: list[Result] = []
        self._returned: dict[int, bytes] = {}
        self._applier = None
        if connection is not None:
            try:
                from pgsluice_writer.immediate import Applier
            except ModuleNotFoundError:
                raise InvalidSetting("applying writes needs the whole of pgsluice, and not only its producer") from None
            self._applier = Applier(connection, runtime)

    async def submit(self, parcel: Parcel) -> None:
        if parcel.accepted:
            return
        first = self._count + 1
        for message in number(parcel.drafts, first):
            self._count += message.rows
            self.writes += writes_of(message)
            if self._applier:
                failures, returned = await self._applier.apply(message)
                self._failures += [Result(*part.numbers, each.sqlstate, each.message) for part, each, _ in failures]
                self._returned |= {values.number: values.data for values in returned}
        accept([parcel], parcel.drafts, "test", first, None)

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        return list(map(self._progress, spans))

    async def flush(self, timeout: float | None, check: bool) -> None:
        first, self._flushed = self._flushed + 1, self._count
        if check and (failures := self._failures_between(first, self._count)):
            raise error_for(failures[0])

    def watch(self, gathering: object) -> None:
        """A test's writes are taken on its own thread alone."""

    async def close(self) -> None:
        """The connection is the test's own."""

    def _progress(self, span: Span) -> Progress:
        failures = self._failures_between(span.first, span.last)
        failed = len(failures) if (span.channel or "").startswith("bulk:") else 0
        returned = self._returned.get(span.first, pack_returned([]))
        return Progress(self._count, False, 0, failures[0] if failures else None, None, failed, returned, SIGNING_KEY)

    def _failures_between(self, first: int, last: int) -> list[Result]:
        return [result for result in self._failures if first <= result.first <= last]


class RecordingProducer(Producer):
    """Validates writes as a Producer does, and keeps them in `writes`. Every receipt is good at once."""

    def __init__(self, *, application: str | None = None) -> None:
        self._start(None, application)

    def _start(self, connection: Any, application: str | None) -> None:
        self._port = self._backend = local = _Local(Blocking(), connection)
        self.writes, self._context = local.writes, Context.of_application(application)

    def using(self, connection: object) -> Writer:
        return self

    def background(self, *, when_full: WhenFull = "wait") -> Producer:
        drops_when_full(when_full)
        return self


class ImmediateProducer(RecordingProducer):
    """Also applies each write on a psycopg connection, inside any transaction that it has open."""

    def __init__(self, connection: Any, *, application: str | None = None) -> None:
        self._start(connection, application)


class AsyncRecordingProducer(AsyncProducer):
    """As RecordingProducer."""

    def __init__(self, *, application: str | None = None) -> None:
        self._start(None, application)

    def _start(self, connection: Any, application: str | None) -> None:
        self._port = self._backend = local = _Local(Asyncio(), connection)
        self.writes, self._context = local.writes, Context.of_application(application)

    def using(self, connection: object) -> AsyncWriter:
        return self

    def background(self, *, when_full: WhenFull = "wait") -> AsyncProducer:
        drops_when_full(when_full)
        return self


class AsyncImmediateProducer(AsyncRecordingProducer):
    """As ImmediateProducer, on an AsyncConnection."""

    def __init__(self, connection: Any, *, application: str | None = None) -> None:
        self._start(connection, application)


def writes_of(message: Envelope) -> list[Write]:
    body, lane = msgspec.msgpack.decode(message.body, type=Body), StreamName.parse(message.channel).lane
    options = body.options
    details = lane, options.priority, options.idempotency_key, message.first if options.atomic else None
    context, writes = (options.application, options.settings, options.tags), []
    for run in body.runs:
        shape = msgspec.msgpack.decode(run.shape, type=Shape)
        names = [name or at for at, name in enumerate(shape.columns or [""] * shape.parameters)]
        count = len(names)
        for row in _rows_of(run.rows):
            values = dict(zip(names, map(_plain, row[:count]), strict=True))
            for column, rule in zip(shape.columns, shape.rules, strict=False):
                values[column] = RULES_BY_NAME[rule](values[column]) if rule else values[column]
            where = dict(zip(shape.where, map(_plain, row[count:]), strict=True))
            writes.append(Write(shape.operation, str(shape.table), values, where, *details, shape, *context))
    return writes


def _rows_of(encoded: msgspec.Raw) -> Iterable[Sequence[Any]]:
    if not holds_columns(encoded):
        return decode_rows(encoded)
    columns = msgspec.msgpack.decode(encoded, type=Columns).columns
    return zip(*[decode_values(encode_row(unpack(column))) for column in columns], strict=True)


def _plain(value: object) -> object:
    if isinstance(value, Typed):
        return json.loads(value.text) if value.oid == JSONB_OID else value.text
    return list(map(_plain, value)) if isinstance(value, list) else value
