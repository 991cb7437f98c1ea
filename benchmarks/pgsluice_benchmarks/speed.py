"""The speed suite: pgsluice beside what one would use instead."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from pgsluice_benchmarks import baselines
from pgsluice_benchmarks.appending import append_ceiling
from pgsluice_benchmarks.bench import Bench, Case
from pgsluice_benchmarks.bulk import arrow_table, service_cpu
from pgsluice_benchmarks.calls import producer_calls
from pgsluice_benchmarks.django_call import django_update
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.measure import direct_rate, drain_rate, end_to_end_rate
from pgsluice_benchmarks.peers.race import race
from pgsluice_benchmarks.scratch import subject_to_policies
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.workloads.counters import Counters
from pgsluice_benchmarks.workloads.metering import Metering
from pgsluice_benchmarks.workloads.orders import Orders
from pgsluice_benchmarks.workloads.readings import Readings
from pgsluice_benchmarks.workloads.tenants import Tenants
from pgsluice_benchmarks.workloads.with_code import Audited, Called, Stamped

MILLION = 1_000_000
HALF_OF_REDIS = Target(0.5)
PEER_TARGET = Target(3)
# A statement a write is so slow that this many take a second, and its rate does not depend on the count.
STATEMENTS = 10_000
# End to end, single calls wait for the queue's disk, so a tenth of the backlog takes as long as all of it.
SINGLE_CALL_SHARE = 10


@dataclass(frozen=True)
class Rival:
    name: str
    direct: baselines.Direct
    count: int | None = None


@dataclass(frozen=True)
class Drain:
    """One row of the table. Sizes are chosen to drain in a second or two on two cores."""

    work: str
    workload: Readings | Orders | Counters | Metering
    rival: Rival
    target: Target | None = None
    unit: str = "writes/s"
    # With both queues, the PostgreSQL queue runs only the rows that set one of these.
    queues_target: Target | None = None
    compare_queues: bool = False
    race_peers: bool = False

    def __call__(self, bench: Bench) -> Iterator[Reading]:
        workload = self.workload
        if isinstance(workload, Readings):
            workload = _scaled(bench, workload)
        else:
            workload = replace(workload, count=bench.scaled(workload.count))
        rivals_share = replace(workload, count=bench.scaled(self.rival.count or self.workload.count))
        rival = Baseline(self.rival.name, direct_rate(bench, rivals_share, self.rival.direct))
        if "redis" not in bench.queues:
            yield self._measure(bench, "postgres", workload, rival, None)
            return
        on_redis = self._measure(bench, "redis", workload, rival, self.target)
        yield on_redis
        if self.race_peers and bench.peers and isinstance(workload, Readings):
            # A target that holds against each peer holds against the faster one.
            for peer in race(bench, bench.peers, workload):
                yield Reading(f"{self.work}, beside {peer.name}", on_redis.value, self.unit, peer, PEER_TARGET)
        if "postgres" in bench.queues and (self.compare_queues or self.queues_target):
            redis = Baseline("the Redis queue", on_redis.value)
            yield self._measure(bench, "postgres", workload, redis, self.queues_target)

    def _measure(
        self,
        bench: Bench,
        queue: Queue,
        workload: Readings | Orders | Counters | Metering,
        baseline: Baseline,
        target: Target | None,
    ) -> Reading:
        work, rate = on_queue(self.work, queue), drain_rate(bench, queue, workload)
        if workload.style == "single":
            workload = replace(workload, count=workload.count // SINGLE_CALL_SHARE)
        return Reading(work, rate, self.unit, baseline, target, end_to_end_rate(bench, queue, workload))


@dataclass(frozen=True)
class EndToEnd:
    """A row whose target is for the whole journey, producers included."""

    work: str
    workload: Readings
    rival: Rival
    target: Target

    def __call__(self, bench: Bench) -> Iterator[Reading]:
        rivals_share = replace(self.workload, count=bench.scaled(self.rival.count or self.workload.count))
        rival = Baseline(self.rival.name, direct_rate(bench, rivals_share, self.rival.direct))
        for queue in bench.queues:
            rate = end_to_end_rate(bench, queue, _scaled(bench, self.workload))
            yield Reading(on_queue(self.work, queue), rate, "writes/s", rival, self.target, rate)


@dataclass(frozen=True)
class BesidePlain:
    """A row that compares the drain of a table that has code with that of the standard table."""

    work: str
    workload: Readings
    target: Target

    def __call__(self, bench: Bench) -> Iterator[Reading]:
        workload, queue = _scaled(bench, self.workload), bench.queues[0]
        plain = Baseline("a plain table", drain_rate(bench, queue, Readings(**asdict(workload))))
        yield Reading(on_queue(self.work, queue), drain_rate(bench, queue, workload), "writes/s", plain, self.target)


def _scaled(bench: Bench, workload: Readings) -> Readings:
    table_rows = bench.scaled(workload.table_rows) if workload.table_rows else 0
    return replace(workload, count=bench.scaled(workload.count), table_rows=table_rows)


def _statements(direct: baselines.Direct, count: int = STATEMENTS) -> Rival:
    return Rival("one autocommit statement a write", direct, count)


DRAINS = {
    "insert-many": Drain(
        "Drain insert_many",
        Readings("insert", "many", MILLION),
        Rival("binary COPY", baselines.binary_copy),
        Target(0.85),
        queues_target=HALF_OF_REDIS,
    ),
    "buffered-upserts": Drain(
        "Drain buffered upserts",
        Readings("upsert", "buffered", 300_000, table_rows=MILLION),
        Rival("binary unnest", baselines.unnest_upserts),
        Target(1.5),
        queues_target=HALF_OF_REDIS,
    ),
    "buffered-updates": Drain(
        "Drain buffered updates",
        Readings("update", "buffered", 250_000, table_rows=MILLION),
        Rival("binary unnest", baselines.unnest_updates),
        Target(1.3),
        queues_target=HALF_OF_REDIS,
    ),
    "single-inserts": Drain(
        "Drain inserts sent one call each",
        Readings("insert", "single", 80_000),
        _statements(baselines.single_inserts),
        compare_queues=True,
        race_peers=True,
    ),
    "single-upserts": Drain(
        "Drain upserts sent one call each",
        Readings("upsert", "single", 80_000, table_rows=MILLION),
        _statements(baselines.single_upserts),
        Target(12),
        compare_queues=True,
        race_peers=True,
    ),
    "orders": Drain(
        "Drain an order and three items in a transaction, then an update",
        Orders(10_000),
        Rival("the same statements, run directly", baselines.single_orders, 2_000),
        Target(4),
        unit="orders/s",
    ),
    "counters": Drain(
        "Drain buffered increments of ten hot counters",
        Counters("buffered", 500_000),
        _statements(baselines.single_increments),
        Target(50),
    ),
    "single-counters": Drain(
        "Drain increments of ten hot counters, sent one call each",
        Counters("single", 50_000),
        _statements(baselines.single_increments),
    ),
    "metering": Drain(
        "Drain buffered upserts of a counter, a greatest and a least on 100 hot rows",
        Metering(300_000),
        _statements(baselines.single_requests),
        Target(30),
    ),
    "bad-rows-1": Drain(
        "Drain buffered inserts with 1% bad rows",
        Readings("insert", "buffered", 30_000, bad_share=0.01),
        _statements(baselines.single_inserts),
        Target(2),
    ),
    "bad-rows-5": Drain(
        "Drain buffered inserts with 5% bad rows",
        Readings("insert", "buffered", 15_000, bad_share=0.05),
        _statements(baselines.single_inserts),
        Target(1),
    ),
}

BACKGROUND = EndToEnd(
    "Single inserts through background(), end to end",
    Readings("insert", "background", 300_000),
    _statements(baselines.single_inserts),
    Target(12),
)

WITH_CODE: dict[str, EndToEnd | BesidePlain] = {
    "stamped-inserts": BesidePlain(
        "Drain buffered inserts to a table with an id, times and a stamp trigger",
        Stamped("insert", "buffered", 400_000),
        Target(0.7),
    ),
    "stamped-updates": BesidePlain(
        "Drain buffered updates of a table with an id, times and a stamp trigger",
        Stamped("update", "buffered", 150_000, table_rows=MILLION),
        Target(0.7),
    ),
    "audited": EndToEnd(
        "Buffered inserts to an audited table, a transaction each, end to end",
        Audited("insert", "buffered", 30_000),
        _statements(baselines.single_inserts),
        Target(1.2),
    ),
    "function-calls": EndToEnd(
        "Buffered calls of a small function, end to end",
        Called("insert", "buffered", 30_000),
        _statements(baselines.single_calls),
        Target(1),
    ),
}


def tenants(bench: Bench) -> Iterator[Reading]:
    row = Drain(
        "Drain inserts of 1,000 tenants under row-level security",
        Tenants("insert", "buffered", 40_000),
        Rival("a transaction with SET LOCAL for each write", baselines.tenants_inserts, 4_000),
        Target(3),
    )
    with subject_to_policies(bench.servers) as servers:
        yield from row(replace(bench, servers=servers))


CASES = [
    *(Case(name, row) for name, row in (DRAINS | WITH_CODE).items()),
    Case("background", BACKGROUND),
    Case("arrow-table", arrow_table),
    Case("service-cpu", service_cpu),
    Case("tenants", tenants),
    Case("producer-calls", producer_calls),
    Case("django-update", django_update),
    Case("append-ceiling", append_ceiling),
]
