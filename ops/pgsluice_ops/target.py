"""The installation that a command works on, and the ways to connect to its database."""

import os
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import anyio

from pgsluice.errors import InvalidSetting
from pgsluice_coordinator.history import current_settings
from pgsluice_coordinator.installation import Installation, closing
from pgsluice_coordinator.lease import Process, running_processes
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.api.records import load_for_tool
from pgsluice_writer.api.tables import Key, Table
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.schema import create_if_missing, installed_version, is_current

__all__ = ["ANSWER_SECONDS", "Connection", "Target", "answering"]

# Someone is waiting at a terminal, and a healthy server in another region answers well within this.
ANSWER_SECONDS = 3.0
_LIBPQ_VARIABLES = {"PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE"}


@dataclass(frozen=True, repr=False)
class Target(Installation):
    @classmethod
    def named(cls, database_url: str | None, queue_url: str | None, name: str | None) -> Self:
        target = cls.of(database_url, queue_url, name)
        if not target.database_url and not _LIBPQ_VARIABLES & os.environ.keys():
            raise InvalidSetting("no database is given: set PGSLUICE_DATABASE_URL, or pass --database-url")
        return target

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[tuple[Connection, bool]]:
        """Creates nothing. Also gives whether the installation's tables exist."""
        async with closing(await self._connect_even_if_read_only()) as connection:
            async with answering("the database", Cause.CONNECTION):
                version = await installed_version(connection, self.name)
            if version:
                self._check_format(version)
            yield connection, version > 0

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[Connection]:
        """Creates the installation's tables, if no service has."""
        async with self.connection() as connection:
            self._check_format(await create_if_missing(connection, self.name))
            yield connection

    async def settings(self, connection: Connection) -> Settings:
        """The defaults, if no service has run yet."""
        is_installed = await installed_version(connection, self.name)
        return (await current_settings(connection, self.name))[1] if is_installed else Settings()

    async def tables_as_the_service(self, connection: Connection, keys: Collection[Key]) -> dict[Key, Table]:
        """With its aliases, and under its role and search path."""
        settings = await self.settings(connection)
        is_installed = await installed_version(connection, self.name)
        [(session,)] = (
            await self.fetch(connection, "select session from {schema}.installation") if is_installed else [({},)]
        )
        return await load_for_tool(connection, keys, settings.of_catalog, session)

    async def leader(self, connection: Connection) -> Process | None:
        return next((each for each in await running_processes(self, connection) if each.leader), None)

    def _check_format(self, version: int) -> None:
        if not is_current(version, self.name):
            raise InvalidSetting(
                f"the schema {self.name} still has format {version}, and only a service that leads migrates it: "
                "upgrade `pgsluice serve` first, or run this command with the release that the service has"
            )

    async def _connect_even_if_read_only(self) -> Connection:
        async with answering("the database", Cause.CONNECTION):
            try:
                return await self.connect()
            except Setback as setback:
                if setback.cause != Cause.READ_ONLY:
                    raise
            return await self.connect(target_session_attrs="any")


@asynccontextmanager
async def answering(server: str, cause: Cause) -> AsyncIterator[None]:
    with anyio.move_on_after(ANSWER_SECONDS) as scope:
        yield
    if scope.cancelled_caught:
        raise Setback(cause, f"{server} did not answer within {ANSWER_SECONDS:.0f} s")
