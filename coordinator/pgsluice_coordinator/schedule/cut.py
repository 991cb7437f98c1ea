"""Cuts one batch: a channel's oldest writes, with the older writes that they need, in the order accepted.

Only waiting for what is needed would make interleaved streams commit one row at a time. A batch always takes
a stream's oldest entries, so what is applied is a prefix of every stream.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from pgsluice.wire.message import MAX_BOUND_VALUES
from pgsluice_coordinator.schedule.backlog import Backlog, Channel, Stream
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES, Costs, Size
from pgsluice_writer.batch import Entry, Part


@dataclass
class Batch:
    lead: Channel
    parts: list[Part] = field(default_factory=list)
    by_stream: dict[Stream, list[Part]] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)
    """By kind of work."""
    limit: str = "depth"
    """What ended it: a Size's limit, "bytes", "order", or "depth" when it took all there was."""


@dataclass
class Wait:
    unread: list[Stream]
    """Reading these may let it go on."""
    blocker: Channel | None
    streams: int
    """How many it had to look at."""


def cut(backlog: Backlog, lead: Channel, owners: set[str], costs: Costs, now: float) -> Batch | Wait:
    """`owners` are the producers whose bulk writes it may take. It takes them from the streams' windows."""
    walk = _Walk(backlog, lead, owners, costs, now)
    streams = [stream for channel in backlog.needed_by(lead) for stream in channel.streams.values()]
    walk.run(streams)
    return walk.batch if walk.batch.parts else Wait(walk.unread, walk.blocker, len(streams))


def take_one(stream: Stream) -> Batch:
    """A call is a batch by itself."""
    entry = stream.window[0]
    part = Part(entry, entry.done, min(entry.done + 1, entry.rows))
    stream.window_rows -= part.stop - part.start
    entry.done = part.stop
    if entry.done == entry.rows:
        stream.window_bytes -= stream.window.popleft().size
    return Batch(stream.channel, [part], {stream: [part]}, Counter({entry.work: part.stop - part.start}))


def oldest_call(backlog: Backlog, owner: str | None) -> Stream | None:
    calls = [stream for stream in backlog.by_owner.get(owner or "", ()) if stream.channel.name.kind == "call"]
    return min(calls, key=lambda stream: stream.oldest_unfinished, default=None)


class _Walk:
    def __init__(self, backlog: Backlog, lead: Channel, owners: set[str], costs: Costs, now: float) -> None:
        self._backlog, self._lead, self._owners, self._costs, self._now = backlog, lead, owners, costs, now
        self.batch = Batch(lead)
        self.unread: list[Stream] = []
        self.blocker: Channel | None = None
        self._left: set[Channel] = set()
        """Those with older writes left behind, which everyone must wait for."""
        self._left_by: dict[str | None, set[Channel]] = {}
        """Those that only their producer must wait for: its bulk writes, and what is stuck behind them."""
        self._parked: set[str | None] = set()
        self._sizes: dict[tuple[str, int], Size] = {}
        self._time_left, self._values_left, self._bytes_left = 1.0, MAX_BOUND_VALUES, MAX_BATCH_BYTES

    def run(self, streams: list[Stream]) -> None:
        heap = [(floor, stream.name, stream) for stream in streams if (floor := stream.floor) < math.inf]
        heapq.heapify(heap)
        leading = {stream for _, _, stream in heap if stream.channel is self._lead and self._may_take(stream)}
        while leading and self.batch.limit in ("depth", "order"):
            _, name, stream = heapq.heappop(heap)
            if self._is_open(stream) and self._take(stream, heap[0][0] if heap else math.inf):
                if (floor := stream.floor) < math.inf:
                    heapq.heappush(heap, (floor, name, stream))
                    continue
            else:
                self._leave(stream)
                if stream in leading and self.batch.limit == "depth":
                    self.batch.limit = "order"
            leading.discard(stream)

    def _may_take(self, stream: Stream) -> bool:
        # Row writes that anyone may be waiting for stay out of the bulk lane.
        return stream.owner in self._owners or (stream.channel.name.kind == "row" and self._lead.name.kind == "row")

    def _is_open(self, stream: Stream) -> bool:
        channel = stream.channel
        if not self._may_take(stream) or stream.stale or channel.paused or channel.pace.held_until > self._now:
            return False
        if self._left or self._left_by:
            left = (*self._left, *self._left_by.get(stream.owner, ()))
            if older := next((other for other in left if channel.follows(other)), None):
                self.blocker = self.blocker or older
                return False
        if not stream.window and not stream.obstacle:
            self.unread.append(stream)
        return bool(stream.window)

    def _leave(self, stream: Stream) -> None:
        if stream.channel.name.kind == "bulk":
            self._left_by.setdefault(stream.owner, set()).add(stream.channel)
        elif stream.owner in self._left_by:
            self._left_by[stream.owner].add(stream.channel)
            self._parked.add(stream.owner)
        else:
            self._left.add(stream.channel)

    def _take(self, stream: Stream, until: float) -> bool:
        """Take its entries up to a position. False if the first of them cannot go."""
        window, batch = stream.window, self.batch
        if stream.channel.name.kind == "bulk" and (call := oldest_call(self._backlog, stream.owner)):
            if call.oldest_unfinished < window[0].position:
                self.blocker = self.blocker or call.channel
                return False
            until = min(until, call.oldest_unfinished)
        taken: list[Part] = []
        while window and self._take_entries(stream, until, taken):
            pass
        if taken:
            batch.parts += taken
            batch.by_stream.setdefault(stream, []).extend(taken)
        return bool(taken)

    def _take_entries(self, stream: Stream, until: float, taken: list[Part]) -> bool:
        """Take the leading entries of one kind of work. True if another kind follows."""
        window, parked, head = stream.window, self._parked, stream.window[0]
        work, width = head.work, head.width
        room, limit = self._room(work, width or 1)
        rows = size = 0
        more = False
        while window and (entry := window[0]).position <= until and not (parked and entry.producer in parked):
            if more := (entry.work != work or entry.width != width):
                break
            count = entry.rows - entry.done
            if count > room - rows or entry.size > self._bytes_left - size:
                count = self._part_of(
                    entry, room - rows, self._bytes_left - size, limit, not (taken or self.batch.parts)
                )
            if count or entry.done == entry.rows:
                taken.append(Part(entry, entry.done, entry.done + count))
                entry.done += count
                rows += count
            if entry.done < entry.rows:
                break
            size += window.popleft().size
        stream.window_rows, stream.window_bytes = stream.window_rows - rows, stream.window_bytes - size
        self.batch.rows[work] += rows
        self._time_left -= rows / self._sizes[work, width or 1].rows
        self._values_left, self._bytes_left = self._values_left - rows * (width or 1), self._bytes_left - size
        return more

    def _room(self, work: str, width: int) -> tuple[int, str]:
        """How many more rows of this kind fit, and what limits them."""
        if (size := self._sizes.get((work, width))) is None:
            size = self._sizes[work, width] = self._costs.size(work, width)
        by_time, by_width = int(self._time_left * size.rows + 1e-6), self._values_left // width
        return (by_time, size.limit) if by_time <= by_width else (by_width, "width")

    def _part_of(self, entry: Entry, rows: int, size: int, limit: str, is_first: bool) -> int:
        """How much of an entry that may not fit. A batch's first write always does, so nothing is too large to go."""
        wanted, by_bytes = entry.rows - entry.done, size * entry.rows // (entry.size or 1)
        if (count := max(0, min(rows, by_bytes))) >= wanted:
            return wanted
        self.batch.limit = "bytes" if by_bytes < rows else limit
        return wanted * is_first if entry.whole else max(count, is_first)
