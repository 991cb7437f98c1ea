"""The wire format, version 1. docs/wire-format.md describes it for other languages."""

from typing import Literal

import msgspec

from pgsluice.wire.names import Name

VERSION = 1
# PostgreSQL's protocol counts a statement's parameters in 16 bits.
MAX_BOUND_VALUES = 65_535
# A write or transaction travels, and is held in the service's memory, in one piece.
MAX_MESSAGE_BYTES = 64 << 20
# How long the queue remembers outcomes after a producer's last write is settled.
RECEIPT_SECONDS = 24 * 3600

Operation = Literal["insert", "update", "upsert", "delete", "increment", "call"]
Priority = Literal["high", "normal", "low"]


class Shape(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """All of a write but its values. A row holds a value for each of `columns`, then of `where`."""

    operation: Operation
    table: Name
    columns: tuple[str, ...] = ()
    """For a call, its arguments' names; "" for a positional one."""
    where: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    """What an upsert, or an update with no `where`, matches on. Empty for the primary key."""
    ignore_conflict: bool = False
    create: bool = False
    if_newer: str | None = None

    @property
    def width(self) -> int:
        return len(self.columns) + len(self.where)


class Run(msgspec.Struct, array_like=True, gc=False):
    """Consecutive writes of one shape. Both parts stay encoded until they are needed."""

    shape: msgspec.Raw
    rows: msgspec.Raw


class Body(msgspec.Struct, array_like=True, gc=False):
    version: int
    priority: Priority
    idempotency_key: str | None
    atomic: bool
    runs: list[Run]


class Message(msgspec.Struct, gc=False):
    """A body in its envelope. Its writes have the sequence numbers `first` to `first + rows - 1`."""

    channel: str
    first: int
    rows: int
    width: int
    body: bytes


class Verdict(msgspec.Struct, array_like=True, frozen=True):
    """Why a producer's writes `first` to `last` did not commit."""

    first: int
    last: int
    sqlstate: str
    """Or LOST or EXPIRED, where the queue no longer knows of them."""
    message: str


LOST, EXPIRED = "lost", "expired"


def batch_limit(width: int) -> int:
    return max(1, MAX_BOUND_VALUES // max(1, width))


def join_rows(rows: list[bytes]) -> msgspec.Raw:
    """Encoded rows as one MessagePack array, without encoding them again."""
    return msgspec.Raw(b"".join([b"\xdd", len(rows).to_bytes(4), *rows]))
