"""Reads the table of writes that are aside."""

from collections.abc import Collection
from typing import NamedTuple

from pgsluice_coordinator.database import Database
from pgsluice_writer.api.messages import open_body
from pgsluice_writer.batch import AsideWrite, Message, Number

_SUMMARY = """select channel, sum(rows)::int8, extract(epoch from now() - min(set_aside_at))::float8,
                  extract(epoch from now() - min(accepted_at))::float8, min(position), max(position)
              from {schema}.aside group by 1"""
_WRITES = """select producer, first, rows, body, channel, position, extract(epoch from accepted_at)::float8, drawn
             from {schema}.aside """
_NUMBERED = "where (producer, first) in (select * from unnest(%s::text[], %s::int8[])) order by id"
_OF_CHANNELS = "where channel = any(%s::text[]) order by id limit %s"


class Summary(NamedTuple):
    rows: int
    aside_seconds: float
    oldest_seconds: float
    """The longest that one has been aside, and the longest since one was accepted."""
    head: int
    last: int
    """The least and the greatest of their positions."""


class Holder(NamedTuple):
    """A session whose lock a write waits for. A prepared transaction has the process id 0."""

    pid: int
    user: str | None
    application: str | None

    def __str__(self) -> str:
        if not self.pid:
            return "a prepared transaction"
        return f"process {self.pid} (user {self.user!r}, application {self.application or ''!r})"


async def summaries(database: Database) -> dict[str, Summary]:
    """By channel."""
    return {channel: Summary(*figures) for channel, *figures in await database.fetch(_SUMMARY)}


async def numbers(database: Database) -> set[Number]:
    return set(await database.fetch("select producer, first from {schema}.aside"))


async def numbered(database: Database, wanted: Collection[Number]) -> list[AsideWrite]:
    return await _load(database, _NUMBERED, *map(list, zip(*wanted, strict=True))) if wanted else []


async def of_channels(database: Database, channels: Collection[str], limit: int | None = None) -> list[AsideWrite]:
    return await _load(database, _OF_CHANNELS, list(channels), limit)


async def holders_of(database: Database, waiters: Collection[int]) -> list[Holder]:
    sql = "select distinct h.* from unnest(%s::int[]) waiter, {schema}.holders_of(waiter) h order by 1"
    return [Holder(*row) for row in await database.fetch(sql, list(waiters))]


async def _load(database: Database, condition: str, *values: object) -> list[AsideWrite]:
    """In the order in which they were set aside."""
    rows = await database.fetch(_WRITES + condition, *values)
    return [
        AsideWrite(Message(producer, first, count, body, open_body(body, count, channel), channel, *when), drawn)
        for producer, first, count, body, channel, *when, drawn in rows
    ]
