"""The producer's side of each queue. A queue's library is imported only when its URL is used."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from pgsluice.errors import InvalidSetting, QueueFull, QueueUnavailable
from pgsluice.queues.deadline import Deadline
from pgsluice.wire.names import StreamName
from pgsluice.wire.sends import Answer, Progress, Refused, Send, Span
from pgsluice.wire.text_forms import has_psycopg


class Link(Protocol):
    """One connection to a queue, for one caller at a time. It makes single attempts, and never retries."""

    def open(self, deadline: Deadline) -> Awaitable[None]:
        """Make sure of a connection, before either method below. Raises QueueUnavailable."""

    async def append(self, send: Send, deadline: Deadline) -> Answer:
        """The answer is returned, never raised, so that no exception from a signal handler can pass for one."""

    async def progress(self, spans: list[Span], deadline: Deadline) -> list[Progress]:
        """Raises QueueUnavailable."""

    def close(self) -> None: ...


class Unusable(QueueUnavailable):
    """Trying again cannot help until someone changes a setting."""


class SignInRefused(Unusable):
    """The server does not take this user and password."""


def is_postgres(url: str) -> bool:
    return url.lower().startswith(("postgresql://", "postgres://"))


def no_room_for(channel: str) -> Refused:
    destination = StreamName.parse(channel).destination
    return Refused(
        QueueFull(f"the queue has no room for {destination}: `pgsluice status` shows what holds it"), channel
    )


def link_factory(url: str, name: str) -> Callable[[], Link]:
    """Checks the URL, and opens nothing."""
    if is_postgres(url):
        if not has_psycopg():
            raise InvalidSetting("the PostgreSQL queue needs psycopg 3: install psycopg[binary], or use a Redis queue")
        from pgsluice.queues.postgres.link import PostgresLink
        from pgsluice.queues.postgres.options import connection_options

        options = connection_options(url)
        return lambda: PostgresLink(options, name)

    from pgsluice.queues.redis.address import RedisAddress
    from pgsluice.queues.redis.link import RedisLink

    address = RedisAddress.parse(url)
    return lambda: RedisLink(address, name)
