"""Single inserts on a fixed schedule, and how long each takes to become visible.

A write's latency runs from the time that it was due, so a producer that is held up cannot hide the delay
by sending less. Commits are seen from a connection of this process, as any reader would see them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.errors import WrongResult
from pgsluice_benchmarks.figures import percentile
from pgsluice_benchmarks.producer_processes import Steps, Team
from pgsluice_benchmarks.scratch import Address, Scratch
from pgsluice_benchmarks.waiting import when
from pgsluice_benchmarks.workloads.readings import check_table, create_table, reading

# Each producer has its own range of keys, so that the index tells how far each one has got.
KEY_RANGE = 10**12
# Adds up to this much to each latency, for about 2% of a core.
POLL_SECONDS = 0.005
# A producer that is this far behind at the end gives up, so that an impossible rate ends on time.
GRACE_SECONDS = 1.0

Sighting = tuple[float, list[int]]
"""A time, and how many writes of each producer were visible then."""


@dataclass(frozen=True)
class Schedule:
    writes_per_second: float
    seconds: float
    producers: int

    @property
    def writes(self) -> int:
        return max(1, round(self.writes_per_second * self.seconds))

    def due(self, producer: int, index: int) -> float:
        """Seconds after the start. The producers take turns."""
        return (index * self.producers + producer) / self.writes_per_second


@dataclass(frozen=True)
class Timings:
    started_at: float
    writes: list[tuple[float, float]]
    """When each write that was sent was due, and when it was seen."""
    commits: int

    @property
    def seconds(self) -> float:
        return max((seen for _, seen in self.writes), default=self.started_at) - self.started_at

    def p99_ms(self, due_by: float = float("inf")) -> float:
        return percentile([(seen - due) * 1000 for due, seen in self.writes if due <= due_by], 99)


def match_sightings(schedule: Schedule, started_at: float, sightings: Sequence[Sighting]) -> list[tuple[float, float]]:
    counted = [0] * schedule.producers
    writes: list[tuple[float, float]] = []
    for seen_at, visible in sightings:
        for producer, count in enumerate(visible):
            fresh = range(counted[producer], count)
            writes += [(started_at + schedule.due(producer, index), seen_at) for index in fresh]
        counted = visible
    return writes


class SteadyLoad:
    def __init__(self, scratch: Scratch, schedule: Schedule, producers: Team) -> None:
        self._scratch, self._schedule, self._producers = scratch, schedule, producers
        self._table = f"{scratch.schema}.steady"
        self._sightings: list[Sighting] = []
        # A producer's writes to one table commit in order, so its highest key counts them.
        self._query = (
            f"select array(select coalesce((select max(id) from {self._table} where id > p * {KEY_RANGE}"
            f" and id < (p + 1) * {KEY_RANGE}) - p * {KEY_RANGE}, 0)"
            f" from generate_series(0, {schedule.producers - 1}) p order by p)"
        )

    def run(self, watch: Callable[[], None]) -> Timings:
        """Send, wait until all is committed, and check it. `watch` is called throughout."""
        started_at = time.monotonic()
        self._producers.begin_step(started_at)
        while not self._producers.step_is_done():
            self._look()
            watch()
            time.sleep(POLL_SECONDS)
        sent = self._producers.results()
        self._producers.begin_step()
        when(lambda: self._look() == sent or self._producers.step_is_done(), watch)
        self._producers.results(watch)
        self._check(sent)
        (commits,) = self._scratch.row(f"select count(distinct xmin::text) from {self._table}")
        return Timings(started_at, match_sightings(self._schedule, started_at, self._sightings), commits)

    def _look(self) -> list[int]:
        visible: list[int] = self._scratch.row(self._query)[0]
        self._sightings.append((time.monotonic(), visible))
        return visible

    def _check(self, sent: list[int]) -> None:
        if (visible := self._look()) != sent:
            raise WrongResult(f"wrong result: the producers sent {sent} writes, and {visible} were committed")
        rows = ((part * KEY_RANGE + n, n) for part, count in enumerate(sent) for n in range(1, count + 1))
        check_table(self._scratch, self._table, rows)
        # A write that was applied twice would have broken the primary key, and be here.
        self._scratch.expect_failed(0)


@contextmanager
def steady_load(bench: Bench, scratch: Scratch, schedule: Schedule) -> Iterator[SteadyLoad]:
    """A new table, and producers that are ready to start."""
    scratch.connection.execute(f"drop table if exists {scratch.schema}.steady")
    create_table(scratch, "steady")
    shares = [(scratch.address, schedule, producer) for producer in range(schedule.producers)]
    with bench.processes.hire(_send_on_schedule, shares) as team:
        yield SteadyLoad(scratch, schedule, team)


def _send_on_schedule(address: Address, schedule: Schedule, producer: int) -> Steps:
    table = f"{address.schema}.steady"
    with address.producer() as db:
        started_at = yield None
        give_up_at = started_at + schedule.seconds + GRACE_SECONDS
        sent = 0
        for index in range(len(range(producer, schedule.writes, schedule.producers))):
            if (early := started_at + schedule.due(producer, index) - time.monotonic()) > 0:
                time.sleep(early)
            elif index and time.monotonic() > give_up_at:
                break
            sent += 1
            db.insert(table, reading(producer * KEY_RANGE + sent, sent))
        yield sent
        db.flush(check=False)
        yield None
