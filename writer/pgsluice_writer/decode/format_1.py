"""Reads a body of format 1, which is still in queues and failed tables, and which released producers still send."""

import msgspec

from pgsluice.wire.message import Options, Priority
from pgsluice.wire.names import Name
from pgsluice.wire.shape import Operation, Shape, misplaced_fields


class _Shape(msgspec.Struct, array_like=True):
    operation: Operation
    table: Name
    columns: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    ignore_conflict: bool = False
    create: bool = False
    if_newer: str | None = None


class EncodedRun(msgspec.Struct, array_like=True, gc=False):
    shape: msgspec.Raw
    rows: msgspec.Raw


class _Body(msgspec.Struct, array_like=True, gc=False):
    version: int
    priority: Priority
    idempotency_key: str | None
    atomic: bool
    runs: list[EncodedRun]


_decode_body = msgspec.msgpack.Decoder(_Body).decode
_decode_shape = msgspec.msgpack.Decoder(_Shape).decode


def decode_body(encoded: bytes) -> tuple[Options, list[EncodedRun]]:
    body = _decode_body(encoded)
    return Options(body.priority, body.idempotency_key, body.atomic), body.runs


def decode_shape(encoded: bytes) -> Shape:
    fields = msgspec.structs.asdict(_decode_shape(encoded))
    # In this format, a field that its operation has no use for means nothing.
    ignored = misplaced_fields(Shape(**fields)) + ([] if fields["operation"] == "upsert" else ["if_newer"])
    return Shape(**{name: value for name, value in fields.items() if name not in ignored})
