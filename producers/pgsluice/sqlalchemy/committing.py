"""Ties a queued call to its session's transaction.

All of this runs as the session's own code does: for an AsyncSession, in a greenlet that can await.
"""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, NestedTransaction, event, exc, text
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util.concurrency import greenlet_spawn

from pgsluice._queued.sending import QueuedCall
from pgsluice.errors import InvalidWrite, OutcomeUnknown
from pgsluice.queues.postgres.enlisting import Enlistment, enlisting_sql, enlisting_values, refusal_for
from pgsluice.sqlalchemy.drivers import has_failed
from pgsluice.wire.message import Envelope

Finish = Callable[[Coroutine[Any, Any, Any]], Any]
"""Runs a producer's coroutine to its end."""


class _Waiting(NamedTuple):
    call: QueuedCall
    finish: Finish
    connection: Connection


# A transaction that rolls back is forgotten, and its calls with it.
_awaiting_commit: WeakKeyDictionary[SessionTransaction, list[_Waiting]] = WeakKeyDictionary()


def submit(call: QueuedCall, session: Session, connection: Connection | None, finish: Finish) -> Any:
    """With no connection, the call has no statement."""
    if connection is None or connection.connection.dbapi_connection.autocommit:  # type: ignore[union-attr]
        return finish(call.send())
    if call.sender and call.can_enlist:
        return finish(call.enlist(_SessionsConnection(connection, call.sender.name, call.sender.runtime.blocking)))
    transaction = _innermost(session)
    if call.sender and not _is_in_charge(transaction, connection):
        raise InvalidWrite(
            "this session does not decide whether its connection commits, so a write on Redis cannot follow it: "
            "begin transactions and savepoints through the session, or in a test use pgsluice.testing"
        )
    receipt = call.await_commit()
    _awaiting_commit.setdefault(transaction, []).append(_Waiting(call, finish, connection))
    return receipt


def _innermost(session: Session) -> SessionTransaction:
    transaction = session.get_nested_transaction() or session.get_transaction()
    assert transaction
    return transaction


def _enclosing(savepoint: SessionTransaction) -> SessionTransaction:
    """A flush puts a level of its own in between, which commits nothing."""
    outer = savepoint.parent
    assert outer
    return outer if outer.nested or outer.parent is None else _enclosing(outer)


def _is_in_charge(transaction: SessionTransaction, connection: Connection) -> bool:
    if transaction._connections[connection][1] is not (
        connection.get_nested_transaction() or connection.get_transaction()
    ):
        return False
    while transaction.parent:
        transaction = transaction.parent
    _, outermost, commits, _ = transaction._connections[connection]
    return commits and not isinstance(outermost, NestedTransaction)


def _before_commit(session: Session) -> None:
    """Releasing a savepoint after an error raises, so only the outermost transaction needs a look."""
    if (
        _awaiting_commit
        and not session.in_nested_transaction()
        and (calls := _awaiting_commit.get(_innermost(session)))
    ):
        failed = set(filter(has_failed, {each.connection for each in calls if each.call.sender}))
        calls[:] = [each for each in calls if each.connection not in failed]


def _after_commit(session: Session) -> None:
    """SQLAlchemy also calls this when it releases a savepoint."""
    if not _awaiting_commit or not (calls := _awaiting_commit.pop(transaction := _innermost(session), None)):
        return
    if transaction.nested:
        _awaiting_commit.setdefault(_enclosing(transaction), []).extend(calls)
        return
    for call, finish, _ in calls:
        finish(call.hand_over())
    for call, finish, _ in {each.call.sender: each for each in calls if not each.call.is_background}.values():
        finish(call.send_handed_over())


event.listen(Session, "before_commit", _before_commit)
# It goes first, since a listener that raises ends those that come after it.
event.listen(Session, "after_commit", _after_commit, insert=True)


class _SessionsConnection:
    """Appends to the PostgreSQL queue through SQLAlchemy, whichever driver that has."""

    def __init__(self, connection: Connection, name: str, is_blocking: bool) -> None:
        self._connection, self._name, self._is_blocking = connection, name, is_blocking
        self._transaction = connection.get_transaction()

    @property
    def in_transaction(self) -> bool:
        return self._transaction is not None and self._transaction.is_active

    async def enlist(self, producer: str, messages: list[Envelope], weigh: bool, lock_seconds: float) -> Enlistment:
        values = enlisting_values(producer, messages, weigh, lock_seconds)
        return self._execute(values) if self._is_blocking else await greenlet_spawn(self._execute, values)

    def _execute(self, values: list[Any]) -> Enlistment:
        named = {f"value_{at}": value for at, value in enumerate(values)}
        sql = enlisting_sql(self._name, [f":{name}" for name in named])
        try:
            return Enlistment(*self._connection.execute(text(sql), named).one())
        except exc.DBAPIError as error:
            sqlstate = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None) or ""
            if sqlstate.startswith("40"):
                raise  # A serialization failure or a deadlock is for the application's own retry loop.
            message = str(error.orig).partition("\n")[0]
            if error.connection_invalidated:
                raise OutcomeUnknown(f"PostgreSQL did not confirm the write: {message}") from error.orig
            raise refusal_for(sqlstate, message, self._name) from error.orig
