"""A lane's workers: tasks with a connection each, which take a job and hand back its outcome."""

import logging
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup

from pgsluice_coordinator.leader.commit_order import Turn
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_writer.batch import Outcome
from pgsluice_writer.commit.attempt import commit_batch
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.transaction import Job
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

RECONNECT_SECONDS = 0.5
ROLLBACK_SECONDS = 2.0


@dataclass(eq=False)
class Task:
    flight: Flight
    job: Job
    turn: Turn
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """Cancelled when its connection has gone silent."""
    session: Session | None = None


@dataclass(eq=False)
class _Worker:
    session: Session | None = None
    task: Task | None = None
    retiring: bool = False
    nudge: anyio.Event = field(default_factory=anyio.Event)


class Pool:
    def __init__(
        self,
        options: dict[str, Any],
        tasks: TaskGroup,
        finished: Callable[[Task, Outcome | Setback], None],
        changed: Callable[[], None],
    ) -> None:
        self._options, self._tasks, self._finished, self._changed = options, tasks, finished, changed
        self._workers: list[_Worker] = []
        """Oldest first."""
        self.refusal: Setback | None = None
        """Why a worker last failed to connect, until the service has taken note."""

    @property
    def connected(self) -> int:
        return sum(worker.session is not None for worker in self._workers)

    @property
    def idle(self) -> int:
        return len(self._idle())

    def resize(self, size: int) -> None:
        """Those with no connection go first, and then the newest, once their batch has ended."""
        self._workers += (fresh := [_Worker() for _ in range(size - len(self._workers))])
        for worker in fresh:
            self._tasks.start_soon(self._work, worker)
        for rank, worker in enumerate(sorted(self._workers, key=lambda each: each.session is None)):
            worker.retiring = rank >= size
            if worker.retiring:
                worker.nudge.set()

    def give(self, task: Task) -> None:
        worker = self._idle()[0]
        worker.task = task
        worker.nudge.set()

    def _idle(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.session and not worker.task and not worker.retiring]

    async def _work(self, worker: _Worker) -> None:
        try:
            while worker.task or not worker.retiring:
                if worker.task:
                    await self._run(worker, worker.task)
                elif worker.session is None:
                    await self._connect(worker)
                else:
                    await self._rest(worker, math.inf)
        finally:
            self._workers.remove(worker)
            self._changed()
            if worker.session:
                await worker.session.close()

    async def _rest(self, worker: _Worker, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await worker.nudge.wait()
        worker.nudge = anyio.Event()

    async def _connect(self, worker: _Worker) -> None:
        try:
            worker.session = await Session.open(self._options)
        except Setback as setback:
            self.refusal = setback
        self._changed()
        if worker.session is None:
            await self._rest(worker, RECONNECT_SECONDS)

    async def _run(self, worker: _Worker, task: Task) -> None:
        result: Outcome | Setback = Setback(Cause.CONNECTION, "the connection went silent")
        with task.scope:
            result = await self._attempt(worker, task)
        if isinstance(result, Setback) and worker.session:
            await _recover(worker.session, result)
            if not worker.session.usable:
                await worker.session.close()
                worker.session = None
        worker.task = None
        self._finished(task, result)
        task.turn.end(isinstance(result, Outcome))

    async def _attempt(self, worker: _Worker, task: Task) -> Outcome | Setback:
        try:
            if worker.session is None or not worker.session.usable:  # A proxy may have closed it while idle.
                if worker.session:
                    await worker.session.close()
                worker.session = await Session.open(self._options)
            task.session = worker.session
            return await commit_batch(worker.session, task.job, task.turn)
        except Setback as setback:
            return setback.with_traceback(None)
        except Exception as error:
            # Its message is left out, since it may quote a value.
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("a batch raised %s, which is a bug in pgsluice:\n%s", type(error).__name__, where)
            return Setback(Cause.HELD, f"a bug in pgsluice ({type(error).__name__}): see the service's log")


async def _recover(session: Session, setback: Setback) -> None:
    # Another connection may reach the new primary, or pick up a changed default.
    if setback.cause in (Cause.CONNECTION, Cause.READ_ONLY):
        return await session.close()
    with anyio.move_on_after(ROLLBACK_SECONDS):
        try:
            await session.rollback()
        except Setback:
            await session.close()
    return None
