"""Compares twins whose tables hold generated values, as far as the contract promises them.

| Column | Holds | The twins must agree on |
| --- | --- | --- |
| `id` from a sequence, `ticket` | `nextval` | The rank within the table |
| `created_at` | `now()` | The rank within the table, ties included. Rows that share a time alone do so in any table |
| `tx` | The transaction's id | Which rows share a value, in all tables together |
| `clock` | `clock_timestamp()` | The order within the table, though two rows may fall in one microsecond |
| `updated_at` | A trigger's stamp | Whether it is before, at or after `created_at`. It never runs back in a `log_` |
| Any other | | The value |
"""

from itertools import pairwise
from typing import NamedTuple

_TABLES = """select relname, atthasdef or attidentity <> '' from pg_class join pg_attribute on attrelid = pg_class.oid
             where relnamespace = 'public'::regnamespace and relkind in ('r', 'p') and not relispartition
               and attname = 'id' order by 1"""


class Row(NamedTuple):
    table: str
    id: int
    account: int
    n: int
    seen: int
    tx: int
    ticket: int
    created_at: object
    updated_at: object
    clock: object


def tables_of(connection):
    """For each table's name, whether a sequence gives its ids."""
    return dict(connection.execute(_TABLES))


def rows_of(connection, tables):
    selects = (f"select '{table}', {', '.join(Row._fields[1:])} from {table}" for table in tables)
    return [Row(*row) for row in connection.execute(" union all ".join(selects) + " order by 1, 2")]


def with_cached_tickets(rows):
    """Each session has its own range of a cached sequence, so only equal values mean anything."""
    first_seen = {None: None}
    return [row._replace(ticket=first_seen.setdefault(row.ticket, len(first_seen))) for row in rows]


def assert_same_rows(batched, alone, tables):
    ours, theirs = _ranked(batched, tables), _ranked(alone, tables)
    if ours != theirs:
        only = [[row for row in one if row not in other][:6] for one, other in ((ours, theirs), (theirs, ours))]
        lines = [f"{side} {row}" for side, rows in zip(("batched", "alone  "), only, strict=True) for row in rows]
        raise AssertionError("\n".join(["the tables differ:", *lines]))
    pairs, times = list(zip(batched, alone, strict=True)), {}
    for row, twin in pairs:
        assert times.setdefault(twin.created_at, row.created_at) == row.created_at, f"the times differ: {row}"
    for table in tables:
        clocks = sorted((twin.clock, row.clock) for row, twin in pairs if row.table == table and row.clock)
        assert all(one[1] <= other[1] for one, other in pairwise(clocks)), f"the clocks differ in {table}"
    stamps = {}
    for row in batched:
        if row.table.startswith("log_") and row.updated_at and row.account is not None:
            place = row.table, row.account
            assert row.updated_at >= stamps.get(place, row.updated_at), f"the stamps differ: time ran back for {row}"
            stamps[place] = row.updated_at


def _ranked(rows, tables):
    result, transactions = [], {None: None}
    for table, has_drawn_ids in tables.items():
        own = [row for row in rows if row.table == table]
        ranks = {name: _ranks(own, name) for name in ("ticket", "created_at", *["id"] * has_drawn_ids)}
        for row in own:
            both = row.updated_at and row.created_at
            order = (row.updated_at > row.created_at) - (row.updated_at < row.created_at) if both else "set"
            result.append(
                row._replace(
                    tx=transactions.setdefault(row.tx, len(transactions)),
                    updated_at=row.updated_at and order,
                    clock=row.clock and "set",
                    **{name: ranks[name].get(getattr(row, name)) for name in ranks},
                )
            )
    return result


def _ranks(rows, column):
    return {value: rank for rank, value in enumerate(sorted({getattr(row, column) for row in rows} - {None}))}
