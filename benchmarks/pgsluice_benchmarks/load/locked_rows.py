"""Writes to a table whose rows an application's requests keep locking.

Twenty requests each hold one of a thousand users for 0.3 s, over and over. The writes go to all of those users. Among
them go *markers*, for one more user whom nobody locks, and another connection watches for each to become visible.
"""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from statistics import mean
from threading import Event
from typing import NamedTuple

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.figures import Baseline, Reading, Target, percentile
from pgsluice_benchmarks.load.undisturbed import until_undisturbed
from pgsluice_benchmarks.producer_processes import Steps
from pgsluice_benchmarks.scratch import Address, Scratch, scratch_space
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.service import running_service

USERS, REQUESTS, HOLD_SECONDS = 1000, 20, 0.3
SECONDS, RATES, MARKERS_PER_SECOND = 12, (500, 2000), 100
POLL_SECONDS, POLLS_A_COUNT = 0.005, 20

_TABLES = """
    create table {0}.users (id int primary key, n int not null default 0);
    insert into {0}.users select generate_series(0, {1});
    create table {0}.events (id bigserial primary key, usr int not null references {0}.users, n int not null);
    create index on {0}.events (usr)"""


class Load(NamedTuple):
    name: str
    table: str
    writes: str


LOADS = [Load("locked-rows", "users", "updates"), Load("locked-parents", "events", "inserts of children")]


class Seen(NamedTuple):
    milliseconds: list[float]
    """From when each marker was due until it was visible."""
    backlogs: list[int]


def beside_locks(load: Load, bench: Bench) -> Iterator[Reading]:
    for queue, rate in ((queue, rate) for queue in bench.queues for rate in RATES):
        free, *_ = until_undisturbed(bench, partial(_run, bench, load, queue, rate, 0))
        locked, *_ = until_undisturbed(bench, partial(_run, bench, load, queue, rate, REQUESTS))
        work = on_queue(f"{rate:,} {load.writes} a second, beside {REQUESTS} locked rows", queue)
        p99 = Baseline("with no locks", percentile(free.milliseconds, 99))
        yield Reading(f"{work}: p99 of others", percentile(locked.milliseconds, 99), "ms", p99, Target(2, at_most=True))
        half = len(locked.backlogs) // 2
        early = Baseline("in the first half", max(1, mean(locked.backlogs[: half + 1])))
        yield Reading(f"{work}: backlog", mean(locked.backlogs[half:]), "writes", early, Target(1.5, at_most=True))


def _run(bench: Bench, load: Load, queue: Queue, rate: int, requests: int) -> Seen:
    bench.progress.doing(on_queue("pgsluice", queue) if requests else "baseline")
    count = round(rate * bench.scaled_seconds(SECONDS))
    with scratch_space(bench.servers, queue) as scratch, running_service(scratch) as service:
        scratch.connection.execute(_TABLES.format(scratch.schema, USERS))
        service.wait_until_serving()
        scratch.age_wal()
        scratch.settle()
        with bench.processes.hire(_send, [(scratch.address, load, rate, count)]) as team, _locking(scratch, requests):
            team.begin_step(started_at := time.monotonic())
            seen = Seen([], [])
            while len(seen.milliseconds) < len(range(0, count, rate // MARKERS_PER_SECOND)):
                _watch(scratch, load, seen, started_at, rate, count)
                service.check_alive()
            team.results(service.check_alive)
        scratch.expect(load.name, f"select sum(n) from {scratch.schema}.{load.table}", (count,))
        scratch.expect_failed(0)
    return seen


def _watch(scratch: Scratch, load: Load, seen: Seen, started_at: float, rate: int, count: int) -> None:
    applied = f"select coalesce(sum(n), 0) from {scratch.schema}.{load.table}"
    for _ in range(POLLS_A_COUNT):
        (markers,) = scratch.row(f"{applied} where {'id' if load.table == 'users' else 'usr'} = {USERS}")
        elapsed, fresh = time.monotonic() - started_at, range(len(seen.milliseconds), markers)
        seen.milliseconds.extend(1000 * (elapsed - each / MARKERS_PER_SECOND) for each in fresh)
        time.sleep(POLL_SECONDS)
    seen.backlogs.append(min(count, round((time.monotonic() - started_at) * rate)) - scratch.row(applied)[0])


@contextmanager
def _locking(scratch: Scratch, requests: int) -> Iterator[None]:
    def keep_requesting(chance: random.Random) -> None:
        with closing(scratch.servers.connect()) as connection:
            is_over.wait(chance.uniform(0, HOLD_SECONDS))
            while not is_over.is_set():
                with connection.transaction():
                    row = f"{scratch.schema}.users where id = {chance.randrange(USERS)}"
                    connection.execute(f"select from {row} for update")
                    is_over.wait(HOLD_SECONDS)

    is_over = Event()
    with ThreadPoolExecutor(REQUESTS) as pool:
        running = [pool.submit(keep_requesting, random.Random(each)) for each in range(requests)]
        try:
            yield
        finally:
            is_over.set()
    for each in running:
        each.result()


def _send(address: Address, load: Load, rate: int, count: int) -> Steps:
    chance = random.Random(rate)
    with address.producer() as producer:
        db, started_at = producer.background(), (yield None)
        for index in range(count):
            time.sleep(max(0, started_at + index / rate - time.monotonic()))
            user = chance.randrange(USERS) if index % (rate // MARKERS_PER_SECOND) else USERS
            if load.table == "users":
                db.increment(f"{address.schema}.users", {"n": 1}, where={"id": user})
            else:
                db.insert(f"{address.schema}.events", {"usr": user, "n": 1})
        db.flush()
        yield None
