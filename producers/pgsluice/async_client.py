"""The asyncio producer."""

from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

from pgsluice._send.background.writer import BaseBackground, BaseBackgroundReceipt, WhenFull
from pgsluice._send.context import Context
from pgsluice._send.encode import Layout
from pgsluice._send.enlisted import Enlisted
from pgsluice._send.receipts import BaseReceipt, Values
from pgsluice._send.sender import Backend, Sender
from pgsluice._send.timeout import DEFAULT_TIMEOUT_SECONDS
from pgsluice._send.writers import BaseBuffer, BaseWriter
from pgsluice.queues.runtime import Asyncio
from pgsluice.transaction import Transaction
from pgsluice.wire.message import Priority

if TYPE_CHECKING:
    from psycopg import AsyncConnection


class AsyncReceipt(BaseReceipt):
    async def wait(self, timeout: float | None = None) -> Values:
        """As `Receipt.wait`."""
        return await self._wait(timeout)


Pending = Coroutine[Any, Any, AsyncReceipt]


class AsyncWriter(BaseWriter[Pending, AsyncReceipt]):
    """As `Writer`, with methods that are awaited."""

    _receipt = AsyncReceipt

    def _finish(self, work: Pending) -> Pending:
        return work

    @asynccontextmanager
    async def transaction(
        self, *, priority: Priority = "normal", idempotency_key: str | None = None
    ) -> AsyncIterator[Transaction[AsyncReceipt]]:
        """As `Writer.transaction`. Nothing is sent until the block ends, so its calls are not awaited."""
        transaction = Transaction[AsyncReceipt](priority, idempotency_key, self._context)
        try:
            yield transaction
        finally:
            draft = transaction._close()
        await self._commit(transaction, draft)

    @asynccontextmanager
    async def buffered(self) -> AsyncIterator["AsyncWriter"]:
        """As `Writer.buffered`."""
        buffer = AsyncBuffer(self._port, self._context)
        try:
            yield buffer
            await buffer._gatherer.send()
        except BaseException as error:
            import anyio  # Its cancel scopes, unlike asyncio's, cancel again at every await.

            with anyio.CancelScope(shield=True):
                await buffer._gatherer.finish(error)
            raise
        await buffer._gatherer.finish(None)


class AsyncBuffer(BaseBuffer[Pending, AsyncReceipt], AsyncWriter):
    async def _ready(self, receipt: AsyncReceipt) -> AsyncReceipt:
        return receipt

    @asynccontextmanager
    async def buffered(self) -> AsyncIterator[AsyncWriter]:
        yield self


class AsyncProducer(AsyncWriter):
    """As `Producer`, for the tasks of any number of event loops."""

    def __init__(
        self,
        url: str | None = None,
        *,
        name: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        application: str | None = None,
    ) -> None:
        self._sender = Sender(Asyncio(), url, name, timeout)
        self._backend: Backend = self._sender
        super().__init__(self._sender, Context.of_application(application))

    def using(self, connection: "AsyncConnection[Any]") -> AsyncWriter:
        """As `Producer.using`."""
        return AsyncWriter(Enlisted.on_psycopg(self._sender, connection), self._context)

    def background(self, *, when_full: WhenFull = "wait") -> "AsyncProducer":
        """As `Producer.background`. It is not awaited, but its calls are."""
        return _AsyncBackground(self._sender, self._context, when_full)

    def receipt(self, token: str) -> AsyncReceipt:
        """As `Producer.receipt`. It is not awaited."""
        return AsyncReceipt._of_token(self._port, token)

    async def flush(self, timeout: float | None = None, *, check: bool = True) -> None:
        """As `Producer.flush`."""
        await self._backend.flush(timeout, check)

    async def close(self) -> None:
        """As `Producer.close`."""
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _AsyncBackgroundReceipt(BaseBackgroundReceipt, AsyncReceipt):
    pass


class _AsyncBackground(BaseBackground[Pending, AsyncReceipt], AsyncProducer):
    _receipt = _AsyncBackgroundReceipt

    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Pending:
        return self._add(self._write(layout, values, priority, key))

    @asynccontextmanager
    async def buffered(self) -> AsyncIterator[AsyncWriter]:
        yield self

    async def close(self) -> None:
        """Send what is held. The producer that it came from stays open."""
        await self._sender.process.courier.finish(self._sender.runtime)
