"""What more workers are worth, and how the pool follows a burst."""

import time
from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import astuple

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import row_bounds, row_workers
from pgsluice_benchmarks.errors import BenchError
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.measure import drain_rate, hire_producers, installation
from pgsluice_benchmarks.report import Sample
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.service import Service, running_service
from pgsluice_benchmarks.waiting import when
from pgsluice_benchmarks.workloads.readings import Readings

# A trigger that sleeps stands for a database with cores to spare: its workers do not compete for this host.
SLEEP_SECONDS = 0.002
WORKERS = 8
# Both runs take about five seconds, so that the time spent learning the batch size weighs the same.
WRITES_PER_WORKER = 2_400
BURST_WRITES = 24_000
# Fewer would not make a full batch for each worker.
MIN_BURST_WRITES = 4_000
SAMPLE_SECONDS = 0.1
# Some idle time before the burst, and after the pool has shrunk, for the plot.
MARGIN_SECONDS = 1.0
# The trace ends here even if the pool is still shrinking.
COOLING_SECONDS = 45


def slow_trigger(bench: Bench) -> Iterator[Reading]:
    def rate(workers: int) -> float:
        count = bench.scaled(WRITES_PER_WORKER * workers)
        workload = Readings("update", "buffered", count, bench.scaled(1_000_000), trigger_sleep_seconds=SLEEP_SECONDS)
        return drain_rate(bench, bench.queue, workload, workers)

    work = f"Updates of one table whose trigger sleeps, {WORKERS} workers"
    yield Reading(work, rate(WORKERS), "writes/s", Baseline("1 worker", rate(1)), Target(7))


def burst(bench: Bench) -> Iterator[Reading]:
    count = bench.scaled(BURST_WRITES, at_least=MIN_BURST_WRITES)
    workload = Readings("insert", "buffered", count, trigger_sleep_seconds=SLEEP_SECONDS)
    with (
        installation(bench, bench.queue, workload) as scratch,
        running_service(scratch) as service,
        hire_producers(bench, scratch, workload, in_memory=True) as producers,
    ):
        when(lambda: row_workers(scratch), service.check_alive)
        least, most = astuple(row_bounds(scratch.address.database_url, scratch.address.name))
        recorder = _Recorder(scratch, service)
        recorder.record_for(MARGIN_SECONDS, accepted=0)
        burst_at = time.monotonic()
        producers.step(watch=service.check_alive)
        producers.begin_step()
        while not producers.step_is_done():
            recorder.record_for(SAMPLE_SECONDS, workload.count)
        producers.results()
        give_up_at = time.monotonic() + bench.scaled_seconds(COOLING_SECONDS)
        while row_workers(scratch) > least and time.monotonic() < give_up_at:
            recorder.record_for(SAMPLE_SECONDS, workload.count)
        recorder.record_for(MARGIN_SECONDS, workload.count)
    bench.trace[:] = [replace(sample, seconds=sample.seconds - burst_at) for sample in recorder.samples]
    at_most = [sample.seconds for sample in bench.trace if sample.workers >= most]
    if not at_most:
        peak = max(sample.workers for sample in recorder.samples)
        raise BenchError(f"the pool reached {peak} of {most} workers: are there connections to spare?")
    yield Reading(f"Idle to {most} workers, after a burst", at_most[0], "s", target=Target(2, at_most=True))


class _Recorder:
    """Depth is what was accepted, less what the table holds."""

    def __init__(self, scratch: Scratch, service: Service) -> None:
        self._scratch, self._service = scratch, service
        self.samples: list[Sample] = []

    def record_for(self, seconds: float, accepted: int) -> None:
        for _ in range(round(seconds / SAMPLE_SECONDS)):
            (committed,) = self._scratch.row(f"select count(*) from {self._scratch.schema}.readings")
            workers = row_workers(self._scratch)
            self.samples.append(Sample(time.monotonic(), accepted - committed, workers))
            self._service.check_alive()
            time.sleep(SAMPLE_SECONDS)
