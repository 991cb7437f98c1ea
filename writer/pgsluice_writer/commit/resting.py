"""Leaves gaps in the work of a commit under a steady load, whose writes have already waited for 150 ms.

The service may share a host with the database or the application. Linux runs processes that wake each other on one
core, and a third that wakes there can wait for both, even while another core is idle. Preparing a small commit takes
the service about a millisecond, and running it takes the database another. Back to back, they would double the time of
the application's slowest percent of transactions. With a rest between them, a transaction waits for one at most.

A commit rests only while it holds no lock on the application's rows.
"""

import time
from collections.abc import Iterable

import anyio

from pgsluice_writer.commit.session import Session
from pgsluice_writer.forms.command import Command, Reply

# A short transaction of the application's fits in it, and the event loop cannot sleep for less.
REST_SECONDS = 0.001


async def rest() -> None:
    await anyio.sleep(REST_SECONDS)


class Resting:
    """A Runner that rests on both sides of a round trip. Use it only for trips that leave no rows locked."""

    def __init__(self, session: Session) -> None:
        self._session, self._rested_seconds = session, 0.0

    def working_time(self) -> float:
        """A clock that stops during rests, so that they do not pass for the cost of a batch's rows."""
        return time.monotonic() - self._rested_seconds

    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        encoded = list(commands)
        await self._rest()
        await self._session.run(encoded, replies)
        await self._rest()

    async def _rest(self) -> None:
        started = time.monotonic()
        await rest()
        self._rested_seconds += time.monotonic() - started
