"""Which streams to read next, so that memory stays the same whatever the depth of the queue."""

from collections.abc import Collection

from pgsluice.wire.names import LANES
from pgsluice_coordinator.schedule.backlog import Backlog, Read
from pgsluice_coordinator.schedule.channel import Stream
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES, Costs

# For each lane, as the queue counts bytes. Python needs up to four times that for one-row messages.
WINDOW_BYTES = 16 << 20
# Decoding one round of reads holds the event loop for some 20 ms at most.
ROUND_BYTES = 1 << 20
MIN_READ_BYTES = 256 << 10


def wants_more(stream: Stream, costs: Costs) -> bool:
    """Whether it is short of one batch."""
    channel = stream.channel
    if not stream.window.has_unread or stream.stale or stream.needs_upgrade or channel.paused:
        return False
    if not stream.window:
        return True
    size = costs.size(channel.work, channel.width, channel.first_guess)
    return stream.window.bytes < MAX_BATCH_BYTES and stream.window.rows <= size.rows


def plan_reads(backlog: Backlog, needed: Collection[Stream], costs: Costs, now: float) -> list[Read]:
    """Streams that a batch is waiting for are read in any case, at the expense of the least recently read."""
    reads: list[Read] = []
    for lane in LANES:
        streams = [stream for stream in backlog.streams.values() if stream.channel.lane == lane]
        reads += _plan_lane(streams, needed, costs, now)
    return reads


def _plan_lane(streams: list[Stream], needed: Collection[Stream], costs: Costs, now: float) -> list[Read]:
    held = sum(stream.window.bytes for stream in streams)
    if held > 2 * WINDOW_BYTES:
        held = _shed(streams, held)
    unread = [stream for stream in streams if stream.window.cursor < stream.window.last]
    wanting = [
        s for s in unread if (s in needed or (held < WINDOW_BYTES and not s.shed_weight)) and wants_more(s, costs)
    ]
    wanting.sort(key=lambda stream: (stream not in needed, stream.window.bytes, stream.read_at, stream.window.cursor))
    reads, room = [], ROUND_BYTES
    for stream in wanting:
        most = max(MIN_READ_BYTES, ROUND_BYTES // len(wanting))
        reads.append(
            Read(stream.name, stream.window.cursor, stream.window.last, most, stream.bytes - stream.window.bytes)
        )
        stream.read_at = now
        # A read brings at least one whole message.
        if (room := room - max(min(most, stream.bytes), stream.bytes // max(1, stream.depth))) <= 0:
            break
    return reads


def _shed(streams: list[Stream], held: int) -> int:
    # The newest is spared, so that one entry larger than the whole window still reaches a batch.
    for stream in sorted((each for each in streams if each.window), key=lambda each: each.read_at)[:-1]:
        if held <= WINDOW_BYTES:
            break
        held -= stream.window.bytes
        stream.shed_weight = stream.next_weight
        stream.window.shed()
        stream.replayed = True
        held += stream.window.bytes
    return held
