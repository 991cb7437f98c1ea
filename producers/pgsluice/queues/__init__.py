"""The producer's side of each queue. A queue's library is imported only when its URL is used."""

from collections.abc import Callable
from typing import Protocol

from pgsluice._send.outbox import Send
from pgsluice._send.outcomes import Progress, Span
from pgsluice.errors import QueueFull, QueueUnavailable
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.names import StreamName

# One attempt is cut short, so that a dead server leaves time within the timeout to find its successor.
MIN_ATTEMPT_SECONDS, MAX_ATTEMPT_SECONDS = 1.0, 5.0


class Link(Protocol):
    """One connection to a queue, opened when needed. It makes single attempts, and never retries."""

    async def append(self, send: Send) -> None:
        """Raises OutcomeUnknown if the queue may have taken the send, and another SluiceError if not."""

    async def progress(self, span: Span) -> Progress:
        """Raises QueueUnavailable."""

    async def close(self) -> None: ...


class ChannelFull(QueueFull):
    """One channel has used up its share. Others may still have room."""

    channel = ""


class Unusable(QueueUnavailable):
    """Trying again cannot help until someone changes a setting."""


def is_postgres(url: str) -> bool:
    return url.lower().startswith(("postgresql://", "postgres://"))


def channel_full(channel: str) -> ChannelFull:
    destination = StreamName.parse(channel).destination
    error = ChannelFull(f"the queue has no room for {destination}: `pgsluice status` shows what holds it")
    error.channel = channel
    return error


def link_factory(url: str, name: str, runtime: Runtime, timeout: float) -> Callable[[], Link]:
    """Checks the URL, and opens nothing."""
    attempt_seconds = min(max(timeout, MIN_ATTEMPT_SECONDS), MAX_ATTEMPT_SECONDS)
    if is_postgres(url):
        from pgsluice.queues.postgres.link import PostgresLink, connection_options

        options = connection_options(url, attempt_seconds)
        return lambda: PostgresLink(options, name, runtime, attempt_seconds)

    from pgsluice.queues.redis.address import RedisAddress
    from pgsluice.queues.redis.link import RedisLink

    address = RedisAddress.parse(url)
    return lambda: RedisLink(address, name, runtime, attempt_seconds)
