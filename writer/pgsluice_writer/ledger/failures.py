"""What is kept of a failed write: a readable payload, and the write itself as a message. No I/O."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from pgsluice.wire.message import Result
from pgsluice.wire.names import StreamName
from pgsluice.wire.shape import Shape
from pgsluice.wire.values import UNDECODABLE, Reference, Typed
from pgsluice_writer.batch import Part
from pgsluice_writer.decode.body import alone, blocks_of, options_of
from pgsluice_writer.decode.runs import Run, Unit
from pgsluice_writer.errors import NO_FUNCTION, NO_PRIVILEGE, Failed, Failure
from pgsluice_writer.ledger.traits import traits_created, traits_sought
from pgsluice_writer.ledger.versions import questions_about
from pgsluice_writer.statement.statement import Statement

# jsonb holds at most 256 MB, and escapes can make text several times longer. `body` always has the whole.
MAX_PAYLOAD_BYTES = 8 << 20
# Each write of a transaction takes some 500 bytes while its payload is built.
MAX_PAYLOAD_WRITES = 50_000
# The server's message can quote a value of any size.
MAX_TEXT_LENGTH = 2000
MAX_RESULT_LENGTH = 300


class FailedWrite(NamedTuple):
    part: Part
    failure: Failure
    runs: Sequence[Run] = ()
    """There are none if the message cannot be read."""

    @classmethod
    def of(cls, unit: Unit) -> "FailedWrite":
        assert unit.failure is not None
        return cls(unit.part, unit.failure, unit.runs)

    @property
    def unreached_call(self) -> Statement | None:
        """Its call, if the function was refused or not found. An error that the function itself raised is neither."""
        is_unreached = self.failure.sqlstate in (NO_PRIVILEGE, NO_FUNCTION) and self.failure.is_general
        return next((run.statement for run in self.runs if is_unreached and run.statement.verb == "call"), None)

    @property
    def creates_in(self) -> set[int]:
        """The roots of the tables in which it would have created rows, and whose later writes can be kept."""
        tables = {run.statement.table for run in self.runs if run.statement.inserts}
        return {table.root for table in tables if table.exists and not (table.has_rules or table.forbidden)}


def traits_of_failed(runs: Iterable[Run]) -> dict[int, bool]:
    """The traits of their rows, each with whether they would have created that row."""
    traits: dict[int, bool] = {}
    for run in runs:
        if run.statement.inserts:
            traits |= {trait: True for row in run.block.rows for trait in traits_created(run.statement, row)}
        else:
            for trait in filter(None, traits_sought(run.statement, run.block)):
                traits.setdefault(trait, False)
    return traits


class Description(NamedTuple):
    """A write as an operator is shown it, whether it is queued or has failed. The last three are JSON."""

    accepted_at: datetime
    destination: str
    operation: str
    body: bytes
    application: str | None
    tags: str
    settings: str
    payload: str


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
    application: str | None
    tags: str
    settings: str
    creates_in: str
    versions: str | None
    """These are the questions from which the database finds the versions."""
    traits: str
    """It is JSON, and goes to a table of its own."""


class Describer:
    def __init__(self, utf8: bool) -> None:
        # Text that the database cannot store must not break the record of the write that it broke.
        self._unstorable = re.compile("[\0\ud800-\udfff]" if utf8 else "[^\x01-\x7f]")

    def describe(self, write: Part) -> Description:
        message = write.message
        (operation, payload, body), options = self._content(write), options_of(message)
        return Description(
            datetime.fromtimestamp(message.accepted_at, UTC),
            self.clean(StreamName.parse(message.channel).destination),
            operation,
            body,
            self.clean(options.application) or None,
            self._object(options.tags),
            self._object(options.settings),
            msgspec.json.encode(payload).decode(),
        )

    def row(self, failed: FailedWrite) -> FailedRow:
        part, failure, message = failed.part, failed.failure, failed.part.message
        write = self.describe(part)
        texts = [
            text and self.clean(text[:MAX_TEXT_LENGTH]) for text in (failure.message, failure.detail, failure.hint)
        ]
        return FailedRow(
            write.accepted_at,
            write.destination,
            write.operation,
            failure.sqlstate,
            texts[0],
            texts[1],
            texts[2],
            write.payload,
            message.producer,
            part.numbers[0],
            message.position,
            self.clean(message.channel),
            write.body,
            write.application,
            write.tags,
            write.settings,
            "{" + ",".join(map(str, failed.creates_in)) + "}",
            self._questions(failed),
            json.dumps(traits_of_failed(failed.runs)),
        )

    def results(self, failures: Iterable[FailedWrite]) -> list[tuple[str, Result]]:
        """Each comes with its producer. Neighbours that failed alike share one."""
        results: list[tuple[str, Result]] = []
        for part, failure, _ in failures:
            producer, (first, last) = part.message.producer, part.numbers
            text = self.clean(failure.message[:MAX_RESULT_LENGTH])
            if results and results[-1][0] == producer:
                before = results[-1][1]
                if (before.last + 1, before.sqlstate, before.message) == (first, failure.sqlstate, text):
                    first = results.pop()[1].first
            results.append((producer, Result(first, last, failure.sqlstate, text)))
        return results

    def _questions(self, failed: FailedWrite) -> str | None:
        if failed.part.message.content.failure:
            return None  # Its settings must not be put in force.
        if failed.part.rows > MAX_PAYLOAD_WRITES:
            return None  # Each is a query, and the failure must be recorded promptly.
        questions = [json.dumps(each, ensure_ascii=False) for each in questions_about(failed.runs)]
        storable = [each for each in questions if self.clean(each) == each and "\\u0000" not in each]
        return f"[{','.join(storable)}]" if storable else None

    def _content(self, part: Part) -> tuple[str, object, bytes]:
        """Returns the operation, the payload, and the write as the body of a message."""
        message, content = part.message, part.message.content
        try:
            if content.options.atomic:
                if len(message.body) > MAX_PAYLOAD_BYTES or message.rows > MAX_PAYLOAD_WRITES:
                    return "transaction", {"bytes": len(message.body)}, message.body
                runs = zip(content.shapes, blocks_of(message), strict=True)
                writes = [self.payload_of(shape, row, True) for shape, block in runs for row in block.rows]
                return "transaction", writes, message.body
            if content.shapes and part.rows == 1:
                shape, single = content.shapes[0], alone(part)
                if len(single.body) > MAX_PAYLOAD_BYTES:
                    return shape.operation, {"bytes": len(single.body)}, single.body
                return shape.operation, self.payload_of(shape, blocks_of(single)[0].rows[0], False), single.body
        except (*UNDECODABLE, IndexError, Failed):
            pass
        return "unreadable", {"bytes": len(message.body)}, message.body

    def payload_of(self, shape: Shape, row: tuple[Any, ...], labelled: bool) -> dict[str, object]:
        values, count = [self._plain(value) for value in row], len(shape.columns) + shape.parameters
        named = shape.columns + shape.where or [""] * count
        names = [self.clean(name) or f"${at + 1}" for at, name in enumerate(named)]
        for at, rule in enumerate(shape.rules):
            values[at] = {rule: values[at]} if rule else values[at]
        pairs = list(zip(names, values, strict=True))
        label = {"operation": shape.operation, "table": self.clean(str(shape.table))} if labelled else {}
        label |= {"query": self.clean(shape.query)} if shape.query else {}
        return label | {
            name: dict(part) for name, part in [("values", pairs[:count]), ("where", pairs[count:])] if part
        }

    def _object(self, pairs: Mapping[str, object]) -> str:
        return msgspec.json.encode({self.clean(name): self._plain(value) for name, value in pairs.items()}).decode()

    def _plain(self, value: Any) -> object:
        if value is None or type(value) is bool or (type(value) is int and value.bit_length() < 4096):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self._plain(item) for item in value]
        if type(value) is Reference:
            return self.clean(f"<{value.column} of write {value.write + 1}>")
        if type(value) is int:
            return hex(value)
        if type(value) is bytes:
            return "\\x" + value.hex()
        return self.clean(value.text if type(value) is Typed else str(value))

    def clean(self, text: str) -> str:
        return self._unstorable.sub(lambda match: ascii(match[0])[1:-1], text)
