"""The status as one screen of 80 columns. No I/O."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from pgsluice_ops.status.model import LaneStatus, ProcessStatus, QueueStatus, Status
from pgsluice_ops.terminal import styled, table
from pgsluice_ops.text import byte_size, counted, duration

# Producers are refused before the queue is quite full: a destination may take only a share of it.
CROWDED_SHARE = 0.5
# Four missed heartbeats.
SILENT_SECONDS = 2.0
_QUEUE_HEADINGS = ["~Destination", "Lane", ">Depth", ">Oldest", ">Width", ">Batch", ">Rows/s", ">Drains in"]


def screen(status: Status, most_rows: int | None) -> Group:
    parts: list[RenderableType] = [table(["", "~"], [(styled(k, "bold"), v) for k, v in _summary(status)])]
    if status.preset:
        lanes = [_lane_row(name, lane) for name, lane in status.lanes.items()]
        parts += ["", table(["Lane", ">Workers", ">Busy", ">Bounds", "~Last change"], lanes)]
    parts += ["", *_destinations(status, most_rows)]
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
    yield "Queue", _room(status)
    if losses := status.losses:
        earlier = f" (and {len(losses) - 1} earlier)" if losses[1:] else ""
        yield "Lost", styled(f"{losses[-1]}{earlier}: see `pgsluice losses list`", "red")
    if status.failed:
        yield "Failed", styled(f"{counted(status.failed, 'write')}: see `pgsluice failed list`", "yellow")
    else:
        yield "Failed", styled("none" if status.failed == 0 else "unknown")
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
    text = styled(f"{process.host}, pid {process.pid}, up {duration(process.uptime_seconds)}")
    if process.silent_seconds > SILENT_SECONDS:
        text += styled(f", silent for {duration(process.silent_seconds)}", "red")
    if process.trouble and not process.leader:
        text += styled(f", {process.trouble}", "red")
    return text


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


def _destinations(status: Status, most_rows: int | None) -> Iterator[RenderableType]:
    everything = status.queues + status.keeping_up
    if not everything:
        yield "Nothing is queued." if status.room or _not_created(status) else "What is queued is unknown."
        return
    shown = everything[:most_rows]
    yield table(_QUEUE_HEADINGS, map(_queue_row, shown))
    if rest := everything[len(shown) :]:
        depth = counted(sum(queue.depth for queue in rest), "row")
        yield styled(f"and {len(rest):,} more, with {depth}: --json lists them all")
    if held := [queue for queue in shown if queue.held]:
        yield ""
        yield from (styled(held_line(queue), "yellow") for queue in held)


def held_line(queue: QueueStatus) -> str:
    return f"{queue.destination} ({queue.lane}) is held: {queue.held}"


def _queue_row(queue: QueueStatus) -> list[str | Text]:
    drains = "-" if not queue.depth or queue.drain_seconds is None else duration(queue.drain_seconds)
    return [
        styled(queue.destination + ("()" if queue.kind == "call" else ""), "cyan"),
        queue.lane,
        _number(queue.depth),
        duration(queue.oldest_seconds) if queue.depth else "-",
        *map(_number, [queue.width, queue.batch_rows, queue.rows_per_second]),
        styled("held", "yellow") if queue.held else drains,
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"
