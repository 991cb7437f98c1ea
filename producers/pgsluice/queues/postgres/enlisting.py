"""The call that appends to the queue inside an application's own transaction, whichever driver makes it. No I/O."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pgsluice.errors import QueueUnavailable
from pgsluice.queues import Unusable
from pgsluice.wire.message import Envelope
from pgsluice.wire.names import quote_identifier
from pgsluice.wire.sends import new_send_token

# PostgreSQL's lock_timeout is a 32-bit count of milliseconds.
MAX_LOCK_SECONDS = 2_000_000

_NO_SCHEMA, _NO_FUNCTION, _NO_PRIVILEGE = "3F000", "42883", "42501"
_TYPES = ("text", "text", "boolean", "int", "text[]", "bigint[]", "int[]", "int[]", "bytea[]")


class Enlistment(NamedTuple):
    """With neither a full channel nor a transaction, the queue must first be weighed on another connection."""

    full_channel: str | None
    room: int | None
    room_anywhere: int | None
    transaction_id: int | None


class Caller(Protocol):
    """The application's connection."""

    @property
    def in_transaction(self) -> bool: ...

    async def enlist(self, producer: str, messages: list[Envelope], weigh: bool, lock_seconds: float) -> Enlistment: ...


def enlisting_sql(name: str, placeholders: Sequence[str]) -> str:
    arguments = ", ".join(f"cast({each} as {kind})" for each, kind in zip(placeholders, _TYPES, strict=True))
    return f"select * from {quote_identifier(name)}.enlist({arguments})"


def enlisting_values(producer: str, messages: list[Envelope], weigh: bool, lock_seconds: float) -> list[Any]:
    milliseconds = max(1, int(min(lock_seconds, MAX_LOCK_SECONDS) * 1000))
    return [producer, new_send_token(), weigh, milliseconds, *arrays_of(messages)]


def arrays_of(messages: list[Envelope]) -> list[list[Any]]:
    """The last five arguments of the functions that append."""
    return list(map(list, zip(*((m.channel, m.first, m.rows, m.width, m.body) for m in messages), strict=True)))


def refusal_for(sqlstate: str | None, message: str, name: str) -> QueueUnavailable:
    schema = quote_identifier(name)
    if sqlstate == _NO_SCHEMA:
        return Unusable(f"there is no queue in the schema {schema}: run `pgsluice serve` once to create it")
    if sqlstate == _NO_FUNCTION:
        return Unusable(f"the schema {schema} has no queue of this version: run `pgsluice serve` once to upgrade it")
    if sqlstate == _NO_PRIVILEGE:
        return Unusable(
            f"this role may not use the queue: grant it USAGE on the schema {schema}, "
            "and EXECUTE on its functions append and progress"
        )
    return QueueUnavailable(f"PostgreSQL refused the request: {message}")
