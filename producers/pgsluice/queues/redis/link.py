"""Appends to Redis Streams, and asks Redis what became of a write."""

from collections.abc import Awaitable
from itertools import chain
from typing import Any

import msgspec

from pgsluice.errors import QueueFull, QueueUnavailable
from pgsluice.queues import Unusable, no_room_for
from pgsluice.queues.deadline import Deadline
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.bundles import bundled
from pgsluice.queues.redis.connection import ErrorReply, RedisConnection, RedisFailure, Script
from pgsluice.queues.redis.dangers import find_dangers, too_old
from pgsluice.queues.redis.replicas import Info
from pgsluice.wire.message import Result
from pgsluice.wire.sends import (
    ACCEPTED,
    Answer,
    Diverged,
    Forgotten,
    Progress,
    Refused,
    Send,
    Span,
    Unanswered,
    signing_key_in,
)

APPEND = Script(__package__, "append.lua")
PROGRESS = Script(__package__, "progress.lua")
_decode_result = msgspec.msgpack.Decoder(Result).decode

# Tens of millions of ordinary rows, and a size that Redis can still save and replicate with ease.
DEFAULT_QUEUE_BYTES = 2 << 30


class RedisLink:
    def __init__(self, address: RedisAddress, name: str) -> None:
        self._address, self._redis = address, RedisConnection(address, name)
        self._checked: Info | None = None
        """The INFO of the connection whose server has passed the checks."""
        self._limit = b""

    def open(self, deadline: Deadline) -> Awaitable[None]:
        return self._redis.open(deadline)

    async def append(self, send: Send, deadline: Deadline) -> Answer:
        if self._checked is not self._redis.info and (refusal := await self._check_server(deadline)):
            self._redis.close()  # The next attempt reads the server's state again.
            return Refused(refusal)
        words: list[bytes | str] = [send.producer, str(send.previous), b"1" if send.idle else b"0", self._limit]
        for message in bundled(send.messages) if len(send.messages) > 1 else send.messages:
            words += (message.channel, str(message.first), str(message.rows), str(message.width), message.body)
        words += (send.token, b"1" if send.may_restart else b"0")
        try:
            reply = await self._redis.run_with_words(deadline, APPEND, words)
        except RedisFailure as error:
            return _explain(error)
        answer = _answer(reply, send.token)
        if answer is ACCEPTED and (self._address.replicas or self._address.waits_for_every_replica):
            answer = await self._wait_for_replicas(deadline)
        if type(answer) is Unanswered:
            self._redis.close()  # This node may have been replaced.
        return answer

    async def progress(self, spans: list[Span], deadline: Deadline) -> list[Progress]:
        asked = [(span.producer, span.channel or "", span.first, span.last, int(span.returns)) for span in spans]
        try:
            answers = list(map(_progress, await self._redis.run(deadline, PROGRESS, *chain.from_iterable(asked))))
            seem_lost = any(answer.sent < span.last for span, answer in zip(spans, answers, strict=True))
            if seem_lost and self._address.waits_for_every_replica:
                await self._redis.confirm_replicas(deadline)  # A replaced primary knows nothing of later writes.
        except RedisFailure as error:
            raise QueueUnavailable(f"Redis did not answer: {error}") from None
        return answers

    def close(self) -> None:
        self._redis.close()

    async def _check_server(self, deadline: Deadline) -> QueueUnavailable | None:
        if problem := too_old(self._redis.info):
            return Unusable(problem)
        try:
            dangers = await find_dangers(self._redis, deadline)
        except (RedisFailure, QueueUnavailable) as error:
            if isinstance(error, ErrorReply) and error.code == "NOPERM":
                return Unusable(f"Redis refused this user: {error}")
            return QueueUnavailable(f"Redis did not answer: {error}")
        for danger in dangers:
            if danger.kind not in self._address.unchecked:
                return (QueueUnavailable if danger.passing else Unusable)(str(danger))
        self._limit = b"%d" % default_queue_bytes(self._redis.info)
        self._checked = self._redis.info
        return None

    async def _wait_for_replicas(self, deadline: Deadline) -> Answer:
        try:
            await self._redis.confirm_replicas(deadline, self._address.replicas)
        except RedisFailure as error:
            return Unanswered(f"Redis may not have replicated it: {error}")
        return ACCEPTED


def default_queue_bytes(info: Info) -> int:
    """Leaves room for the allocator's overhead, and for the fork that rewrites the append-only file."""
    shares = [int(info.get("maxmemory", 0)) // 2, int(info.get("total_system_memory", 0)) // 4]
    return min([DEFAULT_QUEUE_BYTES, *filter(None, shares)])


def _progress(reply: list[Any]) -> Progress:
    sent, pending, forgotten, verdict, failed, returned, token = reply
    result, signing_key = verdict and _decode_result(verdict), signing_key_in(token.decode("latin-1"))
    return Progress(sent, bool(pending), forgotten, result, None, failed, returned, signing_key)


def _answer(reply: Any, token: str) -> Answer:
    """Each reply names the send that it answers, so that no other reply can pass for it."""
    own = token.encode()
    if reply == own:
        return ACCEPTED
    match reply:
        case [asked, b"full", channel] if asked == own:
            return no_room_for(channel.decode())
        case [asked, b"diverged", sent, last_token] if asked == own:
            return Diverged(sent, last_token.decode())
        case [asked, b"forgotten"] if asked == own:
            return Forgotten()
    return Unanswered("Redis answered another request")


def _explain(error: RedisFailure) -> Answer:
    # An error from within the script names it, and may follow writes, which Redis does not undo.
    if not isinstance(error, ErrorReply) or "script: " in str(error):
        return Unanswered(f"Redis did not answer: {error}")
    if error.code == "OOM":
        return Refused(QueueFull("Redis has reached its maxmemory: `pgsluice status` shows what holds the queue"))
    if error.code == "NOPERM":
        return Refused(Unusable(f"Redis refused this user: {error}"))
    return Refused(QueueUnavailable(f"Redis refused the write: {error}"))
