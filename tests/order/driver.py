"""Runs the product's real ordering code against the model.

These are real: `Intake` and `Tables`; `Scheduler`, with its cuts and flights; `Turn`; `Errands`; and
`commit_batch`, with its plans, its supplied ids and times, its runner for writes in order, `commit_each` and
`Transactions`. The rest is replaced:

    the leader's loop and its workers    Service
    the queue's Source                   source.py
    the catalog's queries                catalog.py
    the connection, and all SQL          session.py
    anyio's events, and the clocks       tasks.Event, Service.now and Database.clock
"""

import math
from contextlib import ExitStack, nullcontext
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import anyio

from order import session
from order.catalog import Catalog
from order.source import Source
from order.tasks import Event, Pause, Task, run_alone
from pgsluice.wire.names import Name
from pgsluice_coordinator.aside import stored
from pgsluice_coordinator.leader import errands, intake, tables
from pgsluice_coordinator.leader.commit_order import turn_for
from pgsluice_coordinator.leader.loop import RECHECK_SECONDS
from pgsluice_coordinator.report import Observer
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_coordinator.schedule.sizing import TARGET_SECONDS, Costs, Size
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer.batch import Outcome
from pgsluice_writer.commit import attempt, execute, in_order, together, transaction, turn
from pgsluice_writer.errors import Cause, Setback


class Service:
    """A context manager, because the replacements are patched into the product's modules."""

    def __init__(self, database, queue, batch_rows, workers, read_messages):
        self.database, self.queue = database, queue
        self.now = self._rechecked_at = 0.0
        self.batches = {}
        """The Task of each flight. The oldest comes first."""
        self.setbacks = []
        """The cause of each setback so far."""
        self.catalog_is_slow = False
        """While this is set, no lookup finishes."""
        self._catalog, self._workers = Catalog(database), workers
        costs = Costs()
        costs.size = lambda work, width, guess: Size(batch_rows, "time", TARGET_SECONDS / batch_rows)
        costs.learn = lambda *measurements: None
        self._scheduler, self._source = Scheduler(costs), Source(database, queue, read_messages)
        self.aside = self._scheduler.backlog.aside
        self._turns, self._intake = {}, intake.Intake(self._scheduler, self._source)
        self.errand_tasks = []
        shared = SimpleNamespace(tags=map(str, count()), at_work={}, observer=Observer(), stopping=False)
        shared.settings = Settings()
        pools = [SimpleNamespace(idle=1, cannot_connect=None, resize=_nothing, give=self._give) for _ in range(2)]
        self._errands = errands.Errands(shared, self._scheduler.backlog, pools, _nothing)
        self._own_connection = SimpleNamespace(
            installation=SimpleNamespace(name="pgsluice"), run=lambda query: query(None)
        )
        self._tables = tables.Tables(self._scheduler)
        self._needed = set()
        self.pause([])

    def __enter__(self):
        database_clock = SimpleNamespace(monotonic=lambda: self.database.clock / 1e6)
        self._patches = ExitStack()
        for module, replacements in {
            anyio: {"Event": Event, "sleep": self._sleep, "move_on_after": _never_cancelled},
            intake: {"time": SimpleNamespace(monotonic=lambda: self.now)},
            tables: {"load_destinations": self._catalog.load_destinations, "find_changed": self._catalog.find_changed},
            turn: {"time": database_clock},
            errands: {"time": SimpleNamespace(monotonic=lambda: self.now)},
            stored: {"numbers": self._numbers_aside, "numbered": self._numbered_aside},
            in_order: {"time": database_clock, "MIN_TOGETHER": 2},  # Or no stretch here would be long enough.
            transaction: {"time": database_clock, "Binder": session.Binder, "Describer": session.Describer},
            execute: {"unnest_command": lambda *round: None, "report_bug": _raise},
            together: {"report_bug": _raise},
        }.items():
            self._patches.enter_context(patch.multiple(module, **replacements))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def pause(self, names):
        """Pause these tables, and resume all others."""
        bounds = {lane: Bounds(count, count) for lane, count in self._workers.items()}
        self._scheduler.settings = Settings(**bounds, wait_for_partial_batches=False, paused=tuple(names))
        self._tables.reconsider()

    def forget(self, table):
        self._tables.forget([Name(None, table)])

    def lead(self, seconds):
        """Let time pass, and take one turn of the leader's loop. Each new batch runs up to its first round trip."""
        scheduler = self._scheduler
        self.now += seconds
        for flight in [flight for flight, batch in self.batches.items() if batch.is_done]:
            self._settle(flight, self.batches.pop(flight).result)
        for outcome in self._errands.settle(0.0):
            self._look_again(outcome)
        if self.now - self._rechecked_at >= RECHECK_SECONDS:
            self._rechecked_at = self.now
            scheduler.tidy(self.now)
        run_alone(self._intake.survey())
        self._describe_channels()
        filling = run_alone(self._intake.read(self._needed))
        if self._intake.has_replayed or self._errands.is_unsure:
            self._intake.has_replayed = False
            run_alone(self._errands.reload(None, self._source))
        self._describe_channels()
        self._errands.dispatch(scheduler.flights, self.now)
        free = {lane: scheduler.scale(lane, self.now).workers - len(scheduler.flying(lane)) for lane in self._workers}
        dispatch = scheduler.dispatch(free, filling, self.now)
        self._needed = dispatch.needed
        for flight in dispatch.flights:
            own = self._turns[flight] = turn_for(flight, self._turns, self.aside)
            self.batches[flight] = Task(self._work(flight.batch, own, own.end))
            self.batches[flight].step()

    def set_back(self, batch):
        """Make a batch fail where it stands, through no fault of its writes."""
        batch.step(Setback(Cause.CONFLICT, "a serialization failure"))

    def time_out(self, batch):
        batch.step(Setback(Cause.LOCKED, "waiting for a lock"))

    def _describe_channels(self):
        self._tables.describe()
        while not self.catalog_is_slow and (lookup := self._tables.next_lookup()):
            run_alone(lookup.run(self._own_connection, _nothing))
            self._tables.learn(lookup)
            self._tables.describe()

    def _give(self, job):
        self.errand_tasks = [*(each for each in self.errand_tasks if not each.is_done), Task(self._work(*job))]
        self.errand_tasks[-1].step()

    async def _numbers_aside(self, database):
        return set(self.database.aside)

    async def _numbered_aside(self, database, wanted):
        return [write for number, write in self.database.aside.items() if number in wanted]

    async def _work(self, batch, turn, on_finished):
        connection = session.Session(self.database, self.queue, self._catalog)
        try:
            result = await attempt.commit_batch(connection, batch, session.Ledger(), turn)
            assert connection.is_idle or result.setback
            await connection.rollback()
        except Setback as setback:
            await connection.rollback()
            result = Outcome.given_back(batch, setback)
        on_finished(result)
        return result

    def _settle(self, flight, result):
        del self._turns[flight]
        self._scheduler.settle(flight, result, self.now)
        if result.setback and not result.batch.parts:
            self.setbacks.append(str(result.setback.cause))
        self._look_again(result)
        for part in result.batch.parts:
            if part.stop == part.message.rows:
                self.queue.acknowledge(part.message.position)

    def _look_again(self, outcome):
        if outcome.setback and outcome.setback.cause == Cause.CATALOG:
            self._tables.suspect({**outcome.batch.destinations, **outcome.batch.bystanders})

    async def _sleep(self, seconds):
        await Pause()
        self.database.clock += math.ceil(seconds * 1e6)


def _never_cancelled(seconds):
    return nullcontext(SimpleNamespace(cancelled_caught=False))


def _nothing(*_):
    pass


def _raise(where, error):
    raise error
