"""A Django model."""

import re
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

from django.db.utils import ConnectionHandler

from pgsluice._send.orm.model import Model, Purpose
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import parse_target


class DjangoModel(Model):
    def __init__(self, model: Any) -> None:
        meta = model._meta.concrete_model._meta if not model._meta.abstract else None
        if meta is None or meta.parents:
            raise InvalidWrite(f"{model.__name__} is abstract, or spans several tables: write each table by its name")
        # Django puts a name in quotes unless it has them, so people spell a schema as 'schema"."table'.
        self.table = parse_target(re.split(r'"\."', meta.db_table.strip('"')))
        self._fields = {each.column: each for each in meta.concrete_fields if not getattr(each, "generated", False)}
        self.primary_key = [field.column for field in getattr(meta, "pk_fields", [meta.pk])]
        self.columns = {name: each.column for each in meta.concrete_fields for name in (each.name, each.attname)}
        if len(self.primary_key) == 1:
            self.columns["pk"] = self.primary_key[0]

    def given_by(self, instance: Any, purpose: Purpose) -> dict[str, Any]:
        try:
            instance._prepare_related_fields_for_save("pgsluice")
        except ValueError as error:
            raise InvalidWrite(f"{self.table}: {error}") from None
        is_new, deferred, given = instance._state.adding, instance.get_deferred_fields(), {}
        for column, field in self._fields.items():
            is_key = column in self.primary_key
            if field.attname in deferred or (purpose == "where" and not is_key) or _is_stamped(field, is_new):
                continue
            value = field.pre_save(instance, is_new)
            is_unset = value is None if is_key else is_new and _is_default(field, value)
            if not (is_unset or _is_database_default(value)):
                given[column] = value
        return given

    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {
            column: _now(field) if _is_stamped(field, is_new=True) else field.get_default()
            for column, field in self._fields.items()
            if column not in given
        }
        return {column: value for column, value in defaults.items() if not _is_database_default(value)}

    def refreshed_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        others = {column: field for column, field in self._fields.items() if column not in given}
        return {column: _now(field) for column, field in others.items() if _is_stamped(field, is_new=False)}

    def prepare(self, column: str, value: Any) -> Any:
        if (field := self._fields.get(column)) is None:
            return value
        if hasattr(value, "resolve_expression"):
            raise ValueError("it is an SQL expression, and no SQL travels: use a plain value, or a rule such as Add")
        is_object = field.is_relation and hasattr(value, "_meta")
        if is_object and (value := getattr(value, field.target_field.attname)) is None:
            raise ValueError("it is an object that has not been saved")
        prepared = field.get_db_prep_save(value, _postgres())
        # Django wraps an int to give it a width, which the service does anyway.
        return int(prepared) if isinstance(prepared, int) and not isinstance(prepared, bool) else prepared


@cache
def _postgres() -> Any:
    """Values are prepared for PostgreSQL, whatever databases the project has. This one is never opened."""
    return ConnectionHandler({"default": {"ENGINE": "django.db.backends.postgresql"}})["default"]


def _is_stamped(field: Any, is_new: bool) -> bool:
    return bool(getattr(field, "auto_now", False) or (is_new and getattr(field, "auto_now_add", False)))


def _now(field: Any) -> Any:
    return field.pre_save(SimpleNamespace(), True)


def _is_default(field: Any, value: Any) -> bool:
    """Django does not record which fields were set, so one that equals a constant default is taken for unset."""
    is_constant = not (field.has_default() and callable(field.default)) or field.default in (dict, list)
    return is_constant and (value == field.get_default()) is True


def _is_database_default(value: Any) -> bool:
    return type(value).__name__ == "DatabaseDefault"
