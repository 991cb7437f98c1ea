"""Has a session execute a statement, and keeps what it would have handed to the driver.

SQLAlchemy lets a listener take the driver's place at the last moment. So all that comes before is its own: the choice
of a connection, events, defaults, the types' conversions and schema translation.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, Insert, TextClause, UpdateBase, event
from sqlalchemy.orm import Session

from pgsluice.errors import InvalidWrite

# No row comes back to bring the session's objects up to date with. A row to a statement keeps the text short.
_OPTIONS = {"synchronize_session": False, "insertmanyvalues_page_size": 1}


class Statement(NamedTuple):
    sql: str
    params: Any
    connection: Connection


class _Recording(NamedTuple):
    original: Any
    is_one_row: bool
    statements: list[Statement]


class _WantsRows(Exception):
    """Ends the execution of a statement that has RETURNING, before SQLAlchemy looks for its rows."""


_recording: ContextVar[_Recording | None] = ContextVar("pgsluice_recording", default=None)


def recorded(
    session: Session, statement: Any, params: Any, options: Mapping[str, Any], bind_arguments: Any
) -> list[Statement]:
    """Raises InvalidWrite, or whatever SQLAlchemy raises."""
    if not isinstance(statement, UpdateBase | TextClause):
        raise InvalidWrite(f"queued takes an insert(), update(), delete() or text(), not a {type(statement).__name__}")
    is_one_row = not isinstance(params, Sequence) or len(params) <= 1
    mapper: Any = getattr(statement, "_propagate_attrs", {}).get("plugin_subject")
    if getattr(mapper, "version_id_col", None) is not None and statement.is_update and isinstance(params, Sequence):
        raise InvalidWrite(f"{mapper.class_.__name__} has a version to check: make this call without `queued`")
    # Otherwise SQLAlchemy would first fetch a default, or ask for the new row's key.
    statement = statement.inline() if isinstance(statement, Insert) else statement
    if session.autoflush and options.get("autoflush", statement.get_execution_options().get("autoflush", True)):
        session.flush()  # The session's own changes are written directly, as they would have been.
    recording = _Recording(statement, is_one_row, [])
    token = _recording.set(recording)
    try:
        with session.no_autoflush, suppress(_WantsRows):
            session.execute(statement, params, execution_options={**options, **_OPTIONS}, bind_arguments=bind_arguments)
    finally:
        _recording.reset(token)
    return recording.statements


def _take_many(cursor: Any, sql: str, rows: Sequence[Any], context: Any) -> bool:
    """Returns whether it has taken the driver's place. A default or an event may run a query of its own on the way."""
    recording = _recording.get()
    if recording is None or not (context.is_crud or context.invoked_statement is recording.original):
        return False
    if context.is_crud and sql[:6].lower() == "select":
        return False
    returns = context.is_crud and context.compiled.effective_returning
    if returns and not (recording.is_one_row and getattr(recording.original, "_returning", None)):
        raise InvalidWrite(
            "SQLAlchemy would need rows back from this statement: "
            "queue it for one table and without return_defaults(), and with returning() for one row only"
        )
    recording.statements.extend(Statement(sql, row, context.root_connection) for row in rows)
    if returns:
        raise _WantsRows
    context._rowcount = len(rows)
    return True


def _take_one(cursor: Any, sql: str, params: Any, context: Any) -> bool:
    return _take_many(cursor, sql, [params], context)


def _take_bare(cursor: Any, sql: str, context: Any) -> bool:
    return _take_many(cursor, sql, [None], context)


event.listen(Engine, "do_executemany", _take_many)
event.listen(Engine, "do_execute", _take_one)
event.listen(Engine, "do_execute_no_params", _take_bare)
