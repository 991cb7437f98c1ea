"""What a careful programmer would write instead: psycopg on one connection, with no queue.

Each function turns the writes into the form that it likes best, and returns the part that is timed.
psycopg prepares a statement once it has run five times.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psycopg

from pgsluice_benchmarks.servers import Connection
from pgsluice_benchmarks.workloads import metering
from pgsluice_benchmarks.workloads.orders import Order
from pgsluice_benchmarks.workloads.readings import Row

Timed = Callable[[], None]
Direct = Callable[[Connection, str, Iterable[Any]], Timed]

TYPES = ["int8", "int4", "float8", "text", "timestamptz"]
# The largest batch that pgsluice makes of five columns, so that both commit equally often.
BATCH_ROWS = 65_535 // len(TYPES)
UNNEST = f"unnest({', '.join(f'%b::{name}[]' for name in TYPES)}) as new (id, n, value, label, at)"
FIVE_VALUES = "values (%s, %s, %s, %s, %s)"
ON_CONFLICT = (
    "on conflict (id) do update set n = excluded.n, value = excluded.value, label = excluded.label, at = excluded.at"
)


def binary_copy(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    """One COPY, and one commit, for all of the rows."""
    rows = _tuples(writes)

    def run() -> None:
        with connection.cursor().copy(f"copy {schema}.readings from stdin (format binary)") as copy:
            copy.set_types(TYPES)
            for row in rows:
                copy.write_row(row)

    return run


def unnest_upserts(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    return _in_batches(connection, f"insert into {schema}.readings select * from {UNNEST} {ON_CONFLICT}", writes)


def unnest_updates(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    query = (
        f"update {schema}.readings set n = new.n, value = new.value, label = new.label, at = new.at"
        f" from {UNNEST} where readings.id = new.id"
    )
    return _in_batches(connection, query, writes)


def single_inserts(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    return _one_by_one(connection, f"insert into {schema}.readings {FIVE_VALUES}", _tuples(writes))


def single_upserts(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    query = f"insert into {schema}.readings {FIVE_VALUES} {ON_CONFLICT}"
    return _one_by_one(connection, query, _tuples(writes))


def single_calls(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    return _one_by_one(connection, f"select {schema}.add_reading(%s, %s, %s, %s, %s)", _tuples(writes))


def single_increments(connection: Connection, schema: str, writes: Iterable[int]) -> Timed:
    query = f"update {schema}.counters set hits = hits + %s where id = %s"
    return _one_by_one(connection, query, [(1, key) for key in writes])


def single_requests(connection: Connection, schema: str, writes: Iterable[metering.Request]) -> Timed:
    return _one_by_one(connection, metering.upsert_sql(schema), [(*write, write[1]) for write in writes])


def tenants_inserts(connection: Connection, schema: str, writes: Iterable[Row]) -> Timed:
    rows, cursor = _tuples(writes), connection.cursor()

    def run() -> None:
        for row in rows:
            with connection.transaction():
                cursor.execute("select set_config('app.tenant', %s, true)", [str(row[-1])])
                cursor.execute(f"insert into {schema}.readings values (%s, %s, %s, %s, %s, %s)", row)

    return run


def single_orders(connection: Connection, schema: str, writes: Iterable[Order]) -> Timed:
    orders = [(tuple(order.values()), _tuples(items)) for order, items in writes]
    cursor = connection.cursor()

    def run() -> None:
        for order, items in orders:
            with connection.transaction():
                cursor.execute(f"insert into {schema}.orders {FIVE_VALUES}", order)
                for item in items:
                    cursor.execute(f"insert into {schema}.items {FIVE_VALUES}", item)
            cursor.execute(f"update {schema}.orders set status = %s where id = %s", ("paid", order[0]))

    return run


def _in_batches(connection: Connection, query: str, writes: Iterable[Row]) -> Timed:
    rows = _tuples(writes)

    def run() -> None:
        for start in range(0, len(rows), BATCH_ROWS):
            # One statement cannot write a key twice. Sorting by key is worth a fifth on upserts.
            batch = sorted({row[0]: row for row in rows[start : start + BATCH_ROWS]}.values())
            connection.execute(query, [list(column) for column in zip(*batch, strict=True)])

    return run


def _one_by_one(connection: Connection, query: str, rows: list[tuple[Any, ...]]) -> Timed:
    cursor = connection.cursor()

    def run() -> None:
        for row in rows:
            with suppress(psycopg.errors.CheckViolation):
                cursor.execute(query, row)

    return run


def _tuples(rows: Iterable[Row]) -> list[tuple[Any, ...]]:
    return [tuple(row.values()) for row in rows]
