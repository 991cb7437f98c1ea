"""The service's connection to Redis, which is opened again only to the same server process."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from pgsluice.errors import InvalidSetting, QueueUnavailable
from pgsluice.queues import SignInRefused
from pgsluice.queues.deadline import SILENCE_SECONDS, Deadline
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import Command, NoReply, RedisConnection, RedisFailure, Script
from pgsluice.queues.redis.dangers import Danger, find_dangers, too_old
from pgsluice.queues.runtime import Asyncio
from pgsluice_writer.errors import Cause, Setback

# Enough to give up on several silent nodes, and still reach one that answers.
OPEN_SECONDS = 4 * SILENCE_SECONDS


class RedisClient:
    """Every method raises Setback."""

    def __init__(self, address: RedisAddress, name: str) -> None:
        self.connection, self._runtime = RedisConnection(address, name), Asyncio()
        self._history: tuple[str | None, str | None] | None = None

    def key(self, kind: str, name: str = "") -> bytes:
        return f"{self.connection.prefix}{kind}{name and ':'}{name}".encode("latin-1")

    async def run(self, script: Script, *args: object, repeatable: bool = True) -> Any:
        return await self._attempt(lambda deadline: self.connection.run(deadline, script, *args), repeatable)

    async def execute(self, commands: Sequence[Command]) -> list[Any]:
        """For commands that change nothing."""
        replies: list[Any] = await self._attempt(lambda deadline: self.connection.execute(deadline, *commands), True)
        return replies

    async def dangers(self) -> list[Danger]:
        found: list[Danger] = await self._attempt(lambda deadline: find_dangers(self.connection, deadline), True)
        return found

    async def has_replicated(self) -> bool:
        """A replica that merely comes or goes is no setback. A failover is, at the next command."""

        async def confirm(deadline: Deadline) -> bool:
            with suppress(RedisFailure):
                await self.connection.confirm_replicas(deadline)
                return True
            return False

        return bool(await self._attempt(confirm, repeatable=False))

    def close(self) -> None:
        self.connection.close()

    async def _attempt(self, operation: Callable[[Deadline], Awaitable[Any]], repeatable: bool) -> Any:
        try:
            await self._open()
            try:
                return await operation(Deadline(self._runtime))
            except NoReply:
                if not repeatable:
                    raise
            await self._open()
            return await operation(Deadline(self._runtime))
        except SignInRefused as error:
            raise Setback(Cause.SIGN_IN, str(error)) from None
        except QueueUnavailable as error:
            raise Setback(Cause.QUEUE, str(error)) from None
        except RedisFailure as error:
            raise Setback(Cause.QUEUE, f"Redis failed: {error}") from None

    async def _open(self) -> None:
        deadline = Deadline(self._runtime)
        deadline.at = deadline.alive_at + OPEN_SECONDS
        await self.connection.open(deadline)
        info = self.connection.info
        # A server that has restarted, or has been a replica in between, may have another history.
        history = info.get("run_id"), info.get("master_replid")
        if self._history is None and (problem := too_old(info)):
            raise InvalidSetting(problem)
        if self._history not in (None, history):
            raise Setback(Cause.QUEUE, "Redis has restarted or failed over")
        self._history = history
