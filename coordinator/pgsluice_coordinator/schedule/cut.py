"""Cuts one batch: a channel's oldest writes, with the older writes that they must follow, in the order accepted.

The channel whose turn it is *leads*. The cut walks every stream that the lead may have to follow, in order of
position, and takes messages until the batch is full. Taking the others along matters: with orders and their items
interleaved, only waiting for the orders would commit one row at a time. A batch always takes a stream's oldest
messages, so what has been applied is a prefix of every stream, and one mark can say how far it goes.

A stream that cannot be taken is *left behind*: it may be paused, not read yet, or in another lane. From then on, a
stream that must follow it is left behind too. Five rules go beyond `must_follow`.

1. A row write may overtake *other* producers' bulk writes and calls, and what waits behind those. So such a stream
   holds back only the bulk lane, and its own producer. That producer is also *parked* in the shared row stream.
2. A row write cannot overtake its own producer's bulk writes, so those that it waits for are *hurried*: the bulk lane
   takes them as the row lane would, ahead of other producers'. All other bulk writes keep the order accepted.
3. A call follows all of its own producer's earlier writes, whatever they touch, and even if they are aside.
4. A row batch must not occupy a worker while it waits for a bulk batch, and no batch must for a call. So writes that
   are in flight in such a batch count as left behind, until it has committed.
5. A row write does not overtake a call that has started, if the write's own code writes a table that the call uses.
   The two would run at once, and could fork a hash-chained log, say.

For example, Ann sends a bulk load to `prices` at position 1 and an update of a price at 2, and Bob updates a price
at 3. Ann's update has a stream of its own, because her load was unfinished when she sent it. The row lane leaves
her load behind, and so her update. It takes Bob's. The bulk lane takes her load, and her update follows that.
"""

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from pgsluice.wire.names import Kind, StreamName
from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.channel import Channel, Obstacle, Stream
from pgsluice_coordinator.schedule.room import Room
from pgsluice_coordinator.schedule.weight import must_wait
from pgsluice_writer.api.tables import Effects, Reason, code_writes_what_is_used, must_follow
from pgsluice_writer.batch import Part


@dataclass
class Cut:
    """What one walk has taken, or several that share a commit. If it took nothing, it says what must happen first."""

    room: Room
    parts: list[Part] = field(default_factory=list)
    by_stream: dict[Stream, list[Part]] = field(default_factory=dict)
    limit: str = "depth"
    """What ended it: the limit of a Size, "bytes", "retry", "order", or "depth" if it took all that there was."""
    unread: list[Stream] = field(default_factory=list)
    """Reading these may let it go further."""
    obstacle: Obstacle | None = None
    streams_seen: int = 0

    @property
    def is_full(self) -> bool:
        return self.limit not in ("depth", "order")


def cut(backlog: Backlog, lead: Channel, taken: Cut, now: float, last: float, owners: Collection[str] = ()) -> None:
    """Move messages from the streams' windows to `taken`, up to the position `last`.

    `owners` says whose calls, or whose hurried writes, to take.
    """
    if lead.name.kind == "call":
        _Walk(backlog, lead, taken, now, owners, last).run(_streams_for_calls(backlog, owners))
        return
    hurried = [each for owner in owners for each in backlog.by_owner[owner] if each.channel is lead]
    last = min(last, max((hurried_until(backlog, stream) for stream in hurried), default=math.inf))
    _Walk(backlog, lead, taken, now, owners, last).run(_streams_of(backlog.needed_by([lead])))


def hurried_until(backlog: Backlog, bulk: Stream) -> float:
    """The position of the last row write that waits for this bulk stream of its own producer's, or 0."""
    rows = [each for each in backlog.by_owner[bulk.owner or ""] if each.channel.name.kind == "row"]
    return max((each.window.last for each in rows if must_follow(bulk.effects, each.channel.effects)), default=0)


def _streams_of(channels: Collection[Channel]) -> set[Stream]:
    return {stream for channel in channels for stream in channel.streams.values()}


def _streams_for_calls(backlog: Backlog, callers: Collection[str]) -> set[Stream]:
    own = {stream for caller in callers for stream in backlog.by_owner[caller]}
    calls = [stream for stream in own if stream.channel.name.kind == "call"]
    shared = {backlog.streams.get(name) for stream in calls for name in stream.earlier_channels}
    leads = {stream.channel for stream in calls}
    # Calls of one function that uses no table are no concern of each other's.
    related = [
        channel
        for channel in backlog.needed_by(leads)
        if channel not in leads or any(must_follow(channel.possible, lead.possible) for lead in leads)
    ]
    return own.union(filter(None, shared), _streams_of(related))


def _rows_behind_own(kind: Kind, streams: Collection[Stream]) -> set[Stream]:
    """The row streams whose next write must follow an unfinished bulk write, or call, of its own producer's."""
    rows = [stream for stream in streams if stream.channel.lane == "row"]
    loads: dict[str | None, list[tuple[float, Effects]]] = {stream.owner: [] for stream in rows}
    for stream in streams:
        if stream.owner in loads and stream.channel.name.kind == kind:
            loads[stream.owner].append((stream.oldest_position, stream.effects))
    return {
        stream
        for stream in rows
        for oldest, effects in loads[stream.owner]
        if oldest < stream.front and must_follow(effects, stream.channel.effects)
    }


class _LeftBehind:
    """The streams that a walk has passed, and what each holds back."""

    def __init__(self) -> None:
        self._holding_all: dict[Effects, Stream] = {}
        self._holding_bulk_lane: dict[Effects, Stream] = {}
        self._holding_owner: dict[str | None, list[Stream]] = {}
        """These are the streams that other producers' row writes may overtake."""
        self._by_place: dict[str | None, Stream] = {}
        """One stream for each owner, and each shared stream under its name."""
        self._running_calls: dict[Effects, Stream] = {}

    def add(self, stream: Stream, in_bulk_lane: bool) -> None:
        self._by_place.setdefault(stream.owner or stream.name, stream)
        if stream.flying and stream.channel.name.kind == "call":
            self._running_calls.setdefault(stream.effects, stream)
        if in_bulk_lane or self.own_obstacle(stream.channel.effects, stream.owner):
            self._holding_bulk_lane.setdefault(stream.effects, stream)
            self._holding_owner.setdefault(stream.owner, []).append(stream)
        else:
            self._holding_all.setdefault(stream.effects, stream)

    @property
    def parks_anyone(self) -> bool:
        return bool(self._holding_owner)

    def obstacle_to(self, stream: Stream, is_hurried: bool) -> tuple[Stream, Reason] | None:
        if not self._by_place:
            return None
        kind, effects = stream.channel.name.kind, stream.channel.effects
        for place in (stream.owner, *stream.earlier_channels) if kind == "call" else ():
            if older := self._by_place.get(place):
                return older, Reason.OWN_CALL
        return self.obstacle_to_all(stream.channel, is_hurried) or self.own_obstacle(effects, stream.owner)

    def obstacle_to_all(self, channel: Channel, is_hurried: bool) -> tuple[Stream, Reason] | None:
        """One that holds back every producer's writes in the channel."""
        overtakes = channel.name.kind == "row" or is_hurried
        for holding in [self._holding_all] if overtakes else [self._holding_all, self._holding_bulk_lane]:
            for older_effects, older in holding.items():
                if reason := must_follow(older_effects, channel.effects):
                    return older, reason
        for call_effects, call in self._running_calls.items():
            if code_writes_what_is_used(channel.effects, call_effects):
                return call, Reason.SHARED_CODE
        return None

    def own_obstacle(self, effects: Effects, producer: str | None) -> tuple[Stream, Reason] | None:
        for older in self._holding_owner.get(producer, ()):
            if reason := must_follow(older.effects, effects):
                return older, reason
        return None


class _Walk:
    def __init__(
        self, backlog: Backlog, lead: Channel, taken: Cut, now: float, owners: Collection[str], last: float
    ) -> None:
        self._weight_in_flight, self._aside = backlog.weight_in_flight, backlog.aside
        self._lead, self._kind, self._now = lead, lead.name.kind, now
        self._owners, self._last = owners, last
        self._is_hurried = bool(owners) and self._kind == "bulk"
        self._cut, self._room, self._left = taken, taken.room, _LeftBehind()
        self._behind_bulk: set[Stream] = set()

    def run(self, streams: Collection[Stream]) -> None:
        self._cut.streams_seen += len(streams)
        self._behind_bulk = set() if self._kind == "row" else _rows_behind_own(self._kind, streams)
        heap = [(front, stream.name, stream) for stream in streams if (front := self._front(stream)) < math.inf]
        heapq.heapify(heap)
        leading = {stream for _, _, stream in heap if stream.channel is self._lead and self._is_for_this_lane(stream)}
        while leading and not self._cut.is_full:
            front, name, stream = heapq.heappop(heap)
            if front > self._last:
                break
            if self._is_open(stream) and self._take(stream, min(self._last, heap[0][0] if heap else math.inf)):
                if (front := stream.front) < math.inf:
                    heapq.heappush(heap, (front, name, stream))
                    continue
            else:
                self._left.add(stream, stream.channel.name.kind != "row" or bool(self._slow_positions(stream)))
                if stream in leading and self._cut.limit == "depth":
                    self._cut.limit = "order"
                if stream in leading and self._cut.parts and self._left.obstacle_to_all(self._lead, self._is_hurried):
                    break
            leading.discard(stream)

    def _slow_positions(self, stream: Stream) -> list[int]:
        """Where the stream has writes in flight that this batch must not wait for on a worker."""
        return [at for at, kind in stream.flying if kind == "call" or (kind, self._kind) == ("bulk", "row")]

    def _front(self, stream: Stream) -> float:
        return min([stream.front, *self._slow_positions(stream)]) if stream.flying else stream.front

    def _is_for_this_lane(self, stream: Stream) -> bool:
        kind = stream.channel.name.kind
        if self._owners and stream.owner not in self._owners:
            return False
        # A batch of bulk writes or calls takes along only the row writes that are waiting for it anyway.
        return kind == self._kind or stream in self._behind_bulk

    def _is_open(self, stream: Stream) -> bool:
        channel = stream.channel
        if not self._is_for_this_lane(stream) or (stream.flying and self._slow_positions(stream)):
            return False
        if stream.stale or channel.paused or channel.standing.must_wait(self._now):
            return False
        if self._weight_in_flight and must_wait(stream.next_weight, self._weight_in_flight):
            return False
        if obstacle := self._left.obstacle_to(stream, self._is_hurried):
            self._note_obstacle(obstacle)
            return False
        if stream.window and channel.name.kind == "call" and (name := self._aside_before(stream)):
            self._cut.obstacle = self._cut.obstacle or Obstacle(Channel(StreamName.parse(name)), Reason.ASIDE)
            return False
        if not stream.window and not stream.needs_upgrade:
            self._cut.unread.append(stream)
        return bool(stream.window)

    def _aside_before(self, calls: Stream) -> str | None:
        head = calls.window.head
        return self._aside.holding_call(head.producer, head.position, calls.channel.effects) if self._aside else None

    def _note_obstacle(self, obstacle: tuple[Stream, Reason]) -> None:
        self._cut.obstacle = self._cut.obstacle or Obstacle(obstacle[0].channel, obstacle[1])

    def _is_parked(self, stream: Stream, producer: str) -> bool:
        if obstacle := self._left.own_obstacle(stream.channel.effects, producer):
            self._note_obstacle(obstacle)
        return obstacle is not None

    def _take(self, stream: Stream, until: float) -> bool:
        """Take the stream's messages up to a position. False if the first of them cannot go."""
        window, room, took_any = stream.window, self._room, False
        is_parked = partial(self._is_parked, stream) if self._left.parks_anyone and not stream.owner else None
        while window and window.head.position <= until and not self._cut.is_full:
            content = window.head.content
            if is_parked and is_parked(window.head.producer):
                break
            rows, limit = room.rows_for(content, stream.channel.first_guess)
            parts = window.take_whole(until, rows, room.bytes_left, is_parked) or self._take_some(stream, rows, limit)
            if parts:
                self._cut.parts += parts
                self._cut.by_stream.setdefault(stream, []).extend(parts)
                room.fill(content, parts)
                took_any = True
        return took_any

    def _take_some(self, stream: Stream, rows: int, limit: str) -> list[Part]:
        """The first message does not fit, which ends the batch. A batch's first write always goes, however large."""
        part = stream.window.parts[0]
        rows_by_bytes = self._room.bytes_left * part.message.rows // (part.message.size or 1)
        self._cut.limit = "bytes" if rows_by_bytes < rows else limit
        count = min(rows, rows_by_bytes)
        if part.message.content.is_indivisible and count < part.rows:
            count = 0 if self._cut.parts else part.rows
        if not self._cut.parts:
            count = max(count, 1)
        return [stream.window.take_rows(count)] if count > 0 else []
