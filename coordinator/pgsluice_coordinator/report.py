"""What the service says about itself: to `status` through the database, and to metrics through an observer."""

import time
from dataclasses import dataclass
from itertools import islice

import msgspec

from pgsluice.wire.names import Lane
from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_writer.api.messages import Aside
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause

# The report is rewritten twice a second, so it names only the deepest channels, and the last to empty.
MAX_CHANNELS, MAX_EMPTIED = 1000, 50


class LaneReport(msgspec.Struct):
    workers: int
    """How many workers have a connection."""
    wanted: int
    busy: int
    demand: int
    reason: str
    """The reason for the last change of `wanted`."""


class ChannelReport(msgspec.Struct):
    depth: int
    oldest_seconds: float
    batch_rows: int
    size_limit: str
    """What bounds `batch_rows`: width, time, growth or locks."""
    occasion: str | None
    limit: str | None
    """Why its last batch went, and what ended it."""
    rate: float
    batches: int
    """How many of its batches are in flight."""
    held: str | None
    is_behind_pause: bool = False
    arrival_rate: float = 0.0


class Report(msgspec.Struct):
    version: str | None = None
    leader: bool = False
    trouble: str | None = None
    """Why it is doing no work."""
    settings_version: int = 0
    """The version in force: no batch is in flight that this version would have paused."""
    only_held: bool = False
    lanes: dict[Lane, LaneReport] = {}
    channels: dict[str, ChannelReport] = {}
    waiting: list[tuple[str, int]] = []
    """The channel, and the server's process, of each write aside that is waiting for its lock."""
    aside_troubles: dict[str, str] = {}
    """By channel, what keeps writes aside, if it is more than a lock."""


@dataclass
class DestinationReport:
    """One destination's share of a batch."""

    destination: str
    exists: bool
    """Whether it is a real table or function, and so fit for a label."""
    rows: int
    """How many writes were committed, failed or deduplicated."""
    failed: int
    deduplicated: int
    unmatched: int


@dataclass
class BatchReport:
    lane: Lane
    destinations: list[DestinationReport]
    rows: int
    occasion: str
    limit: str
    seconds: float
    latencies: list[float]
    """The time from acceptance to commit, for an even sample of its messages."""
    outcome: Outcome


class Observer:
    """Called from the service's loop, so it must be quick."""

    def batch(self, report: BatchReport) -> None:
        """A batch has committed."""

    def retry(self, cause: Cause) -> None:
        """A batch, or the whole service, will try again."""

    def resize(self, lane: Lane, workers: int, reason: str) -> None:
        """A pool's wanted size has changed."""


def aside_troubles(aside: Aside) -> dict[str, str]:
    reasons = ((each, each.held or (each.setback and each.setback.reason)) for each in aside)
    return {each.write.message.channel: reason for each, reason in reasons if reason}


def held_reason(channel: Channel) -> str | None:
    too_new = next((s.needs_upgrade for s in channel.streams.values() if s.needs_upgrade and not s.window), None)
    if channel.paused:
        return "paused"
    if channel.standing.setback and channel.streams:
        return channel.standing.setback.reason
    return too_new or (str(channel.obstacle) if channel.obstacle and channel.streams else None)


def channel_reports(scheduler: Scheduler, queue_now: float) -> dict[str, ChannelReport]:
    backlog, now = scheduler.backlog, time.monotonic()
    lately = [each for each in islice(reversed(backlog.emptied.values()), MAX_EMPTIED) if each.settled.rate(now) >= 0.5]
    reports = {}
    for channel in [*sorted(backlog.channels.values(), key=lambda each: -each.depth), *lately][:MAX_CHANNELS]:
        pace, size = channel.pace, scheduler.size(channel)
        oldest = min((stream.oldest_accepted_at for stream in channel.streams.values()), default=queue_now)
        reports[channel.name.channel] = ChannelReport(
            depth=channel.depth,
            oldest_seconds=max(0.0, queue_now - oldest),
            batch_rows=size.rows,
            size_limit=size.limit,
            occasion=pace.occasion,
            limit=pace.limit,
            rate=channel.settled.rate(now),
            batches=pace.flying,
            held=held_reason(channel),
            is_behind_pause=channel.is_behind_pause,
            arrival_rate=channel.arrived.rate(now),
        )
    return reports
