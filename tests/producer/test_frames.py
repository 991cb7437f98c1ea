"""What each library's own types become, and which columns are refused."""

import math
import tracemalloc
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pgsluice import Add, InvalidWrite, WriteFailed
from pgsluice._send.frames import arrow
from pgsluice.testing import RecordingProducer
from support.twins import drain_here, serve_here

LAST_NANOSECOND = pd.to_datetime(["1969-12-31 23:59:59.999999999", None])
LAST_MICROSECOND = datetime(1969, 12, 31, 23, 59, 59, 999999)
OSLO = pa.timestamp("s", "Europe/Oslo")
COLUMNS = {
    "nullable integers": (pd.array([1, None], "Int64"), [1, None]),
    "integers held as floats": (pd.Series([7, None]), [7.0, None]),
    "pandas' NaN in an Arrow column": (pd.arrays.ArrowExtensionArray(pa.array([math.nan, 1.0])), [None, 1.0]),
    "NaN among objects": (pd.Series([{"a": 1}, math.nan, {"b": 2}]), [{"a": 1}, None, {"b": 2}]),
    "NumPy's booleans": (np.array([True, False]), [True, False]),
    "pandas' text": (pd.Series(["é", None, ""]), ["é", None, ""]),
    "a categorical": (pd.Categorical(["b", None, "a"]), ["b", None, "a"]),
    "a categorical of dates": (pd.Categorical([date(2030, 1, 1), None]), [date(2030, 1, 1), None]),
    "nanoseconds": (LAST_NANOSECOND, [LAST_MICROSECOND, None]),
    "a zone": (
        LAST_NANOSECOND.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        [LAST_MICROSECOND.replace(tzinfo=UTC), None],
    ),
    "a negative duration": (pd.to_timedelta([-1], "ns"), [timedelta(microseconds=-1)]),
    "Polars' categorical": (pl.Series(["b", None], dtype=pl.Categorical), ["b", None]),
    "Polars' enum": (pl.Series(["b", None], dtype=pl.Enum(["a", "b"])), ["b", None]),
    "Polars' array": (pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)), [[1, 2], None]),
    "Polars' time": (pl.Series([time(1, 2, 3, 4)]), [time(1, 2, 3, 4)]),
    "Polars' nulls": (pl.Series([None, None]), [None, None]),
    "decimals": (pa.array([Decimal("1.10"), None], pa.decimal256(50, 2)), [Decimal("1.10"), None]),
    "a dictionary of views": (pa.DictionaryArray.from_arrays([0], pa.array([b"x"], pa.binary_view())), [b"x"]),
    "NaN in an array among objects": (pd.Series([np.array([1.0, math.nan])]), [[1.0, None]]),
    "half floats": (pa.array(np.array([1.5], np.float16)), [1.5]),
    "dates in milliseconds": (pa.array([date(1960, 1, 2)], pa.date64()), [date(1960, 1, 2)]),
    "times in seconds": (pa.array([time(1, 2, 3)], pa.time32("s")), [time(1, 2, 3)]),
    "a slice of nested lists": (pa.array([[[9]], [[1], []], None, [[2, 3]]])[1:], [[[1], []], None, [[2, 3]]]),
    "lists of structs": (pa.array([[{"a": 1.5}, None], []]), [[{"a": 1.5}, None], []]),
    "a slice of structs": (pa.array([{"a": "x"}, None, {"a": "y"}])[1:], [None, {"a": "y"}]),
    "a slice of bytes": (pa.array([b"ab", None, b"\0\1"], pa.binary(2))[1:], [None, b"\0\1"]),
}
MAP = pa.map_(pa.string(), pa.int8())
NEED_OBJECTS = {
    "maps": (pa.array([[("a", 1), ("b", None)], [], None], MAP), [{"a": 1, "b": None}, {}, None]),
    "a map in a struct": (pa.array([{"m": [("a", 1)]}], pa.struct([("m", MAP)])), [{"m": {"a": 1}}]),
    "pandas' Arrow map": (pd.arrays.ArrowExtensionArray(pa.array([[("a", 1)]], MAP)), [{"a": 1}]),
    "a large unsigned integer": (pa.array([2**64 - 1], pa.uint64()), [2**64 - 1]),
    "the last day": (pa.array([datetime(9999, 12, 31)]), [datetime(9999, 12, 31)]),
    "the last second": (
        pa.array([datetime(9999, 12, 31, 23, tzinfo=UTC)], OSLO),
        [datetime(9999, 12, 31, 23, tzinfo=UTC)],
    ),
    "a zone in a struct": (pa.array([{"at": 0}], pa.struct([("at", OSLO)])), [{"at": "1970-01-01T01:00:00+01:00"}]),
}
REFUSED = {
    "complex": np.array([1j]),
    "period": pd.period_range("2030", periods=1, freq="D"),
    "interval": pd.interval_range(0, 1),
    "an object after many good ones": pd.Series([1] * 40_000 + [object()]),
    "Polars' object": pl.Series([object()]),
    "Polars' 128 bits": pl.Series([1], dtype=pl.Int128),
    "a map with a key twice": pa.array([[("a", 1), ("a", 2)]], MAP),
    "a map of bytes": pa.array([[("a", b"x")]], pa.map_(pa.string(), pa.binary())),
    "a map through pandas": pd.Series([[("a", 1)]]),
    "times that have lost their zone": pa.array([[0]], pa.list_(OSLO)).to_pandas(),
    "JSON in a struct": pa.StructArray.from_arrays([pa.array(["{}"], pa.json_())], ["j"]),
    "bytes in a struct": pa.array([{"a": [b"x"]}]),
}


def frame_of(column):
    if isinstance(column, pa.Array):
        return pa.table({"odd": column})
    return (pl.DataFrame if isinstance(column, pl.Series) else pd.DataFrame)({"odd": column})


def sent(frame):
    db = RecordingProducer()
    assert db.insert_many("t", frame).rows == len(db.writes)
    return [write.values for write in db.writes]


@pytest.mark.parametrize("name", COLUMNS | NEED_OBJECTS)
def test_a_column_is_sent_as_the_values_that_it_stands_for(name, monkeypatch):
    column, expected = (COLUMNS | NEED_OBJECTS)[name]
    as_objects, pack = [], arrow.pack
    monkeypatch.setattr(arrow, "pack", lambda values: (as_objects.extend(values), pack(values))[1])
    assert repr([row["odd"] for row in sent(frame_of(column))]) == repr(expected)
    assert bool(as_objects) == (name in NEED_OBJECTS)


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_column_is_refused_by_name_before_anything_is_sent(name):
    db = RecordingProducer()
    with pytest.raises(InvalidWrite, match="column 'odd'"):
        db.insert_many("t", frame_of(REFUSED[name]))
    assert db.writes == []


def test_nan_is_a_value_in_arrow_and_polars():
    for column in (pa.array([math.nan]), pl.Series([math.nan])):
        assert math.isnan(sent(frame_of(column))[0]["odd"])


def test_the_names_of_a_pandas_frame():
    frame = pd.DataFrame({"id": [5], "n": [6]})
    assert sent(frame.set_index("id")) == sent(frame.set_index("id", drop=False)) == [{"id": 5, "n": 6}]
    assert sent(frame[:0]) == sent(pd.DataFrame()) == []
    assert sent(pd.Series([{"id": 5}])) == [{"id": 5}]
    with pytest.raises(InvalidWrite, match="two columns named 'id'"):
        sent(frame[["id", "id"]])
    with pytest.raises(InvalidWrite, match="two columns named 'id'"):
        sent(frame.groupby("id").agg(id=("n", "sum")))
    with pytest.raises(InvalidWrite, match="no columns"):
        sent(frame[[]])
    with pytest.raises(InvalidWrite, match="column name"):
        sent(pd.DataFrame([[1]]))


def test_a_frame_may_hold_column_rules():
    db = RecordingProducer()
    db.upsert_many("t", pd.DataFrame({"id": [1, 2], "n": [Add(5), 6]}))
    assert [write.values for write in db.writes] == [{"id": 1, "n": Add(5)}, {"id": 2, "n": 6}]


@pytest.mark.parametrize(
    ("rows", "fix"), [(pl.LazyFrame({"n": [1]}), "collect"), ([pa.table({"n": [1]})], "each frame")]
)
def test_what_is_nearly_a_frame_is_refused_with_the_fix(rows, fix):
    with pytest.raises(InvalidWrite, match=fix):
        sent(rows)


def test_frames_work_in_each_bulk_method_and_each_writer(any_stack):
    any_stack.sql("create table t (id int primary key, n int check (n >= 0))")
    db = any_stack.producer()
    loaded = db.insert_many("t", pd.DataFrame({"id": range(20_000), "n": [None] * 19_000 + [-1] + [1] * 999}))
    with db.buffered() as buffer:
        buffer.upsert_many("t", pl.DataFrame({"id": [0, 20_000], "n": [2, 2]}))
    db.background().update_many("t", pa.record_batch({"id": [1], "n": [3]}))
    with db.transaction() as transaction:
        transaction.delete_many("t", pa.table({"id": [n for n in range(3, 20_000) if n != 19_000]}))
    with serve_here(any_stack), pytest.raises(WriteFailed, match="index 19000"):
        loaded.wait(30)
    drain_here(any_stack)
    assert any_stack.sql("table t order by id") == [(0, 2), (1, 3), (2, None), (20_000, 2)]
    any_stack.cli("failed", "retry", "--all", "--set", "n=4", "--overwrite", "--yes")
    assert any_stack.value("select n from t where id = 19000") == 4


def test_a_reader_is_streamed_in_bounded_memory(stack):
    batch = pa.record_batch({"text": ["x" * 1000] * 2000})
    db = stack.producer()
    db.insert_many("t", batch)
    tracemalloc.start()
    try:
        receipt = db.insert_many("t", pa.RecordBatchReader.from_batches(batch.schema, [batch] * 20))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert receipt.rows == 40_000 and peak_bytes < 5 * batch.nbytes


def test_a_long_list_is_packed_in_stretches_and_odd_rows_still_count_one_by_one():
    rows = [{"id": n, "doc": {"n": n}} for n in range(3000)]
    rows[300], rows[900]["doc"] = {"doc": 1, "id": 2}, "x" * (2 << 20)
    assert [list(row.items()) for row in sent(rows)] == [list(row.items()) for row in rows]
    rows[2500]["doc"] = object()
    with pytest.raises(InvalidWrite, match="'doc'") as refused:
        sent(rows)
    assert refused.value.accepted == 2500
