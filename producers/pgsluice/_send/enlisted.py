"""Appends to the PostgreSQL queue on the caller's connection, inside the caller's transaction."""

from typing import Any

from pgsluice._send.drafts import Origin
from pgsluice._send.outbox import Parcel, Send
from pgsluice._send.outcomes import Span
from pgsluice._send.sender import Patience, Sender
from pgsluice.errors import InvalidSetting, OutcomeUnknown, QueueFull, SluiceError
from pgsluice.queues import is_postgres


class Enlisted:
    def __init__(self, sender: Sender, connection: Any) -> None:
        if not is_postgres(sender.url):
            raise InvalidSetting("only the PostgreSQL queue can join a transaction: use a postgresql:// queue URL")
        from pgsluice.queues.postgres.link import Appender

        self._sender, self._connection = sender, connection
        sender.appender = sender.appender or Appender(sender.name, sender.runtime)
        self._appender: Appender = sender.appender
        self._appender.check_connection(connection)

    async def submit(self, parcel: Parcel) -> None:
        self._sender.check_open()
        if parcel.started:
            raise OutcomeUnknown("sending was interrupted: roll the transaction back")
        outbox, parcel.started, top_id = self._sender.outbox, True, 0
        messages, enlistment = outbox.enlist(self._connection, parcel.drafts)
        try:
            transaction_id, top_id = await self._append(Send(outbox.origin.producer, None, False, messages))
        finally:
            outbox.enlisted(self._connection, enlistment, top_id)
        for draft in parcel.drafts:
            draft.accept(Origin(outbox.origin.producer, transaction_id))

    async def _append(self, send: Send) -> tuple[int, int]:
        patience = Patience(self._sender.runtime, self._sender.timeout)
        while True:
            try:
                return await self._appender.append(self._connection, send)
            except QueueFull as error:
                if patience.spent:
                    raise QueueFull(str(error)) from None
                await patience.pause()

    async def wait(self, spans: list[Span], timeout: float | None) -> None:
        if spans and self._appender.in_transaction(self._connection):
            progress = await self._sender.progress(spans[-1])
            if progress.transaction == "in progress":
                raise SluiceError("this write cannot be applied until your transaction commits: wait after that")
        await self._sender.wait(spans, timeout)
