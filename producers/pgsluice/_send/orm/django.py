"""A Django model."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from django.conf import settings
from django.db import connections, router
from django.db.utils import ConnectionHandler

from pgsluice._send.orm import django_code
from pgsluice._send.orm.model import FINDING, Fields, Model, Purpose
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import parse_target
from pgsluice.wire.text_forms import range_text

# Django's own placeholders there add no more than a cast.
_PLAIN_FIELDS = ("django.db.models.", "django.contrib.postgres.fields.")


class DjangoModel(Model):
    def __init__(self, model: Any) -> None:
        if model._meta.abstract or django_code.why_spread_out(model):
            raise InvalidWrite(f"{model.__name__} is abstract, or spans several tables: write each table by its name")
        self._model, meta = model, model._meta.concrete_model._meta
        # Django puts a name in quotes unless it has them, so people spell a schema as 'schema"."table'.
        self.table = parse_target(re.split(r'"\."', meta.db_table.strip('"')))
        self._fields = {each.column: each for each in meta.concrete_fields if not getattr(each, "generated", False)}
        self._wrapped = {column for column, field in self._fields.items() if _wraps_values_in_sql(field)}
        self._computed = [each.name for each in self._fields.values() if not django_code.is_djangos(each.pre_save)]
        self.primary_key = [field.column for field in getattr(meta, "pk_fields", [meta.pk])]
        self.columns = {name: each.column for each in meta.concrete_fields for name in (each.name, each.attname)}
        if len(self.primary_key) == 1:
            self.columns["pk"] = self.primary_key[0]

    def check(self, purpose: Purpose, instance: Any | None) -> None:
        model, by_name = self._model, "use the ORM itself, or pass the table's name and a dict to do without that"
        if reason := self._why_table_is_hidden:
            self.refuse(reason, "name the table with its schema")
        if instance is None and purpose != "insert" and model._default_manager.get_queryset().query.where:
            self.refuse(f"the manager of {model.__name__} has a filter, which would be left out")
        if instance is None and purpose in ("insert", "upsert") and self._computed:
            self.refuse(f"{self._computed[0]!r} has a pre_save() of its own, which needs an instance", "pass one")
        if purpose == "delete":
            overridden = django_code.why_overridden((model,) if instance else (), "delete")
            reason = overridden or django_code.why_deleting_needs_python(model)
        elif instance and purpose != "where":
            reason = django_code.why_saving_needs_python(model)
        if reason:
            self.refuse(reason, by_name)

    def key_of(self, instance: Any) -> list[Any]:
        values = [getattr(instance, self._fields[column].attname) for column in self.primary_key]
        return [None if _is_database_default(value) else value for value in values]

    def set_in(self, instance: Any, purpose: Purpose, needed: Collection[str]) -> Fields:
        try:
            instance._prepare_related_fields_for_save("pgsluice")
        except ValueError as error:
            raise InvalidWrite(f"{self.table}: {error}") from None
        is_new, deferred, given = instance._state.adding, instance.get_deferred_fields(), {}
        for column, field in self._fields.items():
            if field.attname in deferred or _is_stamped(field, is_new or purpose == "insert"):
                continue
            value, is_key = field.pre_save(instance, is_new or purpose == "insert"), column in self.primary_key
            if _is_database_default(value) or (is_key and value is None):
                continue
            if is_new and purpose != "insert" and not (is_key or column in needed) and _may_be_default(field, value):
                self.refuse(
                    f"a new instance cannot say whether {field.name!r} was set, or only has its default",
                    "pass a dict of what to set, or use `queued` with bulk_create(update_conflicts=True)",
                )
            given[column] = value
        return Fields(given, {})

    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {
            column: _now(field) if _is_stamped(field, is_new=True) else field.get_default()
            for column, field in self._fields.items()
            if column not in given
        }
        return {column: value for column, value in defaults.items() if not _is_database_default(value)}

    def refreshed_beside(self, given: Mapping[str, Any], purpose: Purpose) -> dict[str, Any]:
        others = {column: field for column, field in self._fields.items() if column not in given}
        return {column: _now(field) for column, field in others.items() if _is_stamped(field, is_new=False)}

    def prepare(self, column: str, value: Any, purpose: Purpose) -> Any:
        if (field := self._fields.get(column)) is None:
            return value
        if hasattr(value, "resolve_expression"):
            raise ValueError("it is an SQL expression: use `queued`, or a rule such as Add")
        if column in self._wrapped or (purpose in FINDING and not django_code.is_djangos(field.get_lookup("exact"))):
            raise ValueError("its field wraps each value in SQL of its own: use `queued`")
        is_object = field.is_relation and hasattr(value, "_meta")
        if is_object and (value := getattr(value, field.target_field.attname)) is None:
            raise ValueError("it is an object that has not been saved")
        return _as_django_sends(field.get_db_prep_save(value, _postgres()))

    @cached_property
    def _why_table_is_hidden(self) -> str:
        if self.table.schema or not settings.DATABASES:
            return ""
        return django_code.why_tables_are_hidden(connections[router.db_for_write(self._model)])


@cache
def _postgres() -> Any:
    """Values are prepared for PostgreSQL, whatever databases the project has. This one is never opened."""
    return ConnectionHandler({"default": {"ENGINE": "django.db.backends.postgresql"}})["default"]


def _as_django_sends(value: Any) -> Any:
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)  # Django wraps an int to give it a width, which the service does anyway.
    if isinstance(value, datetime) and value.tzinfo is None:
        return f"{value} {settings.TIME_ZONE}"  # Django's connection is in that zone, and the service's may not be.
    if hasattr(type(value), "isempty"):
        return range_text(value, _as_django_sends)
    return list(map(_as_django_sends, value)) if type(value) is list else value


def _wraps_values_in_sql(field: Any) -> bool:
    methods = [getattr(field, name) for name in ("get_placeholder", "get_placeholder_sql") if hasattr(field, name)]
    return not all(method.__module__.startswith(_PLAIN_FIELDS) for method in methods)


def _is_stamped(field: Any, is_new: bool) -> bool:
    return bool(getattr(field, "auto_now", False) or (is_new and getattr(field, "auto_now_add", False)))


def _now(field: Any) -> Any:
    return field.pre_save(SimpleNamespace(), True)


def _may_be_default(field: Any, value: Any) -> bool:
    """Django does not record which fields were set."""
    if field.has_default() and callable(field.default) and field.default not in (dict, list):
        return True
    return (value == field.get_default()) is True


def _is_database_default(value: Any) -> bool:
    return type(value).__name__ == "DatabaseDefault"
