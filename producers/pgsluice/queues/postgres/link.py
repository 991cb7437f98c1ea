"""Appends to the queue inside the database, through the functions that `pgsluice serve` creates there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pgsluice.errors import QueueUnavailable
from pgsluice.queues import no_room_for
from pgsluice.queues.deadline import Deadline
from pgsluice.queues.postgres.connection import ErrorReply, NoReply, PostgresConnection
from pgsluice.queues.postgres.enlisting import arrays_of, refusal_for
from pgsluice.queues.postgres.room import Allowances, size_of
from pgsluice.wire.message import Envelope, Result
from pgsluice.wire.names import quote_identifier
from pgsluice.wire.sends import ACCEPTED, Answer, Diverged, Progress, Refused, Send, Span, Unanswered, signing_key_in


class EnlistedProgress(NamedTuple):
    """Of the writes that the application's own transactions committed between two moments."""

    until: str
    pending: bool
    result: Result | None


class PostgresLink:
    def __init__(self, options: dict[str, Any], name: str) -> None:
        self._connection, self._name, self._allowances = PostgresConnection(options), name, Allowances()
        self._select = f"select * from {quote_identifier(name)}.".encode()

    async def open(self, deadline: Deadline) -> None:
        await self._connection.open(deadline)

    async def append(self, send: Send, deadline: Deadline) -> Answer:
        sql = self._select + b"send($1, $2, $3, $4, $5, $6, $7::int8[], $8::int4[], $9::int4[], $10)"
        values = [send.producer, send.token, send.previous, send.idle, weigh := self._allowances.spend(send.messages)]
        try:
            if not weigh and await self._append_usual(send, deadline):
                return ACCEPTED
            [(full, *rooms, sent, token)] = await self._connection.call(
                deadline, sql, values + arrays_of(send.messages)
            )
        except ErrorReply as error:
            return Refused(refusal_for(error.sqlstate, str(error), self._name))
        except NoReply as error:
            return Unanswered(f"PostgreSQL did not confirm it: {error}")
        if full:
            return no_room_for(full)
        self._allowances.refill(send.messages, *rooms)
        return ACCEPTED if token == send.token else Diverged(sent, token or "")

    async def progress(self, spans: list[Span], deadline: Deadline) -> list[Progress]:
        asked = [
            (
                each.producer,
                each.channel or "",
                each.floor,
                each.first,
                each.last,
                each.transaction_id or 0,
                each.returns,
            )
            for each in spans
        ]
        function = b"progress_of_spans($1, $2, $3::int8[], $4::int8[], $5::int8[], $6::int8[], $7)"
        rows = await self._ask(deadline, function, list(map(list, zip(*asked, strict=True))))
        return [
            Progress(sent, pending, forgotten, _result(result), status, failed, returned, signing_key_in(token))
            for sent, pending, forgotten, status, *result, failed, returned, token in rows
        ]

    async def enlisted_progress(
        self, producer: str, since: str | None, until: str | None, deadline: Deadline
    ) -> EnlistedProgress:
        """With no `since` it starts at the beginning, and with no `until` it ends now."""
        [(now, pending, *result)] = await self._ask(
            deadline, b"enlisted_progress($1, $2, $3)", [producer, since, until]
        )
        return EnlistedProgress(now, pending, _result(result))

    async def weigh(self, messages: list[Envelope], deadline: Deadline) -> tuple[Any, ...]:
        """Returns the channel that has no room for the messages, if any, and the room left for theirs and for any."""
        values = [[message.channel for message in messages], sum(map(size_of, messages))]
        return (await self._ask(deadline, b"weigh($1, $2)", values))[0]

    def close(self) -> None:
        self._connection.close()

    async def _append_usual(self, send: Send, deadline: Deadline) -> bool:
        """False if it was not the usual kind of send, and nothing has been done."""
        message, *others = send.messages
        if others or message.first != send.previous + 1 or not message.channel.startswith("row:"):
            return False
        sql = f"select {quote_identifier(self._name)}.send_one($1, $2, $3::int8, $4, $5::int4, $6::int4, $7)".encode()
        values = [send.producer, send.token, send.previous, message.channel, message.rows, message.width, message.body]
        return await self._connection.call(deadline, sql, values) == [(True,)]

    async def _ask(self, deadline: Deadline, function: bytes, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        try:
            return await self._connection.call(deadline, self._select + function, values)
        except ErrorReply as error:
            raise refusal_for(error.sqlstate, str(error), self._name) from None
        except NoReply as error:
            raise QueueUnavailable(f"PostgreSQL did not answer: {error}") from None


def _result(columns: list[Any]) -> Result | None:
    return None if columns[0] is None else Result(*columns)
