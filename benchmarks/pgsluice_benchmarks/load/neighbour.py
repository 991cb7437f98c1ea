"""An application that runs pgbench's transaction directly, while increments of the same rows arrive beside it."""

import math
import random
import time
from collections.abc import Iterator
from itertools import count, takewhile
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

CLIENTS, INCREMENTS_PER_SECOND = 2, 300


class Experience(NamedTuple):
    """What the application's clients saw."""

    milliseconds: list[float]
    deadlocks: int


def beside_pgbench(rate: float, bench: Bench) -> Iterator[Reading]:
    """`rate` is in transactions a second. It is infinite for clients that never pause, as pgbench's do by default."""
    direct = Baseline("beside direct increments", percentile(_run(bench, rate, None).milliseconds, 99))
    pace = "flat out" if rate == math.inf else f"at {rate} a second"
    for queue in bench.queues:
        seen, work = _run(bench, rate, queue), on_queue(f"pgbench {pace}, beside increments of its rows", queue)
        yield Reading(f"{work}: p99", percentile(seen.milliseconds, 99), "ms", direct, Target(2, at_most=True))
        yield Reading(f"{work}: deadlocks", seen.deadlocks, "in all", target=Target(0, at_most=True))


def _run(bench: Bench, rate: float, queue: Queue | None) -> Experience:
    seconds = bench.scaled_seconds(MEASURED_SECONDS)
    workload = Bank(round(INCREMENTS_PER_SECOND * seconds))
    with sending(bench, workload, INCREMENTS_PER_SECOND, queue) as (scratch, team, watch):
        shares = [(scratch.address, rate / CLIENTS, seconds, seed) for seed in range(CLIENTS)]
        with bench.processes.hire(_client, shares) as clients:
            team.begin(None)
            seen: list[Experience] = clients.step(watch=watch)
        team.finish()
    return Experience([each for client in seen for each in client.milliseconds], sum(each.deadlocks for each in seen))


def _client(address: Address, rate: float, seconds: float, seed: int) -> Steps:
    chance, milliseconds, deadlocks = random.Random(f"client {seed}"), [], 0
    with psycopg.connect(address.database_url, autocommit=True) as connection:
        yield None
        end = time.monotonic() + seconds
        for _ in at_random_moments(takewhile(lambda _: time.monotonic() < end, count()), rate, chance):
            started_at = time.monotonic()
            try:
                run_transaction(connection, address.schema, chance)
            except psycopg.errors.DeadlockDetected:
                deadlocks += 1
            milliseconds.append((time.monotonic() - started_at) * 1000)
        yield Experience(milliseconds, deadlocks)
