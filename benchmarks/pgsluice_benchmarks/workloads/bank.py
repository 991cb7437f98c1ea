"""pgbench's tables at scale 1 and its default transaction, and increments of the rows that this updates."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.servers import Connection
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM

ROWS = {"accounts": 100_000, "tellers": 10, "branches": 1}

Increment = tuple[str, int]
"""A table, and the id of the row to which 1 is added."""


@dataclass(frozen=True)
class Bank:
    count: int

    def create(self, scratch: Scratch) -> None:
        for name, rows in ROWS.items():
            table = f"{scratch.schema}.{name}"
            scratch.connection.execute(
                f"create table {table} (id integer primary key, balance integer, filler char(84)) {NO_AUTOVACUUM};"
                f"insert into {table} select generate_series(1, {rows}), 0, ''; analyze {table}"
            )
        scratch.connection.execute(
            f"create table {scratch.schema}.history (account integer, teller integer, branch integer, delta integer,"
            f" at timestamp) {NO_AUTOVACUUM}"
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Increment]:
        chance = random.Random(1)
        increments = [(name, chance.randint(1, ROWS[name])) for name in chance.choices(list(ROWS), k=self.count)]
        return iter(increments[part::parts])

    def send_one(self, db: Producer, schema: str, write: Increment) -> None:
        db.increment(f"{schema}.{write[0]}", {"balance": 1}, where={"id": write[1]})

    def statement(self, schema: str, write: Increment) -> tuple[str, tuple[Any, ...]]:
        return _addition(schema, write[0]), (1, write[1])

    def check(self, scratch: Scratch) -> int:
        """Each table's total is what the transactions logged, and its increments."""
        for name, count in Counter(name for name, _ in self.writes()).items():
            logged = f"select coalesce(sum(delta), 0) from {scratch.schema}.history"
            scratch.expect(name, f"select sum(balance) - ({logged}) from {scratch.schema}.{name}", (count,))
        return 0


def run_transaction(connection: Connection, schema: str, chance: random.Random) -> None:
    account, teller, branch = (chance.randint(1, rows) for rows in ROWS.values())
    delta = chance.randint(-5000, 5000)
    with connection.transaction():
        connection.execute(_addition(schema, "accounts"), (delta, account))
        connection.execute(f"select balance from {schema}.accounts where id = %s", (account,))
        connection.execute(_addition(schema, "tellers"), (delta, teller))
        connection.execute(_addition(schema, "branches"), (delta, branch))
        logging = f"insert into {schema}.history values (%s, %s, %s, %s, current_timestamp)"
        connection.execute(logging, (account, teller, branch, delta))


def _addition(schema: str, table: str) -> str:
    return f"update {schema}.{table} set balance = balance + %s where id = %s"
