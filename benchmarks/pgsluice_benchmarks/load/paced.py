"""Sends a workload's writes one at a time, at random moments, as an application's requests would."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, Protocol

import psycopg

from pgsluice import Producer
from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.producer_processes import Steps, Team
from pgsluice_benchmarks.scratch import Address, Scratch
from pgsluice_benchmarks.workloads.base import SINGLE_CALL_PRODUCERS

Statement = tuple[str, tuple[Any, ...]]


class Paced(Protocol):
    """A workload whose writes can be sent singly, to pgsluice or straight to the database."""

    @property
    def count(self) -> int: ...

    def create(self, scratch: Scratch) -> None: ...

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Any]: ...

    def send_one(self, db: Producer, schema: str, write: Any) -> None: ...

    def statement(self, schema: str, write: Any) -> Statement: ...

    def check(self, scratch: Scratch) -> int: ...


class Senders:
    def __init__(self, team: Team, rate: float, watch: Callable[[], None]) -> None:
        self._team, self._rate, self._watch = team, rate, watch

    def begin(self, seconds: float | None) -> None:
        """Start to send so many seconds' worth of writes, or with None, all that are left."""
        self._team.begin_step(seconds and round(seconds * self._rate / SINGLE_CALL_PRODUCERS))

    def finish(self) -> int:
        """Wait until those are committed, and return their number."""
        return sum(self._team.results(self._watch))


@contextmanager
def senders(
    bench: Bench, scratch: Scratch, workload: Paced, rate: float, watch: Callable[[], None] | None
) -> Iterator[Senders]:
    """`watch` checks on the service. With None there is no service, and each write is an autocommit statement."""
    shares = [(scratch.address, workload, part, rate, watch is None) for part in range(SINGLE_CALL_PRODUCERS)]
    with bench.processes.hire(_send, shares) as team:
        yield Senders(team, rate, watch or (lambda: None))


def at_random_moments(items: Iterable[Any], rate: float, chance: random.Random) -> Iterator[Any]:
    """Yield each when it is due. The gaps are those of independent arrivals, so there are bursts and lulls."""
    due = time.monotonic()
    for item in items:
        due += chance.expovariate(rate)
        time.sleep(max(0, due - time.monotonic()))
        yield item


def _send(address: Address, workload: Paced, part: int, rate: float, is_direct: bool) -> Steps:
    writes, chance, sent = workload.writes(part, SINGLE_CALL_PRODUCERS), random.Random(part), 0
    with address.producer() as db, psycopg.connect(address.database_url, autocommit=True) as connection:
        cursor = connection.cursor()
        while True:
            due, sent = list(islice(writes, (yield sent))), 0
            for write in at_random_moments(due, rate / SINGLE_CALL_PRODUCERS, chance):
                if is_direct:
                    cursor.execute(*workload.statement(address.schema, write), prepare=True)
                else:
                    workload.send_one(db, address.schema, write)
                sent += 1
            db.flush()
