"""An application that runs pgbench's transaction directly, while increments of the same rows arrive beside it."""

import random
import time
from collections.abc import Iterator
from typing import NamedTuple

import psycopg

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.figures import Baseline, Reading, Target, percentile
from pgsluice_benchmarks.load.cost import MEASURED_SECONDS, sending
from pgsluice_benchmarks.load.paced import at_random_moments
from pgsluice_benchmarks.producer_processes import Steps
from pgsluice_benchmarks.scratch import Address
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.workloads.bank import Bank, run_transaction

CLIENTS, TRANSACTIONS_PER_SECOND, INCREMENTS_PER_SECOND = 2, 200, 300


class Experience(NamedTuple):
    """What the application's clients saw."""

    milliseconds: list[float]
    deadlocks: int


def beside_pgbench(bench: Bench) -> Iterator[Reading]:
    direct = Baseline("beside direct increments", percentile(_run(bench, None).milliseconds, 99))
    for queue in bench.queues:
        seen, work = _run(bench, queue), on_queue("pgbench's transactions beside increments of their rows", queue)
        yield Reading(f"{work}: p99", percentile(seen.milliseconds, 99), "ms", direct, Target(2, at_most=True))
        yield Reading(f"{work}: deadlocks", seen.deadlocks, "in all", target=Target(0, at_most=True))


def _run(bench: Bench, queue: Queue | None) -> Experience:
    seconds = bench.scaled_seconds(2 * MEASURED_SECONDS)
    workload = Bank(round(INCREMENTS_PER_SECOND * seconds))
    with sending(bench, workload, INCREMENTS_PER_SECOND, queue) as (scratch, team, watch):
        with bench.processes.hire(_client, [(scratch.address, seconds, seed) for seed in range(CLIENTS)]) as clients:
            team.begin(None)
            seen: list[Experience] = clients.step(watch=watch)
        team.finish()
    return Experience([each for client in seen for each in client.milliseconds], sum(each.deadlocks for each in seen))


def _client(address: Address, seconds: float, seed: int) -> Steps:
    chance, rate = random.Random(f"client {seed}"), TRANSACTIONS_PER_SECOND / CLIENTS
    milliseconds, deadlocks = [], 0
    with psycopg.connect(address.database_url, autocommit=True) as connection:
        yield None
        for _ in at_random_moments(range(round(rate * seconds)), rate, chance):
            started_at = time.monotonic()
            try:
                run_transaction(connection, address.schema, chance)
            except psycopg.errors.DeadlockDetected:
                deadlocks += 1
            milliseconds.append((time.monotonic() - started_at) * 1000)
        yield Experience(milliseconds, deadlocks)
