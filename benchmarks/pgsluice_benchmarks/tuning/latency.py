"""How long a write takes: alone, in a steady stream, and beside somebody else's backlog."""

import time
from collections.abc import Iterator
from statistics import median

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.errors import BenchError
from pgsluice_benchmarks.figures import Reading, Target
from pgsluice_benchmarks.measure import backlog, installation
from pgsluice_benchmarks.scratch import scratch_space
from pgsluice_benchmarks.service import running_service
from pgsluice_benchmarks.steady import Schedule, steady_load
from pgsluice_benchmarks.waiting import STUCK_SECONDS
from pgsluice_benchmarks.workloads.base import SINGLE_CALL_PRODUCERS, Style
from pgsluice_benchmarks.workloads.readings import Readings

LONE_WRITES = 15
# Long enough for the service to count the destination as quiet again.
QUIET_SECONDS = 0.2
STEADY_WRITES_PER_SECOND = 2_000
STEADY_SECONDS = 5
# Light enough to measure the wait, and add none of its own.
PROBES_PER_SECOND = 200
# Upserts on random keys queue up several times faster than they drain. These take about three seconds.
BACKLOG_WRITES = 500_000
PROBE_SECONDS = 3


def lone_write(bench: Bench) -> Iterator[Reading]:
    workload = Readings("insert", "single", bench.scaled(LONE_WRITES, at_least=3))
    waits_ms = []
    with (
        installation(bench, bench.queue, workload) as scratch,
        running_service(scratch) as service,
        scratch.address.producer() as db,
    ):
        service.wait_until_serving()
        for row in workload.writes():
            time.sleep(QUIET_SECONDS)
            called_at = time.monotonic()
            db.insert(f"{scratch.schema}.readings", row).wait(STUCK_SECONDS)
            waits_ms.append((time.monotonic() - called_at) * 1000)
    work = "A lone write on an idle service, call to receipt, median"
    yield Reading(work, median(waits_ms), "ms", target=Target(10, at_most=True))


def steady(bench: Bench) -> Iterator[Reading]:
    schedule = Schedule(STEADY_WRITES_PER_SECOND, bench.scaled_seconds(STEADY_SECONDS), SINGLE_CALL_PRODUCERS)
    with scratch_space(bench.servers, bench.queue) as scratch:
        install(scratch)
        with running_service(scratch) as service, steady_load(bench, scratch, schedule) as load:
            service.wait_until_serving()
            timings = load.run(service.check_alive)
    work = f"{STEADY_WRITES_PER_SECOND:,} single writes a second"
    yield Reading(f"{work}, batch size", len(timings.writes) / timings.commits, "rows", target=Target(20))
    yield Reading(f"{work}, p99", timings.p99_ms(), "ms", target=Target(100, at_most=True))


def beside_bulk(bench: Bench) -> Iterator[Reading]:
    yield _beside(bench, "many", "Row writes beside a saturated bulk lane, p99")


def beside_backlog(bench: Bench) -> Iterator[Reading]:
    yield _beside(bench, "buffered", "Row writes beside another table's backlog, p99")


def _beside(bench: Bench, style: Style, work: str) -> Reading:
    workload = Readings("upsert", style, bench.scaled(BACKLOG_WRITES), table_rows=bench.scaled(1_000_000))
    schedule = Schedule(PROBES_PER_SECOND, bench.scaled_seconds(PROBE_SECONDS), producers=1)
    with (
        installation(bench, bench.queue, workload) as scratch,
        steady_load(bench, scratch, schedule) as probes,
        backlog(bench, scratch, workload) as producers,
        running_service(scratch) as service,
    ):
        service.wait_until_serving()
        timings = probes.run(service.check_alive)
        drained_at = max(producers.results(service.check_alive))
    if drained_at < timings.started_at:
        raise BenchError("the backlog had drained before the row writes began: raise --scale")
    # Those sent after the backlog had drained would flatter the figure.
    return Reading(work, timings.p99_ms(due_by=drained_at), "ms", target=Target(250, at_most=True))
