"""A SQLAlchemy `Table`, or a class that is mapped to one."""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import cache
from typing import Any, NoReturn

import sqlalchemy
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.dialects.postgresql.ranges import AbstractMultiRange, Range
from sqlalchemy.sql import functions

from pgsluice._send.orm import sqlalchemy_code
from pgsluice._send.orm.model import Fields, Model, Purpose
from pgsluice._send.orm.pydantic import unset_fields
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import parse_target
from pgsluice.wire.text_forms import JSONB_OID, range_text
from pgsluice.wire.values import Typed


class SqlAlchemyModel(Model):
    def __init__(self, inspected: Any) -> None:
        """`inspected` is a Table or a Mapper."""
        table = getattr(inspected, "persist_selectable", inspected)
        if not isinstance(table, sqlalchemy.Table):
            raise InvalidWrite(f"{inspected} spans several tables: write each by its `Table`")
        self._mapper: Any = None if inspected is table else inspected
        self.table = parse_target([part for part in (table.schema, table.name) if part])
        self._columns: dict[str, Any] = {column.name: column for column in table.columns}
        self._attributes = {key: each.name for key, each in inspected.columns.items() if table.c.contains_column(each)}
        self.columns, self.primary_key = self._attributes, [column.name for column in inspected.primary_key]
        self._types = {name: column.type.dialect_impl(_dialect()) for name, column in self._columns.items()}
        self._processors = {name: kind.bind_processor(_dialect()) for name, kind in self._types.items()}

    def check(self, purpose: Purpose, instance: Any | None) -> None:
        if self._mapper is None:
            return
        reason = sqlalchemy_code.why_class_is_not_plain(self._mapper, purpose, instance is not None)
        if instance is not None and not reason:
            state = sqlalchemy.inspect(instance)
            reason = sqlalchemy_code.why_relatives_change(state, purpose) or sqlalchemy_code.why_schema_is_unknown(
                state
            )
        if reason:
            self.refuse(reason, "use `queued` with a statement, or the session itself")

    def key_of(self, instance: Any) -> list[Any]:
        return list(sqlalchemy.inspect(instance).identity or self._mapper.primary_key_from_instance(instance))

    def set_in(self, instance: Any, purpose: Purpose, needed: Collection[str]) -> Fields:
        state, given, defaults = sqlalchemy.inspect(instance), dict[str, Any](), dict[str, Any]()
        unset = self._unset_in(instance, state, needed) if purpose != "insert" else ()
        for key, name in self._attributes.items():
            column, is_set = self._columns[name], key not in unset or name in needed
            is_absent = key not in state.dict and key not in state.expired_attributes
            if column.computed is not None or is_absent or (purpose == "update" and not is_set):
                continue
            value = self._read(instance, key)
            # The ORM itself takes None in a new row for a wish to have the default.
            wants_default = value is None and (column.primary_key or purpose == "insert")
            if value is None and is_set and purpose == "upsert" and not wants_default and _has_default(column):
                self.refuse(f"None for {key!r} is NULL in an existing row, but its default in a new one", "pass a dict")
            if not wants_default or column.type.should_evaluate_none:
                (given if is_set else defaults)[name] = value
        return Fields(given | self._foreign_keys(state), defaults)

    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self._generated(given, "default", "server_default")

    def refreshed_beside(self, given: Mapping[str, Any], purpose: Purpose) -> dict[str, Any]:
        refreshed = self._generated(given, "onupdate", "server_onupdate")
        for name in refreshed if purpose == "upsert" else ():
            if not _starts_as_it_goes_on(self._columns[name]):
                self.refuse(f"the onupdate of {name!r} is not for a new row", "use `queued` with on_conflict_do_update")
        return refreshed

    def prepare(self, column: str, value: Any, purpose: Purpose) -> Any:
        if isinstance(value, sqlalchemy.sql.elements.Null):
            return None
        if isinstance(value, sqlalchemy.ClauseElement):
            raise ValueError("it is an SQL expression: use `queued`, or a rule such as Add")
        if (kind := self._types.get(column)) is None:
            return value
        if kind.bind_expression(sqlalchemy.null()) is not None:
            raise ValueError("its type wraps each value in SQL of its own: use `queued`")
        value = processor(value) if (processor := self._processors[column]) else value
        if isinstance(value, Range):
            return range_text(value)
        if isinstance(kind, AbstractMultiRange) and isinstance(value, list):
            return f"{{{','.join(map(range_text, value))}}}"
        is_json = isinstance(getattr(kind, "impl_instance", kind), sqlalchemy.JSON) and type(value) is str
        return Typed(JSONB_OID, value) if is_json else value

    def _unset_in(self, instance: Any, state: Any, needed: Collection[str]) -> set[str]:
        """The attributes that must overwrite nothing."""
        if state.has_identity:
            if any(
                state.attrs[key].history.deleted for key, name in self._attributes.items() if name in self.primary_key
            ):
                self.refuse("its primary key was changed", "pass a dict of what to set")
            return {key for key in self._attributes if not state.attrs[key].history.added}
        for field in dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ():
            is_open = (name := self._attributes.get(field.name)) and name not in (*needed, *self.primary_key)
            if is_open and field.name in state.dict and _may_be_default(field, state.dict[field.name]):
                self.refuse(
                    f"a new instance cannot say whether {field.name!r} was set, or only has its default",
                    "pass a dict of what to set",
                )
        return unset_fields(instance)

    def _read(self, instance: Any, key: str) -> Any:
        """Loading it must not flush the session, whose own update would lock the row."""
        session = sqlalchemy.inspect(instance).session
        try:
            with session.no_autoflush if session else nullcontext():
                return getattr(instance, key)
        except sqlalchemy.exc.SQLAlchemyError as error:
            raise InvalidWrite(f"{self.table}: {key!r} has expired, and cannot be loaded: {error}") from error

    def _foreign_keys(self, state: Any) -> dict[str, Any]:
        """After `item.order = order`, only a flush would copy the order's key into the item."""
        keys = {}
        for relationship in state.mapper.relationships:
            is_to_parent = relationship.direction.name == "MANYTOONE" and not relationship.viewonly
            if not (is_to_parent and state.attrs[relationship.key].history.added):
                continue
            if (parent := state.dict[relationship.key]) is not None and not sqlalchemy.inspect(parent).has_identity:
                self.refuse(
                    f"{relationship.key!r} is an object that has not been saved", "flush it, or set its id instead"
                )
            for remote, local in relationship.synchronize_pairs:
                attribute = relationship.mapper.get_property_by_column(remote).key
                keys[local.name] = None if parent is None else self._read(parent, attribute)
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
            elif _is_now(default):
                values[name] = datetime.now(UTC)
            elif getattr(column, servers_kind) is None:
                way = f"use `queued`, pass a value, or have the table supply it and declare it as {servers_kind}"
                self.refuse(f"the {kind} of {name!r} is SQL", way)
        return values


class _Execution:
    """As much of SQLAlchemy's execution context as a default needs to read the rest of its row."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.current_parameters = parameters

    @property
    def connection(self) -> NoReturn:
        raise InvalidWrite("a default of this table runs a query: use `queued`, or pass its value")

    def get_current_parameters(self, isolate_multiinsert_groups: bool = True) -> dict[str, Any]:
        return self.current_parameters


def _has_default(column: Any) -> bool:
    return (column.default or column.server_default) is not None and not column.type.should_evaluate_none


def _is_now(default: Any) -> bool:
    return isinstance(getattr(default, "arg", None), functions.now | functions.current_timestamp)


def _starts_as_it_goes_on(column: Any) -> bool:
    """Whether a new row gets what an update gives."""
    first, later = column.default or column.server_default, column.onupdate
    if first is None or _is_now(first) or _is_now(later):
        return _is_now(first) and _is_now(later)
    # SQLAlchemy wraps a function that takes no argument.
    [one, other] = [getattr(arg := getattr(each, "arg", None), "__wrapped__", arg) for each in (first, later)]
    return (one == other) is True


def _may_be_default(field: Any, value: Any) -> bool:
    if field.default_factory in (dict, list):
        return not value
    return field.default_factory is not dataclasses.MISSING or (value == field.default) is True


@cache
def _dialect() -> Any:
    """It has no driver, so it gives plain values and text."""
    dialect: Any = PGDialect()  # type: ignore[no-untyped-call]
    dialect.supports_native_decimal = True
    return dialect
