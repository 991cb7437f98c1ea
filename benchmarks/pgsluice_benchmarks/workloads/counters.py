"""Increments of ten hot counters."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM, Style

KEYS = range(10)


@dataclass(frozen=True)
class Counters:
    style: Style
    count: int

    def create(self, scratch: Scratch) -> None:
        scratch.connection.execute(
            f"create table {scratch.schema}.counters (id integer primary key, hits bigint not null default 0,"
            f" misses bigint not null default 0, label text, created_at timestamptz default now())"
            f" {NO_AUTOVACUUM};"
            f"insert into {scratch.schema}.counters (id) select generate_series(0, {KEYS[-1]})"
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[int]:
        return iter(random.Random(1).choices(KEYS, k=self.count)[part::parts])

    def send(self, db: Producer, schema: str, writes: Iterable[int]) -> None:
        table = f"{schema}.counters"
        with db.buffered() if self.style == "buffered" else nullcontext(db) as target:
            for key in writes:
                target.increment(table, {"hits": 1}, where={"id": key})

    def check(self, scratch: Scratch) -> int:
        hits = Counter(self.writes())
        each = ", ".join(f"sum(hits) filter (where id = {key})" for key in KEYS)
        scratch.expect(
            "the counters", f"select {each} from {scratch.schema}.counters", tuple(hits[key] for key in KEYS)
        )
        return 0
