"""The sweep's table, and producers that keep a bounded backlog of updates in front of it."""

import random
import time
from collections import deque
from dataclasses import dataclass, field

from pgsluice import Producer, Receipt
from pgsluice_benchmarks.producer_processes import Steps
from pgsluice_benchmarks.scratch import Address, Scratch
from pgsluice_benchmarks.waiting import is_settled, when
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM

# The key, the two columns that are updated, and fifteen that only make the row wide.
COLUMNS = {
    "id bigint not null": "n",
    "score bigint": "0",
    "round integer": "0",
    **{f"count_{i} integer": f"n % {1000 + i}" for i in range(5)},
    **{f"ratio_{i} double precision": f"n / {3 + i}::float8" for i in range(4)},
    **{f"note_{i} text": f"'note {i} of ' || n" for i in range(3)},
    "active boolean": "n % 2 = 0",
    "created_at timestamptz": "now()",
    "seen_at timestamptz": "now()",
}
# Two values are set by one key.
FULL_BATCH_ROWS = 65_535 // 3
# One batch for each worker to write, and one waiting for it.
BATCHES_PER_WORKER = 2
CHUNK_WRITES = 2_000


@dataclass(frozen=True)
class Round:
    number: int
    table_rows: int
    producers: int
    workers: int
    seconds: float

    @property
    def window_chunks(self) -> int:
        """How many buffers each producer may have in the queue."""
        # Nearly all writes of a backlog as large as the table would conflict, whatever the pool's size.
        rows = min(BATCHES_PER_WORKER * self.workers * FULL_BATCH_ROWS, self.table_rows // 2)
        return max(1, round(rows / CHUNK_WRITES / self.producers))


@dataclass
class Tally:
    writes: int = 0
    keys: int = 0
    checksum: int = 0
    busy_share: float = 0
    finished_at: float = 0
    latencies_ms: list[float] = field(default_factory=list)


def create_table(scratch: Scratch, rows: int) -> None:
    table = f"{scratch.schema}.wide"
    scratch.connection.execute(
        f"create table {table} ({', '.join(COLUMNS)}) {NO_AUTOVACUUM};"
        # On full pages, the first rounds would pay for moving rows, and leave room to the later ones.
        f"alter table {table} set (fillfactor = 90);"
        f"insert into {table} select {', '.join(COLUMNS.values())} from generate_series(0, {rows - 1}) n;"
        f"alter table {table} add primary key (id)"
    )
    scratch.connection.execute(f"vacuum analyze {table}")


def send_updates(address: Address, plan: Round, producer: int) -> Steps:
    """Each producer has keys of its own, so the table ends the same however they interleave."""
    generator = random.Random(plan.number * plan.producers + producer)
    keys = range(producer, plan.table_rows, plan.producers)
    tally = Tally()
    last_scores: dict[int, int] = {}
    in_queue: deque[tuple[float, Receipt]] = deque()
    with address.producer() as db:
        started_at = yield None
        waited = 0.0
        while not tally.writes or time.monotonic() < started_at + plan.seconds:
            chunk = list(enumerate(generator.choices(keys, k=CHUNK_WRITES), tally.writes + 1))
            in_queue.append((time.monotonic(), _send(db, f"{address.schema}.wide", plan.number, chunk)))
            last_scores.update((key, score) for score, key in chunk)
            tally.writes += len(chunk)
            waited += _collect(in_queue, plan.window_chunks - 1, tally)
        tally.busy_share = 1 - waited / (time.monotonic() - started_at)
        _collect(in_queue, 0, tally)
        tally.finished_at = time.monotonic()
        tally.keys, tally.checksum = len(last_scores), sum(key * score for key, score in last_scores.items())
        yield tally


def _send(db: Producer, table: str, number: int, chunk: list[tuple[int, int]]) -> Receipt:
    with db.buffered() as buffer:
        for score, key in chunk:
            receipt = buffer.update(table, {"score": score, "round": number}, where={"id": key})
    return receipt


def _collect(in_queue: deque[tuple[float, Receipt]], leave: int, tally: Tally) -> float:
    """Note the buffers that are committed, waiting until at most `leave` remain. Returns the time waited."""
    waited = 0.0
    while in_queue and (len(in_queue) > leave or is_settled(in_queue[0][1].wait)):
        asked_at = time.monotonic()
        committed_at = when(lambda: is_settled(in_queue[0][1].wait))
        waited += committed_at - asked_at
        tally.latencies_ms.append((committed_at - in_queue.popleft()[0]) * 1000)
    return waited
