"""Drives the real scheduler on a virtual clock, against a model of a queue and a database.

This tests decisions only. Everything that touches a server is tested on real ones.
"""

import random
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from pgsluice.wire.message import Options
from pgsluice.wire.names import LANES
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_coordinator.schedule.reads import plan_reads
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_coordinator.schedule.sizing import ANY_WORK, PLAIN_WORK, Costs
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.batch import Content, Message, Outcome, Part
from pgsluice_writer.catalog.model import FunctionName, Table, keys_of
from pgsluice_writer.errors import Cause, Setback

TICK = 0.02
ROW_BYTES, WIDTH = 20, 3


@dataclass
class Database:
    row_seconds: float = 0.001
    connections: int = 1000
    """More batches than this at once share the same speed."""
    link_seconds: float = 0.0002
    noise: float = 0.1
    statement_seconds: float = 0.0
    """What a batch takes beside its rows, as when it scans a table."""
    slow_tables: dict = field(default_factory=dict)
    """The same, for batches that write these tables."""
    trouble: Callable = lambda flight, now: None
    """Gives the setback that a batch meets, if any."""


@dataclass
class Trace:
    workers: list = field(default_factory=list)
    """The row lane's, at each tick."""
    depth: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    """(destination, rows, seconds of work, limit)"""
    setbacks: list = field(default_factory=list)
    """(time, rows)"""
    waits: dict = field(default_factory=dict)
    """By channel, the longest that any write waited."""
    window_bytes: int = 0

    def sizes(self, start=0.0, stop=None):
        """The pool's successive sizes between two times."""
        span = self.workers[int(start / TICK) : stop and int(stop / TICK)]
        return [size for at, size in enumerate(span) if not at or size != span[at - 1]]

    def turns(self, start=0.0, stop=None):
        """How often the pool changed direction."""
        sizes = self.sizes(start, stop)
        return sum((b - a) * (c - b) < 0 for a, b, c in zip(sizes, sizes[1:], sizes[2:], strict=False))


def _table(key):
    """A function uses no table."""
    return Table(key.function) if isinstance(key, FunctionName) else Table(key, families=frozenset([key]))


class Simulation:
    def __init__(self, database, settings=None, seed=1):
        self.scheduler, self.database, self.trace = Scheduler(Costs()), database, Trace()
        self.scheduler.settings = settings or Settings()
        self.now, self._random = 0.0, random.Random(seed)
        self._position = self._sent = 0
        self._messages, self._running, self._returned, self._needed = {}, {}, {}, set()

    def send(self, stream, rows, priority="normal", per_message=1000):
        channel, _, owner = stream.partition("@")
        # With no shapes, a channel's effects are just that it writes its tables.
        content = Content(Options(priority), width=WIDTH, work=channel, is_indivisible=False)
        while rows > 0:
            count, position = min(rows, per_message), self._position + 1
            size, self._position = count * ROW_BYTES, position
            message = Message(owner or "p", self._sent + 1, count, b"", content, channel, position, self.now, size)
            self._sent += count
            self._messages.setdefault(stream, []).append(message)
            state = StreamState(stream, count, size, position, position, WIDTH, self.now, additional=True)
            self.scheduler.backlog.update([state], (), self.now, False)
            rows -= count

    def wait(self):
        """A caller waits for a write that it has sent."""
        for gathering in self.scheduler.backlog.gatherings.values():
            gathering.note_waiting_caller(self.now)

    def run(self, seconds, load=lambda now: None):
        for _ in range(round(seconds / TICK)):
            load(self.now)
            self._advance()
            self._turn()
            self.now += TICK
        return self.trace

    def prepare(self, needed=frozenset()):
        """Describe and read, as the leader does before each dispatch."""
        scheduler, backlog, now = self.scheduler, self.scheduler.backlog, self.now
        for channel in backlog.channels.values():
            if not channel.destinations:
                backlog.describe(channel, {key: _table(key) for key in keys_of(channel.name)})
        for read in plan_reads(backlog, needed, scheduler.costs, now):
            self._read(backlog.streams[read.stream], read)

    def _turn(self):
        scheduler, backlog, now = self.scheduler, self.scheduler.backlog, self.now
        self.prepare(self._needed)
        workers = {lane: scheduler.scale(lane, now).workers for lane in LANES}
        busy = {lane: len(scheduler.flying(lane)) for lane in LANES}
        dispatch = scheduler.dispatch({lane: max(0, workers[lane] - busy[lane]) for lane in LANES}, set(), now)
        self._needed = dispatch.needed
        for flight in dispatch.flights:
            jitter = self._random.uniform(1 - self.database.noise, 1 + self.database.noise)
            slow = sum(self.database.slow_tables.get(channel.name.destination, 0) for channel in flight.channels)
            self._running[flight] = [
                (slow + self.database.statement_seconds + flight.rows * self.database.row_seconds) * jitter,
                0.0,
                3 * self.database.link_seconds,
            ]
        self.trace.workers.append(workers["row"])
        self.trace.depth.append(sum(stream.depth for stream in backlog.streams.values()))
        self.trace.window_bytes = max(self.trace.window_bytes, sum(s.window.bytes for s in backlog.streams.values()))

    def _read(self, stream, read):
        sent, parts, size = self._messages[stream.name], [], 0
        at = bisect_right(sent, read.after, key=lambda message: message.position)
        while at < len(sent) and size < read.most_bytes:
            parts.append(Part(sent[at], 0, sent[at].rows))
            size, at = size + sent[at].size, at + 1
        stream.take_in(Chunk(parts, parts[-1].message.position))
        # With no shapes, the channel cannot tell these by itself.
        stream.channel.may_share = True
        stream.channel.first_guess = PLAIN_WORK if self.database.row_seconds < 1e-4 else ANY_WORK

    def _advance(self):
        working = [state for state in self._running.values() if state[0] > 0]
        speed = min(1, self.database.connections / max(1, len(working)))
        for flight, state in list(self._running.items()):
            spent = min(TICK, state[0] / speed)
            state[:] = max(0, state[0] - TICK * speed), state[1] + spent, state[2] - (TICK - spent)
            if state[0] <= 0 and state[2] <= 0 and not any(other in self._running for other in flight.after):
                self._commit(flight, self._running.pop(flight)[1])

    def _set_back(self, flight, setback):
        """The real service reads its streams again once no batch holds any of them."""
        self.trace.setbacks.append((self.now, flight.rows))
        self.scheduler.settle(flight, Outcome.given_back(flight.batch, setback), self.now)
        for stream, parts in flight.by_stream.items():
            returned = self._returned.setdefault(stream, [])
            returned += parts
            if not stream.flying:
                pieces = sorted([*self._returned.pop(stream), *stream.window.parts], key=lambda part: part.numbers)
                by_message = (list(group) for _, group in groupby(pieces, lambda part: part.message.position))
                parts = [Part(own[0].message, own[0].start, own[-1].stop) for own in by_message]
                stream.window.parts, stream.window.rows = deque(parts), sum(part.rows for part in parts)
                stream.window.bytes = sum(part.message.size for part in parts if part.stop == part.message.rows)
                stream.stale = False
                stream.channel.pace.note_release("age")

    def _commit(self, flight, seconds):
        doom = Setback(Cause.PREDECESSOR, "") if flight.is_doomed else None
        if setback := doom or self.database.trouble(flight, self.now):
            self._set_back(flight, setback)
            return
        self.trace.batches.append((flight.lead.name.destination, flight.rows, seconds, flight.limit))
        for part in flight.batch.parts:
            waits, message = self.trace.waits, part.message
            waits[message.channel] = max(waits.get(message.channel, 0), self.now - message.accepted_at)
        outcome = Outcome(flight.batch, work_seconds=seconds)
        self.scheduler.settle(flight, outcome, self.now)


def steady(simulation, stream, rate, **options):
    """`rate` is a function of the time, in rows a second."""
    owed = [0.0]

    def load(now):
        owed[0] += rate(now) * TICK
        simulation.send(stream, int(owed[0]), **options)
        owed[0] %= 1

    return load


def endless(simulation, stream="row:t"):
    def load(now):
        if not simulation.trace.depth or simulation.trace.depth[-1] < 60_000:
            simulation.send(stream, 20_000)

    return load


def at_random(simulation, rate, tables, priority="normal"):
    chance = random.Random(1)

    def load(now):
        for _ in range(sum(chance.random() < rate * TICK / 50 for _ in range(50))):
            simulation.send(f"row:t{chance.randrange(tables)}", 1, priority)

    return load
