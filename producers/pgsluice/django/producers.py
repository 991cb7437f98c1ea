"""Reads the PGSLUICE setting, and keeps a producer for each database that it gives a queue."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.signals import setting_changed
from django.db import connections

from pgsluice._send.orm.django_code import why_tables_are_hidden
from pgsluice.client import Producer
from pgsluice.errors import InvalidSetting

_producers: dict[str, Producer | None] = {}
_databases: dict[str, Mapping[str, Any]] = {}
"""Django changes these in place for its tests. Reading a setting is slow."""


def producer_for(alias: str = "default") -> Producer | None:
    """The producer that `queued` uses for a database. None if it has no queue, or is a test database."""
    if alias not in _databases:
        _databases[alias] = settings.DATABASES.get(alias, {})
    if _is_for_tests(_databases[alias]):
        return None
    if alias not in _producers:
        _producers.setdefault(alias, _new_producer(alias))
    return _producers[alias]


def flush(timeout: float | None = None, *, check: bool = True) -> None:
    """As `Producer.flush`, for each database in turn."""
    for producer in filter(None, list(_producers.values())):
        producer.flush(timeout, check=check)


def _is_for_tests(database: Mapping[str, Any]) -> bool:
    """The service writes the real database, so a test's writes must never reach its queue."""
    utilities = sys.modules.get("django.test.utils")
    if utilities and "saved_data" in vars(utilities._TestState):
        return True
    name = str(database.get("NAME", ""))
    return name.startswith("test_") or name == database.get("TEST", {}).get("NAME")


def _queues() -> Mapping[str, Any]:
    if not isinstance(queues := getattr(settings, "PGSLUICE", {}), Mapping):
        raise InvalidSetting('PGSLUICE is a dict with a queue for each database, such as {"default": "redis://…"}')
    return queues


def _new_producer(alias: str) -> Producer | None:
    given, label = _queues().get(alias) or None, f"PGSLUICE[{alias!r}]"
    arguments = given if isinstance(given, Mapping) else {"url": given}
    # An empty URL turns the queue off, so that one variable can roll it out and back.
    if not arguments.get("url", True):
        return None
    if not isinstance(arguments.get("url", ""), str):
        raise InvalidSetting(f"{label} is a URL, or a dict of Producer's arguments")
    if unknown := arguments.keys() - (known := inspect.signature(Producer).parameters.keys()):
        raise InvalidSetting(f"{label} has {min(map(repr, unknown))}, but can only have {', '.join(known)}")
    if alias not in settings.DATABASES:
        raise InvalidSetting(f"{label} names no database: DATABASES has {', '.join(map(repr, settings.DATABASES))}")
    if (connection := connections[alias]).vendor != "postgresql":
        raise InvalidSetting(f"{label} names a database that is not PostgreSQL: leave it out")
    if reason := why_tables_are_hidden(connection):
        raise InvalidSetting(f"{label}: {reason}")
    try:
        return Producer(**arguments)
    except InvalidSetting as error:
        raise InvalidSetting(f"{label}: {error}") from None


def _check_setting(**_: object) -> list[Any]:
    """Making a producer opens nothing."""
    try:
        for alias in _queues():
            _new_producer(alias)
    except InvalidSetting as error:
        return [checks.Error(str(error), id="pgsluice.E001")]
    return []


def _forget_producers(setting: str, **_: object) -> None:
    if setting in ("PGSLUICE", "DATABASES"):
        _databases.clear()
        _producers.clear()


checks.register(_check_setting)
setting_changed.connect(_forget_producers)
