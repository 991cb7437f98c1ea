"""What a whole request costs every process, beside direct statements and a hand-written batcher."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

import psycopg

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.load.cost import MEASURED_SECONDS, WARM_UP_SECONDS
from pgsluice_benchmarks.load.paced import at_random_moments
from pgsluice_benchmarks.load.usage import require_usage, usage_of
from pgsluice_benchmarks.producer_processes import Steps
from pgsluice_benchmarks.scratch import Address, Scratch, scratch_space
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.service import Service, running_service
from pgsluice_benchmarks.workloads.requests import BatchedByHand, Directly, Queued, Requests, Way

WayName = Queue | Literal["direct", "by hand"]


@dataclass(frozen=True)
class Pace:
    name: str
    work: str
    rate: float
    targets: dict[str, float]
    """For some parts of the cost, the most that each may be, as a share of what direct statements take."""


PACES = [
    Pace("requests", "300 requests a second", 300, {"database": 0.12, "all": 0.5}),
    Pace("requests-flat-out", "Requests flat out", math.inf, {"all": 0.25}),
]
# Flat out, each way runs for a few seconds with these.
FLAT_OUT_REQUESTS = {"direct": 10_000, "by hand": 200_000, "redis": 100_000, "postgres": 100_000}


class Cost(NamedTuple):
    """CPU seconds."""

    application: float
    service: float
    redis: float
    database: float


def compare(pace: Pace, bench: Bench) -> Iterator[Reading]:
    require_usage(bench.servers)
    direct, by_hand = (_microseconds_each(bench, pace, way) for way in ("direct", "by hand"))
    for queue in bench.queues:
        for part, value in _microseconds_each(bench, pace, queue).items():
            limit = pace.targets.get(part) if queue == "redis" else None
            baseline, target = Baseline("direct", direct[part]), Target(limit, at_most=True) if limit else None
            work = f"{on_queue(pace.work, queue)}: CPU, {part}"
            if value:
                yield Reading(work, value, "µs a request", baseline if baseline.value else None, target)
    for part in ("application", "database", "all"):
        work = f"{pace.work}, batched by hand: CPU, {part}"
        yield Reading(work, by_hand[part], "µs a request", Baseline("direct", direct[part]))


def _microseconds_each(bench: Bench, pace: Pace, way: WayName) -> dict[str, float]:
    bench.progress.doing(way)
    measured = bench.scaled(FLAT_OUT_REQUESTS[way] if pace.rate == math.inf else round(pace.rate * MEASURED_SECONDS))
    warm_up = measured * WARM_UP_SECONDS // MEASURED_SECONDS
    requests = Requests(warm_up + measured)
    with scratch_space(bench.servers, "redis" if way == "redis" else "postgres") as scratch, ExitStack() as stack:
        requests.create(scratch)
        install(scratch)
        service = stack.enter_context(running_service(scratch)) if way in ("redis", "postgres") else None
        if service:
            service.wait_until_serving()
        scratch.age_wal()
        scratch.settle()
        team = stack.enter_context(bench.processes.hire(_serve, [(scratch.address, requests, pace.rate, way)]))
        watch = service.check_alive if service else lambda: None
        before = _spent(scratch, service, *team.step(warm_up, watch))
        after = _spent(scratch, service, *team.step(measured, watch))
        requests.check(scratch)
        scratch.expect_failed(0)
    parts = {part: (now - then) / measured * 1e6 for part, now, then in zip(Cost._fields, after, before, strict=True)}
    return parts | {"all": sum(parts.values())}


def _spent(scratch: Scratch, service: Service | None, application: float) -> Cost:
    redis = 0.0
    if scratch.queue == "redis":
        with scratch.servers.connect_to_redis() as client:
            redis = sum(seconds for name, seconds in client.info("cpu").items() if "thread" not in name)
    return Cost(application, service.cpu_seconds() if service else 0, redis, usage_of(scratch).cpu_seconds)


def _serve(address: Address, requests: Requests, rate: float, name: WayName) -> Steps:
    """It yields the CPU time that this process has spent on requests, with its sleeps between them."""
    ready, seconds = iter(list(requests)), 0.0
    with address.producer() as db, psycopg.connect(address.database_url, autocommit=True) as connection:
        ways: dict[str, Way] = {
            "direct": Directly(connection, address.schema),
            "by hand": BatchedByHand(connection, address.schema),
        }
        way = ways.get(name) or Queued(db, address.schema)
        while True:
            due = list(islice(ready, (yield seconds)))
            started_at = time.process_time()
            for request in due if rate == math.inf else at_random_moments(due, rate, random.Random(1)):
                way.serve(request)
            way.finish()
            seconds += time.process_time() - started_at
