"""Runs the catalog's lookups beside the leader's loop, one at a time."""

from collections.abc import Callable

import anyio

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader.tables import Lookup, Tables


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
        while True:
            await self._started.wait()
            self._started = anyio.Event()
            assert self._current is not None
            await self._current.run(self._database)
            self._is_finished = True
            self._on_finished()
