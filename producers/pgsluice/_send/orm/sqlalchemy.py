"""A SQLAlchemy `Table`, or a class that is mapped to one."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.sql import functions

from pgsluice._send.orm.model import Model, Purpose
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import parse_target


class SqlAlchemyModel(Model):
    def __init__(self, inspected: Any) -> None:
        """`inspected` is a Table or a Mapper."""
        table = getattr(inspected, "persist_selectable", inspected)
        if not isinstance(table, sqlalchemy.Table):
            raise InvalidWrite(f"{inspected} spans several tables: write each by its `Table`")
        self.table = parse_target([part for part in (table.schema, table.name) if part])
        self._columns: dict[str, Any] = {column.name: column for column in table.columns}
        self._attributes = {key: each.name for key, each in inspected.columns.items() if table.c.contains_column(each)}
        self.columns, self.primary_key = self._attributes, [column.name for column in inspected.primary_key]
        self._types = {name: column.type.dialect_impl(_dialect()) for name, column in self._columns.items()}
        self._processors = {name: kind.bind_processor(_dialect()) for name, kind in self._types.items()}

    def given_by(self, instance: Any, purpose: Purpose) -> dict[str, Any]:
        state, given = sqlalchemy.inspect(instance), {}
        if purpose == "where" and state.identity:
            return dict(zip(self.primary_key, state.identity, strict=True))
        for key, name in self._attributes.items():
            column = self._columns[name]
            if column.computed is not None or (key not in state.dict and key not in state.expired_attributes):
                continue
            value = self._read(instance, key)
            # The ORM itself takes None in a new row for a wish to have the default.
            wants_default = value is None and (column.primary_key or purpose == "insert")
            is_stale = column.onupdate is not None and purpose != "insert" and not state.attrs[key].history.added
            if not (is_stale or (wants_default and not column.type.should_evaluate_none)):
                given[name] = value
        return given | self._foreign_keys(state)

    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self._generated(given, "default", "server_default")

    def refreshed_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self._generated(given, "onupdate", "server_onupdate")

    def prepare(self, column: str, value: Any) -> Any:
        if isinstance(value, sqlalchemy.sql.elements.Null):
            return None
        if isinstance(value, sqlalchemy.ClauseElement):
            raise ValueError("it is an SQL expression, and no SQL travels: use a plain value, or a rule such as Add")
        if column in self._types and self._types[column].bind_expression(sqlalchemy.null()) is not None:
            raise ValueError("its type wraps each value in SQL, and no SQL travels: convert it in a trigger instead")
        processor = self._processors.get(column)
        return processor(value) if processor else value

    def _read(self, instance: Any, key: str) -> Any:
        try:
            return getattr(instance, key)
        except sqlalchemy.exc.SQLAlchemyError as error:
            raise InvalidWrite(f"{self.table}: {key!r} has expired, and cannot be loaded: {error}") from error

    def _foreign_keys(self, state: Any) -> dict[str, Any]:
        """After `item.order = order`, only a flush would copy the order's key into the item."""
        keys = {}
        for relationship in state.mapper.relationships:
            if relationship.direction.name != "MANYTOONE" or not state.attrs[relationship.key].history.added:
                continue
            parent = state.dict[relationship.key]
            for local, remote in relationship.local_remote_pairs:
                attribute = relationship.mapper.get_property_by_column(remote).key
                keys[local.name] = None if parent is None else self._read(parent, attribute)
                if parent is not None and keys[local.name] is None:
                    raise InvalidWrite(f"{self.table}: {relationship.key!r} is an object that has no key yet")
        return keys

    def _generated(self, given: Mapping[str, Any], kind: str, servers_kind: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, column in self._columns.items():
            if name in given or (default := getattr(column, kind)) is None:
                continue
            if default.is_scalar:
                values[name] = default.arg
            elif default.is_callable:
                keyed = {
                    self._columns[each].key: value
                    for each, value in {**given, **values}.items()
                    if each in self._columns
                }
                values[name] = default.arg(_Execution(keyed))
            elif not default.is_sequence and isinstance(default.arg, functions.now | functions.current_timestamp):
                values[name] = datetime.now(UTC)
            elif getattr(column, servers_kind) is None:
                raise InvalidWrite(
                    f"{self.table}: the {kind} of {name!r} is SQL, and no SQL travels: pass a value, "
                    f"or have the table supply it and declare it as {servers_kind}"
                )
        return values


class _Execution:
    """As much of SQLAlchemy's execution context as a default needs to read the rest of its row."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.current_parameters = parameters

    def get_current_parameters(self, isolate_multiinsert_groups: bool = True) -> dict[str, Any]:
        return self.current_parameters


@cache
def _dialect() -> Any:
    dialect: Any = PGDialect_psycopg
    return dialect(dbapi=psycopg)
