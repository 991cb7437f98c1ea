"""The blocking producer."""

from collections.abc import AsyncIterable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from pgsluice._send.background.writer import BaseBackground, BaseBackgroundReceipt, WhenFull
from pgsluice._send.context import Context
from pgsluice._send.encode import Layout, Rows, RowSplitter
from pgsluice._send.enlisted import Enlisted
from pgsluice._send.receipts import BaseReceipt, Values
from pgsluice._send.sender import Backend, Sender
from pgsluice._send.timeout import DEFAULT_TIMEOUT_SECONDS
from pgsluice._send.writers import BaseBuffer, BaseWriter
from pgsluice.queues.runtime import Blocking, run_blocking
from pgsluice.transaction import Transaction
from pgsluice.wire.message import Priority

if TYPE_CHECKING:
    from psycopg import Connection


class Receipt(BaseReceipt):
    def wait(self, timeout: float | None = None) -> Values:
        """Return once committed, with any `returning` rows. Raises WriteFailed, WaitTimeout or OutcomeUnknown."""
        return run_blocking(self._wait(timeout))


class Writer(BaseWriter[Receipt, Receipt]):
    """Anything that has the write methods: a producer, a buffer, or the result of `using`."""

    _receipt = Receipt

    def _finish(self, work: Coroutine[Any, Any, Receipt]) -> Receipt:
        return run_blocking(work)

    def _many(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> Receipt:
        # A Django QuerySet can be iterated either way, and its asynchronous way needs an event loop.
        if isinstance(rows, AsyncIterable) and isinstance(rows, Iterable):
            rows = iter(rows)
        return super()._many(splitter, rows, priority)

    @contextmanager
    def transaction(
        self, *, priority: Priority = "normal", idempotency_key: str | None = None
    ) -> Iterator[Transaction[Receipt]]:
        """Writes that commit together or not at all. An exception in the block sends nothing."""
        transaction = Transaction[Receipt](priority, idempotency_key, self._context)
        try:
            yield transaction
        finally:
            draft = transaction._close()
        run_blocking(self._commit(transaction, draft))

    @contextmanager
    def buffered(self) -> Iterator["Writer"]:
        """Many writes a round trip. All are accepted when the block ends, even by an exception."""
        buffer = Buffer(self._port, self._context)
        try:
            yield buffer
            run_blocking(buffer._gatherer.send())
        except BaseException as error:
            run_blocking(buffer._gatherer.finish(error))
            raise
        run_blocking(buffer._gatherer.finish(None))


class Buffer(BaseBuffer[Receipt, Receipt], Writer):
    def _ready(self, receipt: Receipt) -> Receipt:
        return receipt

    @contextmanager
    def buffered(self) -> Iterator[Writer]:
        yield self  # A second buffer would overtake this one's writes.


class Producer(Writer):
    """Hands writes to the queue. Safe to share between threads and signal handlers, and across `fork`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        name: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        application: str | None = None,
    ) -> None:
        self._sender = Sender(Blocking(), url, name, timeout)
        self._backend: Backend = self._sender
        super().__init__(self._sender, Context.of_application(application))

    def using(self, connection: "Connection[Any]") -> Writer:
        """Append on the caller's connection, so that writes commit or vanish with its transaction."""
        return Writer(Enlisted.on_psycopg(self._sender, connection), self._context)

    def background(self, *, when_full: WhenFull = "wait") -> "Producer":
        """A writer whose calls return at once. Its writes are held in memory, and sent in order within moments.

        With `when_full="drop"`, a write that finds no room, in memory or in the queue, is dropped and logged.
        """
        return _Background(self._sender, self._context, when_full)

    def receipt(self, token: str) -> Receipt:
        """The receipt that has this token, whichever process sent its writes."""
        return Receipt._of_token(self._port, token)

    def flush(self, timeout: float | None = None, *, check: bool = True) -> None:
        """Wait for all of this producer's writes. With `check`, raise if any failed since the last flush."""
        run_blocking(self._backend.flush(timeout, check))

    def close(self) -> None:
        """Send any background writes, and close the connection. Accepted writes commit regardless."""
        run_blocking(self._backend.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _BackgroundReceipt(BaseBackgroundReceipt, Receipt):
    pass


class _Background(BaseBackground[Receipt, Receipt], Producer):
    _receipt = _BackgroundReceipt

    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Receipt:
        write = self._write(layout, values, priority, key)
        if self._add_at_once(write):
            return _BackgroundReceipt(self._port, ((write.place, 0, 1),))
        return run_blocking(self._add(write))

    @contextmanager
    def buffered(self) -> Iterator[Writer]:
        yield self

    def close(self) -> None:
        """Send what is held. The producer that it came from stays open."""
        run_blocking(self._sender.process.courier.finish(self._sender.runtime))
