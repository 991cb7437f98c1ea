"""Finds and acknowledges losses."""

from contextlib import suppress

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.history import record_action
from pgsluice_coordinator.losses import Loss, recorded_losses
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_ops.errors import CommandError
from pgsluice_ops.target import Connection, Target, answering
from pgsluice_writer.errors import Cause, Setback

_ACKNOWLEDGE = """update {schema}.losses set acknowledged_at = coalesce(acknowledged_at, now())
                  where coalesce(id = any(%s::int8[]), acknowledged_at is null) returning id"""


async def find_losses(
    target: Target, connection: Connection, acknowledged_too: bool = False, ask_queue: bool = True
) -> list[Loss]:
    """While no service leads, this includes what the next one will record, if the queue can be reached."""
    losses = await recorded_losses(Database(target, connection), acknowledged_too)
    if ask_queue and target.redis and not await target.leader(connection):
        with suppress(Setback):
            async with opened_source(target, connection) as source, answering("the queue", Cause.QUEUE):
                losses += await source.unrecorded_losses()
    return losses


async def acknowledge_losses(target: Target, ids: list[int] | None, reason: str | None) -> int:
    """With no ids, all that are open. Returns how many."""
    async with target.changing() as connection, connection.transaction():
        found = sorted(each for (each,) in await target.fetch(connection, _ACKNOWLEDGE, ids))
        if unknown := set(ids or ()).difference(found):
            raise CommandError(f"there is no loss {min(unknown)}: `pgsluice losses list` shows their ids")
        if found:
            await record_action(connection, target.name, f"losses acknowledge: {', '.join(map(str, found))}", reason)
    return len(found)


def loss_line(loss: Loss) -> str:
    if loss.id is None:
        return f"{loss} (start `pgsluice serve` to record it)"
    return f"{loss.id}: {loss}{' (acknowledged)' if loss.acknowledged_at else ''}"
