"""Whose writes a channel's next batch takes. `cut` has the rules that make this matter."""

from collections.abc import Collection

from pgsluice_coordinator.schedule.backlog import Backlog, Channel
from pgsluice_coordinator.schedule.cut import hurried_until
from pgsluice_writer.order.effects import must_follow


def owners_to_try(backlog: Backlog, channel: Channel) -> list[Collection[str]]:
    """Groups of producers, to try in order until one has writes that can go. An empty group stands for all."""
    if channel.name.kind == "call":
        return _caller_groups(channel)
    return [*_hurried(backlog, channel), ()]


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
    return [(stream.owner or "",) for stream in sorted(streams, key=lambda each: each.waiting_rows)]


def _caller_groups(channel: Channel) -> list[Collection[str]]:
    """Whose calls may share a batch. Calls that need not keep their order get a batch for each producer."""
    waiting = sorted((each for each in channel.streams.values() if not each.flying), key=lambda each: each.front)
    callers = [stream.owner or "" for stream in waiting]
    if callers and must_follow(channel.possible, channel.possible):
        return [set(callers)]
    return [(caller,) for caller in callers]
