"""Appends to the PostgreSQL queue on the application's connection, inside the application's transaction.

These writes bypass the outbox, since they commit in any order, or never. Each parcel takes a random run of numbers,
so copies of a process cannot collide. With the messages the database stores a row that names those numbers. That row
is the only evidence that a receipt trusts: a transaction's id can be given out again after a crash.
"""

import secrets
from typing import Any

from pgsluice._send.background.lingering import Gathering
from pgsluice._send.drafts import Parcel, accept, number
from pgsluice._send.sender import Sender
from pgsluice._send.timeout import Timeout
from pgsluice.errors import InvalidSetting, QueueFull, SluiceError
from pgsluice.queues import is_postgres, no_room_for
from pgsluice.queues.postgres.enlisting import Caller
from pgsluice.queues.postgres.room import Allowances
from pgsluice.wire.message import Envelope
from pgsluice.wire.sends import FIRST_ENLISTED, Progress, Span


class Enlisted:
    def __init__(self, sender: Sender, caller: Caller, drops: bool = False) -> None:
        """With `drops`, a parcel that finds no room at once is logged, and its caller goes on."""
        self._sender, self._connection, self._drops = sender, caller, drops
        sender.allowances = sender.allowances or Allowances()
        self._allowances: Allowances = sender.allowances

    @classmethod
    def on_psycopg(cls, sender: Sender, connection: Any) -> "Enlisted":
        if not is_postgres(sender.url):
            raise InvalidSetting("only the PostgreSQL queue can join a transaction: use a postgresql:// queue URL")
        from pgsluice.queues.postgres.caller import CallersConnection

        return cls(sender, CallersConnection(connection, sender.name, sender.runtime))

    async def submit(self, parcel: Parcel) -> None:
        if parcel.accepted:
            return
        try:
            await self._enlist(parcel)
        except BaseException as error:
            if self._drops and isinstance(error, QueueFull):
                self._sender.process.courier.turn_away(parcel, error)
                return
            # The database's own error has ended the transaction, so there is no more to insist on.
            if not parcel.insistent or isinstance(error, SluiceError) or getattr(error, "sqlstate", None):
                parcel.withdrawn = True
            raise

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        return await self._sender.process.waiter.wait(spans, timeout, self._connection.in_transaction)

    def watch(self, gathering: Gathering) -> None:
        """No other thread may use the application's connection, and nothing is sent before its commit anyway."""

    async def _enlist(self, parcel: Parcel) -> None:
        if refusal := self._sender.refusal():
            raise refusal
        process = self._sender.process
        allowed = Timeout(self._sender.runtime, 0 if self._drops else self._sender.timeout)
        if failure := await process.courier.make_way(allowed):
            raise QueueFull(str(failure)) if self._drops else failure
        # A parcel keeps its numbers, by which the database knows it again after an interruption.
        parcel.enlisted_as = parcel.enlisted_as or (process.outbox.producer, FIRST_ENLISTED + secrets.randbits(61))
        producer, first = parcel.enlisted_as
        process.waiter.note_enlisted(producer)
        messages = number(parcel.drafts, first)
        while isinstance(outcome := await self._attempt(producer, messages, allowed), str):
            if not await allowed.pause_to_resend():
                raise no_room_for(outcome).error
        accept([parcel], parcel.drafts, producer, first, outcome)

    async def _attempt(self, producer: str, messages: list[Envelope], allowed: Timeout) -> int | str:
        """Returns the id of the transaction that holds the messages, or the channel that has no room."""
        deadline, weigh = allowed.deadline(), self._allowances.spend(messages)
        while True:
            enlisted = await self._connection.enlist(producer, messages, weigh, deadline.seconds_left)
            full, room, room_anywhere, transaction_id = enlisted
            if weigh and not (full or transaction_id):
                line = self._sender.process.line
                full, room, room_anywhere = await line.ask(deadline, lambda link: link.weigh(messages, deadline))
            if full:
                return full
            self._allowances.refill(messages, room, room_anywhere)
            if transaction_id:
                return transaction_id
            weigh = False
