"""Runs the product's real ordering code against the model. No other module here imports the product.

These are real: `describe`, which makes the tables; `Intake`; `Scheduler`, with its cuts and flights; `task_for`;
`Turn`; and `commit_batch`, with its plans, its isolation of failures and its calls. The rest is replaced:

    the leader's loop and its workers    Service
    the queue's Source                   _Source
    the catalog's queries                _Catalog
    Transactions and Session             _Transactions
    anyio's events, and the clock        tasks.Event, and Service.now
"""

from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import anyio
import msgspec
from pgsluice_writer.catalog.routines import Routine

from order import schema
from order.database import Violation
from order.tasks import Event, Pause, Task, run_alone
from order.writes import Write
from pgsluice.wire.message import VERSION, Body, Run, Shape, join_rows
from pgsluice.wire.names import Name, channel_of
from pgsluice.wire.values import encode_row
from pgsluice_coordinator.leader import intake, jobs
from pgsluice_coordinator.queues import Survey
from pgsluice_coordinator.schedule.backlog import Chunk, StreamState
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_coordinator.schedule.sizing import Costs, Size
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer import oids
from pgsluice_writer.batch import Entry, Outcome
from pgsluice_writer.catalog.describe import Index, Relation, Trigger, describe
from pgsluice_writer.catalog.graph import Edges, ForeignKey, Graph
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.commit import attempt, calls, isolate
from pgsluice_writer.commit.transaction import RELEASE, SAVE, UNDO
from pgsluice_writer.errors import Cause, Fault, Refused, Setback

_OIDS = {table: oid for oid, table in enumerate(schema.COLUMNS, 1)}
_MESSAGE_BYTES = 100


class Service:
    """A context manager, because the replacements are patched into the product's modules."""

    def __init__(self, database, queue, batch_rows, workers, read_messages):
        self.database, self.queue = database, queue
        self.now = 0.0
        self.batches = {}
        """The Task of each batch in flight, by the batch's number. The oldest comes first."""
        self.setbacks = []
        """The cause of each setback so far."""
        self.marks, self.keys = defaultdict(int), set()
        """These two are the ledger, which commits with the rows."""
        self.catalog = _Catalog(database)
        self._workers = workers
        costs = Costs()
        costs.size = lambda work, width: Size(batch_rows, "time")
        self._scheduler = Scheduler(costs)
        self._intake = intake.Intake(self._scheduler, _Source(self, read_messages), None, "pgsluice")
        self._shared = SimpleNamespace(installation=SimpleNamespace(ledger=None), tag_prefix="", costs=costs, tasks={})
        self._needed = set()
        self.pause([])

    def __enter__(self):
        clock = SimpleNamespace(monotonic=lambda: self.now)
        self._patches = ExitStack()
        for module, name, replacement in [
            (anyio, "Event", Event),
            (anyio, "move_on_after", lambda seconds: nullcontext(SimpleNamespace(cancelled_caught=False))),
            (jobs, "Task", lambda flight, job, turn: SimpleNamespace(flight=flight, job=job, turn=turn)),
            (intake, "time", clock),
            (isolate, "time", clock),
            (intake, "load_tables", self.catalog.load_tables),
            (intake, "are_current", self.catalog.are_current),
            (attempt, "Transactions", lambda session, job: session),
            (calls, "prepare_call", self._prepare_call),
        ]:
            self._patches.enter_context(patch.object(module, name, replacement))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def pause(self, tables):
        """Pause these tables, and resume all others."""
        bounds = {lane: Bounds(count, count) for lane, count in self._workers.items()}
        self._scheduler.settings = Settings(**bounds, wait_for_partial_batches=False, paused=tuple(tables))
        self._intake.reconsider()

    def lead(self, seconds):
        """Let time pass, and take one turn of the leader's loop. Each new batch runs up to its first round trip."""
        scheduler = self._scheduler
        self.now += seconds
        for number in [number for number, batch in self.batches.items() if batch.is_done]:
            self._settle(self._shared.tasks.pop(number), self.batches.pop(number).result)
        scheduler.tidy(self.now)
        run_alone(self._intake.survey())
        run_alone(self._intake.look_up_tables())
        filling = run_alone(self._intake.read(self._needed))
        free = {lane: scheduler.scale(lane, self.now).workers - len(scheduler.flying(lane)) for lane in self._workers}
        dispatch = scheduler.dispatch(free, filling, self.now)
        self._needed = dispatch.needed
        for flight in dispatch.flights:
            task = self._shared.tasks[flight.number] = jobs.task_for(flight, self._intake.tables, self._shared)
            self.batches[flight.number] = Task(self._work(task))
            self.batches[flight.number].step()

    def set_back(self, batch):
        """Make a batch fail where it stands, through no fault of its writes."""
        batch.step(Setback(Cause.CONFLICT, "a serialization failure"))

    def time_out(self, batch):
        batch.step(Setback(Cause.LOCKED, "waiting for a lock"))

    async def _work(self, task):
        transactions = _Transactions(self, task.job)
        try:
            result = await attempt.commit_batch(transactions, task.job, task.turn)
        except Setback as setback:
            await transactions.rollback()
            result = setback
        task.turn.end(isinstance(result, Outcome))
        return result

    def _settle(self, task, result):
        if isinstance(result, Setback):
            self.setbacks.append(str(result.cause))
            if result.cause == Cause.CATALOG:
                self._intake.forget_tables()
        else:
            for part in task.job.parts:
                if part.stop == part.entry.rows:
                    self.queue.acknowledge(part.entry.position)
        self._scheduler.settle(task.flight, result, self.now)

    async def _prepare_call(self, session, binder, entry):
        """The call's command is the write that its function makes."""
        await Pause()
        return self.queue.message_at(entry.position).writes[0], None


class _Transactions:
    """Executes one batch's steps on the model database. It pauses wherever the real one awaits the server."""

    def __init__(self, service, job):
        self.job, self.outcome = job, Outcome(work_seconds=0.001)
        self.session, self.binder = self, None
        self._service, self._open, self._savepoints = service, None, []
        self._checks_catalog_first = any(table.opaque for table in job.tables.values())

    async def begin(self, *commands):
        await Pause()
        self._open, self._savepoints = self._service.database.begin(), []
        if self._checks_catalog_first:
            await self._check_catalog()
        await self.run_own(commands)

    async def rollback(self):
        if self._open:
            self._open.close()
            self._open = None

    async def run_own(self, commands):
        for command in commands:
            if command == SAVE:
                self._savepoints.append(self._open.savepoint())
            elif command == UNDO:
                self._open.roll_back_to(self._savepoints[-1])
            elif command == RELEASE:
                self._savepoints.pop()

    async def execute(self, steps, before=(), after=(), reference_only=False):
        await self.run_own(before)
        await self._apply([_write_of(step.template.shape, row) for step in steps for row in step.rows])
        await self.run_own(after)

    async def attempt_alone(self, steps, commands=()):
        await self.begin(SAVE)
        try:
            await self.execute(steps)
            await self._apply(commands)
        except Refused as refused:
            await self.run_own([UNDO])
            return refused.fault
        return None

    async def taken_keys(self, digests):
        if digests:
            await Pause()
        return self._service.keys.intersection(digests)

    async def commit(self, parts, templates=(), digests=(), failures=()):
        await Pause()
        service = self._service
        if not self._checks_catalog_first:
            await self._check_catalog()
        if any(part.entry.first + part.start <= service.marks[_mark_of(part.entry)] for part in parts):
            raise Setback(Cause.OVERTAKEN, "its writes were already applied")
        if not service.keys.isdisjoint(digests):
            raise Setback(Cause.CONFLICT, "another batch took one of its idempotency keys")
        for part in parts:
            service.marks[_mark_of(part.entry)] = part.entry.first + part.stop - 1
        for part, fault in failures:
            service.database.failures[service.queue.message_at(part.entry.position), part.start] = fault.sqlstate
        service.keys.update(digests)
        self._open.commit()
        self._open = None

    async def _apply(self, writes):
        for count, write in enumerate(writes):
            await Pause()
            try:
                await self._open.apply(write)
            except Violation as violation:
                raise Refused(Fault(violation.sqlstate, "a constraint is violated"), count) from None

    async def _check_catalog(self):
        if not await self._service.catalog.are_current(None, None, self.job.tables.values()):
            raise Setback(Cause.CATALOG, "a table's definition changed")


class _Source:
    def __init__(self, service, read_messages):
        self._service, self._read_messages = service, read_messages

    async def survey(self, also):
        states = []
        for name, held in self._streams().items():
            rows, size = sum(len(queued.message.writes) for queued in held), len(held) * _MESSAGE_BYTES
            states.append(StreamState(name, rows, size, held[0].position, held[-1].position, 1, 0.0))
        return Survey(states, self._service.now)

    async def read(self, reads):
        streams, chunks = self._streams(), []
        for read in reads:
            unread = [queued for queued in streams[read.stream] if read.after < queued.position <= read.last]
            entries = [_entry_of(queued) for queued in unread[: self._read_messages]]
            chunks.append(Chunk(entries, entries[-1].position))
        return chunks

    async def recall(self, entries):
        for entry in entries:
            applied = self._service.marks[_mark_of(entry)] - entry.first + 1
            entry.done = min(max(applied, 0), entry.rows)
        return []

    def _streams(self):
        streams = defaultdict(list)
        for queued in self._service.queue.unfinished.values():
            owner = f"@{queued.message.producer}" if queued.has_own_stream else ""
            streams[_channel_of(queued.message) + owner].append(queued)
        return streams


class _Catalog:
    def __init__(self, database):
        self._database = database

    async def load_tables(self, connection, installation, names):
        return {name: build_table(name.name, tuple(self._database.foreign_keys)) for name in names}

    async def are_current(self, connection, installation, tables):
        return all(table.fingerprint == _fingerprint(table, self._database.foreign_keys) for table in tables)


@cache
def build_table(name, foreign_keys):
    """Describe one of the model's tables, from what the catalog's queries would say of it."""
    keys = [
        ForeignKey(_OIDS[key.child], _OIDS[key.parent], "c" if key.cascades else "a", "a", [key.column], ["id"])
        for key in foreign_keys
    ]
    triggered = [_OIDS[table] for table in schema.TRIGGERED]
    graph = Graph(Edges(inherits=[], rewrites=[], foreign_keys=keys, triggered=triggered, deferring=[]))
    routines = [Routine(1, "add_to_total", "plpgsql", schema.TRIGGER_SOURCE)] if name in schema.TRIGGERED else []
    relation = Relation(
        oid=_OIDS[name],
        schema="public",
        name=name,
        kind="r",
        schema_note=None,
        utf8=True,
        ruled=False,
        secured=False,
        foreign=False,
        deferrable=False,
        columns=[Column(column, oids.INT4) for column in schema.COLUMNS[name]],
        indexes=[
            Index(unique=True, primary=column == "id", deferrable=False, plain=True, regular=True, columns=(column,))
            for column in ("id", *schema.UNIQUE_COLUMNS.get(name, ()))
        ],
        checked=[],
        partition_columns=[],
        triggers=[Trigger(routine.oid, events=4, before_row=False, deferrable=False) for routine in routines],
        policy_relations=[],
        routines=routines,
    )
    table = describe(relation, graph, {table: [oid] for table, oid in _OIDS.items()})
    return replace(table, fingerprint=_fingerprint(table, foreign_keys))


def _fingerprint(table, foreign_keys):
    """As on a server, it changes when the table, an ancestor or a descendant becomes either end of a foreign key."""
    watched = table.reach.tables | table.reach.ancestors | table.reach.descendants
    return b"%d" % sum(_OIDS[key.child] in watched or _OIDS[key.parent] in watched for key in foreign_keys)


def _channel_of(message):
    if message.kind == "call":
        return channel_of("call", {_function_for(message.writes[0])})
    return channel_of("bulk" if message.kind == "bulk" else "row", {Name(None, table) for table in message.tables})


def _function_for(write):
    return Name(None, f"change_{write.table}")


def _mark_of(entry):
    return entry.producer, entry.channel


def _entry_of(queued):
    message = queued.message
    if message.kind == "call":
        runs = [(Shape("call", _function_for(message.writes[0])), [()])]
    elif message.kind == "transaction":
        runs = [(_shape_of(write), [_row_of(write)]) for write in message.writes]
    else:
        runs = [(_shape_of(message.writes[0]), [_row_of(write) for write in message.writes])]
    encode = msgspec.msgpack.encode
    encoded = [Run(msgspec.Raw(encode(shape)), join_rows(list(map(encode_row, rows)))) for shape, rows in runs]
    return Entry(
        producer=message.producer,
        first=queued.first,
        rows=len(message.writes),
        width=max(shape.width for shape, _ in runs),
        body=encode(Body(VERSION, "normal", message.key, message.kind == "transaction", encoded)),
        position=queued.position,
        channel=_channel_of(message),
        size=_MESSAGE_BYTES,
    )


def _shape_of(write):
    if write.operation in ("insert", "upsert"):
        return Shape(write.operation, Name(None, write.table), (*write.values, "id"))
    return Shape(write.operation, Name(None, write.table), tuple(write.values), where=("id",))


def _row_of(write):
    return (*write.values.values(), write.id)


def _write_of(shape, row):
    values = dict(zip(shape.columns + shape.where, row, strict=True))
    id = values.pop("id")
    return Write(shape.operation, shape.table.name, id, values)
