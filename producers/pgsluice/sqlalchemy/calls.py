"""The calls that `queued` wraps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util.concurrency import await_only

from pgsluice._queued.sending import QueuedCall
from pgsluice._queued.session_settings import settings_in_force
from pgsluice.async_client import AsyncProducer, AsyncReceipt
from pgsluice.client import Producer, Receipt
from pgsluice.errors import InvalidSetting, InvalidWrite
from pgsluice.queues.runtime import run_blocking
from pgsluice.sqlalchemy.committing import Finish, submit
from pgsluice.sqlalchemy.drivers import bound
from pgsluice.sqlalchemy.recording import recorded
from pgsluice.wire.message import Priority

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session


@overload
def queued(
    session: Session | scoped_session[Any], db: Producer, *, background: bool = False, priority: Priority = "normal"
) -> "Queued": ...


@overload
def queued(
    session: "AsyncSession | async_scoped_session[Any]",
    db: AsyncProducer,
    *,
    background: bool = False,
    priority: Priority = "normal",
) -> "AsyncQueued": ...


def queued(session: Any, db: Any, *, background: bool = False, priority: Priority = "normal") -> "Queued | AsyncQueued":
    """The same session, whose `execute` goes through `db`'s queue. With `background`, nothing waits for that."""
    is_blocking = isinstance(session, Session | scoped_session)
    if not (is_blocking or hasattr(session, "run_sync") or hasattr(session, "registry")):
        raise InvalidSetting(f"queued takes a Session or an AsyncSession, and not a {type(session).__name__}")
    if not isinstance(db, kind := Producer if is_blocking else AsyncProducer):
        raise InvalidSetting(f"a {type(session).__name__} needs a {kind.__name__}, and not a {type(db).__name__}")
    return (Queued if is_blocking else AsyncQueued)(session, db, background, priority)


class _Base:
    def __init__(self, session: Any, db: Producer | AsyncProducer, background: bool, priority: Priority) -> None:
        self._given, self._db, self._background, self._priority = session, db, background, priority

    @property
    def _session(self) -> Any:
        """A scoped session stands for a different one in each thread or task."""
        return self._given() if callable(self._given) else self._given

    def _execute(self, session: Session, finish: Finish, statement: Any, params: Any, options: Any, binds: Any) -> Any:
        statements = recorded(session, statement, params, options or {}, binds)
        if len(connections := {each.connection for each in statements}) > 1:
            raise InvalidWrite("this statement goes to several databases, and a queue serves one: queue it for each")
        db, ready, connection = self._db, list(map(bound, statements)), next(iter(connections), None)
        if connection and (
            own := settings_in_force(lambda sql: connection.exec_driver_sql(sql).one(), db._context.settings)
        ):
            db = db.with_settings(own)
        return submit(QueuedCall(db, ready, self._background, self._priority), session, connection, finish)


class Queued(_Base):
    def execute(
        self,
        statement: Any,
        params: Any = None,
        *,
        execution_options: Mapping[str, Any] | None = None,
        bind_arguments: dict[str, Any] | None = None,
    ) -> Receipt:
        """Takes what `Session.execute` does. The write is sent when the session commits."""
        receipt: Receipt = self._execute(
            self._session, run_blocking, statement, params, execution_options, bind_arguments
        )
        return receipt


class AsyncQueued(_Base):
    async def execute(
        self,
        statement: Any,
        params: Any = None,
        *,
        execution_options: Mapping[str, Any] | None = None,
        bind_arguments: dict[str, Any] | None = None,
    ) -> AsyncReceipt:
        """As `Queued.execute`."""
        arguments = await_only, statement, params, execution_options, bind_arguments
        receipt: AsyncReceipt = await self._session.run_sync(self._execute, *arguments)
        return receipt
