"""Asks, as a write is recorded as failed, which version of its row there is. A retry compares with that. No I/O."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from uuid import UUID

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Row
from pgsluice_writer.decode.runs import Run
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement


def questions_about(runs: Iterable[Run]) -> Iterator[dict[str, object]]:
    """The first argument of `row_versions`. Only a unique key is looked up, since any other may take a scan."""
    for run in runs:
        statement, table = run.statement, run.statement.table
        if statement.verb in ("insert", "call"):
            continue
        if not table.exists and not table.lost_uses:
            yield {"key": absent_table_key(statement)}
        for row in run.block.rows if table.has_versions and not table.forbidden else ():
            if where := _unique_where(statement, row):
                yield {"key": row_key(statement, row), "table": table.name.sql, "where": where}


def row_key(statement: Statement, row: Row) -> str | None:
    """It is the same for every write that finds the row by these values, even after a column has been renamed."""
    if not (where := _unique_where(statement, row)):
        return None
    values = [where[name] for name in statement.table.columns if name in where]
    return hashlib.blake2b(ascii([statement.shape.table.name, *values]).encode(), digest_size=8).hexdigest()


def absent_table_key(statement: Statement) -> str:
    """It stands for every row of a table that had never existed."""
    return ascii(str(statement.shape.table))


def _unique_where(statement: Statement, row: Row) -> dict[str, str] | None:
    search = search_of(statement)
    if not (search and search.key):
        return None
    texts = {name: _text(row[search.compared[name]]) for name in search.key}
    return None if None in texts.values() else {name: text or "" for name, text in texts.items()}


def _text(value: object) -> str | None:
    if isinstance(value, Typed) and value.oid in oids.INTEGERS:
        return value.text
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, int):
        return str(value) if value.bit_length() < 512 else None
    return str(value) if isinstance(value, str | float | Decimal | UUID | date | time) else None
