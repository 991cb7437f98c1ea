"""The calls that `queued` wraps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections, router
from django.db.models import Manager, QuerySet

from pgsluice._queued.sending import QueuedCall
from pgsluice._queued.session_settings import settings_in_force
from pgsluice._send.context import NO_CONTEXT
from pgsluice._send.drafts import Draft
from pgsluice._send.orm import django_code
from pgsluice._send.receipts import Values
from pgsluice.async_client import AsyncReceipt
from pgsluice.client import Receipt
from pgsluice.django.committing import check_transaction, submit
from pgsluice.django.producers import producer_for
from pgsluice.django.recording import Statement, bound, recorded
from pgsluice.django.watching import row_of
from pgsluice.errors import InvalidWrite
from pgsluice.queues.runtime import run_blocking
from pgsluice.wire.message import Priority
from pgsluice.wire.shape import MAX_QUERY_BYTES

# A statement grows on its way, as `%s` becomes `$12345`.
MAX_BATCH_BYTES = MAX_QUERY_BYTES // 2

Batched = Callable[[Any, int | None], object]
"""Makes a call on a manager or a queryset, with a batch size."""


def queued(
    target: Any,
    *,
    background: bool = False,
    priority: Priority = "normal",
    tags: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
) -> "Queued":
    """The same manager or queryset, whose writes go through the queue. With `background`, no call waits for it."""
    if not isinstance(target, Manager | QuerySet):
        raise InvalidWrite(f"queued takes a manager or a queryset, such as Order.objects, and not {type(target)}")
    return Queued(target, background, priority, tags, settings)


class Queued:
    """Each method takes what Django's own does, and returns a receipt."""

    def __init__(
        self,
        target: Any,
        background: bool,
        priority: Priority,
        tags: Mapping[str, object] | None,
        settings: Mapping[str, object] | None,
    ) -> None:
        self._target, self._background, self._priority = target, background, priority
        self._tags, self._settings = tags, settings

    def update(self, /, **values: Any) -> Receipt:
        self._refuse_for(self._overridden("update"))
        return self._run(lambda target, _: target.update(**values))

    def create(self, /, **values: Any) -> Receipt:
        links = "a many-to-many manager needs the new row's id" if hasattr(self._target, "through") else ""
        self._refuse_for(self._overridden("create") or django_code.why_saving_needs_python(self._target.model) or links)
        return self._run(lambda target, _: target.create(**values))

    def delete(self) -> Receipt:
        self._refuse_for(self._overridden("delete") or django_code.why_deleting_needs_python(self._target.model))
        return self._run(lambda target, _: target.delete())

    def bulk_create(
        self,
        objs: Iterable[Any],
        batch_size: int | None = None,
        ignore_conflicts: bool = False,
        update_conflicts: bool = False,
        update_fields: Sequence[str] | None = None,
        unique_fields: Sequence[str] | None = None,
    ) -> Receipt:
        rows, options = list(objs), (ignore_conflicts, update_conflicts, update_fields, unique_fields)
        self._refuse_for(self._overridden("bulk_create") or django_code.why_inserting_reads(self._target.model))
        keys = unique_fields if update_conflicts else None
        return self._run(lambda target, size: target.bulk_create(rows, size, *options), batch_size, rows, keys)

    def bulk_update(self, objs: Iterable[Any], fields: Sequence[str], batch_size: int | None = None) -> Receipt:
        rows = list(objs)
        self._refuse_for(self._overridden("bulk_update") or self._overridden("update"))
        return self._run(lambda target, size: target.bulk_update(rows, fields, size), batch_size, rows, ["pk"])

    async def aupdate(self, /, **values: Any) -> AsyncReceipt:
        return await self._on_djangos_thread("update", **values)

    async def acreate(self, /, **values: Any) -> AsyncReceipt:
        return await self._on_djangos_thread("create", **values)

    async def adelete(self) -> AsyncReceipt:
        return await self._on_djangos_thread("delete")

    async def abulk_create(self, *args: Any, **options: Any) -> AsyncReceipt:
        return await self._on_djangos_thread("bulk_create", *args, **options)

    async def abulk_update(self, *args: Any, **options: Any) -> AsyncReceipt:
        return await self._on_djangos_thread("bulk_update", *args, **options)

    async def _on_djangos_thread(self, method: str, /, *args: Any, **options: Any) -> AsyncReceipt:
        """Django's own asynchronous calls run there too, where its connection and transaction are."""
        self._refuse_for(self._overridden(f"a{method}"))
        return _ThreadedReceipt.of(await sync_to_async(getattr(self, method))(*args, **options))

    def _overridden(self, method: str) -> str:
        target = self._target
        kinds: tuple[type, ...] = (type(target),)
        kinds += (type(target.get_queryset()),) if isinstance(target, Manager) else ()
        return django_code.why_overridden(kinds, method)

    def _refuse_for(self, reason: str) -> None:
        """Where there is no queue it refuses too, so that a developer's own tests show it."""
        if reason := reason or django_code.why_spread_out(self._target.model):
            raise InvalidWrite(f"{self._target.model.__name__}: {reason}: make this call without `queued`")

    def _run(
        self, call: Batched, size: int | None = None, rows: Sequence[Any] = (), keys: Sequence[str] | None = None
    ) -> Receipt:
        target, alias = _routed(self._target)
        connection, db = connections[alias], producer_for(alias)
        check_transaction(connection)
        if db is None:
            self._check_options()
            call(target, size)
            return Receipt(None, ())
        statements = recorded(lambda: call(target, size), connection, target.model)
        while (smaller := _size_that_fits(statements, min(size or len(rows), len(rows)))) is not None:
            self._refuse_for(_why_not_split(rows, keys))
            size = smaller
            statements = recorded(lambda: call(target, smaller), connection, target.model)
        db = db.with_tags(self._tags) if self._tags else db
        db = db.with_settings(self._settings) if self._settings else db
        if own := settings_in_force(partial(row_of, connection), db._context.settings):
            db = db.with_settings(own)
        ready = [bound(statement, connection) for statement in statements]
        receipt: Receipt = submit(QueuedCall(db, ready, self._background, self._priority), connection)
        return receipt

    def _check_options(self) -> None:
        Draft("", self._priority, None, NO_CONTEXT.with_tags(self._tags or {}).with_settings(self._settings or {}))


def _routed(target: Any) -> tuple[Any, str]:
    """A router is asked once, since it may choose differently each time."""
    queryset = target.get_queryset() if isinstance(target, Manager) else target
    alias = queryset._db or router.db_for_write(target.model, **queryset._hints)
    if queryset._db or not router.routers:
        return target, alias
    return (target.db_manager(alias) if isinstance(target, Manager) else target.using(alias)), alias


def _size_that_fits(statements: Sequence[Statement], rows_in_each: int) -> int | None:
    """None if the statements are short enough, or cannot be made shorter."""
    if rows_in_each <= 1 or (longest := max(map(_bytes_in, statements), default=0)) <= MAX_BATCH_BYTES:
        return None
    return max(1, rows_in_each * MAX_BATCH_BYTES // longest)


def _bytes_in(statement: Statement) -> int:
    """psycopg2 spells a list out, with a placeholder for each item."""
    items = sum(len(each) for each in statement.params or () if type(each) is list)
    return len(statement.sql.encode()) + len("%s,") * items


def _why_not_split(rows: Sequence[Any], keys: Sequence[str] | None) -> str:
    """One statement that meets a row twice does not do what two would."""
    found = {repr([row.serializable_value(name) for name in keys]) for row in rows} if keys else rows
    return "it is too long for one statement, and has two objects for one row" if len(found) < len(rows) else ""


class _ThreadedReceipt(AsyncReceipt):
    """Its producer is a blocking one, so it waits on a thread."""

    _blocking: Receipt | None = None

    @classmethod
    def of(cls, receipt: Receipt) -> "_ThreadedReceipt":
        return cls(None, receipt._pieces, _blocking=receipt)

    @property
    def token(self) -> str:
        assert self._blocking
        return self._blocking.token

    async def _wait(self, timeout: float | None) -> Values:
        assert self._blocking
        values: Values = await sync_to_async(run_blocking, thread_sensitive=False)(self._blocking._wait(timeout))
        return values
