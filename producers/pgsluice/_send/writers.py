"""Turns method calls into accepted drafts, at once or through a buffer."""

from abc import abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from pgsluice._send.buffer import Gatherer
from pgsluice._send.bulk import BulkCall
from pgsluice._send.context import Context
from pgsluice._send.drafts import Draft, Parcel
from pgsluice._send.encode import Layout, Rows, RowSplitter
from pgsluice._send.receipts import BaseReceipt
from pgsluice._send.sender import Port
from pgsluice.methods import Methods, Returns
from pgsluice.transaction import Transaction
from pgsluice.wire.message import Priority

ReceiptType = TypeVar("ReceiptType", bound=BaseReceipt)


class BaseWriter(Methods[Returns], Generic[Returns, ReceiptType]):
    """Each write is accepted before its method returns."""

    _receipt: type[ReceiptType]

    def __init__(self, port: Port, context: Context) -> None:
        self._port, self._context = port, context

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        """The same writer, whose writes run with these settings in force, as after SET LOCAL."""
        return self._with(self._context.with_settings(settings))

    def with_tags(self, tags: Mapping[str, object]) -> Self:
        """The same writer, whose writes are shown with these tags while they are queued, or if they fail."""
        return self._with(self._context.with_tags(tags))

    def _with(self, context: Context) -> Self:
        view = object.__new__(type(self))  # `copy.copy` would take as long as a write.
        vars(view).update(vars(self))
        view._context = context
        return view

    @abstractmethod
    def _finish(self, work: Coroutine[Any, Any, ReceiptType]) -> Returns:
        """Run `work` now, or hand it to the caller to await."""

    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Returns:
        draft = Draft(layout.channel, priority, key, self._context)
        draft.add(layout, layout.encode(values))
        return self._finish(self._submit(draft))

    def _many(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> Returns:
        return self._finish(self._submit_all(splitter, rows, priority))

    async def _commit(self, transaction: Transaction[ReceiptType], draft: Draft) -> None:
        transaction._receipt = await self._submit(draft) if draft.rows else self._receipt(self._port, ())

    async def _submit(self, draft: Draft) -> ReceiptType:
        await self._port.submit(Parcel([draft]))
        return self._receipt(self._port, [(draft.place, 0, draft.rows)])

    async def _submit_all(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> ReceiptType:
        gatherer = Gatherer(self._port, may_linger=not isinstance(rows, list | tuple))
        try:
            pieces = await BulkCall(gatherer, splitter, priority, self._context).add_all(rows)
        except Exception as error:
            await gatherer.finish(error)
            raise
        else:
            await gatherer.finish(None)
        finally:
            gatherer.abandon()
        return self._receipt(self._port, pieces)


class BaseBuffer(BaseWriter[Returns, ReceiptType]):
    """Writes are accepted many at a time, and the last of them when the block ends."""

    def __init__(self, port: Port, context: Context) -> None:
        super().__init__(port, context)
        self._gatherer = Gatherer(port, insistent=True)

    @abstractmethod
    def _ready(self, receipt: ReceiptType) -> Returns:
        """As `_finish`, where there is nothing to do."""

    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Returns:
        gatherer, (row, size) = self._gatherer, layout.hold(values)
        piece = gatherer.add(layout, row, size, priority, key, self._context)
        receipt = self._receipt(self._port, (piece,))
        return self._finish(self._send_if_full(receipt)) if gatherer.full else self._ready(receipt)

    async def _submit(self, draft: Draft) -> ReceiptType:
        self._gatherer.add_draft(draft)
        return await self._send_if_full(self._receipt(self._port, [(draft.place, 0, draft.rows)]))

    async def _submit_all(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> ReceiptType:
        return self._receipt(
            self._port, await BulkCall(self._gatherer, splitter, priority, self._context).add_all(rows)
        )

    async def _send_if_full(self, receipt: ReceiptType) -> ReceiptType:
        if self._gatherer.full:
            await self._gatherer.send()
        return receipt
