"""Collects the writes of `with db.transaction()` into one message. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NoReturn, TypeVar, cast

from pgsluice._send.context import Context
from pgsluice._send.drafts import Draft
from pgsluice._send.encode import Layout, Rows, RowSplitter
from pgsluice._send.stand_in import StandIn
from pgsluice.errors import InvalidWrite
from pgsluice.methods import Methods
from pgsluice.wire.counting import MAX_VALUES, count_in_rows
from pgsluice.wire.message import MAX_MESSAGE_BYTES, Priority
from pgsluice.wire.names import Mention, Name, channel_of, check_identifier, plain_str
from pgsluice.wire.shape import MAX_MENTIONS
from pgsluice.wire.values import Reference

AnyReceipt = TypeVar("AnyReceipt")

# A transaction's stream is named after its tables.
MAX_TABLES = 256
# The service plans a transaction in one go, and must be done well within its lease. A step is a run of writes
# of one shape, or a write whose values are wanted.
MAX_STEPS = 200_000


class FutureRow:
    """The row that a write in a transaction will leave. `row["id"]` stands in for one of its values."""

    __slots__ = ("_layout", "_transaction", "_write")
    __iter__ = None  # Otherwise `__getitem__` would make it look iterable.

    def __init__(self, transaction: object, write: int = 0, layout: Layout | None = None) -> None:
        self._transaction, self._write, self._layout = transaction, write, layout

    def __getitem__(self, column: str) -> Any:
        check_identifier(column, "the column name")
        if self._layout is None:
            raise InvalidWrite("a *_many call has no one row to take a value from: use insert")
        return StandIn(self._transaction, Reference(self._write, plain_str(self._layout.column_of(column))))


class Transaction(Methods[FutureRow], Generic[AnyReceipt]):
    """Table writes that commit together and in order, or not at all."""

    _takes_guards = True

    def __init__(self, priority: Priority, idempotency_key: str | None, context: Context) -> None:
        self._draft = Draft("", priority, idempotency_key, context, atomic=True)
        self._tables: set[Name] = set()
        self._mentions: set[Mention] = set()
        self._referenced: set[int] = set()
        self._values: int | None = None
        self._open = True
        self._receipt: AnyReceipt | None = None

    @property
    def receipt(self) -> AnyReceipt:
        if self._receipt is None:
            raise InvalidWrite("a transaction has a receipt only after its block has ended without an error")
        return self._receipt

    def with_settings(self, settings: object) -> NoReturn:
        raise InvalidWrite("settings apply to a whole transaction: use db.with_settings(...).transaction()")

    def with_tags(self, tags: object) -> NoReturn:
        raise InvalidWrite("tags apply to a whole transaction: use db.with_tags(...).transaction()")

    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> FutureRow:
        if priority != "normal" or key is not None:
            raise InvalidWrite("pass priority and idempotency_key to transaction(), not to its writes")
        if layout.shape.operation == "call":
            raise InvalidWrite("a call is a transaction of its own: send it after the block")
        if StandIn in set(map(type, values)):
            values = [value._within(self) if isinstance(value, StandIn) else value for value in values]
            self._referenced.update(value.write for value in values if isinstance(value, Reference))
        self._add(layout, layout.encode(values))
        if layout.shape.guard or layout.shape.returning:
            self._referenced.add(self._draft.rows - 1)
        return FutureRow(self, self._draft.rows - 1, layout)

    def _many(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> FutureRow:
        if not isinstance(rows, Iterable):
            raise InvalidWrite(f"{splitter.table}: nothing is awaited in a transaction, so pass an ordinary iterable")
        for row in rows:
            self._one(*splitter.split(row), priority, None)
        return FutureRow(self)

    def _add(self, layout: Layout, row: bytes) -> None:
        table = layout.shape.table
        if not self._open:
            raise InvalidWrite("this transaction's block has ended: start another")
        if self._draft.size + len(row) > MAX_MESSAGE_BYTES:
            raise InvalidWrite(f"{table}: the transaction is over {MAX_MESSAGE_BYTES >> 20} MiB: split it")
        if len(self._tables) == MAX_TABLES and table not in self._tables:
            raise InvalidWrite(f"{table}: the transaction writes more than {MAX_TABLES} tables: split it")
        if len(self._draft.runs) + len(self._referenced) > MAX_STEPS:
            raise InvalidWrite(f"{table}: the transaction has more than {MAX_STEPS:,} steps: split it")
        self._check_values(table, row)
        if mentions := layout.shape.mentions:
            self._add_mentions(table, mentions)
        self._tables.add(table)
        self._draft.add(layout, row)

    def _add_mentions(self, table: Name, mentions: Iterable[Mention]) -> None:
        if len(self._mentions.union(mentions)) > MAX_MENTIONS:
            raise InvalidWrite(f"{table}: the transaction names over {MAX_MENTIONS} tables and functions: split it")
        self._mentions.update(mentions)

    def _check_values(self, table: Name, row: bytes) -> None:
        """A value takes at least a byte, so the many small transactions are never counted."""
        if self._draft.size + len(row) <= MAX_VALUES:
            return
        if self._values is None:
            self._values = count_in_rows(cast(bytes, each) for _, rows, _ in self._draft.runs for each in rows)
        if (values := self._values + count_in_rows([row])) > MAX_VALUES:
            raise InvalidWrite(f"{table}: the transaction has more than {MAX_VALUES:,} values: split it")
        self._values = values

    def _close(self) -> Draft:
        self._open = False
        self._draft.place.channel = channel_of("row", self._tables, self._mentions)
        return self._draft
