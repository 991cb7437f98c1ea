"""Workers: tasks with a connection each, which take a batch and hand back its outcome."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from pgsluice_coordinator.installation import Installation
from pgsluice_writer.api.committing import Session, Turn, commit_batch, report_bug
from pgsluice_writer.batch import Batch, Outcome
from pgsluice_writer.errors import Cause, Failed, Setback

RECONNECT_SECONDS = 0.5
ROLLBACK_SECONDS = 2.0


class Job(NamedTuple):
    batch: Batch
    turn: Turn
    on_finished: Callable[[Outcome], None]


@dataclass(eq=False)
class Worker:
    session: Session | None = None
    work: Job | None = None
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """The watchdog cancels this when the connection has gone silent in mid-batch."""
    retiring: bool = False
    nudge: anyio.Event = field(default_factory=anyio.Event)


class Pool:
    def __init__(
        self,
        installation: Installation,
        incarnation: str,
        tasks: TaskGroup,
        changed: Callable[[], None],
    ) -> None:
        self._options, self._ledger = installation.options, installation.ledger(incarnation)
        self._tasks, self._changed = tasks, changed
        self._workers: list[Worker] = []
        """The oldest comes first."""
        self.cannot_connect: Setback | None = None
        """Why a worker last failed to connect, until the leader has taken note."""

    @property
    def connected(self) -> int:
        return sum(worker.session is not None for worker in self._workers)

    @property
    def idle(self) -> int:
        return len(self._idle())

    def resize(self, size: int) -> None:
        """Workers with no connection go first, and then the newest, each once its batch has ended."""
        self._workers += (fresh := [Worker() for _ in range(size - len(self._workers))])
        for worker in fresh:
            self._tasks.start_soon(self._work, worker)
        for rank, worker in enumerate(sorted(self._workers, key=lambda each: each.session is None)):
            worker.retiring = rank >= size
            if worker.retiring:
                worker.nudge.set()

    def give(self, job: Job) -> Worker:
        worker = self._idle()[0]
        worker.work, worker.scope = job, anyio.CancelScope()
        worker.nudge.set()
        return worker

    def _idle(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.session and not worker.work and not worker.retiring]

    async def _work(self, worker: Worker) -> None:
        try:
            while worker.work or not worker.retiring:
                if worker.work:
                    await self._run(worker, worker.work)
                elif worker.session is None:
                    await self._connect(worker)
                else:
                    await self._idle_for(worker, math.inf)
        finally:
            self._workers.remove(worker)
            self._changed()
            if worker.session:
                await worker.session.close()

    async def _idle_for(self, worker: Worker, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await worker.nudge.wait()
        worker.nudge = anyio.Event()

    async def _connect(self, worker: Worker) -> None:
        try:
            worker.session = await Session.open(self._options)
        except Setback as setback:
            self.cannot_connect = setback
        self._changed()
        if worker.session is None:
            await self._idle_for(worker, RECONNECT_SECONDS)

    async def _run(self, worker: Worker, job: Job) -> None:
        outcome = Outcome.given_back(job.batch, Setback(Cause.CONNECTION, "the connection went silent"))
        with worker.scope:
            outcome = await self._attempt(worker, job)
        if outcome.setback and worker.session:
            await _recover(worker.session, outcome.setback)
            if not worker.session.usable:
                await worker.session.close()
                worker.session = None
        worker.work = None
        job.on_finished(outcome)

    async def _attempt(self, worker: Worker, job: Job) -> Outcome:
        try:
            if worker.session is None or not worker.session.usable:  # A proxy may have closed it while idle.
                if worker.session:
                    await worker.session.close()
                worker.session = await Session.open(self._options)
            worker.session.blocked_by, worker.session.cancel_after_lock_seconds = "", None
            return await commit_batch(worker.session, job.batch, self._ledger, job.turn)
        except Setback as setback:
            return Outcome.given_back(job.batch, setback)
        except Exception as error:
            report_bug("a batch", error)
            reason = f"a bug in pgsluice ({type(error).__name__}): see the service's log"
            return Outcome.given_back(job.batch, Setback(Cause.HELD, reason))


async def _recover(session: Session, setback: Setback) -> None:
    # Another connection may reach the new primary, or pick up a changed default.
    if setback.cause in (Cause.CONNECTION, Cause.READ_ONLY):
        await session.close()
        return
    with anyio.move_on_after(ROLLBACK_SECONDS):
        try:
            await session.rollback()
        except (Setback, Failed):
            await session.close()
