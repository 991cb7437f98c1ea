"""Runs the catalog's lookups beside the leader's loop, one at a time.

A lookup of many tables takes a tenth of a second, in one transaction. The loop needs its own connection meanwhile, to
read marks and the PostgreSQL queue. So such lookups get a spare connection, for as long as they keep coming.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader.tables import Lookup, Tables
from pgsluice_writer.errors import Setback

# A new connection starts with cold caches, and filling them takes about as long as looking this many tables up.
MANY_TABLES = 100
# The spare connection is closed when no lookup has come for this long.
SPARE_SECONDS = 1.0
# A pooler with no connection to spare makes its client wait. Waiting longer than this would gain nothing.
CONNECT_SECONDS = 0.25


class Lookups:
    def __init__(self, tables: Tables, database: Database, on_finished: Callable[[], None]) -> None:
        self._tables, self._database, self._on_finished = tables, database, on_finished
        self._current: Lookup | None = None
        self._is_finished, self._started = False, anyio.Event()

    def step(self) -> None:
        """The loop calls this, since only the loop may change what the coordinator knows."""
        if self._current and self._is_finished:
            self._tables.learn(self._current)
            self._current, self._is_finished = None, False
        self._tables.describe()
        if self._current is None and (lookup := self._tables.next_lookup()):
            self._current = lookup
            self._started.set()

    async def keep_running(self) -> None:
        while lookup := await self._next(math.inf):
            if len(lookup.wanted) < MANY_TABLES:
                await self._run(lookup, self._database)
                continue
            async with self._spare_database() as database:
                while lookup:
                    await self._run(lookup, database)
                    lookup = await self._next(SPARE_SECONDS)

    async def _next(self, seconds: float) -> Lookup | None:
        with anyio.move_on_after(seconds):
            await self._started.wait()
        if not self._started.is_set():
            return None
        self._started = anyio.Event()
        return self._current

    async def _run(self, lookup: Lookup, database: Database) -> None:
        await lookup.run(database)
        self._is_finished = True
        self._on_finished()

    @asynccontextmanager
    async def _spare_database(self) -> AsyncIterator[Database]:
        """It is the loop's own, if the server has no connection to spare."""
        spare = None
        with suppress(Setback), anyio.move_on_after(CONNECT_SECONDS):
            spare = await self._database.another()
        try:
            yield spare or self._database
        finally:
            if spare:
                await spare.close()
