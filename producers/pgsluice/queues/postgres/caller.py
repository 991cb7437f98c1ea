"""Appends on the application's own psycopg connection, inside whatever transaction it has open."""

from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from pgsluice.errors import InvalidSetting, OutcomeUnknown
from pgsluice.queues.postgres.connection import first_line
from pgsluice.queues.postgres.enlisting import Enlistment, enlisting_sql, enlisting_values, refusal_for
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.message import Envelope


class CallersConnection:
    """It works whatever row and cursor factories the application has set."""

    def __init__(self, connection: Any, name: str, runtime: Runtime) -> None:
        kind = psycopg.Connection if runtime.blocking else psycopg.AsyncConnection
        if not isinstance(connection, kind):
            raise InvalidSetting(f"using() takes a psycopg.{kind.__name__}, not {type(connection).__name__}")
        self._connection: Any = connection
        self._name, self._runtime = name, runtime

    @property
    def in_transaction(self) -> bool:
        return self._connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)

    @property
    def has_failed(self) -> bool:
        """Its transaction can only roll back."""
        return self._connection.info.transaction_status in (TransactionStatus.INERROR, TransactionStatus.UNKNOWN)

    async def enlist(self, producer: str, messages: list[Envelope], weigh: bool, lock_seconds: float) -> Enlistment:
        kind: Any = psycopg.Cursor if self._runtime.blocking else psycopg.AsyncCursor
        cursor, result = kind(self._connection, row_factory=tuple_row), self._runtime.result
        values = enlisting_values(producer, messages, weigh, lock_seconds)
        sql = enlisting_sql(self._name, ["%b"] * len(values))
        try:
            await result(cursor.execute(sql, values, prepare=False))
            return Enlistment(*await result(cursor.fetchone()))
        except psycopg.Error as error:
            if (error.sqlstate or "").startswith("40"):
                raise  # A serialization failure or a deadlock is for the application's own retry loop.
            # Only the server's own refusal, on a connection that lives on, shows that nothing was committed.
            if self._connection.broken or self._connection.info.transaction_status == TransactionStatus.ACTIVE:
                raise OutcomeUnknown(f"PostgreSQL did not confirm the write: {first_line(error)}") from error
            raise refusal_for(error.sqlstate, first_line(error), self._name) from error
