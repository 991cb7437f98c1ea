"""Opens the queue that an installation names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.postgres.source import PostgresSource
from pgsluice_coordinator.queues.redis.source import RedisSource
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Cause, Setback


@asynccontextmanager
async def opened_source(installation: Installation, database: Database | Connection | None) -> AsyncIterator[Source]:
    """A Redis queue can give its overview with no database."""
    if isinstance(database, Connection):
        database = Database(installation, database)
    source: Source
    if installation.redis:
        source = RedisSource(installation.redis, installation.name, database)
    elif database is None:
        raise Setback(Cause.QUEUE, "the queue is inside the database")
    else:
        source = PostgresSource(database)
    try:
        yield source
    finally:
        with anyio.CancelScope(shield=True):
            await source.close()
            if database:
                await database.close()
