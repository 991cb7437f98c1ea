"""Encoded writes on their way to becoming messages. No I/O."""

from collections.abc import AsyncIterable, Iterable, Mapping

import msgspec

from pgsluice._send.encode import Columns, Layout, as_mapping
from pgsluice.errors import InvalidWrite
from pgsluice.methods import LayoutFor, Row, Rows
from pgsluice.wire.message import VERSION, Body, Message, Priority, Run, join_rows
from pgsluice.wire.names import Target

# Enough to spread a round trip and an fsync thin, and little enough not to stall Redis for its other clients.
SEND_BYTES = 256 << 10
SEND_ROWS = 8192
SEND_MESSAGES = 512
MAX_KEY_BYTES = 1024


class Draft:
    """One message's writes, before they have sequence numbers."""

    __slots__ = ("atomic", "channel", "first", "key", "origin", "priority", "rows", "runs", "size")

    def __init__(self, channel: str, priority: Priority, key: str | None, atomic: bool = False) -> None:
        if priority not in ("normal", "high", "low"):
            raise InvalidWrite(f'priority is "high", "normal" or "low", not {priority!r}')
        if key is not None:
            _check_key(key)
        self.channel, self.priority, self.key, self.atomic = channel, priority, key, atomic
        self.runs: list[tuple[Layout, list[bytes]]] = []
        self.rows = self.size = self.first = 0
        self.origin: Origin | None = None
        """Set once the draft is accepted."""

    def add(self, layout: Layout, row: bytes) -> None:
        if self.runs and self.runs[-1][0] is layout:
            self.runs[-1][1].append(row)
        else:
            self.runs.append((layout, [row]))
            self.size += len(layout.encoded)
        self.rows += 1
        self.size += len(row)

    def can_join(self, other: "Draft") -> bool:
        ordinary = self.key is None and other.key is None and not (self.atomic or other.atomic)
        return ordinary and self.runs[0][0] is other.runs[0][0] and self.priority == other.priority

    def accept(self, origin: "Origin") -> None:
        self.origin = origin
        self.runs = []  # Receipts keep the draft, and must not keep its rows.


class Origin(msgspec.Struct, frozen=True):
    """Who sent a draft."""

    producer: str
    transaction_id: int | None = None
    """The caller's own transaction, if the draft was appended in one."""


class RowSplitter:
    """Parts each row of a `*_many` call into layout and values. The columns may change from row to row."""

    def __init__(self, table: Target, layout_for: LayoutFor, rows: Rows) -> None:
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable | AsyncIterable):
            raise InvalidWrite(f"{table}: pass an iterable of rows, not a {type(rows).__name__}")
        self._table, self._layout_for = table, layout_for
        self._columns: Columns | None = None
        self._layout: Layout

    def split(self, row: Row) -> tuple[Layout, tuple[object, ...]]:
        if type(row) is not dict:
            row = as_mapping(self._table, row)
        if (columns := tuple(row)) != self._columns:
            self._layout, self._columns = self._layout_for(columns), columns
        return self._layout, tuple(row.values())


def number(drafts: Iterable[Draft], first: int) -> list[Message]:
    """Give the drafts their sequence numbers, and let neighbours of one shape share a message."""
    groups: list[list[Draft]] = []
    for draft in drafts:
        draft.first, first = first, first + draft.rows
        if groups and draft.can_join(groups[-1][0]):
            groups[-1].append(draft)
        else:
            groups.append([draft])
    return list(map(_message, groups))


def _message(group: list[Draft]) -> Message:
    head, tail = group[0], group[-1]
    runs, width = [], 0
    for layout, rows in head.runs:
        joined = rows if head is tail else [row for draft in group for row in draft.runs[0][1]]
        runs.append(Run(layout.encoded, join_rows(joined)))
        width = max(width, layout.width)
    body = msgspec.msgpack.encode(Body(VERSION, head.priority, head.key, head.atomic, runs))
    return Message(head.channel, head.first, tail.first + tail.rows - head.first, width, body)


def _check_key(key: object) -> None:
    if not isinstance(key, str) or not key.isprintable() or not 0 < len(key.encode()) <= MAX_KEY_BYTES:
        raise InvalidWrite(f"idempotency_key must be a printable str of 1 to {MAX_KEY_BYTES} bytes")
