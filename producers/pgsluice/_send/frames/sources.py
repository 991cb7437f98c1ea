"""Reads a pandas, Polars or Arrow frame a slice at a time, so that no copy of the whole is ever made."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pgsluice._send.drafts import MAX_CHUNK_BYTES, rows_for_a_send
from pgsluice._send.frames import Chunk, Frame
from pgsluice._send.frames.arrow import check_type, pack_array
from pgsluice.errors import InvalidWrite
from pgsluice.wire.columns import Columns, Packed, bytes_of_names, pack, unpack
from pgsluice.wire.counting import MAX_VALUES, count_in_columns
from pgsluice.wire.message import MAX_MESSAGE_BYTES
from pgsluice.wire.rules import ColumnRule

# Converting a slice has a fixed cost for each column, which this many rows make small.
SLICE_ROWS = 32_768
# The first chunk shows how large the rows are.
FIRST_CHUNK_ROWS = 512

Slice = list[Any]
"""Each column is an Arrow array or, where pandas already holds Python objects, a list of them."""


class ArrowFrame(Frame):
    def __init__(self, table: object, frame: Any) -> None:
        self._table = table
        if hasattr(type(frame), "iloc"):
            self._slices = self._from_pandas(frame)
        elif hasattr(type(frame), "iter_slices"):
            self._slices = self._from_polars(frame)
        else:
            self._slices = iter(batch.columns for batch in self._checked_reader(frame))
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InvalidWrite(f"{table}: the frame has two columns named {repeated[0]!r}: rename or drop one")

    def chunks(self) -> Iterator[Chunk]:
        rows = FIRST_CHUNK_ROWS
        for columns in self._slices if self.names else ():
            start = 0
            while start < len(columns[0]):
                chunk = self._chunk([column[start : start + rows] for column in columns])
                count = chunk.columns[0].count
                rows = rows_for_a_send(count, chunk.size)
                if chunk.size > MAX_CHUNK_BYTES and count > 1:
                    continue
                if chunk.size > MAX_MESSAGE_BYTES:
                    raise InvalidWrite(f"{self._table}: a row is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
                if chunk.size > MAX_VALUES and count == 1 and count_in_columns(chunk.columns) > MAX_VALUES:
                    raise InvalidWrite(f"{self._table}: a row has more than {MAX_VALUES:,} values, counting list items")
                yield chunk
                start += count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for columns in self._slices:
            values = []
            for name, column in zip(self.names, columns, strict=True):
                with self._blaming(name):
                    values.append(column if isinstance(column, list) else unpack(pack_array(column)))
            for row in zip(*values, strict=True):
                yield dict(zip(self.names, row, strict=True))

    def _chunk(self, columns: Slice) -> Chunk:
        packed: list[Packed] = []
        for name, column in zip(self.names, columns, strict=True):
            with self._blaming(name):
                packed.append(pack(column) if isinstance(column, list) else pack_array(column))
        encoded = msgspec.msgpack.encode(Columns(packed))
        return Chunk(packed, encoded, len(encoded) + sum(map(bytes_of_names, packed)))

    def _checked_reader(self, frame: Any) -> Any:
        reader = frame if isinstance(frame, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(frame)
        self.names = tuple(reader.schema.names)
        for field in reader.schema:
            with self._blaming(field.name):
                check_type(field.type)
        return reader

    def _from_polars(self, frame: Any) -> Iterator[Slice]:
        for name, kind in frame.schema.items():
            with self._blaming(name):
                if kind.is_object():
                    raise InvalidWrite("holds Python objects: cast it to one of Polars' own types")
                pa.RecordBatchReader.from_stream(frame[name].head(0).to_frame())
        self._checked_reader(frame.head(0))
        readers = map(pa.RecordBatchReader.from_stream, frame.iter_slices(SLICE_ROWS))
        return (batch.columns for reader in readers for batch in reader)

    def _from_pandas(self, frame: Any) -> Iterator[Slice]:
        # An index with a name was a column once, and leaving it out would lose it.
        named = [frame.index.get_level_values(at) for at, name in enumerate(frame.index.names) if name is not None]
        levels = [level.to_series() for level in named if not _is_also_a_column(level, frame)]
        self.names = (*[level.name for level in levels], *frame.columns)
        columns = [*levels, *[column for _, column in frame.items()]]
        if len(frame) and not columns:
            raise InvalidWrite(f"{self._table}: the frame has rows but no columns")
        starts = range(0, len(frame), SLICE_ROWS)
        for name, column in zip(self.names, columns, strict=True):
            with self._blaming(name):
                if _holds_objects(column):
                    for start in starts:
                        self._check_objects(_objects(column.iloc[start : start + SLICE_ROWS]))
                else:
                    check_type(_array(column.iloc[:1]).type)
        return (self._pandas_slice(columns, start) for start in starts)

    def _check_objects(self, values: list[Any]) -> None:
        if any(issubclass(kind, ColumnRule) for kind in set(map(type, values))):
            self.has_rules = True
            values = [value.value if isinstance(value, ColumnRule) else value for value in values]
        pack(values)

    def _pandas_slice(self, columns: list[Any], start: int) -> Slice:
        converted: Slice = []
        for name, column in zip(self.names, columns, strict=True):
            with self._blaming(name):
                part = column.iloc[start : start + SLICE_ROWS]
                converted.append(_objects(part) if _holds_objects(part) else _array(part))
        return converted

    @contextmanager
    def _blaming(self, name: object) -> Iterator[None]:
        try:
            yield
        except InvalidWrite as error:
            raise InvalidWrite(f"{self._table}: the frame's column {name!r} {error}") from None
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InvalidWrite(
                f"{self._table}: the frame's column {name!r} cannot be stored, so cast it: {error}"
            ) from None


def _holds_objects(column: Any) -> bool:
    """Arrow would guess one type for them all, and give each dict the keys of every other."""
    return str(getattr(column.dtype, "categories", column).dtype) == "object"


def _objects(column: Any) -> list[Any]:
    values = [None if is_missing else value for value, is_missing in zip(column, column.isna().tolist(), strict=True)]
    is_nested = any(kind is list or hasattr(kind, "tolist") for kind in set(map(type, values)))
    return list(map(_checked_items, values)) if is_nested else values


def _checked_items(value: Any) -> Any:
    """pandas holds Parquet's lists and maps as Python objects, and loses something of each on the way."""
    kind = value.dtype.kind if getattr(value, "ndim", 0) == 1 else ""
    if kind == "M" or (type(value) is list and value and type(value[0]) is tuple):
        what = "arrays of times that may have lost their zone" if kind else "lists of tuples, which may have been maps"
        raise InvalidWrite(f'holds {what}: read it with dtype_backend="pyarrow", or convert its values')
    return [None if math.isnan(item) else item for item in value] if kind == "f" else value


def _is_also_a_column(level: Any, frame: Any) -> bool:
    return any(name == level.name and column.array.equals(level.array) for name, column in frame.items())


def _array(column: Any) -> Any:
    array = pa.array(column, from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float32()) if pa.types.is_float16(array.type) else array
        return pc.if_else(pc.is_nan(array), None, array)
    return array
