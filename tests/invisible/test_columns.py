"""The same data, sent as rows, as columns and as each kind of frame, leaves what one write at a time would."""

import math
import os
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from random import Random
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from psycopg.types.json import Jsonb

from pgsluice._send import bulk, drafts
from pgsluice._send.frames import sources
from pgsluice_writer.commit import execute
from pgsluice_writer.forms import framing
from pgsluice_writer.order import rounds
from support import QUEUES
from support.alone import Alone
from support.twins import Twins, start_at_full_size

CASES, MOST_ROWS = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 20)), 40
NOON = datetime(2030, 3, 4, 12, 0, 0, 123456)


class Kind(NamedTuple):
    arrow: pa.DataType
    targets: list[str]
    """The types of column that its values are sent to."""
    usual: list
    odd: tuple = ()
    """These may fail, or need another way to travel."""


KINDS = [
    Kind(pa.int64(), ["int2", "int4", "int8", "numeric", "float8", "text", "positive"], [1, 7, 300], (-1, -129, 2**40)),
    Kind(pa.int64(), ["int4", "int8"], [-(2**31), 2**31 - 1, -128, 127, 128, 0], (2**31, -(2**63), 2**63 - 1)),
    Kind(pa.float64(), ["float8", "float4", "numeric(5,2)"], [1.5, -0.0, 0.1, 1 / 3], (1e300, math.inf)),
    Kind(pa.float64(), ["int4", "int8"], [7.0, -3.0, 0.0], (2.5, 3e10)),
    Kind(
        pa.float32(),
        ["float4", "float8", "numeric", "text"],
        [np.float32(0.1), np.float32(-3e38)],
        (np.float32("inf"),),
    ),
    Kind(pa.bool_(), ["bool", "text"], [True, False]),
    Kind(
        pa.string(), ["text", "varchar(4)", "char(4)"], ["", "a", "é😀", "NULL", '\\"%b'], ("a\0b", "x" * 300, "b     ")
    ),
    Kind(pa.string(), ["mood", "date", "jsonb"], ["2030-01-02", "1"], ("nonsense",)),
    Kind(pa.date32(), ["date", "timestamp"], [date(1969, 1, 1), date(2030, 1, 2)], (date.min, date.max)),
    Kind(
        pa.timestamp("us"),
        ["timestamp", "timestamp(0)", "timestamptz", "date"],
        [NOON, datetime(1969, 12, 31, 23, 59, 59, 999999)],
        (datetime(9999, 12, 31), datetime(2, 1, 1)),
    ),
    Kind(
        pa.timestamp("us", "UTC"),
        ["timestamptz", "timestamptz(3)", "timestamp"],
        [NOON.replace(tzinfo=UTC), datetime(1950, 1, 1, tzinfo=timezone(timedelta(hours=5)))],
    ),
    Kind(pa.time64("us"), ["time"], [time(0), time(23, 59, 59, 999999)]),
    Kind(pa.duration("us"), ["interval"], [timedelta(days=2, seconds=5), timedelta(microseconds=-1)]),
    Kind(pa.decimal128(9, 2), ["numeric", "numeric(3,1)"], [Decimal("1.50"), Decimal("-0.05")], (Decimal("1000.00"),)),
    Kind(pa.uuid(), ["uuid"], [UUID(int=1), UUID(int=2**127 + 5)]),
    Kind(pa.binary(), ["bytea"], [b"", b"\0\xff%b"]),
    Kind(pa.list_(pa.int64()), ["int4[]", "jsonb"], [[1, 2], [3, None], []], ([2**40],)),
    Kind(pa.list_(pa.string()), ["text[]", "jsonb"], [["a", ""], ["NULL"]]),
    Kind(
        pa.struct([("z", pa.int64()), ("a", pa.list_(pa.string()))]),
        ["jsonb"],
        [{"z": 1, "a": ["x"]}, {"z": None, "a": None}],
    ),
]
TYPES = "create type mood as enum ('2030-01-02', '1'); create domain positive as int check (value > 0);"


def generated_case(random):
    kinds = random.sample(KINDS, random.randint(1, 3))
    targets = {f"c{at}": random.choice(kind.targets) for at, kind in enumerate(kinds)}
    columns = ", ".join(f"{name} {target}" for name, target in targets.items())
    operation = random.choice(["insert_many", "insert_many", "upsert_many", "update_many"])
    ddl = f"{TYPES} create table t (id int primary key, {columns}); insert into t (id) select generate_series(0, 9)"
    odd_share, null_share = random.choice([0, 0, 0.1]), random.choice([0, 0.3])

    def value(kind):
        if random.random() < null_share:
            return None
        return random.choice(kind.odd if kind.odd and random.random() < odd_share else kind.usual)

    count = random.randint(1, MOST_ROWS)
    is_new = operation == "insert_many" and not odd_share
    keys = range(100, 100 + 10 * count, 10) if is_new else random.choices(range(2 * count), k=count)
    rows = [{"id": key} | {f"c{at}": value(kind) for at, kind in enumerate(kinds)} for key in keys]
    schema = pa.schema([("id", pa.int64()), *((f"c{at}", kind.arrow) for at, kind in enumerate(kinds))])
    return ddl, targets, operation, rows, schema


def for_psycopg(rows, targets):
    """It has to be told that a list is JSON."""
    return [
        {
            name: Jsonb(value) if isinstance(value, list) and targets[name] == "jsonb" else value
            for name, value in row.items()
        }
        for row in rows
    ]


def as_arrow(rows, schema):
    columns = [[row[field.name] for row in rows] for field in schema]
    columns = [[each.bytes if isinstance(each, UUID) else each for each in column] for column in columns]
    return pa.table(columns, schema)


def as_polars(rows, schema):
    table = as_arrow(rows, schema)
    return table.to_reader(7) if pa.uuid() in schema.types else pl.from_arrow(table)


WAYS = {
    "rows": lambda rows, schema: rows,
    "columns": lambda rows, schema: iter(rows),
    "columns of a list": lambda rows, schema: rows,
    "arrow": as_arrow,
    "polars": as_polars,
    "pandas of objects": lambda rows, schema: pd.DataFrame(rows, dtype=object),
    "pandas of arrow": lambda rows, schema: as_arrow(rows, schema).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.timeout(180 + 2 * CASES)
@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.long
def test_every_way_of_sending_gives_the_same_tables_and_failures(postgres, queue, monkeypatch):
    start_at_full_size(monkeypatch)
    monkeypatch.setattr(execute, "MIN_UNNEST_ROWS", 2)
    monkeypatch.setattr(framing, "CUT_ROWS", 4)
    monkeypatch.setattr(sources, "FIRST_CHUNK_ROWS", 5)
    monkeypatch.setattr(bulk, "FIRST_STRETCH_ROWS", 5)
    reached, framed = set(), framing._framed
    monkeypatch.setattr(framing, "_framed", lambda fields, rows: (reached.add("framed"), framed(fields, rows))[1])
    with Twins(postgres, queue) as twins:
        for number in range(CASES):
            random = Random(f"{queue} {number}")
            ddl, targets, operation, rows, schema = generated_case(random)
            monkeypatch.setattr(execute, "MIN_COPY_ROWS", random.choice([2, 1000]))
            monkeypatch.setattr(rounds, "MIN_REPEATS", 8)
            twins.create(ddl, twins.alone)
            getattr(reference := Alone(twins.alone), operation)("t", for_psycopg(rows, targets))
            for way, convert in WAYS.items():
                for module in (drafts, bulk):
                    monkeypatch.setattr(module, "MIN_COLUMN_ROWS", 1 if way.startswith("columns") else 1000)
                twins.create(ddl, twins.batched)
                given = convert(rows, schema)
                try:
                    failed = twins.compare(lambda db: getattr(db, operation)("t", given), reference.failures)  # noqa: B023
                except Exception as error:
                    error.add_note(f"case {number} as {way}: {ddl} {operation} {rows}")
                    raise
                reached |= {*twins.recorder.forms, *(["failures"] if failed else [])}
    # Whether these few rows are merged depends on how they fall into batches. `test_hot_rows.py` requires merging.
    assert reached - {"merged"} == {"copy", "unnest", "reference", "failures", "framed"}
