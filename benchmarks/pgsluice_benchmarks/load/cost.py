"""The database's CPU time, WAL and commits for each write, beside direct statements at the same pace."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.load.paced import Paced, Senders, senders
from pgsluice_benchmarks.load.undisturbed import until_undisturbed
from pgsluice_benchmarks.load.usage import Usage, require_usage, usage_of
from pgsluice_benchmarks.scratch import Scratch, scratch_space
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.service import running_service
from pgsluice_benchmarks.steady import Schedule, steady_load
from pgsluice_benchmarks.workloads import statements
from pgsluice_benchmarks.workloads.metering import Metering
from pgsluice_benchmarks.workloads.spread import Scattered
from pgsluice_benchmarks.workloads.statements import Statements

# By then the connections have prepared their statements, and the service has done the purge with which it starts.
WARM_UP_SECONDS = 5
# The PostgreSQL queue is vacuumed once in this time, and that is part of its cost.
MEASURED_SECONDS = 10
PROBES_PER_SECOND = 100
BACKLOG_WRITES, DIRECT_WRITES = 200_000, 10_000


@dataclass(frozen=True)
class Load:
    name: str
    work: str
    rate: int
    workload: Scattered | Metering | Statements
    targets: Mapping[Queue, float] = field(default_factory=dict)
    """The most CPU time that it may take, as a share of what direct statements take."""


def _inserts(rate: int, tables: int, targets: Mapping[Queue, float] | None = None) -> Load:
    work = f"{rate:,} inserts a second over {tables} table{'s' if tables > 1 else ''}"
    return Load(f"{rate}-over-{tables}", work, rate, Scattered(0, tables), targets or {})


def _statements(name: str, what: str, query: statements.Query) -> Load:
    return Load(name, f"2,000 {what} a second, by execute", 2000, Statements(0, query), {"redis": 0.25})


LOADS = [
    _inserts(100, 1),
    _inserts(100, 40, {"redis": 0.8}),
    _inserts(500, 1),
    _inserts(500, 40, {"redis": 0.25, "postgres": 2.5}),
    _inserts(2000, 1),
    _inserts(2000, 40),
    Load("metering", "500 metered requests a second on 100 hot rows", 500, Metering(0), {"redis": 0.2}),
    _statements("conditional-update", "updates with a condition", statements.CONDITIONAL_UPDATE),
    _statements("insert-with-lookup", "inserts with a lookup", statements.INSERT_WITH_LOOKUP),
]
BACKLOGS = {
    "hot-increments": ("Django's F() increments", statements.DJANGO_INCREMENT),
    "hot-float-sums": ("float sums with a floor", statements.FLOAT_WITH_FLOOR),
}


def compare(load: Load, bench: Bench) -> Iterator[Reading]:
    require_usage(bench.servers)
    direct = _usage(bench, load, None)
    for queue in bench.queues:
        usage, work = _usage(bench, load, queue), on_queue(load.work, queue)
        target = Target(load.targets[queue], at_most=True) if queue in load.targets else None
        cpu = Baseline("direct", direct.cpu_seconds * 1e6)
        yield Reading(f"{work}: CPU", usage.cpu_seconds * 1e6, "µs a write", cpu, target)
        yield Reading(f"{work}: WAL", usage.wal_bytes, "bytes a write", Baseline("direct", direct.wal_bytes))
        yield Reading(f"{work}: commits", usage.commits, "a write", Baseline("direct", direct.commits))


def compare_backlog(name: str, bench: Bench) -> Iterator[Reading]:
    """Both sides run flat out, which makes a direct statement cheaper than it is at a steady pace."""
    require_usage(bench.servers)
    what, query = BACKLOGS[name]
    with sending(bench, Statements(bench.scaled(DIRECT_WRITES), query), math.inf, None) as (scratch, team, _):
        before = usage_of(scratch)
        team.begin(None)
        direct = Baseline("direct", _usage_since(before, scratch, team.finish()).cpu_seconds * 1e6)
    for queue in bench.queues:
        usage = _backlog_usage(bench, Statements(bench.scaled(BACKLOG_WRITES), query), queue)
        work, target = on_queue(f"A backlog of {what} on 100 rows", queue), Target(0.05, at_most=True)
        yield Reading(
            f"{work}: CPU", usage.cpu_seconds * 1e6, "µs a write", direct, target if queue == "redis" else None
        )


def latency(bench: Bench) -> Iterator[Reading]:
    """It has a run of its own, since looking for each write would add to the database's load."""
    load = _inserts(500, 40)
    for queue in bench.queues:
        p99, *_ = until_undisturbed(bench, partial(_p99_ms, bench, load, queue))
        yield Reading(f"{on_queue(load.work, queue)}: p99", p99, "ms", target=Target(200, at_most=True))


@contextmanager
def sending(
    bench: Bench, workload: Paced, rate: float, queue: Queue | None
) -> Iterator[tuple[Scratch, Senders, Callable[[], None]]]:
    """Tables, their senders, and a check on the service. With no queue they write directly. The result is checked."""
    bench.progress.doing(on_queue("pgsluice", queue) if queue else "baseline")
    with scratch_space(bench.servers, queue or "postgres") as scratch, ExitStack() as stack:
        workload.create(scratch)
        install(scratch)
        watch = None
        if queue:
            service = stack.enter_context(running_service(scratch))
            service.wait_until_serving()
            watch = service.check_alive
        scratch.age_wal()
        scratch.settle()
        yield scratch, stack.enter_context(senders(bench, scratch, workload, rate, watch)), watch or (lambda: None)
        scratch.expect_failed(workload.check(scratch))


@contextmanager
def _ready(bench: Bench, load: Load, queue: Queue | None) -> Iterator[tuple[Scratch, Senders, Callable[[], None]]]:
    warm_up, measured = bench.scaled_seconds(WARM_UP_SECONDS), bench.scaled_seconds(MEASURED_SECONDS)
    workload = replace(load.workload, count=round(load.rate * (warm_up + measured)))
    with sending(bench, workload, load.rate, queue) as (scratch, team, watch):
        team.begin(warm_up)
        team.finish()
        yield scratch, team, watch


def _p99_ms(bench: Bench, load: Load, queue: Queue) -> float:
    schedule = Schedule(PROBES_PER_SECOND, bench.scaled_seconds(MEASURED_SECONDS), producers=1)
    with _ready(bench, load, queue) as (scratch, team, watch), steady_load(bench, scratch, schedule) as probes:
        team.begin(None)
        timings = probes.run(watch)
        team.finish()
    return timings.p99_ms()


def _usage(bench: Bench, load: Load, queue: Queue | None) -> Usage:
    with _ready(bench, load, queue) as (scratch, team, _):
        before = usage_of(scratch)
        team.begin(None)
        return _usage_since(before, scratch, team.finish())


def _backlog_usage(bench: Bench, workload: Statements, queue: Queue) -> Usage:
    bench.progress.doing(on_queue("pgsluice", queue))
    with scratch_space(bench.servers, queue) as scratch, scratch.address.producer() as db:
        workload.create(scratch)
        install(scratch)
        scratch.settle()
        before = usage_of(scratch)
        with db.buffered() as buffer:
            for write in workload.writes():
                buffer.execute(*workload.statement(scratch.schema, write))
        with running_service(scratch):
            db.flush(timeout=600)
            usage = _usage_since(before, scratch, workload.count)
        scratch.expect_failed(workload.check(scratch))
    return usage


def _usage_since(before: Usage, scratch: Scratch, writes: int) -> Usage:
    return usage_of(scratch).since(before, writes)
