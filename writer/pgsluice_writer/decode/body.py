"""Opens a message's body, and trusts nothing in it: any program may have appended it. No I/O."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from pgsluice._send.encode import check_shape
from pgsluice.wire.message import VERSION, Body, Shape
from pgsluice.wire.names import StreamName, parse_target
from pgsluice.wire.values import UNDECODABLE, decode_rows
from pgsluice_writer.batch import Encoded, Entry
from pgsluice_writer.errors import Fault, Refused

UNREADABLE = "22P03"
"""invalid_binary_representation"""
_UNREADABLE = Fault(UNREADABLE, "the message is not in pgsluice's format")

_decode_body = msgspec.msgpack.Decoder(Body).decode
_decode_shape = msgspec.msgpack.Decoder(Shape).decode
_decode_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class NewerFormat(Exception):
    """The message must wait for a service that can read it."""

    index = 0


def open_bodies(entries: list[Entry]) -> None:
    """For entries of one channel. NewerFormat says which one stopped it."""
    last, prefix = None, b""
    for index, entry in enumerate(entries):
        # Single writes of one shape differ only in their rows, which come last and are checked when decoded.
        if last and entry.body.startswith(prefix):
            entry.runs = [(last.runs[0][0], entry.body[len(prefix) :])]
            entry.work, entry.width, entry.priority = last.work, last.width, last.priority
            entry.key, entry.atomic, entry.whole = None, False, False
            continue
        try:
            open_body(entry)
        except NewerFormat as error:
            error.index = index
            raise
        if entry.rows == 1 and not entry.whole and entry.key is None and not entry.channel.startswith("call:"):
            last, prefix = entry, entry.body[: -len(entry.runs[0][1])]


def open_body(entry: Entry) -> None:
    """Fill in the entry from its body. One that cannot be read is left with no runs, and will fail."""
    try:
        body = _decode_body(entry.body)
        if body.version == VERSION and len(body.runs) == 1 and not body.atomic:
            [run] = body.runs
            shape, entry.work, entry.width = _shape(bytes(run.shape), entry.channel)
            entry.runs, entry.priority, entry.key = [(shape, run.rows)], body.priority, body.idempotency_key
            entry.atomic = entry.whole = False
            if entry.rows == 1 or entry.key is None:
                return
        elif body.version == VERSION and body.atomic and body.runs and entry.channel.startswith("row:"):
            entry.runs = [(_shape(bytes(run.shape), entry.channel)[0], run.rows) for run in body.runs]
            entry.width = max(shape.width for shape, _ in entry.runs)
            entry.priority, entry.key, entry.work = body.priority, body.idempotency_key, entry.channel
            entry.atomic = entry.whole = True
            return
    except UNDECODABLE:
        pass
    if (version := _version(entry.body)) > VERSION:
        raise NewerFormat(f"its next message has format {version}: upgrade the service")
    entry.runs, entry.key, entry.atomic, entry.whole, entry.work = [], None, False, True, ""
    entry.priority, entry.width = "normal", 1


def rows_of(entry: Entry) -> list[list[tuple[Any, ...]]]:
    """Each run's rows. Raises Refused if they are not what the envelope and the shapes say."""
    runs, count = [], 0
    try:
        for shape, raw in entry.runs:
            rows = decode_rows(raw)
            width = len(shape.columns) + len(shape.where)
            if (len(rows[0]) != width) if len(rows) == 1 else ({width} != set(map(len, rows))):
                raise ValueError
            runs.append(rows)
            count += len(rows)
    except UNDECODABLE:
        count = 0
    if count != entry.rows:
        raise Refused(_UNREADABLE)
    return runs


def single_rows(entries: list[Entry]) -> list[tuple[Any, ...]]:
    """As `rows_of`, but quicker, for entries that each hold one write of the same shape."""
    try:
        rows = [row for [row] in [decode_rows(entry.runs[0][1]) for entry in entries]]
        if set(map(len, rows)) == {entries[0].width}:
            return rows
    except UNDECODABLE:
        pass
    raise Refused(_UNREADABLE)


def count_rows(body: bytes) -> int:
    return sum(len(_decode_items(run.rows)) for run in _decode_body(body).runs)


def encoded_rows(raw: Encoded) -> list[msgspec.Raw]:
    return _decode_items(raw)


@lru_cache(maxsize=16_384)
def is_producer(name: str) -> bool:
    return re.fullmatch(r"[\w.:-]{1,128}", name, re.ASCII) is not None


@lru_cache(maxsize=16_384)
def _shape(encoded: bytes, channel: str) -> tuple[Shape, str, int]:
    shape, stream = _decode_shape(encoded), StreamName.parse(channel)
    parse_target([part for part in shape.table if part is not None])
    check_shape(shape)
    operation = shape.operation
    # A write in the wrong stream would escape the order that its table's writes keep.
    if shape.table not in stream.names or (operation == "call") != (stream.kind == "call"):
        raise ValueError
    needs_where = operation in ("delete", "increment")
    if (bool(shape.where) != needs_where and operation != "update") or (operation == "delete" and shape.columns):
        raise ValueError
    if shape.create and operation != "increment":
        raise ValueError
    return shape, repr((shape.table, operation, shape.where or shape.key)), shape.width


def _version(body: bytes) -> int:
    try:
        return msgspec.msgpack.decode(_decode_items(body)[0], type=int)
    except (*UNDECODABLE, IndexError):
        return 0
