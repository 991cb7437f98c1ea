"""Ties a queued call to Django's transaction, if one is open."""

from bisect import bisect_left
from functools import partial
from typing import Any

from pgsluice._queued.sending import IN_ERROR, QueuedCall
from pgsluice.errors import InvalidWrite
from pgsluice.queues.runtime import run_blocking


def submit(call: QueuedCall, connection: Any) -> Any:
    if not connection.in_atomic_block:
        return run_blocking(call.send())
    if call.can_enlist:
        return _enlist(call, connection)
    receipt = call.await_commit()
    _hand_over_on_commit(call, connection)
    return receipt


def check_transaction(connection: Any) -> None:
    if connection.in_atomic_block:
        is_manual = not connection.commit_on_exit
    else:
        is_manual = not (connection.autocommit if connection.connection else connection.settings_dict["AUTOCOMMIT"])
    if is_manual:
        raise InvalidWrite("with autocommit off, Django does not say when it commits: use transaction.atomic()")


def _enlist(call: QueuedCall, connection: Any) -> Any:
    """The PostgreSQL queue needs psycopg, and Django uses that whenever it is installed."""
    from pgsluice.queues.postgres.caller import CallersConnection

    assert call.sender
    caller = CallersConnection(connection.connection, call.sender.name, call.sender.runtime)
    try:
        with connection.wrap_database_errors:
            return run_blocking(call.enlist(caller))
    except Exception:
        connection.needs_rollback |= caller.has_failed
        raise


class _HandOver:
    def __init__(self, call: QueuedCall) -> None:
        self._call = call

    def __call__(self) -> None:
        run_blocking(self._call.hand_over())


class _Send:
    def __init__(self, call: QueuedCall) -> None:
        self._call = call

    def __call__(self) -> None:
        run_blocking(self._call.send_handed_over())


def _commit_if_sound(connection: Any) -> None:
    """After an error that was swallowed, PostgreSQL takes COMMIT for ROLLBACK, and Django still runs its hooks."""
    if connection.connection is not None and connection.connection.info.transaction_status == IN_ERROR:
        connection.run_on_commit = [hook for hook in connection.run_on_commit if not isinstance(hook[1], _HandOver)]
    type(connection)._commit(connection)


def _hand_over_on_commit(call: QueuedCall, connection: Any) -> None:
    """Ours go before the application's own hooks, since one of those that raises ends all that come after it.

    Django drops a hook when a savepoint that it was added under is rolled back.
    """
    if "_commit" not in vars(connection):
        connection._commit = partial(_commit_if_sound, connection)
    hooks = connection.run_on_commit
    after_ours = bisect_left(hooks, True, key=lambda hook: not isinstance(hook[1], _HandOver))
    is_send_planned = any(isinstance(hook[1], _Send) for hook in hooks[after_ours : after_ours + 1])
    if not (call.is_background or is_send_planned):
        hooks.insert(after_ours, (set(), _Send(call), False))
    hooks.insert(after_ours, (set(connection.savepoint_ids), _HandOver(call), False))
