"""Whose fault an error is. No I/O.

There are only two answers. A *failure* belongs to one write: that write would get the same error if it ran alone, so
it goes to the failed table. A *setback* belongs to nobody: the batch goes back to the queue, and is tried again.
"""

from enum import StrEnum

import msgspec

from pgsluice.wire.names import Name


class Failure(msgspec.Struct, frozen=True):
    sqlstate: str
    message: str
    detail: str | None = None
    hint: str | None = None
    is_general: bool = False
    """It follows from the statement and its types, so every write of that statement would get it."""
    is_outage: bool = False
    """Its SQLSTATE is usually a write's fault, but here the server has run out of transaction or multixact ids."""
    is_of_parent: bool = False
    """It arose while a foreign key was being checked."""


class Failed(Exception):
    """A statement failed, or could not be sent as it stands. It is not yet known to be a write's fault."""

    def __init__(self, failure: Failure, write: int | None = None, table: Name | None = None) -> None:
        """`write` and `table` are those of the command which failed."""
        super().__init__(failure.sqlstate)  # The message may hold a row's values, which must stay out of logs.
        self.failure, self.write, self.table = failure, write, table


class Cause(StrEnum):
    """Why a batch goes back to the queue through no fault of its writes."""

    CONNECTION = "connection"
    RESTARTED = "restarted"
    QUEUE = "queue"
    NO_CONNECTIONS = "no_connections"
    SIGN_IN = "sign_in"
    READ_ONLY = "read_only"
    LOCKED = "locked"
    CONFLICT = "conflict"
    RESOURCES = "resources"
    CATALOG = "catalog"
    OVERTAKEN = "overtaken"
    PREDECESSOR = "predecessor"
    HELD = "held"


class Setback(Exception):
    """`reason` is fit for a log: it never holds a value."""

    def __init__(
        self,
        cause: Cause,
        reason: str,
        table: Name | None = None,
        sqlstate: str | None = None,
        may_be_size: bool = False,
    ) -> None:
        """`table` is the one at fault, where that is known. `may_be_size` says that a smaller batch might pass."""
        super().__init__(reason)
        self.cause, self.reason, self.table = cause, reason, table
        self.sqlstate, self.may_be_size = sqlstate, may_be_size

    @property
    def must_reload(self) -> bool:
        """Its tables are to be described again, though their fingerprints may still hold."""
        return self.cause == Cause.HELD or self.sqlstate == RECORD_CHANGED

    @property
    def is_from_description(self) -> bool:
        """A table's description held the batch, so a new one shows whether the hold has ended."""
        return self.cause == Cause.HELD and self.table is not None and self.sqlstate is None


class Interrupted(Exception):
    """A transaction was given up through no fault of its writes, and the worker can go on by taking them in order."""


class Overdue(Interrupted):
    """It ran far longer than any batch should."""


class TooHot(Interrupted):
    """It would write one row too many times. Nothing has run."""

    def __init__(self, share: float) -> None:
        """`share` is how much of it one transaction should take."""
        super().__init__()
        self.share = share


class Stuck(Interrupted):
    """A write's own statement met trouble that is not its fault. The setback stands if it meets that alone too."""

    def __init__(self, setback: Setback, write: int, is_on_parent: bool = False) -> None:
        super().__init__(setback.reason)
        self.setback, self.write, self.is_on_parent = setback, write, is_on_parent

    @property
    def is_locked(self) -> bool:
        return self.setback.cause == Cause.LOCKED


INTERNAL_ERROR, NO_PRIVILEGE, NO_FUNCTION = "XX000", "42501", "42883"
NO_TABLE, NO_COLUMN = "42P01", "42703"
CANCELLED, TRANSACTION_TIMEOUT = "57014", "25P04"
CATALOG_CHANGED, ALREADY_APPLIED, RECORD_CHANGED, GRANT_LOST = "SL001", "SL002", "SL003", "SL004"

_BY_CODE = {
    "25006": (Cause.READ_ONLY, "the database is read-only"),
    "25P03": (Cause.CONNECTION, "the database ended an idle transaction"),
    "40001": (Cause.CONFLICT, "a serialization failure"),
    "40003": (Cause.CONNECTION, "the statement's outcome is unknown"),
    "40P01": (Cause.LOCKED, "a deadlock"),
    "53100": (Cause.RESOURCES, "the database's disk is full"),
    "53300": (Cause.NO_CONNECTIONS, "the database has no free connection"),
    "55P03": (Cause.LOCKED, "waiting for a lock"),
    CANCELLED: (Cause.RESOURCES, "the statement was cancelled or timed out"),
    "72000": (Cause.CONFLICT, "the snapshot is too old"),
}
_BY_CLASS = {
    "08": (Cause.CONNECTION, "the connection failed"),
    "53": (Cause.RESOURCES, "the database is short of resources"),
    "57": (Cause.CONNECTION, "the database is shutting down or starting"),
    "58": (Cause.HELD, "the database reports a system error"),
    "F0": (Cause.HELD, "the database reports a configuration error"),
    "XX": (Cause.HELD, "the database reports an internal error"),
}
# These are the timeouts, and the limits on memory, locks and temporary files.
_MAY_BE_SIZE = {CANCELLED, "53200", "53400"}
_OF_OWN_STATEMENTS = {
    CATALOG_CHANGED: (Cause.CATALOG, "a table's definition changed"),
    RECORD_CHANGED: (Cause.CATALOG, "a table's grants, or its failed writes, changed"),
    ALREADY_APPLIED: (Cause.OVERTAKEN, "its writes were already applied"),
    "23505": (Cause.CONFLICT, "another batch took one of its idempotency keys"),
}


def setback_for(failed: Failed) -> Setback | None:
    """None if the error is a write's own failure, provided that it recurs when the write runs alone."""
    code, is_of_a_write = failed.failure.sqlstate, failed.write is not None
    if failed.failure.is_outage:
        return Setback(Cause.RESOURCES, f"the database needs a VACUUM against wraparound (SQLSTATE {code})")
    if is_of_a_write and code == INTERNAL_ERROR:
        return None  # Many extensions give bad input no code of its own.
    if found := _BY_CODE.get(code) or _BY_CLASS.get(code[:2]):
        return Setback(found[0], f"{found[1]} (SQLSTATE {code})", failed.table, code, code in _MAY_BE_SIZE)
    if is_of_a_write:
        return None
    if code == GRANT_LOST:
        return Setback(Cause.HELD, failed.failure.message)
    cause, reason = _OF_OWN_STATEMENTS.get(code, (Cause.HELD, f"it cannot be recorded (SQLSTATE {code})"))
    return Setback(cause, reason, sqlstate=code)
