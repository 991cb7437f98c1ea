"""Notices that a database which holds its own queue has gone back in time.

With no second server, only a running service can know how far the queue had got. Each process, leader or standby,
remembers the last position that was durably applied. The first to reach a new incarnation of the server notes the
position at which it found the queue, before anything moves it on. Any process that remembers more has seen a loss,
however late it comes to look.
"""

from datetime import UTC, datetime

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Frequent
from pgsluice_coordinator.losses import Loss, record_loss
from pgsluice_coordinator.queues import HighWater

# None of these may wait for a standby, which may be the very thing that is missing.
_NOTE_START = """
    update {schema}.installation set incarnation = %s, first_position = (select position from {schema}.placed)
    from set_config('synchronous_commit', 'local', true) where incarnation is distinct from %s"""
_CLAIM_LOSS = """
    update {schema}.installation set first_position = null
    from set_config('synchronous_commit', 'local', true) where first_position < %s returning true"""
_PUBLISH = Frequent("""
    update {schema}.installation set applied_position = %s
    from set_config('synchronous_commit', 'off', true) where applied_position < %s""")


async def check_high_water(database: Database, mark: HighWater, incarnation: str) -> None:
    """It does nothing unless the server has changed since the mark was made."""
    if mark.queue == incarnation:
        return
    await database.fetch(_NOTE_START, incarnation, incarnation)
    # Only the first process to see the loss records it.
    if mark.position and await database.fetch(_CLAIM_LOSS, mark.position):
        description = "the database went back to an earlier point"
        await record_loss(database, Loss("database", description, None, datetime.now(UTC), mark.backlog))
    [(applied,)] = await database.fetch("select applied_position from {schema}.installation")
    mark.queue, mark.position = incarnation, applied


async def publish_high_water(database: Database, position: int) -> None:
    """The standbys read it with each heartbeat."""
    await database.fetch(_PUBLISH, position, position)
