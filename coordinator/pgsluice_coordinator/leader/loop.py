"""The leader's loop, from a clean start until any trouble with the queue or its own connection.

Recovery is start-up: state is never repaired, only dropped and read again. Workers hand back outcomes,
and only this loop changes what the coordinator knows.
"""

import asyncio
import heapq
import math
import time
from dataclasses import replace
from functools import partial
from operator import attrgetter

import anyio
from anyio.abc import TaskGroup

from pgsluice.wire.names import LANES, Name
from pgsluice_coordinator.aliases_needed import note_aliases_needed
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader.commit_order import turn_for
from pgsluice_coordinator.leader.errands import Errands
from pgsluice_coordinator.leader.intake import Intake
from pgsluice_coordinator.leader.lanes import Lanes
from pgsluice_coordinator.leader.tables import Lookup, Tables
from pgsluice_coordinator.leader.telling import (
    tell_commit,
    tell_long_waits,
    tell_miscounted,
    tell_setback,
    telling_steps,
)
from pgsluice_coordinator.losses import MAX_DESTINATIONS, RowsByDestination
from pgsluice_coordinator.queues import Source, Watch
from pgsluice_coordinator.report import Report, aside_troubles, channel_reports
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.schedule.scheduler import Dispatch, Scheduler
from pgsluice_coordinator.schedule.standing import State
from pgsluice_coordinator.shared import Shared
from pgsluice_coordinator.ways import Ways
from pgsluice_coordinator.workers import Job, Pool
from pgsluice_writer.api.committing import Turn
from pgsluice_writer.api.tables import Bound
from pgsluice_writer.batch import Batch, Outcome
from pgsluice_writer.errors import Cause, Setback

# Under steady load there is always news, and a survey for each write would take a whole core.
SURVEY_SECONDS = 0.003
TICK_SECONDS = 0.5
# Held streams are looked at again this often, since an operator may have emptied them.
RECHECK_SECONDS = 2.0
# Connections that were opened at different times can have different search paths, and then never agree.
MAX_CATALOG_SETBACKS = 3


class LeaderLoop:
    def __init__(self, shared: Shared, source: Source, database: Database, group: TaskGroup) -> None:
        self._shared, self._source, self._incarnation = shared, source, database.connection.incarnation
        self._scheduler = Scheduler(shared.costs, shared.tags)
        self._intake, self._tables = Intake(self._scheduler, source), Tables(self._scheduler)
        self._database, self._group = database, group
        self._lookup: Lookup | None = None
        self._turns: dict[Flight, Turn] = {}
        new_pool = partial(Pool, shared.installation, self._incarnation, group, self.wake)
        self._lanes = Lanes(self._scheduler, {lane: new_pool() for lane in LANES}, shared.observer)
        self._errands = Errands(shared, self._scheduler.backlog, (self._lanes.pools["row"], new_pool()), self.wake)
        self._finished: list[tuple[Flight, Outcome]] = []
        self._woken, self._surveyed = anyio.Event(), anyio.Event()
        self._news, self._dispatch = True, Dispatch()
        self._version, self._version_in_force, self._rechecked_at = -1, 0, time.monotonic()
        self._noted_at, self._servers_seen = time.monotonic(), len(shared.leadership.incarnations)
        self._aliases_needed: set[tuple[Name, str]] = set()
        self._ways = Ways(database.connection.has_strict_default)
        self.batches_committed = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self, until_empty: bool) -> None:
        """Returns when told to stop, or with `until_empty`, when no more can be done."""
        try:
            await self._keep_stepping(until_empty)
        finally:
            self._note_backlog()  # If the queue has just lost writes, these are the ones that we know of.
        await self._store_notes()
        await self._ways.store(self._database)

    async def _keep_stepping(self, until_empty: bool) -> None:
        while True:
            self._woken = anyio.Event()
            wake_at = await self._step()
            if until_empty and (self.is_drained or self._only_held):
                await self._survey()  # For what has arrived since the last.
                if self.is_drained or self._only_held:
                    return
                continue
            if self._shared.stopping and not self._shared.at_work:
                return
            # A timeout would do the same by cancelling, which takes several times as long.
            timer = asyncio.get_running_loop().call_later(min(wake_at - time.monotonic(), TICK_SECONDS), self.wake)
            await self._woken.wait()
            timer.cancel()

    async def listen(self) -> None:
        while True:
            await self._surveyed.wait()
            now, gatherings = time.monotonic(), self._scheduler.backlog.gatherings.values()
            patience = 0.0 if (look_at := self._next_look_at) == math.inf else look_at - now
            await self._source.wait_for_news(Watch(patience, any(each.is_awaited(now) for each in gatherings)))
            self._news, self._surveyed = True, anyio.Event()
            self.wake()

    @property
    def is_drained(self) -> bool:
        backlog = self._scheduler.backlog
        return self._intake.is_complete and not (backlog.streams or backlog.aside or self._errands.is_unsure)

    def report(self) -> Report:
        return Report(
            leader=True,
            trouble=self._lanes.trouble,
            settings_version=self._version_in_force,
            only_held=self._only_held,
            lanes={lane: self._lanes.report(lane) for lane in LANES},
            channels=channel_reports(self._scheduler, self._intake.queue_now),
            waiting=list(self._errands.waiting_sessions()),
            aside_troubles=aside_troubles(self._scheduler.backlog.aside),
        )

    @property
    def _only_held(self) -> bool:
        return self._scheduler.only_held and self._intake.is_complete

    async def _step(self) -> float:
        """Returns when the next is due, unless something happens sooner."""
        intake, scheduler = self._intake, self._scheduler
        self._check_server()
        await self._settle()
        if self._shared.stopping:
            self._errands.recall()
            return math.inf
        await self._follow_settings()
        self._recheck_held()
        if intake.to_ask_about or time.monotonic() >= self._survey_due:
            await self._survey()
        if time.monotonic() - self._noted_at >= TICK_SECONDS:
            await self._store_notes()
        self._describe()
        filling = await intake.read(self._dispatch.needed)
        if intake.has_replayed or self._errands.is_unsure:
            intake.has_replayed = False
            await self._errands.reload(self._database, self._source)
        if scheduler.backlog.aside:
            self._describe()  # Writes may have gone aside meanwhile.
        now = time.monotonic()
        self._lanes.resize(now)
        errand_at = self._errands.dispatch(scheduler.flights, now)
        self._dispatch = scheduler.dispatch(self._lanes.idle, filling, now)
        for flight in self._dispatch.flights:
            turn = self._turns[flight] = turn_for(flight, self._turns, scheduler.backlog.aside)
            job = Job(flight.batch, turn, partial(self._on_finished, flight))
            self._shared.at_work[flight.batch.tag] = self._lanes.pools[flight.lane].give(job)
        self._tables.reload_before_retry(self._dispatch.retried)
        in_flight = [channel for flight in scheduler.flights for channel in flight.channels]
        if (
            all(channel.destinations and not channel.paused for channel in in_flight)
            and not self._errands.is_over_paused
        ):
            self._version_in_force = self._version
        if filling or self._dispatch.needed or self._dispatch.flights or intake.to_ask_about:
            return now
        return min(self._dispatch.wake_at, self._survey_due, errand_at)

    def _describe(self) -> None:
        """The catalog's lookups run beside the loop, one at a time."""
        if self._lookup and self._lookup.is_finished:
            self._tables.learn(self._lookup)
            self._lookup = None
        self._tables.describe()
        if self._lookup is None and (lookup := self._tables.next_lookup()):
            self._lookup = lookup
            self._group.start_soon(lookup.run, self._database, self.wake)

    @property
    def _next_look_at(self) -> float:
        return min(each.next_look_at(self._intake.surveyed_at) for each in self._scheduler.backlog.gatherings.values())

    @property
    def _survey_due(self) -> float:
        intake = self._intake
        has_news = self._news or (intake.latest and intake.latest.more)
        return min(self._next_look_at, intake.surveyed_at + SURVEY_SECONDS if has_news else math.inf)

    async def _survey(self) -> None:
        self._news = False
        await self._intake.survey()
        self._surveyed.set()

    async def _follow_settings(self) -> None:
        version, settings = self._shared.settings_version, self._shared.settings
        if version != self._version:
            await self._source.set_limit(settings.queue_bytes)
            if settings.of_catalog != self._scheduler.settings.of_catalog:
                self._tables.forget()
            self._version, self._scheduler.settings = version, settings
            self._tables.reconsider()

    def _check_server(self) -> None:
        """An idle leader would not notice by itself that the database has been replaced."""
        seen_since = self._shared.leadership.incarnations[self._servers_seen :]
        if seen_since and seen_since[-1] != self._incarnation:
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")

    async def _store_notes(self) -> None:
        self._noted_at = time.monotonic()
        self._note_backlog()
        await self._source.store_high_water()
        needed, self._aliases_needed = self._aliases_needed, set()
        await note_aliases_needed(self._database, needed)
        await self._ways.store(self._database, self._noted_at)

    def _note_backlog(self) -> None:
        backlog: RowsByDestination = {}
        for channel in heapq.nlargest(MAX_DESTINATIONS, self._scheduler.backlog.channels.values(), attrgetter("depth")):
            backlog[channel.name.destination] = (backlog.get(channel.name.destination) or 0) + channel.depth
        self._shared.leadership.high_water.backlog = backlog

    def _recheck_held(self) -> None:
        if (now := time.monotonic()) - self._rechecked_at >= RECHECK_SECONDS:
            aside = self._scheduler.backlog.aside
            tell_long_waits(aside, self._rechecked_at, now)
            self._rechecked_at = now
            self._scheduler.tidy(now)
            self._errands.is_unsure |= bool(aside)
            if any(entry.held for entry in aside):
                self._tables.forget(aside.keys)

    def _on_finished(self, flight: Flight, outcome: Outcome) -> None:
        self._finished.append((flight, outcome))
        self._turns[flight].end(outcome)
        self.wake()

    async def _settle(self) -> None:
        finished, self._finished = self._finished, []
        outcomes, now, scheduler = [], time.monotonic(), self._scheduler
        for flight, outcome in finished:
            del self._shared.at_work[flight.batch.tag], self._turns[flight]
            if outcome.batch.parts:
                tell_commit(flight, outcome, self._shared.observer, now, self._intake.queue_now)
                self._aliases_needed.update(*(channel.aliases_needed for channel in flight.channels))
                parsed = (each for each in outcome.batch.destinations.values() if isinstance(each, Bound))
                self._aliases_needed.update(*(each.statement.aliases_needed for each in parsed))
                outcomes.append(_with_recalled_results(flight, outcome))
            if outcome.setback:
                tell_setback(flight, outcome.setback, self._shared.observer)
            with telling_steps(flight, scheduler):
                tell_miscounted(scheduler.settle(flight, outcome, now))
            if outcome.setback:
                self._recover_from(outcome.setback, flight)
        for outcome in self._errands.settle(self._intake.queue_now):
            if outcome.batch.parts:
                outcomes.append(outcome)
            if outcome.setback:
                self._look_again(outcome.setback, outcome.batch)
        for outcome in outcomes:
            self._ways.note(outcome)
        if outcomes:
            self.batches_committed += len(outcomes)
            self._intake.strays.update(await self._source.acknowledge(outcomes, self._errands.take_untold()))

    def _recover_from(self, setback: Setback, flight: Flight) -> None:
        """Raises Setback where only a fresh start will do."""
        if setback.must_reload and all(channel.standing.state == State.HELD for channel in flight.channels):
            return  # Those wait their turn.
        is_disputed = flight.lead.standing.strikes > MAX_CATALOG_SETBACKS and self._tables.found_no_change
        if setback.cause == Cause.CATALOG and not setback.must_reload and is_disputed:
            raise Setback(Cause.CATALOG, "its connections disagree about the tables, and are opened again")
        self._look_again(setback, flight.batch)

    def _look_again(self, setback: Setback, batch: Batch) -> None:
        if setback.cause == Cause.RESTARTED:
            raise setback
        if setback.must_reload:
            self._tables.forget(batch.destinations)
        elif setback.cause == Cause.CATALOG:
            self._tables.suspect({**batch.destinations, **batch.bystanders})


def _with_recalled_results(flight: Flight, outcome: Outcome) -> Outcome:
    """Results from before a crash go with the first acknowledgement that could pass their writes."""
    results = list(outcome.results)
    for stream in (each for each in flight.by_stream if each.name in outcome.batch.by_stream):
        results += stream.results
        stream.results = []
    return replace(outcome, results=results)
