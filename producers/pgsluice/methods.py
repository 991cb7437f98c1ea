"""The write methods. Producers, buffers and transactions share them, and differ in where a write goes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from pgsluice._send.encode import Columns, Key, Layout, Row, Rows, RowSplitter, as_mapping, key_columns, layout_of
from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import Priority
from pgsluice.wire.names import Target
from pgsluice.wire.rules import Rules, split_rules

Returns = TypeVar("Returns")
OnConflict = Literal["ignore"] | None


class Methods(ABC, Generic[Returns]):
    __slots__ = ()

    @abstractmethod
    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Returns: ...

    @abstractmethod
    def _many(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> Returns: ...

    def insert(
        self,
        table: Target,
        row: Row,
        on_conflict: OnConflict = None,
        *,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Insert a row. With `on_conflict="ignore"`, a duplicate is skipped and does not fail."""
        row = as_mapping(table, row)
        layout = layout_of("row", "insert", table, tuple(row), None, (), on_conflict)
        return self._one(layout, tuple(row.values()), priority, idempotency_key)

    def update(
        self,
        table: Target,
        values: Row,
        where: Row,
        *,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Set `values` on the rows that equal `where` in each column."""
        values, where = as_mapping(table, values), as_mapping(table, where, "`where`")
        rules, plain = split_rules(values.values())
        layout = layout_of("row", "update", table, tuple(values), tuple(where), (), None, False, None, rules)
        return self._one(layout, (*plain, *where.values()), priority, idempotency_key)

    def upsert(
        self,
        table: Target,
        row: Row,
        key: Key = None,
        if_newer: str | None = None,
        *,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Insert a row, or overwrite the one with the same `key`: by default, the primary key."""
        row, key = as_mapping(table, row), key_columns(table, key)
        rules, plain = split_rules(row.values())
        layout = layout_of("row", "upsert", table, tuple(row), None, key, None, False, if_newer, rules)
        return self._one(layout, plain, priority, idempotency_key)

    def delete(
        self, table: Target, where: Row, *, priority: Priority = "normal", idempotency_key: str | None = None
    ) -> Returns:
        """Delete the rows that equal `where` in each column."""
        where = as_mapping(table, where, "`where`")
        layout = layout_of("row", "delete", table, (), tuple(where))
        return self._one(layout, tuple(where.values()), priority, idempotency_key)

    def increment(
        self,
        table: Target,
        amounts: Row,
        where: Row,
        create: bool = False,
        *,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Add `amounts` to columns, where NULL counts as 0. With `create`, a missing row is inserted."""
        amounts, where = as_mapping(table, amounts), as_mapping(table, where, "`where`")
        layout = layout_of("row", "increment", table, tuple(amounts), tuple(where), (), None, create)
        for column, amount in amounts.items():
            if amount is None:
                raise InvalidWrite(f"{table}: adding None would erase {column!r}: pass a number")
        return self._one(layout, (*amounts.values(), *where.values()), priority, idempotency_key)

    def insert_many(
        self, table: Target, rows: Rows, on_conflict: OnConflict = None, *, priority: Priority = "normal"
    ) -> Returns:
        """Insert each row, in the bulk lane."""

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "insert", table, columns, None, (), on_conflict)

        return self._many(RowSplitter(table, layout_for, rows), rows, priority)

    def update_many(self, table: Target, rows: Rows, key: Key = None, *, priority: Priority = "normal") -> Returns:
        """For each row, find the rows with its `key` and set its other columns, in the bulk lane."""
        names = key_columns(table, key)

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "update", table, columns, None, names, None, False, None, rules)

        return self._many(RowSplitter(table, layout_for, rows, takes_rules=True), rows, priority)

    def upsert_many(
        self, table: Target, rows: Rows, key: Key = None, if_newer: str | None = None, *, priority: Priority = "normal"
    ) -> Returns:
        """Upsert each row, in the bulk lane."""
        names = key_columns(table, key)

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "upsert", table, columns, None, names, None, False, if_newer, rules)

        return self._many(RowSplitter(table, layout_for, rows, takes_rules=True), rows, priority)

    def delete_many(self, table: Target, keys: Rows, *, priority: Priority = "normal") -> Returns:
        """Delete by each of `keys`, as by the `where` of `delete`, in the bulk lane."""

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "delete", table, (), columns)

        return self._many(RowSplitter(table, layout_for, keys), keys, priority)

    def call(
        self,
        function: Target,
        args: Sequence[Any] | Mapping[str, Any] = (),
        *,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Call a function in a transaction of its own, after this producer's earlier writes."""
        if isinstance(args, list | tuple):
            names, values = ("",) * len(args), tuple(args)
        elif isinstance(args, Mapping) and "" not in args:
            names, values = tuple(args), tuple(args.values())
        else:
            raise InvalidWrite(f"{function}: arguments go in a list, or in a dict by name")
        return self._one(layout_of("call", "call", function, names), values, priority, idempotency_key)
