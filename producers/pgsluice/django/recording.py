"""Runs a call of Django's ORM, and keeps the statements that it would have executed.

For the length of the call, this thread's connection is swapped for a copy whose cursors keep what they are given. So
all that leads up to the statement is Django's own: defaults, `pre_save`, the compiler, and any execute wrappers.
Nothing is opened for it. A query that the call makes on the way, such as a content type's, goes to the real connection.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.utils import CursorWrapper

from pgsluice._queued.binding import Bound, with_adapters, with_constants
from pgsluice.errors import InvalidWrite

_WRITE = re.compile(r"(?:\s|/\*.*?\*/|--[^\n]*\n)*(?:INSERT INTO|UPDATE|DELETE FROM) ", re.DOTALL | re.IGNORECASE)


class Statement(NamedTuple):
    sql: str
    params: Any


def recorded(call: Callable[[], object], connection: Any, model: Any) -> list[Statement]:
    """Raises InvalidWrite, or whatever the ORM raises."""
    stand_in: Any = object.__new__(_recording(connection.__class__))
    vars(stand_in).update(vars(connection))
    # As if inside `atomic`, so that the ORM's own blocks begin and commit nothing.
    stand_in.in_atomic_block, stand_in.commit_on_exit = True, True
    stand_in.savepoint_ids, stand_in.atomic_blocks = [], []
    stand_in.features = _Features(connection)
    stand_in.recorder = recorder = _Recorder(connection, model)
    connections[connection.alias] = stand_in
    try:
        call()
    finally:
        connections[connection.alias] = connection
    return recorder.statements


def bound(statement: Statement, connection: Any) -> Bound:
    def connect() -> Any:
        connection.ensure_connection()
        return connection.connection

    is_open = connection.connection is not None and not connection.connection.closed
    zone = connection.connection.info.parameter_status("TimeZone") if is_open else connection.timezone_name
    if connection.features.uses_server_side_binding:
        return with_adapters(*statement, zone, connect)
    return with_constants(*statement, zone, lambda value: connection.ops.compose_sql("%s", [value]))


@contextmanager
def _in_use(connection: Any) -> Iterator[None]:
    """Puts the real connection back for a moment."""
    before = connections[connection.alias]
    connections[connection.alias] = connection
    try:
        yield
    finally:
        connections[connection.alias] = before


@cache
def _recording(backend: type) -> type:
    class Recording(backend):  # type: ignore[misc]
        def _cursor(self, name: str | None = None) -> Any:
            return CursorWrapper(self.recorder, self)

        def savepoint(self) -> None:
            """It makes none."""

    return Recording


class _Features:
    """No row comes back, so the ORM is told that it cannot ask for one."""

    can_return_columns_from_insert = can_return_rows_from_bulk_insert = False

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        features = self._connection.features
        if name in vars(features) or not hasattr(getattr(type(features), name, None), "__get__"):
            return getattr(features, name)
        with _in_use(self._connection):  # To work it out, Django may connect and ask the server.
            return getattr(features, name)


class _Recorder:
    """Stands for a driver's cursor."""

    def __init__(self, connection: Any, model: Any) -> None:
        self.statements: list[Statement] = []
        self._connection, self._model = connection, model
        self._table = connection.ops.quote_name(model._meta.db_table)
        self._reading: Any = _NO_ROWS

    def execute(self, sql: str, params: Any = None) -> None:
        write = _WRITE.match(sql)
        if write and sql.startswith(self._table, write.end()):
            self.statements.append(Statement(sql, params))
            self._reading = _NO_ROWS
        elif write or self._table in sql:
            what = "writes another table" if write else "runs another statement on its own table"
            raise InvalidWrite(f"{self._model.__name__}: on its way, this call {what}: make it without `queued`")
        else:
            with _in_use(self._connection):
                self._reading = self._connection.cursor().cursor
            self._reading.execute(sql, params)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reading, name)


class _NoRows:
    rowcount, lastrowid = 0, None

    def close(self) -> None:
        """Nothing is open."""


_NO_ROWS = _NoRows()
