"""Appends to the PostgreSQL queue on the caller's connection, inside the caller's transaction."""

from typing import Any

from pgsluice.drafts import Draft, Origin
from pgsluice.errors import InvalidSetting, QueueFull, SluiceError
from pgsluice.outbox import Send
from pgsluice.outcomes import Span
from pgsluice.queues import is_postgres
from pgsluice.sender import Patience, Sender


class Enlisted:
    def __init__(self, sender: Sender, connection: Any) -> None:
        if not is_postgres(sender.url):
            raise InvalidSetting("only the PostgreSQL queue can join a transaction: use a postgresql:// queue URL")
        from pgsluice.queues.postgres import Appender

        self._sender, self._connection = sender, connection
        self._appender = Appender(sender.name, sender.runtime)
        self._appender.check_connection(connection)

    async def submit(self, drafts: list[Draft]) -> None:
        sender = self._sender
        sender.check_open()
        outbox, patience = sender.outbox, Patience(sender.runtime, sender.timeout)
        send = Send(outbox.origin.producer, None, False, outbox.number(drafts))
        while True:
            try:
                transaction_id = await self._appender.append(self._connection, send)
                break
            except QueueFull:
                if patience.spent:
                    raise
                await patience.pause()
        for draft in drafts:
            draft.accept(Origin(send.producer, transaction_id))

    async def wait(self, spans: list[Span], timeout: float | None) -> None:
        if spans and self._appender.in_transaction(self._connection):
            progress = await self._sender.progress(spans[-1])
            if progress.transaction == "in progress":
                raise SluiceError("this write cannot be applied until your transaction commits: wait after that")
        await self._sender.wait(spans, timeout)
