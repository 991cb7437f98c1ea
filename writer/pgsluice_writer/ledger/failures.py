"""What is kept of a failed write: a readable payload, and the write itself as a message. No I/O."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from pgsluice.wire.message import VERSION, Body, Run, Shape, Verdict, join_rows
from pgsluice.wire.names import StreamName
from pgsluice.wire.values import UNDECODABLE, Reference, Typed, decode_rows
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.decode.body import encoded_rows, rows_of
from pgsluice_writer.errors import Fault, Refused

# jsonb holds at most 256 MB, and escapes can make text several times longer. `body` always has the whole.
MAX_PAYLOAD_BYTES = 8 << 20
# The server's message can quote a value of any size.
MAX_TEXT_LENGTH = 2000
MAX_VERDICT_LENGTH = 300


class Failure(NamedTuple):
    part: Part
    fault: Fault


class FailedRow(NamedTuple):
    """In the order of the failed table's insert."""

    accepted_at: datetime
    destination: str
    operation: str
    sqlstate: str
    message: str | None
    detail: str | None
    hint: str | None
    payload: str
    producer: str
    sequence: int
    position: int
    channel: str
    body: bytes


class Describer:
    def __init__(self, utf8: bool) -> None:
        # Text that the database cannot store must not break the record of the write that it broke.
        self._unstorable = re.compile("[\0\ud800-\udfff]" if utf8 else "[^\x01-\x7f]")
        self._split: tuple[Entry, list[msgspec.Raw]] | None = None

    def row(self, failure: Failure) -> FailedRow:
        (part, fault), entry = failure, failure.part.entry
        operation, payload, body = self._content(part)
        texts = [text and self._clean(text[:MAX_TEXT_LENGTH]) for text in (fault.message, fault.detail, fault.hint)]
        return FailedRow(
            datetime.fromtimestamp(entry.accepted_at, UTC),
            self._clean(StreamName.parse(entry.channel).destination),
            operation,
            fault.sqlstate,
            texts[0],
            texts[1],
            texts[2],
            msgspec.json.encode(payload if len(body) <= MAX_PAYLOAD_BYTES else {"bytes": len(body)}).decode(),
            entry.producer,
            entry.first + part.start,
            entry.position,
            self._clean(entry.channel),
            body,
        )

    def verdicts(self, failures: Iterable[Failure]) -> list[tuple[str, Verdict]]:
        """Neighbours that failed alike share one."""
        result: list[tuple[str, Verdict]] = []
        for part, fault in failures:
            entry, message = part.entry, self._clean(fault.message[:MAX_VERDICT_LENGTH])
            first, last = entry.first + part.start, entry.first + part.stop - 1
            if result and result[-1][0] == entry.producer:
                before = result[-1][1]
                if (before.last + 1, before.sqlstate, before.message) == (first, fault.sqlstate, message):
                    first = result.pop()[1].first
            result.append((entry.producer, Verdict(first, last, fault.sqlstate, message)))
        return result

    def _content(self, part: Part) -> tuple[str, object, bytes]:
        entry = part.entry
        try:
            if entry.atomic:
                writes = zip(entry.runs, rows_of(entry), strict=True)
                payload = [self._write(shape, row, True) for (shape, _), rows in writes for row in rows]
                return "transaction", payload, entry.body
            if entry.runs and part.stop - part.start == 1:
                shape, rows = entry.runs[0][0], join_rows([bytes(self._encoded_row(entry, part.start))])
                run = Run(msgspec.Raw(msgspec.msgpack.encode(shape)), rows)
                body = msgspec.msgpack.encode(Body(VERSION, entry.priority, entry.key, False, [run]))
                return shape.operation, self._write(shape, decode_rows(rows)[0], False), body
        except (*UNDECODABLE, IndexError, Refused):
            pass
        return "unreadable", {"bytes": len(entry.body)}, entry.body

    def _encoded_row(self, entry: Entry, at: int) -> msgspec.Raw:
        if self._split is None or self._split[0] is not entry:
            self._split = entry, encoded_rows(entry.runs[0][1])
        return self._split[1][at]

    def _write(self, shape: Shape, row: tuple[Any, ...], labelled: bool) -> dict[str, object]:
        values, count = [self._plain(value) for value in row], len(shape.columns)
        names = [self._clean(name) or f"${at + 1}" for at, name in enumerate(shape.columns + shape.where)]
        pairs = list(zip(names, values, strict=True))
        label = {"operation": shape.operation, "table": self._clean(str(shape.table))} if labelled else {}
        return label | {
            name: dict(part) for name, part in [("values", pairs[:count]), ("where", pairs[count:])] if part
        }

    def _plain(self, value: Any) -> object:
        if value is None or type(value) is bool or (type(value) is int and value.bit_length() < 4096):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self._plain(item) for item in value]
        if type(value) is Reference:
            return self._clean(f"<{value.column} of write {value.write + 1}>")
        if type(value) is int:
            return hex(value)
        if type(value) is bytes:
            return "\\x" + value.hex()
        return self._clean(value.text if type(value) is Typed else str(value))

    def _clean(self, text: str) -> str:
        return self._unstorable.sub(lambda match: ascii(match[0])[1:-1], text)
