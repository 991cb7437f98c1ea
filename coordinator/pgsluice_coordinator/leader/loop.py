"""The leader's loop, from a clean start until any trouble with the queue or its own connection.

Recovery is start-up: state is never repaired, only dropped and read again. Workers hand back outcomes,
and only this loop changes what the coordinator knows.
"""

import heapq
import math
import time
from operator import attrgetter

import anyio
from anyio.abc import TaskGroup

from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader import jobs
from pgsluice_coordinator.leader.intake import Intake
from pgsluice_coordinator.leader.lanes import Lanes
from pgsluice_coordinator.leader.workers import Pool, Task
from pgsluice_coordinator.losses import MAX_DESTINATIONS, Backlog
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.report import Report, channel_reports
from pgsluice_coordinator.schedule.scheduler import LANES, Dispatch, Scheduler
from pgsluice_coordinator.shared import Shared
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause, Setback

# Under steady load there is always news, and a survey for each write would take a whole core.
SURVEY_SECONDS = 0.003
TICK_SECONDS = 0.5
# Held streams are looked at again this often, since an operator may have emptied them.
RECHECK_SECONDS = 2.0


class Term:
    def __init__(self, shared: Shared, source: Source, database: Database, group: TaskGroup) -> None:
        self._shared, self._source, self._incarnation = shared, source, database.connection.incarnation
        self._scheduler = Scheduler(shared.costs, shared.numbers)
        self._intake = Intake(self._scheduler, source, database)
        pools = {lane: Pool(shared.installation.options, group, self._on_finished, self.wake) for lane in LANES}
        self._lanes = Lanes(self._scheduler, pools, shared.observer)
        self._finished: list[tuple[Task, Outcome | Setback]] = []
        self._woken, self._surveyed = anyio.Event(), anyio.Event()
        self._news, self._dispatch = True, Dispatch()
        self._version, self._version_in_force, self._rechecked_at = -1, 0, time.monotonic()
        self._noted_at, self._servers_seen = time.monotonic(), len(shared.leadership.incarnations)
        self.batches_committed = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self, until_empty: bool) -> None:
        """Returns when told to stop, or with `until_empty`, when no more can be done."""
        try:
            await self._keep_stepping(until_empty)
        finally:
            self._note_backlog()  # If the queue has just lost writes, these are the ones that we know of.
        await self._source.store_high_water()

    async def _keep_stepping(self, until_empty: bool) -> None:
        while True:
            self._woken = anyio.Event()
            wake_at = await self._step()
            if until_empty and (self.is_drained or self._only_held):
                await self._survey()  # For what has arrived since the last.
                if self.is_drained or self._only_held:
                    return
                continue
            if self._shared.stopping and not self._shared.tasks:
                return
            with anyio.move_on_after(min(max(0.0, wake_at - time.monotonic()), TICK_SECONDS)):
                await self._woken.wait()

    async def listen(self) -> None:
        while True:
            await self._surveyed.wait()
            await self._source.wait_for_news()
            self._news, self._surveyed = True, anyio.Event()
            self.wake()

    @property
    def is_drained(self) -> bool:
        return self._intake.is_complete and not self._scheduler.backlog.streams

    def report(self) -> Report:
        return Report(
            leader=True,
            trouble=self._lanes.trouble,
            settings_version=self._version_in_force,
            only_held=self._only_held,
            lanes={lane: self._lanes.report(lane) for lane in LANES},
            channels=channel_reports(self._scheduler, self._intake.queue_now),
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
            return math.inf
        await self._follow_settings()
        self._recheck_held()
        if intake.to_ask_about or time.monotonic() >= self._survey_due:
            await self._survey()
        if time.monotonic() - self._noted_at >= TICK_SECONDS:
            await self._store_high_water()
        await intake.look_up_tables()
        filling = await intake.read(self._dispatch.needed)
        now = time.monotonic()
        self._lanes.resize(now)
        self._dispatch = scheduler.dispatch(self._lanes.idle, filling, now)
        for flight in self._dispatch.flights:
            self._shared.tasks[flight.number] = task = jobs.task_for(
                flight, intake.tables, self._shared, self._incarnation
            )
            self._lanes.pools[flight.lane].give(task)
        if not any(channel.paused for flight in scheduler.flights.values() for channel in flight.channels):
            self._version_in_force = self._version
        if filling or self._dispatch.needed or self._dispatch.flights or intake.to_ask_about:
            return now
        return min(self._dispatch.wake_at, self._survey_due)

    @property
    def _survey_due(self) -> float:
        intake = self._intake
        return intake.surveyed_at + SURVEY_SECONDS if self._news or (intake.latest and intake.latest.more) else math.inf

    async def _survey(self) -> None:
        self._news = False
        await self._intake.survey()
        self._surveyed.set()

    async def _follow_settings(self) -> None:
        version, settings = self._shared.settings_version, self._shared.settings
        if version != self._version:
            await self._source.set_limit(settings.queue_bytes)
            self._version, self._scheduler.settings = version, settings
            self._intake.reconsider()

    def _check_server(self) -> None:
        """An idle leader would not notice by itself that the database has been replaced."""
        seen_since = self._shared.leadership.incarnations[self._servers_seen :]
        if seen_since and seen_since[-1] != self._incarnation:
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")

    async def _store_high_water(self) -> None:
        self._noted_at = time.monotonic()
        self._note_backlog()
        await self._source.store_high_water()

    def _note_backlog(self) -> None:
        backlog: Backlog = {}
        for channel in heapq.nlargest(MAX_DESTINATIONS, self._scheduler.backlog.channels.values(), attrgetter("depth")):
            backlog[channel.name.destination] = (backlog.get(channel.name.destination) or 0) + channel.depth
        self._shared.leadership.high_water.backlog = backlog

    def _recheck_held(self) -> None:
        if (now := time.monotonic()) - self._rechecked_at >= RECHECK_SECONDS:
            self._rechecked_at = now
            self._scheduler.tidy(now)

    def _on_finished(self, task: Task, result: Outcome | Setback) -> None:
        self._finished.append((task, result))
        self.wake()

    async def _settle(self) -> None:
        finished, self._finished = self._finished, []
        settled, now = [], time.monotonic()
        for task, result in finished:
            del self._shared.tasks[task.flight.number]
            if isinstance(result, Outcome):
                jobs.tell_commit(task, result, self._shared, now, self._intake.queue_now)
                settled.append(jobs.settled(task, result))
            else:
                jobs.tell_setback(task.flight, result, self._shared)
                if result.cause in (Cause.CATALOG, Cause.HELD):
                    self._intake.forget_tables(None if result.cause == Cause.CATALOG else task.job.tables)
            self._scheduler.settle(task.flight, result, now)
            if isinstance(result, Setback) and result.cause == Cause.RESTARTED:
                raise result
            if (
                isinstance(result, Setback)
                and result.cause == Cause.CATALOG
                and task.flight.batch.lead.pace.strikes > 3
            ):
                # Connections opened at different times can have different search paths.
                raise Setback(Cause.CATALOG, "its connections disagree about the tables, and are opened again")
        if settled:
            self.batches_committed += len(settled)
            self._intake.strays.update(await self._source.acknowledge(settled))
