"""Inserts that are spread over many tables."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import Style
from pgsluice_benchmarks.workloads.readings import Row, check_table, create_table, reading


@dataclass(frozen=True)
class Spread:
    """They are buffered, and take turns among the tables."""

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
                buffer.insert(self._table(schema, row), row)

    def check(self, scratch: Scratch) -> int:
        for table in range(self.tables):
            keys = range(table or self.tables, self.count + 1, self.tables)
            check_table(scratch, f"{scratch.schema}.readings_{table}", zip(keys, keys, strict=True))
        return 0

    def _table(self, schema: str, row: Row) -> str:
        return f"{schema}.readings_{row['id'] % self.tables}"


@dataclass(frozen=True)
class TableByTable(Spread):
    """All of one table's rows come before the next table's."""

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Row]:
        return iter(sorted(super().writes(part, parts), key=lambda row: row["id"] % self.tables))


@dataclass(frozen=True)
class Scattered(Spread):
    """They are sent singly, each to a table at random."""

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Row]:
        rows = list(super().writes())
        random.Random(1).shuffle(rows)
        return iter(rows[part::parts])

    def send_one(self, db: Producer, schema: str, write: Row) -> None:
        db.insert(self._table(schema, write), write)

    def statement(self, schema: str, write: Row) -> tuple[str, tuple[Any, ...]]:
        return f"insert into {self._table(schema, write)} values (%s, %s, %s, %s, %s)", tuple(write.values())
