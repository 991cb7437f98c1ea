"""Runs the sweep's rounds, and watches the database meanwhile."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, median

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.figures import percentile
from pgsluice_benchmarks.hardware import usable_cores
from pgsluice_benchmarks.scratch import Scratch, scratch_space
from pgsluice_benchmarks.service import running_service, sessions
from pgsluice_benchmarks.sweep.knee import Step, median_step, pool_sizes
from pgsluice_benchmarks.sweep.load import Round, Tally, create_table, send_updates
from pgsluice_benchmarks.waiting import when

TABLE_ROWS = 4_000_000
# Many half-second batches for each worker, so that the first and the last weigh little.
ROUND_SECONDS = 8
# Left to the service's other connections, and to whoever else uses the server.
SPARE_CONNECTIONS = 15
# One producer sends about as much as three or four workers write.
CORES_PER_PRODUCER = 4


def sweep(bench: Bench, repeats: int, max_workers: int | None, producers: int | None) -> list[Step]:
    """The sizes take turns, so that a host whose speed drifts favours none of them."""
    cores = usable_cores()
    producers = producers or max(2, cores // CORES_PER_PRODUCER)
    rows = bench.scaled(TABLE_ROWS, at_least=1_000)
    with scratch_space(bench.servers, bench.queue) as scratch:
        taken = SPARE_CONNECTIONS + (producers if bench.queue == "postgres" else 0)
        sizes = pool_sizes(cores, _free_connections(scratch) - taken, max_workers)
        bench.progress.start("sweep", 1 + repeats * len(sizes))
        bench.progress.doing(f"building a table of {rows:,} rows")
        create_table(scratch, rows)
        warm_up = Round(1, rows, producers, sizes[-1], bench.scaled_seconds(ROUND_SECONDS))
        _measure(bench, scratch, warm_up)
        steps = [
            _measure(bench, scratch, replace(warm_up, number=number, workers=workers))
            for number, workers in zip(itertools.count(2), sizes * repeats)
        ]
    return [median_step([step for step in steps if step.workers == workers]) for workers in sizes]


def _measure(bench: Bench, scratch: Scratch, plan: Round) -> Step:
    bench.progress.doing(f"{plan.workers} workers")
    install(scratch, plan.workers)
    scratch.settle()
    hits_before, reads_before = _block_counts(scratch)
    shares = [(scratch.address, plan, producer) for producer in range(plan.producers)]
    with running_service(scratch) as service, bench.processes.hire(send_updates, shares) as team:
        service.wait_until_serving()
        sampler = _WaitSampler(scratch, service.check_alive)
        started_at = time.monotonic()
        tallies: list[Tally] = team.step(started_at, sampler.sample)
    hits, reads = _block_counts(scratch)
    _check(scratch, plan, tallies)
    bench.progress.advance()
    rate = sum(t.writes for t in tallies) / (max(t.finished_at for t in tallies) - started_at)
    latencies_ms = [latency for tally in tallies for latency in tally.latencies_ms]
    return Step(
        workers=plan.workers,
        rate=rate,
        rate_per_worker=rate / plan.workers,
        median_latency_ms=median(latencies_ms),
        p99_latency_ms=percentile(latencies_ms, 99),
        buffer_hit_share=(hits - hits_before) / max(1, hits - hits_before + reads - reads_before),
        io_wait_share=sampler.waiting / max(1, sampler.active),
        producer_busy_share=fmean(tally.busy_share for tally in tallies),
    )


class _WaitSampler:
    """Asks the server what the service's sessions are doing, so it is right for a remote one too."""

    def __init__(self, scratch: Scratch, watch: Callable[[], None]) -> None:
        self._scratch, self._watch = scratch, watch
        self.active = self.waiting = 0

    def sample(self) -> None:
        self._watch()
        active, waiting = self._scratch.row(
            "select count(*), count(*) filter (where wait_event_type = 'IO')"
            f" {sessions(self._scratch)} and state = 'active'"
        )
        self.active += active
        self.waiting += waiting


def _block_counts(scratch: Scratch) -> tuple[int, int]:
    # A session reports its counts when it ends, and before that only now and then.
    when(lambda: not scratch.row(f"select count(*) {sessions(scratch)}")[0])
    hits, reads = scratch.row(
        "select heap_blks_hit + idx_blks_hit, heap_blks_read + idx_blks_read from pg_statio_user_tables"
        f" where relid = '{scratch.schema}.wide'::regclass"
    )
    return hits, reads


def _check(scratch: Scratch, plan: Round, tallies: list[Tally]) -> None:
    # In a session of its own, so that its scan is counted before the next round begins.
    with scratch.servers.connect() as connection:
        replace(scratch, connection=connection).expect(
            "updated rows and their checksum",
            f"select count(*), sum(id::numeric * score) from {scratch.schema}.wide where round = {plan.number}",
            (sum(tally.keys for tally in tallies), sum(tally.checksum for tally in tallies)),
        )
    scratch.expect_failed(0)


def _free_connections(scratch: Scratch) -> int:
    (free,) = scratch.row(
        "select current_setting('max_connections')::int - sum(numbackends)"
        " - current_setting('superuser_reserved_connections')::int from pg_stat_database"
    )
    return int(free)
