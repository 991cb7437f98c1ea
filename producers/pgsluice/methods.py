"""The write methods. Producers, buffers and transactions share them, and differ in where a write goes."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from pgsluice._send.encode import (
    NO_CHOICES,
    ArrowStream,
    Choices,
    Columns,
    Layout,
    LayoutFor,
    Names,
    Rows,
    RowSplitter,
    layout_of,
    layout_of_plain_insert,
    names_of,
)
from pgsluice._send.frames import as_frame
from pgsluice._send.orm.model import DELETE, INCREMENT, INSERT, UPDATE, UPSERT, WHERE, Purpose, Unchanged, Use
from pgsluice._send.placeholders import Parameters, ParameterSplitter, Query, template_of
from pgsluice._send.records import Row, Target, as_row
from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import Priority
from pgsluice.wire.names import Index
from pgsluice.wire.rules import Rules, split_rules
from pgsluice.wire.scalars import is_missing

Returns = TypeVar("Returns")
OnConflict = Literal["ignore"] | None


class Methods(ABC, Generic[Returns]):
    """With `returning`, a receipt's `wait` gives those columns. A `guard` that changes no row ends its transaction."""

    __slots__ = ()
    _takes_guards = False

    @abstractmethod
    def _one(self, layout: Layout, values: Sequence[Any], priority: Priority, key: str | None) -> Returns: ...

    @abstractmethod
    def _many(self, splitter: RowSplitter, rows: Rows, priority: Priority) -> Returns: ...

    def _bulk(self, table: Target, layout_for: LayoutFor, rows: Any, use: Use, priority: Priority) -> Returns:
        rows = as_frame(table, rows) or rows
        return self._many(RowSplitter(table, layout_for, rows, use), rows, priority)

    def _choices(
        self,
        guard: bool,
        returning: Names,
        key: Names | Index = None,
        if_newer: Names = None,
        skip_unchanged: bool = False,
        on_conflict: OnConflict = None,
        create: bool = False,
    ) -> Choices:
        if guard and not self._takes_guards:
            raise InvalidWrite("a guard skips the rest of its transaction: use it inside `with db.transaction()`")
        return Choices(
            names_of(key), names_of(if_newer), skip_unchanged, guard, names_of(returning), on_conflict, create
        )

    def insert(
        self,
        table: Target,
        row: Row,
        on_conflict: OnConflict = None,
        *,
        guard: bool = False,
        returning: Names = None,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Insert a row. With `on_conflict="ignore"`, a duplicate is skipped and does not fail."""
        if type(row) is dict and type(table) is str and on_conflict is None and returning is None and not guard:
            return self._one(layout_of_plain_insert(table, tuple(row)), tuple(row.values()), priority, idempotency_key)
        row, choices = as_row(table, row, INSERT), self._choices(guard, returning, on_conflict=on_conflict)
        layout = layout_of("row", "insert", table, tuple(row), None, (), None if choices == NO_CHOICES else choices)
        return self._one(layout, tuple(row.values()), priority, idempotency_key)

    def update(
        self,
        table: Target,
        values: Row,
        where: Row,
        *,
        if_newer: Names = None,
        skip_unchanged: bool = False,
        guard: bool = False,
        returning: Names = None,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Set `values` on the rows that equal `where` in each column."""
        is_plain = if_newer is None and returning is None and not (skip_unchanged or guard)
        choices = None if is_plain else self._choices(guard, returning, None, if_newer, skip_unchanged)
        try:
            values = as_row(table, values, _use("update", choices, key=()) if choices else UPDATE)
        except Unchanged:
            if guard or returning:
                raise
            return self.delete_many(table, (), priority=priority)  # It sends nothing, and its receipt is good at once.
        where = as_row(table, where, WHERE)
        rules, plain = split_rules(values.values())
        layout = layout_of("row", "update", table, tuple(values), tuple(where), rules, choices)
        return self._one(layout, (*plain, *where.values()), priority, idempotency_key)

    def upsert(
        self,
        table: Target,
        row: Row,
        key: Names | Index = None,
        if_newer: Names = None,
        *,
        skip_unchanged: bool = False,
        guard: bool = False,
        returning: Names = None,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Insert a row, or overwrite the one with the same `key`: by default, the primary key."""
        is_plain = key is None and if_newer is None and returning is None and not (skip_unchanged or guard)
        choices = None if is_plain else self._choices(guard, returning, key, if_newer, skip_unchanged)
        row = as_row(table, row, _use("upsert", choices, choices.key) if choices else UPSERT)
        rules, plain = split_rules(row.values())
        layout = layout_of("row", "upsert", table, tuple(row), None, rules, choices)
        return self._one(layout, plain, priority, idempotency_key)

    def delete(
        self,
        table: Target,
        where: Row,
        *,
        guard: bool = False,
        returning: Names = None,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Delete the rows that equal `where` in each column."""
        where = as_row(table, where, DELETE)
        choices = None if returning is None and not guard else self._choices(guard, returning)
        layout = layout_of("row", "delete", table, (), tuple(where), (), choices)
        return self._one(layout, tuple(where.values()), priority, idempotency_key)

    def increment(
        self,
        table: Target,
        amounts: Row,
        where: Row,
        create: bool = False,
        *,
        guard: bool = False,
        returning: Names = None,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Add `amounts` to columns, where NULL counts as 0. With `create`, a missing row is inserted."""
        amounts, where = as_row(table, amounts, INCREMENT), as_row(table, where, WHERE)
        choices = (
            None if returning is None and not (create or guard) else self._choices(guard, returning, create=create)
        )
        layout = layout_of("row", "increment", table, tuple(amounts), tuple(where), (), choices)
        for column, amount in amounts.items():
            if type(amount) is not int and is_missing(amount):
                raise InvalidWrite(f"{table}: adding {amount} would erase {column!r}: pass a number")
        return self._one(layout, (*amounts.values(), *where.values()), priority, idempotency_key)

    def execute(
        self,
        query: Query,
        params: Parameters | None = None,
        *,
        guard: bool = False,
        priority: Priority = "normal",
        idempotency_key: str | None = None,
    ) -> Returns:
        """Run one INSERT, UPDATE, DELETE or MERGE, as psycopg would. The receipt gives the rows of its RETURNING."""
        template = template_of(query, "row", params is not None, guard and self._choices(guard, None).guard)
        return self._one(template.layout, template.values_from(params), priority, idempotency_key)

    def execute_many(
        self, query: Query, rows: Iterable[Parameters] | AsyncIterable[Parameters], *, priority: Priority = "normal"
    ) -> Returns:
        """Run the statement once with each of `rows` for its values, in the bulk lane."""
        return self._many(ParameterSplitter(template_of(query, "bulk", True), rows), rows, priority)

    def insert_many(
        self, table: Target, rows: Rows | ArrowStream, on_conflict: OnConflict = None, *, priority: Priority = "normal"
    ) -> Returns:
        """Insert each row, in the bulk lane. Here and in the other bulk methods, `rows` may be a data frame."""

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "insert", table, columns, choices=Choices(on_conflict=on_conflict))

        return self._bulk(table, layout_for, rows, INSERT, priority)

    def update_many(
        self,
        table: Target,
        rows: Rows | ArrowStream,
        key: Names = None,
        *,
        if_newer: Names = None,
        skip_unchanged: bool = False,
        priority: Priority = "normal",
    ) -> Returns:
        """For each row, find the rows with its `key` and set its other columns, in the bulk lane."""
        choices = Choices(names_of(key), names_of(if_newer), skip_unchanged)

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "update", table, columns, None, rules, choices)

        return self._bulk(table, layout_for, rows, _use("update", choices, choices.key), priority)

    def upsert_many(
        self,
        table: Target,
        rows: Rows | ArrowStream,
        key: Names | Index = None,
        if_newer: Names = None,
        *,
        skip_unchanged: bool = False,
        priority: Priority = "normal",
    ) -> Returns:
        """Upsert each row, in the bulk lane."""
        choices = Choices(names_of(key), names_of(if_newer), skip_unchanged)

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "upsert", table, columns, None, rules, choices)

        return self._bulk(table, layout_for, rows, _use("upsert", choices, choices.key), priority)

    def delete_many(self, table: Target, keys: Rows | ArrowStream, *, priority: Priority = "normal") -> Returns:
        """Delete by each of `keys`, as by the `where` of `delete`, in the bulk lane."""

        def layout_for(columns: Columns, rules: Rules) -> Layout:
            return layout_of("bulk", "delete", table, (), columns)

        return self._bulk(table, layout_for, keys, DELETE, priority)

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


def _use(purpose: Purpose, choices: Choices, key: Columns | Index | None) -> Use:
    return Use(purpose, key, choices.if_newer, choices.skip_unchanged)
