"""Checks a method's arguments once for each shape, and encodes the rows of that shape."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.json_text import fields_of
from pgsluice.wire.message import MAX_MESSAGE_BYTES
from pgsluice.wire.names import Kind, Target, channel_of, parse_target
from pgsluice.wire.rules import Rules, split_rules
from pgsluice.wire.shape import Operation, Shape, check_shape
from pgsluice.wire.values import encode_row

Key = str | Sequence[str] | None
Columns = tuple[str, ...]
Row = Any
"""A mapping, dataclass, msgspec Struct, named tuple or Pydantic model."""
Rows = Iterable[Row] | AsyncIterable[Row]


class Layout:
    """A valid shape, with what sending it needs worked out."""

    __slots__ = ("channel", "encoded", "shape", "width")

    def __init__(self, kind: Kind, shape: Shape) -> None:
        self.shape, self.width = shape, shape.width
        self.channel = channel_of(kind, {shape.table})
        self.encoded = msgspec.Raw(msgspec.msgpack.encode(shape))

    def encode(self, values: Sequence[Any]) -> bytes:
        try:
            row = encode_row(values)
        except InvalidWrite:
            self._blame_column(values)
            raise
        if len(row) > MAX_MESSAGE_BYTES:
            raise InvalidWrite(
                f"{self.shape.table}: the write takes {len(row) >> 20} MiB, over the limit of "
                f"{MAX_MESSAGE_BYTES >> 20} MiB: write so large a value to the database directly"
            )
        return row

    def _blame_column(self, values: Sequence[Any]) -> None:
        for number, (column, value) in enumerate(zip(self.shape.columns + self.shape.where, values, strict=True)):
            try:
                encode_row([value])
            except InvalidWrite as error:
                what = repr(column) if column else f"argument {number + 1}"
                raise InvalidWrite(f"{self.shape.table}: the value of {what} {error}") from None


LayoutFor = Callable[[Columns, Rules], Layout]


class RowSplitter:
    """Parts each row of a `*_many` call into layout and values. The columns may change from row to row."""

    def __init__(self, table: Target, layout_for: LayoutFor, rows: Rows, takes_rules: bool = False) -> None:
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable | AsyncIterable):
            raise InvalidWrite(f"{table}: pass an iterable of rows, not a {type(rows).__name__}")
        self.table, self._layout_for, self._takes_rules = table, layout_for, takes_rules
        self._last: tuple[Columns, Rules, Layout] | None = None

    def split(self, row: Row) -> tuple[Layout, tuple[object, ...]]:
        if type(row) is not dict:
            row = as_mapping(self.table, row)
        rules, values = split_rules(row.values()) if self._takes_rules else ((), tuple(row.values()))
        columns, last = tuple(row), self._last
        if last is None or last[0] != columns or last[1] != rules:
            self._last = last = columns, rules, self._layout_for(columns, rules)
        return last[2], values


def layout_of(kind: Kind, operation: Operation, table: Target, *details: Any) -> Layout:
    """`details` are the remaining arguments of `_checked_layout`."""
    try:
        return _checked_layout(kind, operation, table, *details)
    except TypeError:
        raise InvalidWrite(f"{table!r}: names and options must be strings, or tuples of strings") from None


# Rows with optional columns have many shapes; the bound keeps generated names from piling up.
@lru_cache(maxsize=4096)
def _checked_layout(
    kind: Kind,
    operation: Operation,
    table: Target,
    columns: Columns,
    where: Columns | None = None,
    key: Columns = (),
    on_conflict: str | None = None,
    create: bool = False,
    if_newer: str | None = None,
    rules: Rules = (),
) -> Layout:
    name = parse_target(table)
    if on_conflict not in (None, "ignore"):
        raise InvalidWrite(f'{name}: on_conflict is "ignore" or None; to overwrite, use upsert')
    if where == ():
        raise InvalidWrite(f"{name}: an empty `where` would {operation} every row: name at least one column")
    shape = Shape(operation, name, columns, where or (), key, bool(on_conflict), bool(create), if_newer, rules)
    check_shape(shape)
    return Layout(kind, shape)


def key_columns(table: Target, key: Key) -> Columns:
    if key is None:
        return ()
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, list | tuple) or not key:
        raise InvalidWrite(f"{table}: `key` is a column's name or a tuple of names; omit it for the primary key")
    return tuple(key)


def as_mapping(table: Target, row: object, role: str = "a row") -> Mapping[str, Any]:
    if type(row) is dict:
        return row
    if (fields := fields_of(row)) is None:
        raise InvalidWrite(f"{table}: {role} must be a mapping, dataclass, Struct or model, not {type(row).__name__}")
    return fields
