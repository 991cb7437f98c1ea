"""Has a session execute a statement, and keeps what it would have handed to the driver.

SQLAlchemy lets a listener take the driver's place at the last moment. So all that comes before is its own: the choice
of a connection, events, defaults, the types' conversions and schema translation.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, Insert, TextClause, UpdateBase, event, exc
from sqlalchemy.orm import Session

from pgsluice._queued.session_settings import note_statement
from pgsluice.errors import InvalidWrite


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
    if reason := _why_session_must_run(statement, params):
        raise InvalidWrite(f"{reason}: make this call without `queued`")
    # Otherwise SQLAlchemy would first fetch a default, or ask for the new row's key.
    statement = statement.inline() if isinstance(statement, Insert) else statement
    wants_flush = options.get("autoflush", statement.get_execution_options().get("autoflush", True))
    if session.autoflush and wants_flush and not session._flushing:
        session.flush()  # The session's own changes are written directly, as they would have been.
    options = {**options, **_options_for(statement)}
    recording = _Recording(statement, is_one_row, [])
    token = _recording.set(recording)
    try:
        with session.no_autoflush, suppress(_WantsRows):
            session.execute(statement, params, execution_options=options, bind_arguments=bind_arguments)
    except exc.StatementError as error:
        if isinstance(error.orig, InvalidWrite):  # It was raised inside a default.
            raise error.orig from None
        raise
    finally:
        _recording.reset(token)
    return recording.statements


def _why_session_must_run(statement: Any, params: Any) -> str:
    if (subject := statement._propagate_attrs.get("plugin_subject")) is None:
        return ""
    mapper = subject.mapper
    if statement.is_update and isinstance(params, Sequence) and mapper.version_id_col is not None:
        return f"{mapper.class_.__name__} has a version to check"
    return f"{mapper.class_.__name__} spans several tables" if statement.is_insert and len(mapper.tables) > 1 else ""


def _options_for(statement: Any) -> dict[str, Any]:
    """No row comes back to bring the session's objects up to date with.

    A statement for each row keeps the text short. But rows that may refer to one another need to share one.
    """
    table = getattr(statement, "table", None)
    refers_to_itself = any(key.references(table) for key in getattr(table, "foreign_keys", ()))
    return {"synchronize_session": False} | ({} if refers_to_itself else {"insertmanyvalues_page_size": 1})


def _is_the_write(sql: str, context: Any, original: Any) -> bool:
    """A default that SQLAlchemy fetches first has the write's own context."""
    return sql[:6].lower() != "select" if context.is_crud else context.invoked_statement is original


def _check_query_on_the_way(sql: str, context: Any, original: Any) -> None:
    name = getattr(getattr(original, "table", None), "name", None)
    is_refresh = getattr(context.execution_options.get("_sa_orm_load_options"), "_refresh_state", None) is not None
    if name and not is_refresh and re.search(rf"(?i)\b(from|join)\s+\S*\b{re.escape(name)}\b", sql):
        raise InvalidWrite(f"{name}: a default reads its own table, where it would miss queued writes: write directly")


def _take_many(cursor: Any, sql: str, rows: Sequence[Any], context: Any) -> bool:
    """Returns whether it has taken the driver's place. A default or an event may run a query of its own on the way."""
    recording = _recording.get()
    if recording is None or not _is_the_write(sql, context, recording.original):
        note_statement(sql, rows[0] if rows else None)
        if recording:
            _check_query_on_the_way(sql, context, recording.original)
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
