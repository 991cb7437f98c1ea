"""Takes the statements of one ORM call to the queue, by the way that the caller's transaction allows.

| The caller is | The write is |
| --- | --- |
| In no transaction | Sent at once, or held as a background write |
| In one, on the PostgreSQL queue | Appended in that transaction, to commit or vanish with it |
| In one, on Redis | Checked now, and handed over when that transaction has committed |

After a commit nothing may raise, since the application would take its committed work for failed. So from then on the
write is a background write: it stays in memory until the queue takes it, and is logged if it never does.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pgsluice._queued.binding import Bound
from pgsluice._send.background.unsent import log
from pgsluice._send.background.writer import HandOver
from pgsluice._send.drafts import Draft, Parcel
from pgsluice._send.enlisted import Enlisted
from pgsluice._send.placeholders import template_of
from pgsluice._send.sender import Port, Sender
from pgsluice._send.timeout import Timeout
from pgsluice.async_client import AsyncProducer
from pgsluice.client import Producer, Receipt
from pgsluice.errors import SluiceError
from pgsluice.queues import is_postgres
from pgsluice.queues.postgres.enlisting import Caller
from pgsluice.transaction import Transaction
from pgsluice.wire.message import Priority

# A request waits this long for the queue after its commit. It is well within a web server's patience with its workers.
AFTER_COMMIT_SECONDS = 2.0
# This is libpq's status for a transaction that can only roll back.
IN_ERROR = 3


class QueuedCall:
    """Its several statements commit together, as the ORM's would. Each way of sending it may raise InvalidWrite."""

    def __init__(
        self, db: Producer | AsyncProducer, statements: Sequence[Bound], background: bool, priority: Priority
    ) -> None:
        self._db = db.background(when_full="drop") if background else db
        self.is_background = isinstance(self._db._port, HandOver)
        self._statements, self._priority = statements, priority
        self.sender = db._backend if isinstance(db._backend, Sender) else None
        """A producer from `pgsluice.testing` has none."""

    @property
    def can_enlist(self) -> bool:
        return self.sender is not None and is_postgres(self.sender.url)

    async def send(self) -> Any:
        """This and the next two return its receipt."""
        if len(self._statements) != 1:
            return await self._submit(self._db._port)
        sent = self._db.execute(*self._statements[0], priority=self._priority)
        return sent if isinstance(sent, Receipt) else await sent

    async def enlist(self, caller: Caller) -> Any:
        assert self.sender
        return await self._submit(Enlisted(self.sender, caller, drops=self._drops))

    def await_commit(self) -> Any:
        self._draft.place.failure = SluiceError(
            "this write is sent only if its transaction commits, and it has not: wait for it after the commit"
        )
        self._db = self._db if self.is_background else self._db.background()
        return self._receipt(self._db._port)

    async def hand_over(self) -> None:
        """Call it after the commit, and then `send_handed_over`."""
        self._draft.place.failure = None
        try:
            await self._submit(self._db._port)
        except SluiceError as error:
            if not self.sender:
                raise
            self.sender.process.courier.turn_away(Parcel([self._draft]), error)

    async def send_handed_over(self) -> None:
        """One send takes all that its producer holds."""
        if (sender := self.sender) and not self.is_background:
            allowed = Timeout(sender.runtime, min(sender.timeout, AFTER_COMMIT_SECONDS))
            if failure := await sender.process.courier.make_way(allowed):
                log("warning", "a committed transaction's writes are held in memory: %s", failure)

    @cached_property
    def _draft(self) -> Draft:
        return _draft_of(self._statements, self._db, self._priority)

    @property
    def _drops(self) -> bool:
        return isinstance(port := self._db._port, HandOver) and port.drops

    async def _submit(self, port: Port) -> Any:
        if self._draft.rows:
            await port.submit(Parcel([self._draft]))
        return self._receipt(port)

    def _receipt(self, port: Port) -> Any:
        rows = self._draft.rows
        return self._db._receipt(port, [(self._draft.place, 0, rows)] if rows else [])


def _draft_of(statements: Sequence[Bound], db: Producer | AsyncProducer, priority: Priority) -> Draft:
    if len(statements) == 1:
        query, values = statements[0]
        template = template_of(query, "row", values is not None)
        draft = Draft(template.layout.channel, priority, None, db._context)
        draft.add(template.layout, template.layout.encode(template.values_from(values)))
        return draft
    transaction = Transaction[Any](priority, None, db._context)
    for statement in statements:
        transaction.execute(*statement)
    return transaction._close()
