"""Opens the queue that an installation names."""

from typing import Any

from psycopg import AsyncConnection

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.postgres_source import PostgresSource
from pgsluice_coordinator.queues.redis_source import RedisSource
from pgsluice_writer.faults import Cause, Setback


def source_of(installation: Installation, database: AsyncConnection[Any] | None) -> Source:
    """A Redis queue can give its overview with no database."""
    if installation.redis:
        return RedisSource(installation, installation.redis, database)
    if database is None:
        raise Setback(Cause.QUEUE, "the queue is inside the database")
    return PostgresSource(installation, database)
