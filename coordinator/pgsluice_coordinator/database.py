"""A connection for the service's own queries, which survives being closed while it is idle."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import psycopg

from pgsluice_coordinator.installation import Installation
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Cause, Setback

T = TypeVar("T")


class Database:
    """A proxy, or `idle_session_timeout`, may close it at any time. Starting afresh would restart running calls."""

    def __init__(self, installation: Installation, connection: Connection) -> None:
        self.installation, self.connection = installation, connection
        self._first, self._in_use = connection, anyio.Lock(fast_acquire=True)

    async def run(self, operation: Callable[[Connection], Awaitable[T]]) -> T:
        """`operation` runs again if it finds the connection closed, so it must be safe to repeat."""
        async with self._in_use:
            try:
                return await operation(self.connection)
            except psycopg.Error:
                if not self.connection.closed:
                    raise
            await self.connection.close()
            await self._connect()
            return await operation(self.connection)

    async def fetch(self, sql: str, *values: Any) -> list[Any]:
        return await self.run(lambda connection: self.installation.fetch(connection, sql, *values))

    async def close(self) -> None:
        """The first connection is closed by whoever opened it."""
        if self.connection is not self._first:
            await self.connection.close()

    async def _connect(self) -> None:
        self.connection = await self.installation.connect()
        self.connection.silence_seconds = self._first.silence_seconds
        if self.connection.incarnation != self._first.incarnation:
            await self.connection.close()
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")
