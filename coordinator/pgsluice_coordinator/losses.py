"""The record of each time that the queue or the database came back with less, until an operator acknowledges it."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from pgsluice_coordinator.database import Database

log = logging.getLogger("pgsluice")

RowsByDestination = dict[str, int | None]
"""Destinations, each with its number of rows where that is known."""
MAX_DESTINATIONS = 100

# The record must not wait for a standby, which may be the very thing that is missing.
_RECORD = """
    insert into {schema}.losses (server, description, since, until, destinations)
    select %s, %s, %s, %s, %s::jsonb from set_config('synchronous_commit', 'local', true)"""
_OPEN = """select server, description, since, until, destinations, id, noticed_at, acknowledged_at
           from {schema}.losses where acknowledged_at is null or %s order by id"""


class Loss(msgspec.Struct, frozen=True):
    server: Literal["queue", "database"]
    description: str
    since: datetime | None
    until: datetime
    """The period of the writes that may be lost. Its start is None where that is not known."""
    destinations: RowsByDestination = {}
    """Those known to be affected. There may be others."""
    id: int | None = None
    """None until the service has recorded it."""
    noticed_at: datetime | None = None
    acknowledged_at: datetime | None = None

    def __str__(self) -> str:
        period = f"between {_time(self.since)} and" if self.since else "before"
        names = [repr(name) + (f" ({rows:,} rows)" if rows else "") for name, rows in self.destinations.items()]
        among = f", among them those to {', '.join(names[:5])}{' and more' if names[5:] else ''}" if names else ""
        verb = "accepted" if self.server == "queue" else "committed"
        return f"{self.description}: writes {verb} {period} {_time(self.until)} may be lost{among}"


async def record_loss(database: Database, loss: Loss) -> None:
    names = destinations_json(loss.destinations)
    await database.fetch(_RECORD, loss.server, loss.description, loss.since, loss.until, names)
    log_loss(loss)


async def recorded_losses(database: Database, acknowledged_too: bool = False) -> list[Loss]:
    return [Loss(*row) for row in await database.fetch(_OPEN, acknowledged_too)]


def log_loss(loss: Loss) -> None:
    log.error("%s; see `pgsluice losses list`", loss)


def destinations_json(backlog: RowsByDestination) -> str:
    """A name that is not ASCII is stored escaped, since the database's encoding may lack its characters."""
    kept: dict[str, Any] = {
        name if name.isascii() and name.isprintable() else ascii(name)[1:-1]: rows
        for name, rows in list(backlog.items())[:MAX_DESTINATIONS]
    }
    return json.dumps(kept)


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
