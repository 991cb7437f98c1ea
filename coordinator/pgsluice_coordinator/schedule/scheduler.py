"""Decides, at each turn of the service's loop, how many workers each lane has and what the free ones do.

- **When a batch goes.** A full one goes at once. For a partial one, see `gathering` and `pace`.
- **How large it is.** See `sizing`. `cut` takes the writes, and `sharing` lets small batches share a commit.
- **How many run at once.** As many as the pool has workers for, which `scaling` decides. `_most_batches` and
  `_must_leave_a_worker` have the few hard limits.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count

from pgsluice.wire.names import LANES, Lane
from pgsluice_coordinator.aside.choosing import needs_operator
from pgsluice_coordinator.schedule import learning, sharing
from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.channel import Channel, Stream
from pgsluice_coordinator.schedule.cut import Cut, cut
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.owners import MAX_STREAMS_WALKED, note_tried_in_vain, owners_to_try
from pgsluice_coordinator.schedule.pace import Occasion
from pgsluice_coordinator.schedule.retries import Retries
from pgsluice_coordinator.schedule.room import Room
from pgsluice_coordinator.schedule.scaling import Decision, Scaler
from pgsluice_coordinator.schedule.sizing import ANY_WORK, MAX_BATCH_BYTES, Costs, Size
from pgsluice_coordinator.schedule.standing import LATELY_SECONDS, State
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.api.tables import must_follow
from pgsluice_writer.batch import Batch, Outcome

# Looking in vain at blocked streams must not crowd out the others. So a blocked channel rests for this long for each
# stream that it looked at and each channel that is blocked, which is ten times what looking at them all takes.
BLOCKED_SECONDS_EACH = 50e-6


@dataclass
class Dispatch:
    flights: list[Flight] = field(default_factory=list)
    needed: set[Stream] = field(default_factory=set)
    """The streams that must be read before a batch can be cut."""
    retried: list[Channel] = field(default_factory=list)
    """After lasting trouble, these may be served again from the next dispatch on."""
    wake_at: float = math.inf
    blocked_channels: int = 0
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

    @property
    def only_held(self) -> bool:
        """Something is queued, and none of it can move until an operator acts."""
        channels, aside = self.backlog.channels.values(), self.backlog.aside
        stuck = all(channel.destinations and (channel.needs_operator or channel.obstacle) for channel in channels)
        if not stuck or self.flights or not (aside or any(channel.needs_operator for channel in channels)):
            return False
        return aside.is_described and needs_operator(aside, self.backlog.paused_aside)

    def flying(self, lane: Lane) -> list[Flight]:
        return [flight for flight in self.flights if flight.lane == lane]

    def size(self, channel: Channel) -> Size:
        return self.costs.size(channel.work, channel.width, channel.first_guess)

    def scale(self, lane: Lane, now: float) -> Decision:
        flying, bounds = self.flying(lane), self.settings.bounds(lane)
        riding = {lead for flight in flying if flight.is_shared for lead in flight.leads}
        demand = float(sum(flight.is_shared for flight in flying) + (lane == "row" and bool(self.backlog.aside)))
        for channel in self.backlog.channels.values():
            if channel.lane == lane and channel not in riding:
                demand += self._demand_of(channel, now)
            if demand > 2 * bounds.max:
                break  # The exact figure would cost much for nothing.
        self.demand[lane] = math.ceil(demand)
        return self.scalers[lane].decide(self.demand[lane], len(flying), bounds, now)

    def dispatch(self, free: Mapping[Lane, int], filling: set[Channel], now: float) -> Dispatch:
        """`free` counts idle workers. Channels in `filling` are being read, and will soon have a fuller batch."""
        blocked = [channel for channel in self.backlog.channels.values() if channel.obstacle]
        result = Dispatch(blocked_channels=len(blocked), horizon=self.backlog.horizon)
        for lane in LANES:
            result.wake_at = min(result.wake_at, self._release_gathering(lane, now))
            if free[lane]:
                self._serve_lane(lane, free[lane], set(filling), result, now)
        result.retried = self._retries.take_turns(now)
        for channel in result.retried:
            channel.standing.note_turn()
        result.wake_at = min(result.wake_at, now if result.retried else self._retries.next_turn_at)
        return result

    def settle(self, flight: Flight, outcome: Outcome, now: float) -> list[Stream]:
        """Returns the streams that turned out to hold more than the queue had counted."""
        self.flights.remove(flight)
        flight.forget_earlier()
        miscounted = list(learning.land(flight, outcome.batch, self.backlog, now))
        if outcome.batch.parts:
            learning.learn_from_commit(flight, outcome, self.costs, now)
        if setback := outcome.setback:
            learning.doom_followers(flight, self.flights)
            for channel in learning.learn_from_setback(flight, setback, self.costs, now):
                if channel.standing.state == State.HELD:
                    self._retries.add(channel, setback.cause, now)
        else:
            self._note_whole_commit(flight, now)
        return miscounted

    def tidy(self, now: float) -> None:
        """Forget channels that have long been empty, and have streams that cannot move looked at again."""
        emptied = self.backlog.emptied
        for name in [name for name, channel in emptied.items() if now - channel.pace.waiting_since > LATELY_SECONDS]:
            del emptied[name]
        for stream in self.backlog.streams.values():
            channel = stream.channel
            # The earlier writes that a call waited for may have committed, and left only other producers'.
            may_be_free = bool(stream.earlier_channels and channel.obstacle)
            if not stream.flying and (channel.paused or may_be_free or (stream.needs_upgrade and not stream.window)):
                stream.stale = True

    def _note_whole_commit(self, flight: Flight, now: float) -> None:
        for channel in flight.channels:
            self._retries.note_commit(channel)
        if flight.rows:
            self.backlog.checked_until = max(self.backlog.checked_until, flight.checks_until)
        if flight.occasion == "full":
            self.scalers[flight.lane].observe(flight.rows, flight.company, flight.started, now)

    def _release_gathering(self, lane: Lane, now: float) -> float:
        """Returns when it will next be due."""
        gathering = self.backlog.gatherings[lane]
        if now >= gathering.due_at(now):
            channels, why = gathering.release(now)
            for channel in channels:
                channel.pace.note_release(why)
        return gathering.due_at(now)

    def _servable(self, lane: Lane) -> list[Channel]:
        """Thousands of others can wait for hours, so they must cost each dispatch as little as they can."""
        free = (channel for channel in self.backlog.channels.values() if channel.standing.state is not State.HELD)
        return [channel for channel in free if channel.lane == lane and channel.destinations and not channel.paused]

    def _demand_of(self, channel: Channel, now: float) -> float:
        """How many workers it could use."""
        flying, is_call = channel.pace.flying, channel.name.kind == "call"
        if channel.paused:
            return flying
        if channel.obstacle and not is_call:
            return flying + 1
        would_share = not channel.destinations or sharing.would_share(channel, self.costs, now)
        if would_share and not (flying or channel.priority == "high" or self.backlog.meets_locks(channel, now)):
            return 1 / sharing.MAX_CHANNELS
        if is_call:
            return 1 if must_follow(channel.possible, channel.possible) else len(channel.streams)
        size = sum(stream.bytes for stream in channel.streams.values())
        batches = math.ceil(max(1, channel.depth / self.size(channel).rows, size / MAX_BATCH_BYTES))
        return max(flying, min(batches, self._most_batches(channel, now)))

    def _most_batches(self, channel: Channel, now: float) -> float:
        # Until its size is known, batches go one at a time: that measures each undisturbed, and takes moments.
        if channel.standing.setback or self.size(channel).limit == "growth" or self.backlog.meets_locks(channel, now):
            return 1
        return self.costs.most_batches(channel.work)

    def _must_leave_a_worker(self, channel: Channel, now: float) -> bool:
        """What is busy already, or may hold a worker for long, does not get the last one."""
        cap, flying = self.scalers[channel.lane].cap, self.flying(channel.lane)
        if len(flying) < max(1, cap - 1):
            return False
        if len(flying) >= cap and channel.pace.flying:
            return True
        if channel.name.kind == "call" or channel.standing.setback:
            return sum(bool(flight.is_call or flight.lead.standing.setback) for flight in flying) >= cap - 1
        known = chain(self.backlog.channels.values(), self.backlog.emptied.values())
        others = (other for other in known if other is not channel and other.lane == channel.lane)
        return channel.pace.flying > 0 and any(now - other.pace.waiting_since < LATELY_SECONDS for other in others)

    def _serve_lane(self, lane: Lane, workers: int, filling: set[Channel], result: Dispatch, now: float) -> None:
        """Each channel gets one batch before any gets a second."""
        channels = self._servable(lane)
        if result.horizon < math.inf:  # While thousands of tables are being looked up, most others can only wait.
            channels = [each for each in channels if each.has_read_writes or each.last_position < result.horizon]
        while workers and channels:
            served = []
            for channel in sorted(channels, key=_rank):
                if workers and (flight := self._serve(channel, filling, result, now)):
                    result.flights.append(flight)
                    served.append(channel)
                    if any(stream.window.has_unread for stream in channel.streams.values()):
                        filling.add(channel)
                    workers -= 1
            channels = served

    def _serve(self, channel: Channel, filling: set[Channel], result: Dispatch, now: float) -> Flight | None:
        if self._must_leave_a_worker(channel, now) or channel.name.channel in self.backlog.being_swept:
            return None
        if channel.standing.must_wait(now) or (channel.obstacle and channel.blocked_until > now):
            until = channel.standing.until if channel.standing.must_wait(now) else channel.blocked_until
            result.wake_at = min(result.wake_at, until)
            return None
        if channel.name.kind == "call":
            return self._cut(channel, "call", filling, result, now)
        if channel.pace.flying >= self._most_batches(channel, now) or not channel.has_more:
            return None
        if self._is_full(channel):
            return self._cut(channel, "full", filling, result, now)
        if channel in filling or (result.horizon < math.inf and channel.last_position >= result.horizon):
            return None  # It could take only some of its writes now, and all of them in a moment.
        gathers = self.settings.wait_for_partial_batches
        if occasion := channel.pace.occasion_at(channel.priority, now) if gathers else "flush":
            return self._cut(channel, occasion, filling, result, now)
        result.wake_at = min(result.wake_at, channel.pace.due_at(channel.priority))
        return None

    def _is_full(self, channel: Channel) -> bool:
        windows = [stream.window for stream in channel.streams.values()]
        has_the_rows = sum(window.rows for window in windows) >= self.size(channel).rows
        return has_the_rows or sum(window.bytes for window in windows) >= MAX_BATCH_BYTES

    def _cut(
        self, channel: Channel, occasion: Occasion, filling: set[Channel], result: Dispatch, now: float
    ) -> Flight | None:
        if result.wasted > MAX_STREAMS_WALKED:
            result.wake_at = now
            return None
        wasted_before, is_urgent = result.wasted, channel.priority == "high"
        for owners in owners_to_try(self.backlog, channel):
            taken = Cut(Room(self.costs, ANY_WORK.rows if channel.standing.setback else math.inf))
            cut(self.backlog, channel, taken, now, result.horizon - 1, owners)
            if taken.parts:
                channel.was_hurried = bool(owners)
                if occasion != "call" and taken.is_full:
                    return self._launch([channel], taken, "full", result.horizon, now)
                company = [] if owners or is_urgent else self._add_company(channel, taken, filling, result.horizon, now)
                return self._launch([channel, *company], taken, occasion, result.horizon, now)
            result.needed.update(taken.unread)
            result.wasted += taken.streams_seen
            channel.obstacle = None if taken.unread else taken.obstacle
            if taken.unread:
                return None
            note_tried_in_vain(channel, owners, now)
        rest_seconds = (result.wasted - wasted_before) * (1 + result.blocked_channels) * BLOCKED_SECONDS_EACH
        channel.blocked_until = now + min(LATELY_SECONDS / 2, rest_seconds)
        return None

    def _add_company(
        self, lead: Channel, taken: Cut, filling: set[Channel], horizon: float, now: float
    ) -> list[Channel]:
        """Add other destinations' partial batches to the lead's, and return their channels."""
        rules, company = sharing.Sharing(self.backlog, self.costs, now), list[Channel]()
        if len(self.backlog.channels) == 1 or not rules.admits(lead):
            return []
        for other in self._servable(lead.lane):
            is_long = taken.room.expected_seconds > sharing.MAX_SECONDS
            if taken.is_full or is_long or len(company) + 1 >= sharing.MAX_CHANNELS:
                break
            if other is not lead and other not in filling and rules.admits(other) and other.last_position < horizon:
                before = len(taken.parts)
                cut(self.backlog, other, taken, now, horizon - 1)
                if len(taken.parts) > before:
                    company.append(other)
        return company

    def _launch(self, leads: list[Channel], taken: Cut, occasion: Occasion, horizon: float, now: float) -> Flight:
        lead, known_until = leads[0], int(min(self.backlog.last_position, horizon - 1))
        flight = Flight(self._batch_of(taken, len(leads) > 1, known_until, now), leads, taken, occasion, now)
        flight.checks_until = known_until
        flight.place_among(self.flights)
        self.flights.append(flight)
        self.backlog.weight_in_flight += flight.weight
        company = [other for other in self.flying(flight.lane) if not other.is_call]
        for other in company:
            other.company = max(other.company, len(company))
        for stream, parts in taken.by_stream.items():
            stream.flying.append((parts[0].message.position, lead.name.kind))
            channel, content = stream.channel, (stream.window.head if stream.window else parts[-1].message).content
            channel.obstacle, channel.work, channel.width = None, content.work, content.width
        for each in leads:
            each.obstacle = None
            each.pace.note_dispatch(occasion, taken.limit, each.has_more, now)
        return flight

    def _batch_of(self, taken: Cut, is_shared: bool, known_until: int, now: float) -> Batch:
        last = max(parts[-1].message.position for parts in taken.by_stream.values())
        channels = {stream.channel for stream in taken.by_stream}
        return Batch(
            tag=next(self._tags),
            parts=taken.parts,
            by_stream={stream.name: parts for stream, parts in taken.by_stream.items()},
            destinations={key: table for channel in channels for key, table in channel.destinations.items()},
            bystanders=self.backlog.bystanders(channels, last, known_until),
            declared=self.settings.of_catalog,
            is_shared=is_shared,
            caution=max(channel.standing.caution(now) for channel in channels),
        )


def _rank(channel: Channel) -> tuple[int, float]:
    # A migration can hold thousands of tables at once. Healthy ones do not wait while each of those has its first try.
    is_bound_to_be_held = channel.has_held_shape and not channel.standing.setback
    return channel.pace.rank(channel.priority, LATELY_SECONDS if is_bound_to_be_held else 0.0)
