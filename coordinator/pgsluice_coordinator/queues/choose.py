"""Opens the queue that an installation names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from psycopg import AsyncConnection

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.postgres.source import PostgresSource
from pgsluice_coordinator.queues.redis.source import RedisSource
from pgsluice_writer.errors import Cause, Setback


@asynccontextmanager
async def opened_source(installation: Installation, database: AsyncConnection[Any] | None) -> AsyncIterator[Source]:
    """A Redis queue can give its overview with no database."""
    source: Source
    if installation.redis:
        source = RedisSource(installation, installation.redis, database)
    elif database is None:
        raise Setback(Cause.QUEUE, "the queue is inside the database")
    else:
        source = PostgresSource(installation, database)
    try:
        yield source
    finally:
        with anyio.CancelScope(shield=True):
            await source.close()
