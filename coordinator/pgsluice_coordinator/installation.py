"""Which database, queue and name a command works on."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

from psycopg.pq import TransactionStatus

from pgsluice.errors import InvalidSetting
from pgsluice.queues import is_postgres
from pgsluice.queues.postgres.options import connection_options
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.wire.names import installation_name
from pgsluice_writer.api.records import Ledger, own_sql
from pgsluice_writer.connection import Connection, connect

# A new service asks this before it has migrated. Format 1 has no such column, and only Redis's batches left marks.
_USES_REDIS = """select coalesce(to_jsonb(installation) ->> 'queue' = 'redis', exists(select from {schema}.marks))
                 from {schema}.installation"""


class Frequent(str):
    """SQL that runs several times a second, and so is worth keeping prepared."""


@dataclass(frozen=True, repr=False)
class Installation:
    name: str
    database_url: str
    """Empty where libpq's own variables say it all."""
    queue_url: str
    redis: RedisAddress | None
    """None for the queue inside the database."""
    queue_given: bool = True

    @classmethod
    def of(cls, database_url: str | None, queue_url: str | None, name: str | None = None) -> Self:
        """Either URL alone means a queue inside that database. Raises InvalidSetting."""
        in_database = not queue_url or is_postgres(queue_url)
        database_url = database_url or (queue_url if in_database else "") or ""
        connection_options(database_url)
        redis = None if in_database or not queue_url else RedisAddress.parse(queue_url)
        return cls(installation_name(name), database_url, queue_url or database_url, redis, bool(queue_url))

    @property
    def options(self) -> dict[str, Any]:
        return connection_options(self.database_url)

    @property
    def addresses(self) -> frozenset[str]:
        """Where libpq looks for the database, as it was told: neither the user nor the password is part of that."""
        options = self.options
        hosts, numbers, ports, service = (
            options.get(name) or os.environ.get(f"PG{name.upper()}", "")
            for name in ("host", "hostaddr", "port", "service")
        )
        places = (numbers or hosts or service).split(",")
        return frozenset(
            f"{place}:{port or 5432}" for place, port in zip(places, cycle(ports.split(",")), strict=False)
        )

    def ledger(self, incarnation: str | None = None) -> Ledger:
        return Ledger(self.name, self.redis is None, incarnation)

    async def connect(self, **overrides: Any) -> Connection:
        """In autocommit mode. Raises Setback."""
        return await connect(self.options | overrides)

    @asynccontextmanager
    async def connection(self, silence_seconds: float | None = None) -> AsyncIterator[Connection]:
        async with closing(await self.connect()) as connection:
            connection.silence_seconds = silence_seconds
            yield connection

    async def fetch(self, connection: Connection, sql: str, *values: Any, **named: Any) -> list[Any]:
        """Run `sql`, in which {schema} is this installation's."""
        if connection.has_strict_default and connection.info.transaction_status == TransactionStatus.IDLE:
            async with connection.transaction():
                return await self.fetch(connection, sql, *values, **named)
        prepare = connection.is_direct and isinstance(sql, Frequent)
        cursor = await connection.execute(
            own_sql(sql, self.name), values or named or None, prepare=prepare, binary=True
        )
        return await cursor.fetchall() if cursor.rownumber is not None else []

    async def check_queue(self, connection: Connection) -> None:
        """Without the queue's URL, a service would look healthy and drain nothing, and a tool would see nothing."""
        if not self.queue_given and await self.fetch(connection, _USES_REDIS) == [(True,)]:
            raise InvalidSetting(
                "no queue is given, and this installation uses Redis: set PGSLUICE_QUEUE_URL to that, "
                "or to the database's own URL to change queues"
            )


@asynccontextmanager
async def closing(connection: Connection) -> AsyncIterator[Connection]:
    # psycopg's own block would try to roll back, and wait on a connection that may be half open.
    try:
        yield connection
    finally:
        await connection.close()
