"""Decides, at each turn of the service's loop, how many workers each lane has and what the free ones do."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from pgsluice.wire.names import LANES, Lane
from pgsluice_coordinator.schedule import sharing
from pgsluice_coordinator.schedule.backlog import Backlog, Channel, Stream
from pgsluice_coordinator.schedule.cut import Cut, cut
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.owners import note_tried_in_vain, owners_to_try
from pgsluice_coordinator.schedule.pace import Trigger
from pgsluice_coordinator.schedule.retries import Retries
from pgsluice_coordinator.schedule.room import Room
from pgsluice_coordinator.schedule.scaling import Decision, Load, Scaler
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES, Costs, Size
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.batch import Batch, Outcome, Part, is_divisible
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.order.effects import must_follow

# A busy channel leaves the last worker free while another has had writes this recently.
COMPANY_SECONDS = 10.0
REST_SECONDS = 60.0
# After a write of high priority, more are expected for this long.
URGENT_SECONDS = 10.0
# This is many times what a batch should take, so its table has become far slower than it was.
OVERDUE_SECONDS = 5.0
# Looking in vain at blocked streams must not crowd out the others. Each round looks at so many, and a blocked
# channel then rests ten times as long as looking at all blocked channels takes.
MAX_WASTED_STREAMS = 5000
LOOK_SECONDS, MAX_BLOCKED_SECONDS = 50e-6, 5.0


@dataclass
class Dispatch:
    flights: list[Flight] = field(default_factory=list)
    needed: set[Stream] = field(default_factory=set)
    """The streams that must be read before a batch can be cut."""
    retried: list[Channel] = field(default_factory=list)
    """After lasting trouble, these may be served again from the next dispatch on."""
    wake_at: float = math.inf
    waiting_channels: int = 1
    """How many channels are waiting for another channel, plus one."""
    wasted: int = 0
    """How many streams were looked at for batches that could not be cut."""
    horizon: float = math.inf
    """No write at or after this position may be taken."""


class Scheduler:
    def __init__(self, costs: Costs, tags: Iterator[str] | None = None) -> None:
        self.backlog, self.costs, self.settings = Backlog(), costs, Settings()
        self.scalers = {lane: Scaler() for lane in LANES}
        self.demand = dict.fromkeys(LANES, 0)
        self.flights: list[Flight] = []
        self._retries = Retries()
        self._tags = tags or map(str, count(1))
        self._recent: dict[Lane, dict[Channel, float]] = {lane: {} for lane in LANES}
        """The last two channels that each lane served."""
        self._urgent_at = -math.inf
        """When a write of high priority was last served."""

    @property
    def only_held(self) -> bool:
        """Something is queued, and none of it can move until an operator acts."""
        channels = self.backlog.channels.values()
        stuck = all(channel.destinations and (channel.needs_operator or channel.pace.waits_for) for channel in channels)
        return stuck and not self.flights and any(channel.needs_operator for channel in channels)

    def is_unhurried(self, now: float) -> bool:
        """Writes are being gathered for their full time, so none would notice a few milliseconds more."""
        is_steady = any(gathering.follows_steady for gathering in self.backlog.gatherings.values())
        return is_steady and now - self._urgent_at > URGENT_SECONDS

    def flying(self, lane: Lane) -> list[Flight]:
        return [flight for flight in self.flights if flight.lane == lane]

    def size(self, channel: Channel) -> Size:
        return self.costs.size(channel.work, channel.width, channel.first_guess)

    def scale(self, lane: Lane, now: float) -> Decision:
        flying, bounds = self.flying(lane), self.settings.bounds(lane)
        riding = {lead for flight in flying if flight.is_shared for lead in flight.leads}
        demand = float(sum(flight.is_shared for flight in flying))
        for channel in self._channels(lane):
            if channel not in riding and (demand := demand + self._demand_of(channel, now)) > 2 * bounds.max:
                break  # The exact figure would cost much for nothing.
        self.demand[lane] = math.ceil(demand)
        load = Load(self.demand[lane], len(flying), sum(flight.is_call for flight in flying))
        return self.scalers[lane].decide(load, bounds, now)

    def dispatch(self, free: Mapping[Lane, int], filling: set[Channel], now: float) -> Dispatch:
        """`free` counts idle workers. Channels in `filling` are being read, and will soon have a fuller batch."""
        waiting = [channel for channel in self.backlog.channels.values() if channel.pace.waits_for]
        result = Dispatch(waiting_channels=1 + len(waiting), horizon=self.backlog.horizon)
        for lane in LANES:
            result.wake_at = min(result.wake_at, self._release_gathering(lane, now))
            room = free[lane]
            candidates = self._worth_a_look(lane, result.horizon) if room else []
            while room and candidates:
                candidates.sort(key=lambda channel: channel.pace.rank(channel.priority, channel.has_held_shape))
                served = []
                for channel in candidates:
                    before = len(result.needed)
                    if room and (flight := self._serve(channel, filling, result, now)):
                        result.flights.append(flight)
                        served.append(channel)
                        if any(stream.window.has_unread for stream in channel.streams.values()):
                            filling = filling | {channel}
                        room -= 1
                    elif len(result.needed) > before:
                        room -= 1  # Its worker is kept for it.
                candidates = served
        result.retried = self._retries.take_turns(now)
        for channel in result.retried:
            channel.pace.held_until = now
        result.wake_at = min(result.wake_at, now if result.retried else self._retries.next_turn_at)
        return result

    def settle(self, flight: Flight, result: Outcome | Setback, now: float) -> None:
        self.flights.remove(flight)
        self.backlog.weight_in_flight -= flight.weight
        had_company = bool(flight.after)
        flight.forget_earlier()
        for stream, parts in flight.by_stream.items():
            stream.flying.remove((parts[0].message.position, flight.lead.name.kind))
            stream.flying_rows -= (rows := sum([part.stop - part.start for part in parts]))
            if isinstance(result, Setback):
                stream.give_back(parts[0].message.position)
            else:
                self._release(stream, parts, rows, now)
        if isinstance(result, Setback):
            self._doom_followers(flight)
            self._learn_from_setback(flight, result, now)
        else:
            self._learn_from_commit(flight, result, had_company, now)

    def tidy(self, now: float) -> None:
        """Forget channels that have long been empty, and have streams that cannot move looked at again."""
        resting = self.backlog.resting
        for name in [name for name, channel in resting.items() if now - channel.pace.waiting_since > REST_SECONDS]:
            del resting[name]
        for stream in self.backlog.streams.values():
            channel = stream.channel
            # The earlier writes that a call waited for may have committed, and left only other producers'.
            may_be_free = bool(stream.earlier_channels and channel.pace.waits_for)
            if not stream.flying and (channel.paused or may_be_free or (stream.needs_upgrade and not stream.window)):
                stream.stale = True

    def _doom_followers(self, failed: Flight) -> None:
        """Their writes count as queued again from now on, so that nothing which must follow those is cut."""
        for flight in self.flights:
            if any(other is failed or other.is_doomed for other in flight.after):
                flight.is_doomed = True
                for stream, parts in flight.by_stream.items():
                    stream.give_back(parts[0].message.position)

    def _release(self, stream: Stream, parts: list[Part], rows: int, now: float) -> None:
        size = sum([part.message.size for part in parts if part.stop == part.message.rows])
        stream.channel.pace.count(rows, now)
        stream.depth, stream.bytes = max(0, stream.depth - rows), max(0, stream.bytes - size)
        stream.oldest_accepted_at = parts[-1].message.accepted_at
        if stream.window or stream.flying or stream.window.has_unread or stream.stale:
            stream.window.forget_past_producers()
        else:
            self.backlog.remove(stream)

    def _learn_from_setback(self, flight: Flight, setback: Setback, now: float) -> None:
        for lead in flight.leads:
            lead.pace.set_back(setback, 0 if flight.is_shared else flight.rows, now)
        at_fault = [channel for channel in flight.channels if setback.table in channel.name.names]
        if setback.cause == Cause.LOCKED and flight.is_shared and at_fault:
            for channel in at_fault:
                channel.pace.go_first(now)
        elif setback.cause == Cause.LOCKED or (flight.is_shared and setback.cause != Cause.PREDECESSOR):
            for channel in at_fault or flight.leads:
                channel.pace.go_alone(now)
        if setback.cause != Cause.PREDECESSOR and not flight.is_narrowed_after(setback):
            for channel in at_fault or [flight.lead]:
                channel.pace.hold(setback, now)
                if channel.pace.awaits_turn:
                    self._retries.add(channel, setback.cause, now)
        if setback.may_be_size and not flight.is_shared:
            self.costs.shrink(flight.rows_by_work)
        elif setback.cause == Cause.CATALOG and not flight.is_shared:
            self.costs.forget(flight.rows_by_work)

    def _learn_from_commit(self, flight: Flight, outcome: Outcome, had_company: bool, now: float) -> None:
        had_failures = {channel for channel, _ in outcome.failed}
        for channel in flight.channels:
            self._retries.note_commit(channel)
            channel.pace.strikes, channel.pace.setback = 0, None
            if channel.name.channel in had_failures:
                channel.pace.go_alone(now)
        is_measure = had_company and flight.trigger == "full"
        for lead in flight.leads:
            lead.pace.committed(flight.rows, outcome.early_share if is_measure else None)
        if flight.rows:
            self.costs.learn(flight.rows_by_work, outcome.work_seconds, outcome.fixed_seconds)
            self.backlog.checked_until = max(self.backlog.checked_until, flight.checks_until)
        if outcome.locks:
            self.costs.learn_locks(flight.rows_by_work, outcome.locks)
        if flight.trigger == "full":
            self.scalers[flight.lane].observe(flight.rows, flight.company, flight.started, now)
            self.costs.ramp(flight.lead.work).observe(flight.rows, flight.siblings, flight.started, now)

    def _release_gathering(self, lane: Lane, now: float) -> float:
        """Returns when it will next be due."""
        gathering = self.backlog.gatherings[lane]
        gathering.is_beside_backlog = any(flight.trigger == "full" for flight in self.flights)
        if now >= gathering.due_at:
            channels, why = gathering.release()
            for channel in channels:
                channel.pace.released = why
        return gathering.due_at

    def _channels(self, lane: Lane) -> list[Channel]:
        return [channel for channel in self.backlog.channels.values() if channel.lane == lane]

    def _servable(self, lane: Lane) -> list[Channel]:
        """Thousands of others can wait for hours, so they must cost each dispatch as little as they can."""
        free = (channel for channel in self.backlog.channels.values() if not channel.pace.awaits_turn)
        return [channel for channel in free if channel.lane == lane and channel.destinations and not channel.paused]

    def _worth_a_look(self, lane: Lane, horizon: float) -> list[Channel]:
        """While thousands of tables are being looked up, most of the others can only wait for that to end."""
        servable = self._servable(lane)
        if horizon == math.inf:
            return servable
        return [channel for channel in servable if channel.has_read_writes or channel.last_position < horizon]

    def _demand_of(self, channel: Channel, now: float) -> float:
        """How many workers it could use."""
        pace = channel.pace
        if channel.paused or (pace.waits_for and channel.name.kind != "call"):
            return pace.flying + (not channel.paused)
        if not pace.flying and (not channel.destinations or self._will_share(channel, now)):
            return 1 / sharing.MAX_CHANNELS
        if channel.name.kind == "call":
            return 1 if must_follow(channel.possible, channel.possible) else len(channel.streams)
        size = sum(stream.bytes for stream in channel.streams.values())
        batches = math.ceil(max(1, channel.depth / self.size(channel).rows, size / MAX_BATCH_BYTES))
        return max(pace.flying, min(batches, self._most_batches(channel, now)))

    def _will_share(self, channel: Channel, now: float) -> bool:
        is_quiet = channel.pace.is_untroubled(now) and channel.priority != "high"
        return is_quiet and sharing.is_small(channel, self.costs)

    def _most_batches(self, channel: Channel, now: float) -> float:
        # Until its size is known, batches go one at a time: that measures each undisturbed, and takes moments.
        if self.size(channel).limit == "growth":
            return 1
        return min(channel.pace.most_batches(now), self.costs.most_batches(channel.work))

    def _serve(self, channel: Channel, filling: set[Channel], result: Dispatch, now: float) -> Flight | None:
        pace = channel.pace
        if self._must_leave_a_worker(channel, now):
            return None
        if (until := max(pace.held_until, pace.blocked_until if pace.waits_for else -math.inf)) > now:
            result.wake_at = min(result.wake_at, until)
            return None
        if channel.name.kind == "call":
            return self._cut(channel, "call", filling, result, now)
        if pace.flying >= self._most_batches(channel, now):
            return None
        size = self.size(channel)
        is_ramping = size.limit == "width" and pace.flying >= self.costs.ramp(channel.work).batches
        if is_ramping and sum(stream.waiting_rows for stream in channel.streams.values()) >= size.rows:
            return None  # Only full batches are held back, so that a backlog's last rows do not wait for nothing.
        trigger = self._trigger(channel, channel in filling, now)
        if trigger != "full" and result.horizon < math.inf and channel.last_position >= result.horizon:
            return None  # It could take only some of its writes now, and all of them in a moment.
        if not isinstance(trigger, str):
            result.wake_at = min(result.wake_at, trigger)
            return None
        return self._cut(channel, trigger, filling, result, now)

    def _cut(
        self, channel: Channel, trigger: Trigger, filling: set[Channel], result: Dispatch, now: float
    ) -> Flight | None:
        if result.wasted > MAX_WASTED_STREAMS:
            result.wake_at = now
            return None
        wasted_before, is_urgent = result.wasted, channel.priority == "high"
        if is_urgent:
            self._urgent_at = now
        for owners in owners_to_try(self.backlog, channel):
            taken = Cut(Room(self.costs, channel.pace.most_rows))
            cut(self.backlog, channel, taken, now, result.horizon - 1, owners)
            if taken.parts:
                channel.was_hurried = bool(owners)
                if trigger != "call" and taken.is_full:
                    return self._launch([channel], taken, "full", result.horizon, now)
                company = [] if owners or is_urgent else self._add_company(channel, taken, filling, result.horizon, now)
                return self._launch([channel, *company], taken, trigger, result.horizon, now)
            result.needed.update(taken.unread)
            result.wasted += taken.streams_seen
            older = None if taken.unread else taken.waits_for
            channel.pace.waits_for = older and f"{older[0].name.destination}, because {older[1]}"
            channel.waits_on = older[0] if older else None
            if taken.unread:
                return None
            note_tried_in_vain(channel, owners, now)
        wasted = result.wasted - wasted_before
        channel.pace.blocked_until = now + min(MAX_BLOCKED_SECONDS, wasted * result.waiting_channels * LOOK_SECONDS)
        return None

    def _add_company(
        self, lead: Channel, taken: Cut, filling: set[Channel], horizon: float, now: float
    ) -> list[Channel]:
        """Add other destinations' partial batches to the lead's, and return their channels."""
        rules, company = sharing.Sharing(self.backlog, self.costs, now), list[Channel]()
        if len(self.backlog.channels) == 1 or not rules.admits(lead):
            return []
        for other in self._servable(lead.lane):
            if (
                taken.is_full
                or taken.room.expected_seconds > sharing.MAX_SECONDS
                or len(company) + 1 >= sharing.MAX_CHANNELS
            ):
                break
            if other is not lead and other not in filling and rules.admits(other) and other.last_position < horizon:
                before = len(taken.parts)
                cut(self.backlog, other, taken, now, horizon - 1)
                company += [other] if len(taken.parts) > before else []
        return company

    def _trigger(self, channel: Channel, filling: bool, now: float) -> Trigger | float:
        streams, size = channel.streams.values(), self.size(channel).rows
        if not any(stream.window or stream.window.has_unread for stream in streams):
            return math.inf
        if sum(s.window.rows for s in streams) >= size or sum(s.window.bytes for s in streams) >= MAX_BATCH_BYTES:
            return "full"
        if filling:
            return now
        if sum(stream.waiting_rows for stream in streams) >= size:
            return "age"
        return channel.pace.due(channel.priority, self.settings.wait_for_partial_batches, now)

    def _must_leave_a_worker(self, channel: Channel, now: float) -> bool:
        """What is busy already, or may hold a worker for long, does not get the last one."""
        lane, pace = channel.name.lane, channel.pace
        cap = self.scalers[lane].cap
        flying = self.flying(lane)
        if len(flying) < max(1, cap - 1):
            return False
        if len(flying) >= cap and pace.flying:
            return True
        if channel.name.kind == "call" or pace.is_retrying:
            return sum(flight.is_call or flight.lead.pace.is_retrying for flight in flying) >= cap - 1
        others = [at for other, at in self._recent[lane].items() if other is not channel]
        return pace.flying > 0 and now - max(others, default=-math.inf) < COMPANY_SECONDS

    def _launch(self, leads: list[Channel], taken: Cut, trigger: Trigger, horizon: float, now: float) -> Flight:
        lead, known_until = leads[0], int(min(self.backlog.last_position, horizon - 1))
        flight = Flight(self._batch_of(leads, taken, known_until, now), leads, taken, trigger, now)
        flight.checks_until = known_until
        flight.place_among(self.flights)
        self.flights.append(flight)
        self.backlog.weight_in_flight += flight.weight
        company = [other for other in self.flying(flight.lane) if not other.is_call]
        for other in company:
            other.company = max(other.company, len(company))
            if other.lead is lead:
                other.siblings = max(other.siblings, lead.pace.flying + 1)
        for stream, parts in taken.by_stream.items():
            stream.flying.append((parts[0].message.position, lead.name.kind))
            stream.flying_rows += sum([part.stop - part.start for part in parts])
            channel, content = stream.channel, (stream.window.head if stream.window else parts[-1].message).content
            channel.pace.waits_for, channel.work, channel.width = None, content.work, content.width
        for each in leads:
            each.pace.dispatched(trigger, taken.limit, now)
            if not any(stream.window or stream.window.has_unread for stream in each.streams.values()):
                each.pace.released = None
        recent = self._recent[flight.lane]
        recent.pop(lead, None)
        self._recent[flight.lane] = dict([*recent.items(), (lead, now)][-2:])
        return flight

    def _batch_of(self, leads: list[Channel], taken: Cut, known_until: int, now: float) -> Batch:
        lead = leads[0]
        overdue_seconds = OVERDUE_SECONDS * self.costs.patience(lead.work) + 20 * self.costs.fixed_seconds(lead.work)
        last = max(parts[-1].message.position for parts in taken.by_stream.values())
        channels, is_shared = {stream.channel for stream in taken.by_stream}, len(leads) > 1
        return Batch(
            tag=next(self._tags),
            parts=sharing.in_lock_order(taken.parts, channels, now) if is_shared else taken.parts,
            by_stream={stream.name: parts for stream, parts in taken.by_stream.items()},
            destinations={key: table for each in taken.by_stream for key, table in each.channel.destinations.items()},
            most_seconds=overdue_seconds if is_divisible(taken.parts) else None,
            bystanders=self.backlog.bystanders(channels, last, known_until),
            is_shared=is_shared,
            is_unhurried=self.is_unhurried(now),
        )
