"""Judges whether Redis or the database has gone back in time. No I/O.

Neither server can tell that it has lost its own tail, so each keeps a high-water mark for the other.

The database's mark for Redis is `witnessed`: a position that the service copies into Redis once it has seen it, and
then into the database. Only the service sets it. The queue's own position would not do, because it follows the
clock, and so the first append after a loss carries it past the old mark.

Redis's mark for the database is the progress marks of the last few batches that were acknowledged. The database's
log is a single line, so if it still has the last commits, it has all the earlier ones.
"""

from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import msgspec

from pgsluice.wire.names import StreamName
from pgsluice_coordinator.losses import Loss
from pgsluice_coordinator.queues import HighWater
from pgsluice_coordinator.queues.redis.entries import POSITIONS_A_SECOND

Commit = tuple[str, str, int]
"""A producer, the id of a channel, and a sequence number that the mark of those two has reached."""


class QueueRecord(NamedTuple):
    """What record.lua returns. Times are positions."""

    now: int
    id: str
    database: str
    leader: str
    """The incarnation of its database server, a space, and its own id."""
    server: str
    """The incarnation of the database server that was last drained into."""
    addresses: frozenset[str]
    """Those that have led to that server, or to one that it took over from."""
    leader_at: int
    witnessed: int
    position: int
    losses: int
    losses_reported: int
    commits: list[Commit]
    committed: dict[str, float]
    """For the channels that were last committed to, when that was."""

    @classmethod
    def of(cls, reply: list[Any]) -> Self:
        now, fields, flat = reply
        queue_id, database, leader, server, addresses = ((each or b"").decode() for each in fields[:5])
        leader_at, witnessed, position, losses, reported = (int(each or 0) for each in fields[5:10])
        commits = msgspec.msgpack.decode(fields[10], type=list[Commit]) if fields[10] else []
        committed = {name.decode("latin-1"): float(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}
        tenant = database, leader, server, frozenset(addresses.splitlines())
        return cls(now, queue_id, *tenant, leader_at, witnessed, position, losses, reported, commits, committed)


def may_be_a_clone(record: QueueRecord, addresses: frozenset[str], servers_reached: Collection[str]) -> bool:
    """For a database with the queue's identity. A process that has been on the last server has followed a failover."""
    return bool(record.server) and record.server not in servers_reached and not addresses <= record.addresses


def mark_to_compare(record: QueueRecord, marks: list[tuple[HighWater, bool]]) -> HighWater | None:
    """`marks` go from the newest queue to the oldest, and each says whether it was at this Redis's address."""
    if own := [mark for mark, _ in marks if mark.queue == record.id]:
        return max(own, key=lambda mark: (mark.position, mark.witnessed))
    if not marks:
        return None
    # A Redis that we do not know has replaced the last one, unless that was elsewhere and was drained.
    mark, same_address = marks[0]
    return mark if same_address or mark.backlog else None


def queue_loss(record: QueueRecord, mark: HighWater | None) -> Loss | None:
    if mark is None:
        return None
    if mark.queue != record.id:
        return Loss("queue", "Redis was emptied or replaced", None, _time(record.now), mark.backlog)
    # If the position is the same, Redis has lost nothing but the copy of the mark.
    if record.position == mark.position or (record.position > mark.position and record.witnessed >= mark.witnessed):
        return None
    since = _time(record.witnessed) if record.witnessed else None
    return Loss("queue", "Redis came back with less than it had", since, _time(record.now), mark.backlog)


def database_loss(record: QueueRecord, last_commit: datetime | None, database_now: datetime) -> Loss:
    """For a database that lacks some of `record.commits`. `last_commit` is the latest that it still has."""
    skew = database_now - _time(record.now)
    times = {channel: _time(at) + skew for channel, at in record.committed.items()}
    later = [channel for channel, at in times.items() if last_commit is None or at > last_commit]
    destinations = dict.fromkeys(StreamName.parse(channel).destination for channel in later)
    until = max(times.values(), default=database_now)
    return Loss("database", "the database went back to an earlier point", last_commit, until, destinations)


def forgotten_writes(record: QueueRecord) -> Loss | None:
    if record.losses == record.losses_reported:
        return None
    return Loss("queue", "a producer found that the queue had forgotten writes", None, _time(record.now))


def erased_writes(now: int, rows: Counter[str]) -> Loss:
    return Loss("queue", "entries were trimmed or deleted from Redis", None, _time(now), dict(rows.most_common()))


def _time(position: float) -> datetime:
    return datetime.fromtimestamp(position / POSITIONS_A_SECOND, UTC)
