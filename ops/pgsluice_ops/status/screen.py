"""The status as one screen. No I/O."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from pgsluice_ops.status.model import AliasStatus, LaneStatus, ProcessStatus, QueueStatus, Status
from pgsluice_ops.terminal import lines_of, styled, table
from pgsluice_ops.text import byte_size, counted, duration, moment

# Producers are refused before the queue is quite full: a destination may take only a share of it.
CROWDED_SHARE = 0.5
# The two rates of a queue that keeps up differ by chance.
GROWING_FACTOR = 1.25
# Younger writes are only gathering for their batch, however the rates compare.
BACKLOG_SECONDS = 1.0
# Four missed heartbeats.
SILENT_SECONDS = 2.0
_QUEUE_HEADINGS = ["~Destination", "Lane", ">Depth", ">Oldest", ">Width", ">Batch", ">In/s", ">Rows/s", ">Drains in"]
# On a narrow screen whole columns go, in this order, since a number that is cut short reads as another number.
_DISPENSABLE = [">Width", ">Batch", "Lane", ">Oldest", ">In/s", ">Rows/s", ">Drains in"]
MIN_DESTINATION_COLUMNS, LABEL_COLUMNS = 16, 9


def screen(status: Status, most_rows: int | None, width: int, is_live: bool = False) -> Group:
    """A command that is wider than the screen is left for the terminal to wrap, unless the screen is redrawn."""
    parts: list[RenderableType] = []
    for label, text in _summary(status):
        for at, line in enumerate(lines_of(text, width - LABEL_COLUMNS)):
            parts.append(Text.assemble(styled(("" if at else label).ljust(LABEL_COLUMNS), "bold"), line))
    if status.preset:
        lanes = [_lane_row(name, lane) for name, lane in status.lanes.items()]
        parts += ["", table(["Lane", ">Workers", ">Busy", ">Bounds", "~Last change"], lanes)]
    parts += ["", *_destinations(status, most_rows, width)]
    for part in (each for each in parts if isinstance(each, Text)):
        part.overflow, part.no_wrap = ("fold", False) if is_live else ("ignore", True)
    return Group(*parts)


def _summary(status: Status) -> Iterator[tuple[str, Text]]:
    yield "Service", _service(status)
    for process in status.processes:
        yield "Leader" if process.leader else "Standby", _process(process)
    if status.preset:
        hurry = "" if status.wait_for_partial_batches else ", not waiting for partial batches"
        yield "Preset", styled(f"{status.preset}{hurry}", "yellow" if hurry else "")
    if status.paused_all or status.paused:
        yield (
            "Paused",
            styled("everything" if status.paused_all else ", ".join(status.paused or ()), "yellow"),
        )
    for alias in status.aliases:
        yield "Alias", _alias(alias)
    yield "Queue", _room(status)
    if losses := status.losses:
        earlier = f" (and {len(losses) - 1} earlier)" if losses[1:] else ""
        yield "Lost", styled(f"{losses[-1]}{earlier}: see `pgsluice losses list`", "red")
    if status.failed:
        yield "Failed", styled(f"{counted(status.failed, 'write')}: see `pgsluice failed list`", "yellow")
    else:
        yield "Failed", styled("none" if status.failed == 0 else "unknown")
    if aside := [queue for queue in status.queues if queue.aside]:
        count, seconds = sum(each.aside for each in aside), max(each.aside_seconds for each in aside)
        yield "Aside", styled(f"{counted(count, 'write')}, waiting for locked rows for up to {duration(seconds)}")
    for problem in status.problems:
        yield "Problem", styled(problem, "red")


def _service(status: Status) -> Text:
    if status.running is None:
        return styled("unknown", "red")
    if not status.installed:
        return styled(f"has never run here as {status.name}: start `pgsluice serve`", "red")
    if not status.running:
        return styled("not running, so writes wait: start `pgsluice serve`", "red")
    trouble = status.processes[0].trouble
    return styled(f"running, but writes wait: {trouble}", "red") if trouble else styled("running", "green")


def _process(process: ProcessStatus) -> Text:
    version, uptime = process.version or "unknown", duration(process.uptime_seconds)
    text = styled(f"{process.host}, pid {process.pid}, version {version}, up {uptime}")
    if process.silent_seconds > SILENT_SECONDS:
        text += styled(f", silent for {duration(process.silent_seconds)}", "red")
    if process.trouble and not process.leader:
        text += styled(f", {process.trouble}", "red")
    return text


def _alias(alias: AliasStatus) -> Text:
    old = f"{alias.table}.{alias.column}" if alias.column else alias.table
    needed = f"last needed at {moment(alias.last_needed_at)}" if alias.last_needed_at else "not needed yet"
    return styled(f"{old} is {f'now {alias.new_name}' if alias.new_name else 'dropped'}: {needed}")


def _room(status: Status) -> Text:
    kind = "Redis" if status.queue == "redis" else "PostgreSQL"
    if not (room := status.room):
        return styled(f"{kind}, {'not yet created' if _not_created(status) else 'room unknown'}")
    share = room.used_bytes / room.limit_bytes
    text = f"{kind}, {byte_size(room.used_bytes)} of {byte_size(room.limit_bytes)} used ({share:.0%})"
    if room.server_share > share:  # Receipts, and other programs' keys, take memory too.
        text += f"; the server is at {room.server_share:.0%} of its maxmemory"
    return styled(text, "red" if max(share, room.server_share) >= CROWDED_SHARE else "")


def _not_created(status: Status) -> bool:
    return status.installed is False and status.queue != "redis"


def _lane_row(name: str, lane: LaneStatus) -> list[str]:
    workers = _number(lane.workers) + ("" if lane.wanted == lane.workers else f" of {lane.wanted}")
    return [name, workers, _number(lane.busy), f"{lane.min}-{lane.max}", lane.reason or "-"]


def _destinations(status: Status, most_rows: int | None, width: int) -> Iterator[RenderableType]:
    everything = status.queues + status.keeping_up
    if not everything:
        yield "Nothing is queued." if status.room or _not_created(status) else "What is queued is unknown."
        return
    shown = everything[:most_rows]
    yield table(*_fitted(list(map(_queue_row, shown)), width))
    if rest := everything[len(shown) :]:
        depth = counted(sum(queue.depth for queue in rest), "row")
        yield from lines_of(styled(f"and {len(rest):,} more, with {depth}: --json lists them all"), width)
    if held := [queue for queue in shown if queue.held]:
        yield ""
        yield from (line for queue in held for line in lines_of(styled(held_line(queue), "yellow"), width))
    if endings := sorted({each.end_sql for queue in held for each in queue.holders if each.end_sql}):
        yield "To end a holder's session, and roll back its transaction:"
        yield from (styled(f"  {sql}") for sql in endings)


def _fitted(rows: list[list[str | Text]], width: int) -> tuple[list[str], list[list[str | Text]]]:
    columns = dict(zip(_QUEUE_HEADINGS, zip(*rows, strict=True), strict=True))
    widths = {heading: max(map(len, [heading.lstrip(">"), *cells])) + 2 for heading, cells in columns.items()}
    widths[_QUEUE_HEADINGS[0]] = MIN_DESTINATION_COLUMNS
    for heading in _DISPENSABLE:
        if sum(map(widths.__getitem__, columns)) > width:
            del columns[heading]
    return list(columns), list(map(list, zip(*columns.values(), strict=True)))


def held_line(queue: QueueStatus) -> str:
    return f"{queue.destination} ({queue.lane}) is held: {queue.held}"


def _queue_row(queue: QueueStatus) -> list[str | Text]:
    is_outpaced = (queue.arrivals_per_second or 0) > (queue.rows_per_second or 0) * GROWING_FACTOR
    is_growing = queue.depth and is_outpaced and (queue.oldest_seconds or 0) >= BACKLOG_SECONDS
    drains = duration(queue.drain_seconds) if queue.depth and queue.drain_seconds is not None else "-"
    return [
        styled(queue.destination + ("()" if queue.kind == "call" else ""), "cyan"),
        queue.lane,
        _number(queue.depth),
        duration(queue.oldest_seconds) if queue.depth else "-",
        *map(_number, [queue.width, queue.batch_rows, queue.arrivals_per_second, queue.rows_per_second]),
        styled("held", "yellow") if queue.held else styled("growing", "yellow") if is_growing else drains,
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"
