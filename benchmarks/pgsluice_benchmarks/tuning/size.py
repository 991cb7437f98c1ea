"""Whether the service stays the same when there is much more of something: rows, tables or producers."""

import time
from collections.abc import Iterator
from dataclasses import replace

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.errors import Skipped
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.measure import drain_rate, drained, installation
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.service import Service, require_process_figures, running_service
from pgsluice_benchmarks.waiting import when
from pgsluice_benchmarks.workloads.readings import Readings
from pgsluice_benchmarks.workloads.spread import Spread, TableByTable

DESTINATIONS = 1_000
SPREAD_WRITES = 200_000
SHORT_LIVED_PRODUCERS = 10_000
ROWS_PER_PRODUCER = 5
# The kernel counts CPU time in ticks of 10 ms, so this resolves a fifth of a percent.
IDLE_SECONDS = 5
# For the last acknowledgements to finish.
SETTLE_SECONDS = 1


def large_backlog(bench: Bench) -> Iterator[Reading]:
    require_process_figures()
    if not bench.servers.private:
        raise Skipped("it queues 450 MB, which could fill a server that is in use: run it on private servers")

    def measure(rows: int) -> tuple[float, float]:
        workload = Readings("insert", "many", rows)
        with drained(bench, bench.queue, workload) as (rate, service):
            return rate, service.peak_memory_mib()

    small = bench.scaled(1_000_000)
    (small_rate, small_mib), (large_rate, large_mib) = measure(small), measure(small * 10)
    work, against = f"A backlog of {small * 10:,} rows", f"one of {small:,}"
    yield Reading(f"{work}, drain rate", large_rate, "writes/s", Baseline(against, small_rate), Target(0.8))
    memory_target = Target(1.2, at_most=True)
    yield Reading(f"{work}, peak memory", large_mib, "MiB", Baseline(against, small_mib), memory_target)


def many_destinations(bench: Bench) -> Iterator[Reading]:
    require_process_figures()
    workload = Spread(bench.scaled(SPREAD_WRITES), tables=bench.scaled(DESTINATIONS, at_least=2))
    one_table = Baseline("one table", drain_rate(bench, bench.queue, replace(workload, tables=1)))
    with drained(bench, bench.queue, workload) as (rate, service):
        idle = _idle_cpu(bench, service, f"{workload.tables:,} destinations")
    sorted_rate = drain_rate(bench, bench.queue, TableByTable(workload.count, workload.tables))
    work = f"Drain buffered inserts to {workload.tables:,} destinations"
    yield Reading(f"{work}, a row to each in turn", rate, "writes/s", one_table, Target(0.3))
    yield Reading(f"{work}, table by table", sorted_rate, "writes/s", one_table, Target(0.3))
    yield idle


def many_producers(bench: Bench) -> Iterator[Reading]:
    """Each sends one `insert_many`, which is the costly case: a bulk stream belongs to one producer."""
    require_process_figures()
    producers = bench.scaled(SHORT_LIVED_PRODUCERS)
    workload = Readings("insert", "many", producers * ROWS_PER_PRODUCER)
    who = f"{producers:,} short-lived producers"
    with installation(bench, bench.queue, workload) as scratch:
        _send_calls(bench, scratch, workload, calls_per_producer=producers)
        with running_service(scratch) as service:
            one_producer = Baseline("the same calls from one", _rate(scratch, service, workload))
    with installation(bench, bench.queue, workload) as scratch:
        _send_calls(bench, scratch, workload, calls_per_producer=1)
        with running_service(scratch) as service:
            rate = _rate(scratch, service, workload)
            idle = _idle_cpu(bench, service, who)
    yield Reading(f"Drain {ROWS_PER_PRODUCER} rows each from {who}", rate, "writes/s", one_producer)
    yield idle


def _send_calls(bench: Bench, scratch: Scratch, workload: Readings, calls_per_producer: int) -> None:
    bench.progress.doing("filling the queue")
    rows = list(workload.writes())
    calls = [rows[start : start + ROWS_PER_PRODUCER] for start in range(0, len(rows), ROWS_PER_PRODUCER)]
    with bench.servers.redis_without_fsync():
        for start in range(0, len(calls), calls_per_producer):
            with scratch.address.producer() as db:
                for call in calls[start : start + calls_per_producer]:
                    workload.send(db, scratch.schema, call)
    scratch.settle()


def _rate(scratch: Scratch, service: Service, workload: Readings) -> float:
    """The producers are gone, so only the table can tell when their writes are in."""
    table = f"{scratch.schema}.readings"
    # The last row is cheap to look for, and the count is taken only once it is there.
    query = (
        f"select case when exists (select from {table} where id = {workload.count})"
        f" then (select count(*) from {table}) end = {workload.count}"
    )
    finished_at = when(lambda: scratch.row(query)[0], service.check_alive)
    return workload.count / (finished_at - service.connected_at)


def _idle_cpu(bench: Bench, service: Service, after: str) -> Reading:
    bench.progress.doing("idling")
    time.sleep(bench.scaled_seconds(SETTLE_SECONDS))
    seconds, before = bench.scaled_seconds(IDLE_SECONDS), service.cpu_seconds()
    time.sleep(seconds)
    service.check_alive()
    percent = round(100 * (service.cpu_seconds() - before) / seconds, 2)
    return Reading(f"The service, idle after {after}", percent, "% of a core", target=Target(2, at_most=True))
