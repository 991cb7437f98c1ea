"""Checks a method's arguments once for each shape, and encodes the rows of that shape."""

import re
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import zip_longest
from types import NoneType
from typing import Any, Protocol
from uuid import UUID

import msgspec

from pgsluice._send.orm import model_of
from pgsluice._send.orm.model import Use
from pgsluice._send.records import Row, Target, as_row
from pgsluice.errors import InvalidWrite
from pgsluice.wire.counting import MAX_VALUES, count_in_rows
from pgsluice.wire.message import MAX_MESSAGE_BYTES
from pgsluice.wire.names import Index, Kind, channel_of, check_identifier, parse_target, plain_str
from pgsluice.wire.rules import ColumnRule, Rules, split_rules
from pgsluice.wire.shape import Operation, Shape, check_shape
from pgsluice.wire.values import encode_row


class ArrowStream(Protocol):
    """A pandas, Polars or Arrow frame."""

    def __arrow_c_stream__(self) -> object: ...


Rows = Iterable[Row] | AsyncIterable[Row]
Names = str | Sequence[str] | None
"""One column, or several."""
Columns = tuple[str, ...]
Held = bytes | Sequence[Any]
"""A row that is ready to send: encoded, or as values that are sure to encode."""

MAX_HELD_BYTES = 1 << 20
_UNCHANGING = frozenset({NoneType, bool, int, float, str, bytes, Decimal, UUID, date, time, datetime, timedelta})
# These are Django's, and hardly any column is named so.
_LOOKUP = re.compile(r"__(in|[gl]te?|isnull|i?(exact|contains|startswith|endswith))$")
_roughly_encoded = msgspec.msgpack.encode


class Layout:
    """A valid shape, with what sending it needs worked out."""

    __slots__ = ("channel", "column_of", "encoded", "shape", "width")

    def __init__(self, kind: Kind, shape: Shape, column_of: Callable[[str], str] = plain_str) -> None:
        """`column_of` gives the column of an ORM's attribute."""
        self.shape, self.width, self.column_of = shape, shape.width, column_of
        self.channel = channel_of(kind, {shape.table}, shape.mentions)
        self.encoded = msgspec.Raw(msgspec.msgpack.encode(msgspec.to_builtins(shape)))  # Its map is then shortest.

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
        if len(row) > MAX_VALUES and count_in_rows([row]) > MAX_VALUES:
            raise InvalidWrite(
                f"{self.shape.table}: the write has more than {MAX_VALUES:,} values, counting its lists' items: "
                "split it, or pass a long array as its text"
            )
        return row

    def hold(self, values: Sequence[Any]) -> tuple[Held, int]:
        """As `encode`, with the size. Values that cannot change are kept, since many such rows go as columns."""
        for value in values:
            if type(value) not in _UNCHANGING:
                break
        else:
            try:
                if (size := len(_roughly_encoded(values))) <= MAX_HELD_BYTES:
                    return values, size
            except (OverflowError, ValueError):
                pass
        row = self.encode(values)
        return row, len(row)

    def _blame_column(self, values: Sequence[Any]) -> None:
        shape = self.shape
        for number, (column, value) in enumerate(zip_longest(shape.columns + shape.where, values)):
            if column and number >= len(shape.columns) and isinstance(value, ColumnRule):
                raise InvalidWrite(
                    f"{shape.table}: {column!r} finds the row, so it cannot have a rule: pass a plain value"
                )
            try:
                encode_row([value])
            except InvalidWrite as error:
                what = repr(column) if column else f"argument {number + 1}"
                raise InvalidWrite(f"{shape.table}: the value of {what} {error}") from None


LayoutFor = Callable[[Columns, Rules], Layout]


class RowSplitter:
    """Parts each row of a `*_many` call into layout and values. The columns may change from row to row."""

    def __init__(self, table: Target, layout_for: LayoutFor, rows: Rows, use: Use) -> None:
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable | AsyncIterable):
            raise InvalidWrite(f"{table}: pass an iterable of rows, not a {type(rows).__name__}")
        self.table, self.layout_for, self._use = table, layout_for, use
        self._takes_rules, self.takes_columns = use.purpose in ("update", "upsert"), model_of(table) is None
        """An ORM's class has names and defaults of its own, which are applied to each row."""
        self._last: tuple[Columns, Rules, Layout] | None = None

    def split(self, row: Row) -> tuple[Layout, tuple[object, ...]]:
        if not (type(row) is dict and self.takes_columns):
            row = as_row(self.table, row, self._use)
        rules, values = split_rules(row.values()) if self._takes_rules else ((), tuple(row.values()))
        columns, last = tuple(row), self._last
        if last is None or last[0] != columns or last[1] != rules:
            self._last = last = columns, rules, self.layout_for(columns, rules)
        return last[2], values


class Choices(msgspec.Struct, frozen=True, gc=False):
    """A method's options as its caller gave them, made fit to be part of a cache's key."""

    key: Columns | Index | None = None
    if_newer: Columns | None = None
    skip_unchanged: bool = False
    guard: bool = False
    returning: Columns | None = None
    on_conflict: str | None = None
    create: bool = False


NO_CHOICES = Choices()


def names_of(names: Any) -> Any:
    """Anything but a name or a list of them is left as it is, for `layout_of` to judge."""
    if isinstance(names, str):
        return (names,)
    return tuple(names) if isinstance(names, list) else names


def layout_of(
    kind: Kind,
    operation: Operation,
    table: Target,
    columns: Columns,
    where: Columns | None = None,
    rules: Rules = (),
    choices: Choices | None = None,
) -> Layout:
    try:
        return _checked_layout(kind, operation, table, columns, where, rules, choices)
    except TypeError:
        raise InvalidWrite(f"{table!r}: names and options must be strings, or tuples of strings") from None


@lru_cache(maxsize=4096)
def layout_of_plain_insert(table: str, columns: Columns) -> Layout:
    """The commonest call of all finds its layout in one cached call, with no options to hash."""
    return layout_of("row", "insert", table, columns)


# Rows with optional columns have many shapes; the bound keeps generated names from piling up.
@lru_cache(maxsize=4096)
def _checked_layout(
    kind: Kind,
    operation: Operation,
    table: Target,
    columns: Columns,
    where: Columns | None,
    rules: Rules,
    choices: Choices | None,
) -> Layout:
    model, choices = model_of(table), choices or NO_CHOICES
    name, column_of = (model.table, model.column_of) if model else (parse_target(table), plain_str)

    def checked(names: Iterable[str]) -> Columns:
        for each in names if operation != "call" or any(columns) else ():
            check_identifier(each, f"{name}: the column name")
        return tuple(map(plain_str, names))

    def option(label: str, names: object) -> Columns:
        if names is not None and not (isinstance(names, tuple) and names):
            raise InvalidWrite(f"{name}: `{label}` is a column's name or a list of names, unless it is left out")
        return checked([column_of(each) for each in checked(names or ())])

    if choices.on_conflict not in (None, "ignore"):
        raise InvalidWrite(f'{name}: on_conflict is "ignore" or None; to overwrite, use upsert')
    if where == ():
        raise InvalidWrite(f"{name}: an empty `where` would {operation} every row: name at least one column")
    if lookups := [each for each in where or () if isinstance(each, str) and _LOOKUP.search(each)]:
        raise InvalidWrite(f"{name}: {lookups[0]!r} is a lookup, but `where` is equality: use `execute` or `queued`")
    if isinstance(key := choices.key, Index) and operation != "upsert":
        raise InvalidWrite(f"{name}: only an upsert can find its row by an Index: name the key's columns")
    if isinstance(key, Index):
        check_identifier(key.name, f"{name}: the index name")
    if "*" in (returning := option("returning", choices.returning)):
        raise InvalidWrite(f'{name}: `returning` takes the names of columns, and "*" is none: list them')
    newer_by = option("if_newer", choices.if_newer)
    shape = Shape(
        operation,
        name,
        checked(columns),
        checked(where or ()),
        key=() if isinstance(key, Index) else option("key", key),
        ignore_conflict=bool(choices.on_conflict),
        create=bool(choices.create),
        if_newer=newer_by[0] if len(newer_by) == 1 else newer_by or None,
        rules=rules,
        index=plain_str(key.name) if isinstance(key, Index) else None,
        skip_unchanged=bool(choices.skip_unchanged),
        guard=bool(choices.guard),
        returning=returning,
    )
    check_shape(shape)
    return Layout(kind, shape, column_of)
