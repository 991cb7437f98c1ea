"""Whose bulk writes a batch may take. Producers take turns, so that none waits for another's millions."""

from collections.abc import Callable, Iterator

from pgsluice_coordinator.schedule.backlog import Backlog, Channel
from pgsluice_coordinator.schedule.sizing import Size

# A row batch takes along bulk writes that fill this share of a batch at most. More would keep other
# producers' row writes waiting.
ALONG_SHARE = 0.25

SizeOf = Callable[[Channel], Size]


def owner_groups(backlog: Backlog, channel: Channel, size_of: SizeOf) -> Iterator[set[str]]:
    """In order of preference. The next is wanted only if no batch could be cut from the last."""
    if channel.name.kind == "row":
        owners = {stream.owner for stream in channel.streams.values() if stream.owner}
        yield {owner for owner in owners if _bulk_batches(backlog, owner, size_of) <= ALONG_SHARE}
        return
    waiting = [stream for stream in channel.streams.values() if stream.window or stream.unread]
    group, rows, room = set[str](), 0, size_of(channel).rows
    for stream in sorted(waiting, key=lambda each: (each.served_at, each.floor)):
        if group and rows + stream.waiting_rows > room:
            yield group
            group, rows, room = set(), 0, 2 * max(room, rows)  # Doubling bounds the tries when all are blocked.
        group.add(stream.owner or "")
        rows += stream.waiting_rows
    yield group


def _bulk_batches(backlog: Backlog, owner: str, size_of: SizeOf) -> float:
    streams = (stream for stream in backlog.by_owner[owner] if stream.channel.name.kind == "bulk")
    return sum(stream.depth / size_of(stream.channel).rows for stream in streams)
