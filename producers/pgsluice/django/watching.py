"""Watches each of Django's connections for what it sets."""

from collections.abc import Callable
from typing import Any

from django.db.backends.signals import connection_created

from pgsluice._queued.session_settings import note_statement


def _note(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    if isinstance(sql, str) and not many:
        note_statement(sql, params)
    return execute(sql, params, many, context)


def watch(connection: Any, **_: object) -> None:
    """It goes first, since an application's block takes the last wrapper off as it ends."""
    if connection.vendor == "postgresql" and _note not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _note)


def row_of(connection: Any, sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


connection_created.connect(watch)
# The application's own receivers are where a search path is often set.
connection_created.receivers.insert(0, connection_created.receivers.pop())
