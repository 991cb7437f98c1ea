"""Finds what a SQLAlchemy session would do for a write, besides storing one row's values.

Each function gives the reason, or an empty string if there is nothing.
"""

from typing import Any

from sqlalchemy import event, exc
from sqlalchemy.orm import Session

from pgsluice._send.orm.model import Purpose

_EVENTS = {"insert": ["insert"], "update": ["update"], "upsert": ["insert", "update"], "delete": ["delete"]}
_TRANSLATED = "pgsluice.is_translated"


def why_class_is_not_plain(mapper: Any, purpose: Purpose, has_instance: bool) -> str:
    name = mapper.class_.__name__
    if mapper.version_id_col is not None:
        return f"{name} has a version column, which only a session checks and raises"
    if mapper.single and (purpose == "upsert" or not has_instance):
        return f"{name} shares its table with other classes, whose rows this could reach"
    if mapper.polymorphic_on is not None and purpose in ("insert", "upsert") and not has_instance:
        return f"only an instance of {name} has its polymorphic identity"
    events = [f"{when}_{verb}" for verb in _EVENTS.get(purpose, ()) for when in ("before", "after")]
    heard = [each for each in events if has_instance and getattr(mapper.dispatch, each)]
    return f"{name} has a listener for {heard[0]}" if heard else ""


def why_relatives_change(state: Any, purpose: Purpose) -> str:
    for relationship in state.mapper.relationships if purpose != "where" else ():
        if relationship.viewonly:
            continue
        name, is_to_parent = relationship.key, relationship.direction.name == "MANYTOONE"
        if purpose == "delete":
            if relationship.cascade.delete if is_to_parent else not relationship.passive_deletes:
                return f"the session would also change what is in {name!r}"
        elif not is_to_parent and state.attrs[name].history.has_changes():
            return f"the session would also write what is in {name!r}"
    return _why_session_changes(state) if purpose in ("insert", "update", "upsert") else ""


def _why_session_changes(state: Any) -> str:
    """A collection with no relationship in the other direction leaves its mark only in `parents`."""
    to_parents = [each for each in state.mapper.relationships if each.direction.name == "MANYTOONE"]
    moves = [parent for parent in state.parents.values() if parent is False or parent.modified]
    if len(moves) > sum(state.attrs[each.key].history.has_changes() for each in to_parents):
        return "it is in another object's collection, from which only the session sets its foreign key"
    is_heard = state.session is not None and state.session.dispatch.before_flush
    return "its session has a listener for before_flush" if is_heard else ""


def why_schema_is_unknown(state: Any) -> str:
    session = state.session
    is_translated = state.info.get(_TRANSLATED) or (session is not None and _translates(session, state.mapper))
    return "its session has a schema_translate_map, so it may belong to another schema" if is_translated else ""


def _translates(session: Any, mapper: Any) -> bool:
    transaction = session.get_transaction()
    holders = [connection for connection, *_ in transaction._connections.values()] if transaction else []
    try:
        holders.append(session.get_bind(mapper))
    except exc.UnboundExecutionError:
        return False
    options = [getattr(session, "execution_options", {}), *[each.get_execution_options() for each in holders]]
    return bool(session.info.get(_TRANSLATED)) or any(each.get("schema_translate_map") for each in options)


def _note_translation(session: Any, transaction: Any, connection: Any) -> None:
    """An instance keeps no trace of its schema once it has left its session, so it is marked as it leaves."""
    if connection.get_execution_options().get("schema_translate_map") and not session.info.get(_TRANSLATED):
        session.info[_TRANSLATED] = True
        event.listen(session, "persistent_to_detached", _mark, raw=True)


def _mark(session: Any, state: Any) -> None:
    state.info[_TRANSLATED] = True


event.listen(Session, "after_begin", _note_translation)
