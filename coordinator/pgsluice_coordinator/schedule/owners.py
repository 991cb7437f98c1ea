"""Whose writes a channel's next batch takes. `cut` has the rules that make this matter."""

from collections.abc import Collection

from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.cut import hurried_until
from pgsluice_writer.api.tables import must_follow

# Each try may walk every stream. With thousands of blocked producers, trying them all at once would freeze the leader.
MAX_STREAMS_WALKED = 5000


def owners_to_try(backlog: Backlog, channel: Channel) -> list[Collection[str]]:
    """Groups of producers, to try in order until one has writes that can go. An empty group stands for all."""
    most = max(1, MAX_STREAMS_WALKED // len(backlog.streams))
    if channel.name.kind == "call":
        return _caller_groups(channel)[:most]
    return [*_hurried(backlog, channel)[:most], ()]


def note_tried_in_vain(channel: Channel, owners: Collection[str], now: float) -> None:
    """They go to the back, so that every producer is tried in turn."""
    for owner in owners:
        if stream := channel.streams.get(f"{channel.name.channel}@{owner}"):
            stream.tried_in_vain_at = now


def _hurried(backlog: Backlog, channel: Channel) -> list[Collection[str]]:
    """The producers whose row writes wait for their own bulk writes here, with the shortest wait first.

    They get every other batch at most, so that the oldest writes still move.
    """
    if channel.name.kind != "bulk" or len(backlog.by_owner) < 2:
        return []
    if channel.was_hurried and len(channel.streams) > 1:
        return []
    row_channels = (each for each in backlog.channels.values() if each.lane == "row")
    owners = {stream.owner or "" for each in row_channels for stream in each.streams.values()}
    theirs = [stream for stream in channel.streams.values() if stream.owner in owners]
    streams = [stream for stream in theirs if stream.front < hurried_until(backlog, stream)]
    streams.sort(key=lambda each: (each.tried_in_vain_at, each.depth))
    return [(stream.owner or "",) for stream in streams]


def _caller_groups(channel: Channel) -> list[Collection[str]]:
    """Whose calls may share a batch. Calls that need not keep their order get a batch for each producer."""
    waiting = [each for each in channel.streams.values() if not each.flying]
    waiting.sort(key=lambda each: (each.tried_in_vain_at, each.front))
    callers = [stream.owner or "" for stream in waiting]
    if callers and must_follow(channel.possible, channel.possible):
        return [set(callers)]
    return [(caller,) for caller in callers]
