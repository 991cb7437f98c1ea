"""Buffered inserts that take turns among many tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import Style
from pgsluice_benchmarks.workloads.readings import Row, check_table, create_table, reading


@dataclass(frozen=True)
class Spread:
    count: int
    tables: int
    style: Style = "buffered"

    def create(self, scratch: Scratch) -> None:
        for table in range(self.tables):
            create_table(scratch, f"readings_{table}")

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Row]:
        return (reading(n, n) for n in range(1 + part, self.count + 1, parts))

    def send(self, db: Producer, schema: str, writes: Iterable[Row]) -> None:
        with db.buffered() as buffer:
            for row in writes:
                buffer.insert(f"{schema}.readings_{row['id'] % self.tables}", row)

    def check(self, scratch: Scratch) -> int:
        for table in range(self.tables):
            keys = range(table or self.tables, self.count + 1, self.tables)
            check_table(scratch, f"{scratch.schema}.readings_{table}", zip(keys, keys, strict=True))
        return 0
