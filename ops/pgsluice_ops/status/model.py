"""`status --json`, and how it follows from what the servers said. None means "not known". No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce

import msgspec
from msgspec import structs

from pgsluice.wire.message import batch_limit
from pgsluice.wire.names import LANES, Kind, Lane, Name, StreamName, parse_destination
from pgsluice_coordinator.aside.stored import Holder, Summary
from pgsluice_coordinator.lease import Process
from pgsluice_coordinator.losses import Loss
from pgsluice_coordinator.queues import Overview
from pgsluice_coordinator.report import ChannelReport, Report
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.text import counted, duration
from pgsluice_writer.api.tables import names_of_table

# Below a gain of a row a second, the time to drain would be a guess.
MIN_RATE = 1.0
# A busy table always has some writes aside for a moment, and is not held by those.
HELD_ASIDE_SECONDS = 0.75


@dataclass
class Facts:
    installed: bool = True
    version: int = 0
    settings: Settings | None = None
    processes: list[Process] | None = None
    failed: dict[str, int] | None = None
    """By destination."""
    aliases_needed: list[tuple[Name, str, datetime]] = field(default_factory=list)
    losses: list[Loss] | None = None
    overview: Overview | None = None
    aside: dict[str, Summary] = field(default_factory=dict)
    holders: dict[str, list[Holder]] = field(default_factory=dict)
    """These two are by channel."""
    last_report: Report | None = None
    paused_channels: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


class LaneStatus(msgspec.Struct):
    workers: int | None = None
    min: int | None = None
    max: int | None = None
    wanted: int | None = None
    busy: int | None = None
    reason: str | None = None


class HolderStatus(msgspec.Struct):
    pid: int
    user: str | None
    application: str | None
    end_sql: str | None
    """None for a prepared transaction."""


class QueueStatus(msgspec.Struct):
    destination: str
    lane: Lane
    kind: Kind
    depth: int
    oldest_seconds: float
    held: str | None = None
    behind_pause: bool = False
    """All that holds it is another destination's pause."""
    width: int | None = None
    batch_limit: int | None = None
    batch_rows: int | None = None
    batch_rows_limited_by: str | None = None
    rows_per_second: float | None = None
    arrivals_per_second: float | None = None
    drain_seconds: float | None = None
    """None while the backlog is held, or is not shrinking."""
    aside: int = 0
    """How many of `depth` wait for a locked row, or behind a write that does."""
    aside_seconds: float = 0.0
    holders: list[HolderStatus] = []

    @property
    def is_planned(self) -> bool:
        return self.held == "paused" or self.behind_pause


class AliasStatus(msgspec.Struct):
    table: str
    column: str | None
    """None for the alias of the table's own name."""
    new_name: str | None
    """None for a dropped column."""
    last_needed_at: datetime | None


class ProcessStatus(msgspec.Struct):
    leader: bool
    host: str
    pid: int
    version: str | None
    uptime_seconds: float
    silent_seconds: float
    trouble: str | None


class Room(msgspec.Struct):
    used_bytes: int
    limit_bytes: int
    losses: int | None
    """How many losses, of the queue or the database, nobody has acknowledged."""
    server_bytes: int | None = None
    server_limit_bytes: int | None = None
    host_bytes: int | None = None
    """For Redis, all the memory that it uses, its maxmemory if it has one, and its host's memory."""

    @property
    def server_share(self) -> float:
        return (self.server_bytes or 0) / self.server_limit_bytes if self.server_limit_bytes else 0.0


class Status(msgspec.Struct, kw_only=True):
    name: str
    queue: str
    installed: bool | None
    running: bool | None
    preset: str | None
    config_version: int | None
    wait_for_partial_batches: bool | None
    paused: tuple[str, ...] | None
    paused_all: bool | None
    queue_bytes: int | None
    aliases: list[AliasStatus]
    failed: int | None
    failed_by_destination: dict[str, int] | None
    processes: list[ProcessStatus]
    lanes: dict[Lane, LaneStatus]
    room: Room | None
    losses: list[Loss] | None
    queues: list[QueueStatus]
    """Those with a backlog, the held ones first and then the deepest."""
    keeping_up: list[QueueStatus]
    """Those written lately, with nothing waiting."""
    problems: list[str]


def status_of(facts: Facts, name: str, queue: str) -> Status:
    settings, overview, processes = facts.settings, facts.overview, facts.processes or []
    report = next((process.report for process in processes if process.leader), None)
    queues = _queues(facts, report or facts.last_report)
    queues.sort(key=lambda each: (not each.held, -each.depth, each.destination, each.lane))
    losses = None if facts.losses is None else len(facts.losses)
    return Status(
        name=name,
        queue=queue,
        installed=facts.installed if settings else None,
        running=None if facts.processes is None else report is not None,
        preset=settings.preset if settings else None,
        config_version=facts.version if settings else None,
        wait_for_partial_batches=settings.wait_for_partial_batches if settings else None,
        paused=settings.paused if settings else None,
        paused_all=settings.paused_all if settings else None,
        queue_bytes=settings.queue_bytes if settings else None,
        aliases=list(_aliases(settings, facts.aliases_needed)) if settings else [],
        failed=None if facts.failed is None else sum(facts.failed.values()),
        failed_by_destination=facts.failed,
        processes=[
            ProcessStatus(
                p.leader, p.host, p.pid, p.report.version, p.uptime_seconds, max(0, p.silent_seconds), p.report.trouble
            )
            for p in sorted(processes, key=lambda process: not process.leader)
        ],
        lanes={lane: _lane(lane, facts, report) for lane in LANES},
        room=_room(overview, losses) if overview else None,
        losses=facts.losses,
        queues=[each for each in queues if each.depth],
        keeping_up=[each for each in queues if not each.depth and each.rows_per_second],
        problems=facts.problems,
    )


def _room(overview: Overview, losses: int | None) -> Room:
    memory = overview.server_bytes, overview.server_limit_bytes, overview.host_bytes
    return Room(overview.used_bytes, overview.limit_bytes, losses, *memory)


def _aliases(settings: Settings, needed: list[tuple[Name, str, datetime]]) -> Iterator[AliasStatus]:
    for text, alias in settings.aliases.items():
        names = names_of_table(parse_destination(text), settings.aliases)
        uses = [(column, at) for table, column, at in needed if any(map(table.may_be, names))]
        changes = [*([("", alias.table)] if alias.table else []), *alias.columns.items()]
        for old, new in [*changes, *((column, None) for column in alias.dropped)]:
            times = [at for column, at in uses if column == old or (old and column == new)]
            yield AliasStatus(text, old or None, new, max(times, default=None))


def _lane(lane: Lane, facts: Facts, report: Report | None) -> LaneStatus:
    result = LaneStatus() if facts.processes is None else LaneStatus(workers=0, wanted=0, busy=0)
    if facts.settings:
        result.min, result.max = msgspec.structs.astuple(facts.settings.bounds(lane))
    if pool := report.lanes.get(lane) if report else None:
        result.workers, result.wanted, result.busy, result.reason = (
            pool.workers,
            pool.wanted,
            pool.busy,
            pool.reason,
        )
    return result


def _queues(facts: Facts, report: Report | None) -> list[QueueStatus]:
    reports, streams = report.channels if report else {}, defaultdict[str, list[StreamState]](list)
    for state in facts.overview.streams if facts.overview else ():
        streams[StreamName.parse(state.name).channel].append(state)
    queues = {
        channel: _queue(StreamName.parse(channel), streams[channel], reports.get(channel), facts)
        for channel in {*streams, *reports, *facts.aside}
    }
    for channel, aside in facts.aside.items():
        _add_aside(
            queues[channel],
            aside,
            facts.holders.get(channel, []),
            report.aside_troubles.get(channel) if report else None,
        )
    by_destination: dict[tuple[str, str], list[QueueStatus]] = {}
    for queue in queues.values():
        by_destination.setdefault((queue.kind, queue.destination), []).append(queue)
    for queue in (merged := [reduce(_merged, each) for each in by_destination.values()]):
        if not queue.held and (gain := (queue.rows_per_second or 0) - (queue.arrivals_per_second or 0)) >= MIN_RATE:
            queue.drain_seconds = queue.depth / gain
    return merged


def _merged(one: QueueStatus, other: QueueStatus) -> QueueStatus:
    """Statements that name other tables have channels of their own, but are writes to their table like any other."""
    both = (one, other)
    result = structs.replace(max(both, key=lambda each: (bool(each.held), each.depth)))
    result.depth, result.oldest_seconds = one.depth + other.depth, max(one.oldest_seconds, other.oldest_seconds)
    result.aside, result.aside_seconds = one.aside + other.aside, max(one.aside_seconds, other.aside_seconds)
    result.holders = one.holders + [each for each in other.holders if each not in one.holders]
    if one.rows_per_second is not None or other.rows_per_second is not None:
        result.rows_per_second = sum(each.rows_per_second or 0 for each in both)
        result.arrivals_per_second = sum(each.arrivals_per_second or 0 for each in both)
    return result


def _add_aside(queue: QueueStatus, aside: Summary, holders: list[Holder], trouble: str | None) -> None:
    queue.depth, queue.oldest_seconds = queue.depth + aside.rows, max(queue.oldest_seconds, aside.oldest_seconds)
    queue.aside, queue.aside_seconds = aside.rows, aside.aside_seconds
    for each in holders:
        queue.holders.append(HolderStatus(*each, f"select pg_terminate_backend({each.pid});" if each.pid else None))
    if not queue.held and aside.aside_seconds >= HELD_ASIDE_SECONDS:
        behind = f", behind {' and '.join(map(str, holders))}" if holders else ""
        count = f"{counted(aside.rows, 'write')} aside for up to {duration(aside.aside_seconds)}"
        queue.held = f"{count}: {trouble or f'waiting for a locked row{behind}'}"


def _queue(name: StreamName, streams: list[StreamState], report: ChannelReport | None, facts: Facts) -> QueueStatus:
    result = QueueStatus(name.destination, name.lane, name.kind, 0, 0.0)
    if facts.overview and streams:
        result.depth = sum(stream.rows for stream in streams)
        result.oldest_seconds = max(0.0, facts.overview.now - min(stream.head_accepted_at for stream in streams))
        result.width = max(stream.width for stream in streams)
        result.batch_limit = batch_limit(result.width)
    elif report and not facts.overview:
        result.depth, result.oldest_seconds = report.depth, report.oldest_seconds
    if report:
        result.batch_rows, result.batch_rows_limited_by = report.batch_rows, report.size_limit
        result.rows_per_second, result.arrivals_per_second = report.rate, report.arrival_rate
        result.held, result.behind_pause = report.held, report.is_behind_pause
    if name.channel in facts.paused_channels or (facts.settings and facts.settings.paused_all):
        result.held = "paused"
    return result
