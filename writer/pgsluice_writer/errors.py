"""Errors from the database, and whose fault each is. No I/O."""

from enum import StrEnum

import msgspec

from pgsluice.wire.names import Name


class Fault(msgspec.Struct, frozen=True):
    sqlstate: str
    message: str
    detail: str | None = None
    hint: str | None = None
    general: bool = False
    """It follows from the statement and its types, whatever the values."""
    about_a_value: bool = False
    """It arose while the server read a value's text, or within PostGIS."""


class Refused(Exception):
    """A statement failed, or could not be sent as it stands."""

    def __init__(self, fault: Fault, command: int = 0) -> None:
        super().__init__(fault.sqlstate)  # The message may hold a row's values, which must stay out of logs.
        self.fault, self.command = fault, command


class Cause(StrEnum):
    """Why a batch goes back to the queue through no fault of its writes."""

    CONNECTION = "connection"
    RESTARTED = "restarted"
    QUEUE = "queue"
    NO_CONNECTIONS = "no_connections"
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

    def __init__(self, cause: Cause, reason: str, table: Name | None = None) -> None:
        """`table` is the one at fault, where that is known."""
        super().__init__(reason)
        self.cause, self.reason, self.table = cause, reason, table


_BY_CODE = {
    "25006": (Cause.READ_ONLY, "the database is read-only"),
    "25P03": (Cause.CONNECTION, "the database ended an idle transaction"),
    "25P04": (Cause.RESOURCES, "the transaction timed out"),
    "40001": (Cause.CONFLICT, "a serialization failure"),
    "40003": (Cause.CONNECTION, "the statement's outcome is unknown"),
    "40P01": (Cause.LOCKED, "a deadlock"),
    "53100": (Cause.RESOURCES, "the database's disk is full"),
    "53300": (Cause.NO_CONNECTIONS, "the database has no free connection"),
    "55P03": (Cause.LOCKED, "waiting for a lock"),
    "57014": (Cause.RESOURCES, "the statement was cancelled or timed out"),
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


def setback_for(fault: Fault) -> Setback | None:
    """None if the fault is the write's own, should it recur when the write runs alone."""
    code = fault.sqlstate
    if fault.about_a_value and code == "XX000":
        return None  # Some extensions give bad input no code of its own.
    if found := _BY_CODE.get(code) or _BY_CLASS.get(code[:2]):
        return Setback(found[0], f"{found[1]} (SQLSTATE {code})")
    return None
