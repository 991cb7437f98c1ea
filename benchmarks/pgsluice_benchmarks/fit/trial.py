"""Gathers the evidence: the stated load, the load with headroom, and a load through a crash."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.errors import WrongResult
from pgsluice_benchmarks.fit.foreground import create_foreground, run_queries
from pgsluice_benchmarks.fit.slo import Slo
from pgsluice_benchmarks.fit.verdict import Crash, Evidence, Load, Trial
from pgsluice_benchmarks.producer_processes import Team
from pgsluice_benchmarks.scratch import Scratch, scratch_space
from pgsluice_benchmarks.servers import QUEUE_NAMES, Queue
from pgsluice_benchmarks.service import Service, running_service
from pgsluice_benchmarks.steady import Schedule, steady_load

# A call waits for a round trip and a sync of the queue's disk, so this allows 2 ms for each.
WRITES_PER_PRODUCER = 500
# Each is a process, and on the PostgreSQL queue a connection.
MAX_PRODUCERS = 32
# The queries alone, and the load through the crash, need less time than a load that is judged.
SHORT_SHARE = 0.25
# So that writes are due both before the kill and after it.
MIN_CRASH_SECONDS = 1.0


def gather_evidence(bench: Bench, slo: Slo, seconds: float, producers: int | None) -> Evidence:
    assert slo.writes_per_second is not None
    peak = slo.peak_writes_per_second
    producers = producers or min(MAX_PRODUCERS, math.ceil((peak or slo.writes_per_second) / WRITES_PER_PRODUCER))
    schedule = Schedule(slo.writes_per_second, seconds, producers)
    trials = tuple(_trial(bench, queue, schedule, peak) for queue in bench.queues)
    return Evidence(trials, seconds, own_servers=not bench.servers.private)


def _trial(bench: Bench, queue: Queue, schedule: Schedule, peak: float | None) -> Trial:
    bench.progress.start(QUEUE_NAMES[queue], 4 if peak else 3)
    short = replace(schedule, seconds=schedule.seconds * SHORT_SHARE)
    with scratch_space(bench.servers, queue) as scratch, ExitStack() as stack:
        install(scratch)
        create_foreground(scratch)
        queries = stack.enter_context(bench.processes.hire(run_queries, [(scratch.address,)]))
        bench.progress.doing("the queries alone")
        [alone] = queries.step(short.seconds)
        bench.progress.advance()
        service = stack.enter_context(running_service(scratch))
        service.wait_until_serving()
        load = partial(_load, bench, scratch, service, queries, alone)
        stated = load(schedule)
        at_peak = load(replace(schedule, writes_per_second=peak)) if peak else None
        crash = _crash(bench, scratch, service, replace(short, seconds=max(short.seconds, MIN_CRASH_SECONDS)))
    return Trial(queue, stated, at_peak, crash)


def _load(bench: Bench, scratch: Scratch, service: Service, queries: Team, alone: float, schedule: Schedule) -> Load:
    bench.progress.doing(f"{schedule.writes_per_second:,.0f} writes a second")
    with steady_load(bench, scratch, schedule) as load:
        queries.begin_step(schedule.seconds)
        timings = load.run(service.check_alive)
        [beside] = queries.results()
    bench.progress.advance()
    return Load(
        asked_per_second=schedule.writes_per_second,
        committed_per_second=len(timings.writes) / max(schedule.seconds, timings.seconds),
        all_sent=len(timings.writes) == schedule.writes,
        lag_seconds=max(0, timings.seconds - schedule.seconds),
        p99_ms=timings.p99_ms(),
        query_slowdown_percent=max(0, 100 * (beside / alone - 1)),
    )


def _crash(bench: Bench, scratch: Scratch, service: Service, schedule: Schedule) -> Crash:
    """Halfway, the service gets SIGKILL and another is started at once, as a supervisor would."""
    bench.progress.doing("killing the service")
    with steady_load(bench, scratch, schedule) as load, ExitStack() as stack:
        current = service
        kill_at = time.monotonic() + schedule.due(0, schedule.writes // schedule.producers // 2)

        def watch() -> None:
            nonlocal current
            if current is service and time.monotonic() >= kill_at:
                service.kill()
                current = stack.enter_context(running_service(scratch))
            current.check_alive()

        try:
            timings = load.run(watch)
        except WrongResult as error:
            return Crash(None, str(error))
    bench.progress.advance()
    if current is service:
        return Crash(None, "the load was over before the kill, so pass more --seconds")
    return Crash(max(seen - due for due, seen in timings.writes))
