"""Appends to Redis Streams, and asks Redis what became of a write."""

import msgspec
from redis.exceptions import BusyLoadingError, NoPermissionError, OutOfMemoryError, RedisError, ResponseError

from pgsluice._send.outbox import Send
from pgsluice._send.outcomes import Progress, Span
from pgsluice.errors import OutcomeUnknown, QueueFull, QueueUnavailable
from pgsluice.queues import Unusable, channel_full
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import Info, RedisConnection, Script
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.message import Verdict

APPEND = Script(__package__, "append.lua")
PROGRESS = Script(__package__, "progress.lua")

# Tens of millions of ordinary rows, and a size that Redis can still save and replicate with ease.
DEFAULT_QUEUE_BYTES = 2 << 30


class RedisLink:
    def __init__(self, address: RedisAddress, name: str, runtime: Runtime, attempt_seconds: float) -> None:
        self._attempt_seconds = attempt_seconds
        self._address = address
        self._redis = RedisConnection(address, name, runtime, self._attempt_seconds)
        self._checked: Info | None = None
        self._limit = 0

    async def append(self, send: Send) -> None:
        await self._redis.open()
        if self._checked is not self._redis.info:
            await self._check_server()
        args: list[object] = [send.producer, send.previous, int(send.idle), self._limit]
        for message in send.messages:
            args += (message.channel, message.first, message.rows, message.width, message.body)
        try:
            full = await self._redis.run(APPEND, *args)
        except RedisError as error:
            raise _explain(error) from None
        if full:
            raise channel_full(full.decode())
        if self._address.replicas:
            await self._wait_for_replicas()

    async def progress(self, span: Span) -> Progress:
        await self._redis.open()
        try:
            sent, pending, forgotten, verdict = await self._redis.run(
                PROGRESS, span.producer, span.channel or "", span.first, span.last
            )
        except RedisError as error:
            raise QueueUnavailable(f"Redis did not answer: {error}") from None
        return Progress(sent, bool(pending), forgotten, verdict and msgspec.msgpack.decode(verdict, type=Verdict))

    async def close(self) -> None:
        await self._redis.close()

    async def _check_server(self) -> None:
        info = self._redis.info
        if problem := too_old(info) or (self._address.check_durability and durability_problem(info)):
            await self.close()
            raise Unusable(problem)
        self._checked, self._limit = info, default_queue_bytes(info)

    async def _wait_for_replicas(self) -> None:
        wanted = self._address.replicas
        try:
            [count] = await self._redis.execute(("WAIT", wanted, int(self._attempt_seconds * 500)))
        except RedisError as error:
            raise OutcomeUnknown(f"Redis did not confirm its replicas: {error}") from None
        if count < wanted:
            await self.close()  # This node may have been replaced.
            raise OutcomeUnknown(f"only {count} of {wanted} Redis replicas confirmed it")


def too_old(info: Info) -> str | None:
    version = info.get("redis_version", "0")
    return f"Redis {version} is too old: use 7.0 or later" if int(version.partition(".")[0]) < 7 else None


def durability_problem(info: Info) -> str | None:
    if info.get("aof_enabled") != "1":
        danger, fix = "forget writes when it restarts", "appendonly yes"
    elif info.get("maxmemory_policy", "").startswith("allkeys"):
        danger, fix = "evict queued writes", "maxmemory-policy noeviction"
    else:
        return None
    return (
        f"this Redis would {danger}: set `{fix}` in its configuration or, if it is throwaway "
        "or durable by other means, add ?durability=unchecked to the queue URL"
    )


def default_queue_bytes(info: Info) -> int:
    """Leaves room for the allocator's overhead, and for the fork that rewrites the append-only file."""
    shares = [int(info.get("maxmemory", 0)) // 2, int(info.get("total_system_memory", 0)) // 4]
    return min([DEFAULT_QUEUE_BYTES, *filter(None, shares)])


def _explain(error: RedisError) -> Exception:
    # An error from within the script names it, and may follow writes, which Redis does not undo.
    if "script: " not in str(error):
        if isinstance(error, OutOfMemoryError):
            return QueueFull("Redis has reached its maxmemory: `pgsluice status` shows what holds the queue")
        if isinstance(error, NoPermissionError):
            return Unusable(f"Redis refused this user: {error}")
        if isinstance(error, ResponseError | BusyLoadingError):
            return QueueUnavailable(f"Redis refused the write: {error}")
    return OutcomeUnknown(f"Redis did not answer: {error}")
