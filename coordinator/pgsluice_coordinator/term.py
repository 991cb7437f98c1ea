"""The leader's loop, from a clean start until any trouble with the queue or its own connection.

Recovery is start-up: state is never repaired, only dropped and read again. Workers hand back outcomes,
and only this loop changes what the coordinator knows.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup
from psycopg import AsyncConnection

from pgsluice.names import Lane
from pgsluice_coordinator.core.flight import Flight
from pgsluice_coordinator.core.scheduler import LANES, Dispatch, Scheduler
from pgsluice_coordinator.core.sizing import Costs
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.intake import Intake
from pgsluice_coordinator.pool import Pool, Task
from pgsluice_coordinator.queues import Settled, Source
from pgsluice_coordinator.report import BatchReport, LaneReport, Observer, Report, channel_reports
from pgsluice_coordinator.settings import Settings
from pgsluice_coordinator.turns import Turn
from pgsluice_writer.batch import Outcome
from pgsluice_writer.faults import Cause, Setback
from pgsluice_writer.transaction import Job

log = logging.getLogger("pgsluice")

# Under steady load each write rings the bell, and a survey for each would take a whole core.
SURVEY_SECONDS = 0.003
TICK_SECONDS = 0.5
# Held streams are looked at again this often, since an operator may have emptied them.
RECHECK_SECONDS = 2.0
# One turn's own queries. Beyond this the connection is taken for dead. The first may count a huge queue.
TURN_SECONDS, FIRST_TURN_SECONDS = 15.0, 300.0
# A locked table must not pin workers. A call that is restarted loses more, so it waits longer.
LOCK_SECONDS, CALL_LOCK_SECONDS = 1.0, 30.0
# Many times what a batch should take: its table has become far slower than it was.
PATIENCE_SECONDS = 5.0
LATENCY_SAMPLES = 32


@dataclass
class Shared:
    """What outlives a term."""

    installation: Installation
    observer: Observer
    tag_prefix: str
    numbers: Iterator[int]
    costs: Costs = field(default_factory=Costs)
    settings: tuple[int, Settings] = (0, Settings())
    stopping: bool = False
    tasks: dict[int, Task] = field(default_factory=dict)
    """The batches in flight, by number."""


class Term:
    def __init__(
        self, shared: Shared, source: Source, database: AsyncConnection[Any], group: TaskGroup
    ) -> None:
        self._shared, self._source, self._observer = shared, source, shared.observer
        self._scheduler = Scheduler(shared.costs, shared.numbers)
        self._intake = Intake(self._scheduler, source, database, shared.installation.name)
        self._pools = {
            lane: Pool(shared.installation.options, group, self._on_finished, self.wake) for lane in LANES
        }
        self._sizes = dict.fromkeys(LANES, 0)
        self.tasks = shared.tasks
        self.batches_committed = 0
        self._finished: list[tuple[Task, Outcome | Setback]] = []
        self._woken, self._surveyed = anyio.Event(), anyio.Event()
        self._news, self._dispatch = True, Dispatch()
        self._version, self._version_in_force, self._rechecked_at = -1, 0, time.monotonic()
        self._trouble: str | None = None

    def wake(self) -> None:
        self._woken.set()

    async def run(self, until_empty: bool) -> None:
        """Returns when told to stop, or with `until_empty`, when no more can be done."""
        seconds = FIRST_TURN_SECONDS
        while True:
            self._woken = anyio.Event()
            with anyio.move_on_after(seconds) as scope:
                wake_at = await self._turn()
            if scope.cancelled_caught:
                raise Setback(Cause.CONNECTION, "the database or the queue stopped answering")
            if self._shared.stopping and not self.tasks:
                return
            if until_empty and not self.tasks and (self.is_drained or self.only_held):
                await self._survey()  # For what has arrived since the last.
                if self.is_drained or self.only_held:
                    return
                continue
            seconds = TURN_SECONDS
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
        latest = self._intake.latest
        return bool(
            latest and not latest.more and not self._scheduler.backlog.streams and not self._intake.strays
        )

    @property
    def only_held(self) -> bool:
        """Nothing that is queued can move until an operator acts."""
        channels, latest = self._scheduler.backlog.channels.values(), self._intake.latest
        if self.tasks or not channels or not latest or latest.more or self._intake.to_ask_about:
            return False
        return all(
            channel.reach and (channel.needs_operator or channel.pace.waits_for) for channel in channels
        ) and any(channel.needs_operator for channel in channels)

    def report(self) -> Report:
        scheduler, latest = self._scheduler, self._intake.latest
        lanes = {
            lane: LaneReport(
                workers=self._pools[lane].connected,
                wanted=scheduler.scalers[lane].decision.workers,
                busy=sum(flight.lane == lane for flight in scheduler.flights.values()),
                demand=scheduler.demand[lane],
                reason=scheduler.scalers[lane].decision.reason,
            )
            for lane in LANES
        }
        channels = channel_reports(scheduler, self._intake.queue_now)
        losses = latest.losses if latest else 0
        return Report(True, self._trouble, self._version_in_force, self.only_held, losses, lanes, channels)

    async def _turn(self) -> float:
        """Returns when the next turn is due, unless something happens sooner."""
        intake = self._intake
        await self._settle()
        if self._shared.stopping:
            return math.inf
        await self._follow_settings()
        self._recheck_held()
        wanted = self._news or intake.latest is None or intake.latest.more
        if intake.to_ask_about or (wanted and time.monotonic() >= intake.surveyed_at + SURVEY_SECONDS):
            await self._survey()
        await intake.look_up_tables()
        filling = await intake.read(self._dispatch.needed)
        now = time.monotonic()
        self._resize(now)
        self._dispatch = self._scheduler.dispatch(
            {lane: self._pools[lane].idle for lane in LANES}, filling, now
        )
        for flight in self._dispatch.flights:
            self._start(flight)
        if not any(
            channel.paused for flight in self._scheduler.flights.values() for channel in flight.channels
        ):
            self._version_in_force = self._version
        if filling or self._dispatch.needed or self._dispatch.flights or intake.to_ask_about:
            return now
        more = self._news or (intake.latest is not None and intake.latest.more)
        return min(self._dispatch.wake_at, intake.surveyed_at + SURVEY_SECONDS if more else math.inf)

    async def _survey(self) -> None:
        self._news = False
        await self._intake.survey()
        self._surveyed.set()

    async def _follow_settings(self) -> None:
        version, settings = self._shared.settings
        if version != self._version:
            await self._source.set_limit(settings.queue_bytes)
            self._version, self._scheduler.settings = version, settings
            self._intake.reconsider()

    def _recheck_held(self) -> None:
        if (now := time.monotonic()) - self._rechecked_at >= RECHECK_SECONDS:
            self._rechecked_at = now
            self._scheduler.forget_resting(now)
            for stream in self._scheduler.backlog.streams.values():
                if not stream.flying and (stream.channel.paused or (stream.obstacle and not stream.window)):
                    stream.stale = True

    def _resize(self, now: float) -> None:
        for lane, other in (LANES, LANES[::-1]):
            pool = self._pools[lane]
            if refusal := pool.refusal:
                pool.refusal = None
                self._note_refusal(lane, other, refusal, now)
            elif pool.connected and self._pools[other].connected:
                self._trouble = None
            workers, reason = self._scheduler.scale(lane, now)
            if workers != self._sizes[lane]:
                log.info("%s lane: %d to %d workers: %s", lane, self._sizes[lane], workers, reason)
                self._observer.resize(lane, workers, reason)
                self._sizes[lane] = workers
            pool.resize(workers)

    def _note_refusal(self, lane: Lane, other: Lane, refusal: Setback, now: float) -> None:
        connected, scalers = self._pools[lane].connected, self._scheduler.scalers
        self._observer.retry(refusal.cause)
        if refusal.cause == Cause.NO_CONNECTIONS:
            scalers[lane].refused(connected, now)
            if not connected:
                scalers[other].refused(self._pools[other].connected - 1, now)
        if not connected and self._trouble != refusal.reason:
            self._trouble = refusal.reason
            log.warning("%s lane: no worker can connect: %s", lane, refusal.reason)

    def _start(self, flight: Flight) -> None:
        shared, batch = self._shared, flight.batch
        names = () if flight.is_call else {name for channel in flight.channels for name in channel.name.names}
        divisible = len(batch.parts) > 1 or (flight.rows > 1 and not batch.parts[0].entry.whole)
        job = Job(
            batch.parts,
            {name: self._intake.tables[name] for name in names},
            shared.installation.ledger,
            f"{shared.tag_prefix}{flight.number}",
            CALL_LOCK_SECONDS if flight.is_call else LOCK_SECONDS,
            PATIENCE_SECONDS + 20 * shared.costs.fixed_seconds(batch.lead.work) if divisible else None,
        )
        after, beside = (
            [self.tasks[other.number].turn for other in others] for others in (flight.after, flight.beside)
        )
        self.tasks[flight.number] = task = Task(flight, job, Turn(after, beside))
        self._pools[flight.lane].give(task)

    def _on_finished(self, task: Task, result: Outcome | Setback) -> None:
        self._finished.append((task, result))
        self.wake()

    async def _settle(self) -> None:
        finished, self._finished = self._finished, []
        settled, now = [], time.monotonic()
        for task, result in finished:
            flight = task.flight
            del self.tasks[flight.number]
            if isinstance(result, Setback):
                self._note_setback(task, result)
            else:
                self._note_commit(task, result, now)
                settled.append(
                    Settled({s.name: parts for s, parts in flight.batch.by_stream.items()}, result.verdicts)
                )
                for stream in flight.batch.by_stream:
                    settled[-1].verdicts, stream.verdicts = settled[-1].verdicts + stream.verdicts, []
            self._scheduler.settle(flight, result, now)
        if settled:
            self.batches_committed += len(settled)
            self._intake.strays.update(await self._source.acknowledge(settled))

    def _note_setback(self, task: Task, setback: Setback) -> None:
        lead = task.flight.batch.lead
        self._observer.retry(setback.cause)
        if setback.cause in (Cause.CATALOG, Cause.HELD):
            self._intake.forget_tables(None if setback.cause == Cause.CATALOG else task.job.tables)
        if setback.cause != Cause.PREDECESSOR and setback.reason != getattr(
            lead.pace.setback, "reason", None
        ):
            level = {Cause.HELD: logging.ERROR, Cause.CATALOG: logging.INFO}.get(
                setback.cause, logging.WARNING
            )
            log.log(level, "%r waits, and will be tried again: %s", lead.name.destination, setback.reason)

    def _note_commit(self, task: Task, outcome: Outcome, now: float) -> None:
        flight, parts, queue_now = task.flight, task.job.parts, self._intake.queue_now
        destination, failed = flight.batch.lead.name.destination, outcome.failed.total()
        exists = all(table.exists for table in task.job.tables.values()) and not (flight.is_call and failed)
        latencies = [
            max(0.0, queue_now - p.entry.accepted_at) for p in parts[:: len(parts) // LATENCY_SAMPLES + 1]
        ]
        seconds, limit = now - flight.started, flight.batch.limit
        self._observer.batch(
            BatchReport(
                flight.lane,
                destination,
                exists,
                flight.rows,
                flight.trigger,
                limit,
                seconds,
                latencies,
                outcome,
            )
        )
        log.debug(
            "%r: %d rows in %.3f s (%s; limited by %s)",
            destination,
            flight.rows,
            seconds,
            flight.trigger,
            limit,
        )
        if failed:
            causes = ", ".join(sorted(outcome.failed))
            log.warning(
                "%r: %d writes failed (SQLSTATE %s): see `pgsluice failed list`", destination, failed, causes
            )
