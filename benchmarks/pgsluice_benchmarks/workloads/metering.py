"""Usage metering: each request adds to a counter, and moves a greatest and a least, on one of a hundred rows."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pgsluice import Add, Greatest, Least, Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM, Style

HOT_ROWS = 100
Request = tuple[int, int]
"""Its tenant, and how many milliseconds it took."""


@dataclass(frozen=True)
class Metering:
    count: int
    style: Style = "buffered"

    def create(self, scratch: Scratch) -> None:
        scratch.connection.execute(
            f"""create table {scratch.schema}.usage (
                    tenant integer primary key, requests bigint, slowest integer, quickest integer) {NO_AUTOVACUUM}"""
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Request]:
        chance = random.Random(1)
        return iter([(chance.randrange(HOT_ROWS), chance.randrange(100_000)) for _ in range(self.count)][part::parts])

    def send(self, db: Producer, schema: str, writes: Iterable[Request]) -> None:
        with db.buffered() as buffer:
            for write in writes:
                buffer.upsert(f"{schema}.usage", _row(*write))

    def send_one(self, db: Producer, schema: str, write: Request) -> None:
        db.upsert(f"{schema}.usage", _row(*write))

    def statement(self, schema: str, write: Request) -> tuple[str, tuple[Any, ...]]:
        return upsert_sql(schema), (*write, write[1])

    def check(self, scratch: Scratch) -> int:
        times: dict[int, list[int]] = {}
        for tenant, milliseconds in self.writes():
            times.setdefault(tenant, []).append(milliseconds)
        # Each total is weighted by its tenant, so that a value in the wrong row shows.
        expected = tuple(sum((tenant + 1) * total(each) for tenant, each in times.items()) for total in (len, max, min))
        sums = ", ".join(f"sum((tenant + 1)::int8 * {name})" for name in ("requests", "slowest", "quickest"))
        scratch.expect("the usage", f"select {sums} from {scratch.schema}.usage", expected)
        return 0


def upsert_sql(schema: str) -> str:
    return f"""insert into {schema}.usage as old values (%s, 1, %s, %s) on conflict (tenant) do update
               set requests = old.requests + 1, slowest = greatest(old.slowest, excluded.slowest),
                   quickest = least(old.quickest, excluded.quickest)"""


def _row(tenant: int, milliseconds: int) -> dict[str, object]:
    return {"tenant": tenant, "requests": Add(1), "slowest": Greatest(milliseconds), "quickest": Least(milliseconds)}
