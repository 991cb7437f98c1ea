"""Decides, at each turn of the service's loop, how many workers each lane has and what the free ones do."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from pgsluice.wire.message import Priority
from pgsluice.wire.names import Lane
from pgsluice_coordinator.schedule.backlog import Backlog, Channel, Stream
from pgsluice_coordinator.schedule.cut import Batch, Wait, cut, oldest_call, take_one
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.owners import owner_groups
from pgsluice_coordinator.schedule.pace import Trigger
from pgsluice_coordinator.schedule.scaling import Decision, Load, Scaler
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES, Costs, Size
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause, Setback

LANES: tuple[Lane, Lane] = ("row", "bulk")
# A busy channel leaves the last worker free while another has had writes this recently.
COMPANY_SECONDS = 10.0
REST_SECONDS = 60.0
# Looking in vain at blocked streams must not crowd out the others. Each round looks at so many, and a blocked
# channel then rests ten times as long as looking at all blocked channels takes.
MAX_WASTED_STREAMS = 5000
LOOK_SECONDS, MAX_BLOCKED_SECONDS = 50e-6, 5.0


@dataclass
class Dispatch:
    flights: list[Flight] = field(default_factory=list)
    needed: set[Stream] = field(default_factory=set)
    """To be read before a batch can be cut."""
    wake_at: float = math.inf
    channels: int = 0
    """That are waiting for another, or one."""
    wasted: int = 0
    """Streams looked at for batches that could not be cut."""


class Scheduler:
    def __init__(self, costs: Costs, numbers: Iterator[int] | None = None) -> None:
        self.backlog, self.costs, self.settings = Backlog(), costs, Settings()
        self.scalers = {lane: Scaler() for lane in LANES}
        self.demand = dict.fromkeys(LANES, 0)
        self.flights: dict[int, Flight] = {}
        self._numbers = numbers or count(1)
        self._recent: dict[Lane, dict[Channel, float]] = {lane: {} for lane in LANES}
        """The last two channels that each lane served."""

    @property
    def only_held(self) -> bool:
        """Something is queued, and none of it can move until an operator acts."""
        channels = self.backlog.channels.values()
        stuck = all(channel.reach and (channel.needs_operator or channel.pace.waits_for) for channel in channels)
        return stuck and not self.flights and any(channel.needs_operator for channel in channels)

    def flying(self, lane: Lane) -> list[Flight]:
        return [flight for flight in self.flights.values() if flight.lane == lane]

    def size(self, channel: Channel) -> Size:
        return self.costs.size(channel.work, channel.width)

    def scale(self, lane: Lane, now: float) -> Decision:
        channels = self._channels(lane)
        # Each wants a worker at least. Where that is too many already, the exact figure would cost much for nothing.
        if (demand := sum(not channel.paused for channel in channels)) <= 2 * self.settings.bounds(lane).max:
            demand = sum(self._demand_of(channel, now) for channel in channels)
        self.demand[lane] = demand
        flying = self.flying(lane)
        load = Load(self.demand[lane], len(flying), sum(flight.is_call for flight in flying))
        return self.scalers[lane].decide(load, self.settings.bounds(lane), now)

    def dispatch(self, free: Mapping[Lane, int], filling: set[Channel], now: float) -> Dispatch:
        """`free` counts idle workers. Channels in `filling` are being read, and will soon have a fuller batch."""
        result = Dispatch(channels=1 + sum(bool(each.pace.waits_for) for each in self.backlog.channels.values()))
        for lane in LANES:
            room = free[lane]
            candidates = self._channels(lane) if room else []
            while room and candidates:
                candidates.sort(key=lambda channel: channel.pace.rank(_priority(channel)))
                served = []
                for channel in candidates:
                    before = len(result.needed)
                    if room and (flight := self._serve(channel, channel in filling, result, now)):
                        result.flights.append(flight)
                        served.append(channel)
                        if any(stream.unread for stream in channel.streams.values()):
                            filling = filling | {channel}
                        room -= 1
                    elif len(result.needed) > before:
                        room -= 1  # Its worker is kept for it.
                candidates = served
        return result

    def settle(self, flight: Flight, result: Outcome | Setback, now: float) -> None:
        batch, pace = flight.batch, flight.batch.lead.pace
        del self.flights[flight.number]
        followed, flight.after, flight.beside = bool(flight.after), [], []  # Or each would keep all before it.
        for stream, parts in batch.by_stream.items():
            rows = sum([part.stop - part.start for part in parts])
            stream.flying.remove(parts[0].entry.position)
            stream.flying_rows -= rows
            if isinstance(result, Setback):
                stream.stale = True
            else:
                stream.channel.pace.count(rows, now)
                self._release(stream, rows, sum([p.entry.size for p in parts if p.stop == p.entry.rows]), flight)
        if isinstance(result, Setback):
            pace.set_back(result, now)
            at_fault = [channel for channel in flight.channels if result.table in channel.name.names] or [batch.lead]
            for channel in at_fault if result.cause != Cause.PREDECESSOR else ():
                channel.pace.hold(result, now)
            if result.cause == Cause.RESOURCES:
                self.costs.shrink(batch.rows)
            elif result.cause == Cause.CATALOG:
                self.costs.forget(batch.rows)
            return
        for channel in flight.channels:
            channel.pace.strikes, channel.pace.setback = 0, None
        pace.committed(result.early_share if followed and flight.trigger == "full" else None)
        if flight.rows and not flight.is_call:
            self.costs.learn(batch.rows, result.work_seconds, result.fixed_seconds)
        if flight.trigger == "full":
            self.scalers[flight.lane].observe(flight.rows, flight.company, flight.started, now)

    def tidy(self, now: float) -> None:
        """Forget channels that have long been empty, and have held streams looked at again."""
        resting = self.backlog.resting
        for name in [name for name, channel in resting.items() if now - channel.pace.waiting_since > REST_SECONDS]:
            del resting[name]
        for stream in self.backlog.streams.values():
            if not stream.flying and (stream.channel.paused or (stream.obstacle and not stream.window)):
                stream.stale = True

    def _release(self, stream: Stream, rows: int, size: int, flight: Flight) -> None:
        stream.depth, stream.bytes = max(0, stream.depth - rows), max(0, stream.bytes - size)
        stream.oldest_accepted_at = flight.batch.by_stream[stream][-1].entry.accepted_at
        if not (stream.window or stream.flying or stream.unread or stream.stale):
            self.backlog.remove(stream)
        elif len(stream.seen) > 4 * (len(stream.window) + 1024):
            stream.seen = {entry.producer: stream.seen[entry.producer] for entry in stream.window}

    def _channels(self, lane: Lane) -> list[Channel]:
        return [channel for channel in self.backlog.channels.values() if channel.name.lane == lane]

    def _demand_of(self, channel: Channel, now: float) -> int:
        pace = channel.pace
        if channel.paused or (pace.waits_for and channel.name.kind != "call"):
            return pace.flying + (not channel.paused)
        if channel.name.kind == "call":
            return len(channel.streams)
        size = sum(stream.bytes for stream in channel.streams.values())
        batches = math.ceil(max(1, channel.depth / self.size(channel).rows, size / MAX_BATCH_BYTES))
        return int(max(pace.flying, min(batches, self._most_batches(channel, now))))

    def _most_batches(self, channel: Channel, now: float) -> float:
        # Until its size is known, batches go one at a time: that measures each undisturbed, and takes moments.
        return 1 if self.size(channel).limit == "growth" else channel.pace.most_batches(now)

    def _serve(self, channel: Channel, filling: bool, result: Dispatch, now: float) -> Flight | None:
        pace = channel.pace
        if channel.paused or channel.reach is None or self._must_leave_a_worker(channel, now):
            return None
        if (until := max(pace.held_until, pace.blocked_until if pace.waits_for else -math.inf)) > now:
            result.wake_at = min(result.wake_at, until)
            return None
        if channel.name.kind == "call":
            return self._launch(self._next_call(channel, result), "call", now)
        if pace.flying >= self._most_batches(channel, now):
            return None
        trigger = self._trigger(channel, filling, now)
        if not isinstance(trigger, str):
            result.wake_at = min(result.wake_at, trigger)
            return None
        return self._cut(channel, trigger, result, now)

    def _cut(self, channel: Channel, trigger: Trigger, result: Dispatch, now: float) -> Flight | None:
        if result.wasted > MAX_WASTED_STREAMS:
            result.wake_at = now
            return None
        wasted_before = result.wasted
        for owners in owner_groups(self.backlog, channel, self.size):
            outcome = cut(self.backlog, channel, owners, self.costs, now)
            if not isinstance(outcome, Wait):
                return self._launch(outcome, trigger if outcome.limit in ("depth", "order") else "full", now)
            result.needed.update(outcome.unread)
            result.wasted += outcome.streams
            blocker = None if outcome.unread else outcome.blocker
            channel.pace.waits_for = blocker.name.destination if blocker else None
            if outcome.unread:
                return None
        wasted = result.wasted - wasted_before
        channel.pace.blocked_until = now + min(MAX_BLOCKED_SECONDS, wasted * result.channels * LOOK_SECONDS)
        return None

    def _trigger(self, channel: Channel, filling: bool, now: float) -> Trigger | float:
        streams, size = channel.streams.values(), self.size(channel).rows
        if not any(stream.window or stream.unread for stream in streams):
            return math.inf
        if sum(s.window_rows for s in streams) >= size or sum(s.window_bytes for s in streams) >= MAX_BATCH_BYTES:
            return "full"
        if filling:
            return now
        if sum(stream.waiting_rows for stream in streams) >= size:
            return "age"
        return channel.pace.due(_priority(channel), self.settings.wait_for_partial_batches, now)

    def _must_leave_a_worker(self, channel: Channel, now: float) -> bool:
        """What is busy already, or may hold a worker for long, does not get the last one."""
        lane, pace = channel.name.lane, channel.pace
        cap = self.scalers[lane].cap
        flying = self.flying(lane)
        if len(flying) < max(1, cap - 1):
            return False
        if len(flying) >= cap and pace.flying:
            return True
        if channel.name.kind == "call" or pace.strikes:
            return sum(flight.is_call or flight.batch.lead.pace.strikes > 0 for flight in flying) >= cap - 1
        others = [at for other, at in self._recent[lane].items() if other is not channel]
        return pace.flying > 0 and now - max(others, default=-math.inf) < COMPANY_SECONDS

    def _next_call(self, channel: Channel, result: Dispatch) -> Batch | None:
        tables = (stream for stream in self.backlog.streams.values() if stream.channel.name.kind != "call")
        oldest = min(tables, key=lambda stream: stream.oldest_unfinished, default=None)
        for stream in sorted((s for s in channel.streams.values() if not s.flying), key=lambda each: each.floor):
            if stream.stale or (not stream.window and stream.obstacle):
                continue
            if not stream.window:
                result.needed.add(stream)
                return None
            ahead = [other for other in (oldest, oldest_call(self.backlog, stream.owner)) if other]
            if blocker := next((other for other in ahead if other.oldest_unfinished < stream.floor), None):
                channel.pace.waits_for = blocker.channel.name.destination
            else:
                return take_one(stream)
        return None

    def _launch(self, batch: Batch | None, trigger: Trigger, now: float) -> Flight | None:
        if batch is None:
            return None
        flight = Flight(next(self._numbers), batch, trigger, self.flights.values(), now)
        self.flights[flight.number] = flight
        company = [other for other in self.flying(flight.lane) if not other.is_call]
        for other in company:
            other.company = max(other.company, len(company))
        for stream, parts in batch.by_stream.items():
            stream.flying.append(parts[0].entry.position)
            stream.flying_rows += sum([part.stop - part.start for part in parts])
            stream.channel.pace.waits_for = None
            stream.served_at, head = now, stream.window[0] if stream.window else parts[-1].entry
            stream.channel.work, stream.channel.width = head.work, head.width
        batch.lead.pace.dispatched(trigger, batch.limit, flight.rows, now)
        recent = self._recent[flight.lane]
        recent.pop(batch.lead, None)
        self._recent[flight.lane] = dict([*recent.items(), (batch.lead, now)][-2:])
        return flight


def _priority(channel: Channel) -> Priority:
    found = {stream.priority for stream in channel.streams.values()}
    return "high" if "high" in found else "normal" if "normal" in found else "low"
