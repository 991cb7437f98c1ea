"""The wire format, version 2. docs/internals/wire-format.md describes it for other languages.

The format grows by new fields in `Options` and `Shape`, which are maps with their defaults left out. A write that
does not use a new field is therefore the same bytes as before. A service that meets a field which it does not know
holds the message until it is upgraded: ignoring the field would apply a different write from the one that was sent.
"""

from typing import Literal

import msgspec

VERSION = 2
# PostgreSQL's protocol counts a statement's parameters in 16 bits.
MAX_BOUND_VALUES = 65_535
# A write or transaction travels, and is held in the service's memory, in one piece.
MAX_MESSAGE_BYTES = 64 << 20
# How long the queue remembers results after a producer's last write is settled.
RECEIPT_SECONDS = 24 * 3600

Priority = Literal["high", "normal", "low"]
Tag = str | int | bool | None


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """What applies to a whole message. It is not part of the shape, so that caches of shapes stay small."""

    priority: Priority = "normal"
    idempotency_key: str | None = None
    atomic: bool = False
    """The message is a transaction: its writes commit together or not at all."""
    application: str = ""
    settings: dict[str, str] = {}
    """They are in force, as by SET LOCAL, for just these writes."""
    tags: dict[str, Tag] = {}


class EncodedRun(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """Consecutive writes of one shape. Both parts stay encoded until they are needed."""

    shape: msgspec.Raw
    rows: msgspec.Raw


class Body(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """Every format starts with its version, so that any service can tell a newer message from a broken one."""

    version: int
    options: Options
    runs: list[EncodedRun]


class Envelope(msgspec.Struct, gc=False):
    """A body, with what the queue needs to know of it. Its writes are numbered `first` to `first + rows - 1`."""

    channel: str
    first: int
    rows: int
    width: int
    body: bytes


class Result(msgspec.Struct, array_like=True, frozen=True):
    """What a receipt is told about a producer's writes `first` to `last`. Plain success needs no result."""

    first: int
    last: int
    sqlstate: str
    """The SQLSTATE of their failure. It is LOST or EXPIRED where the queue no longer knows of them."""
    message: str


LOST, EXPIRED = "lost", "expired"


def batch_limit(width: int) -> int:
    return max(1, MAX_BOUND_VALUES // max(1, width))


def join_rows(rows: list[bytes]) -> msgspec.Raw:
    """Make one MessagePack array of encoded rows, without encoding them again."""
    return msgspec.Raw(b"".join([b"\xdd", len(rows).to_bytes(4), *rows]))
