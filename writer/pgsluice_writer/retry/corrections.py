"""Puts a failed write right before it is retried: by the command's options, or by an edit of its row. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import VERSION, Body, EncodedRun, join_rows
from pgsluice.wire.names import Name, StreamName, channel_of, parse_destination
from pgsluice.wire.queries import shape_of
from pgsluice.wire.shape import Shape, check_shape
from pgsluice.wire.sql.tokens import tokens_of
from pgsluice.wire.values import UNDECODABLE, Reference, encode_row
from pgsluice_writer.batch import Message
from pgsluice_writer.block import Row
from pgsluice_writer.catalog.model import Destinations, Table, key_of
from pgsluice_writer.decode.body import blocks_of, count_rows, open_body, options_of
from pgsluice_writer.errors import Failed
from pgsluice_writer.ledger.failures import Describer
from pgsluice_writer.query.text import with_names
from pgsluice_writer.statement.renaming import with_columns_renamed
from pgsluice_writer.statement.rules import RULES


class Write(NamedTuple):
    shape: Shape
    row: Row


class Edits(NamedTuple):
    """The two columns of the failed table that an operator may change."""

    destination: str
    payload: str


@dataclass(frozen=True)
class Corrections:
    columns: Mapping[str, str | None] = field(default_factory=dict)
    """Each column's new name, or None if it is left out."""
    values: Mapping[str, str] = field(default_factory=dict)
    """By a column's new name."""
    tables: Mapping[Name, Name] = field(default_factory=dict)
    added: Mapping[str, str] = field(default_factory=dict)
    """Values for columns that none of the writes has. New rows get them, in the tables that have those columns."""

    @property
    def columns_named(self) -> list[str]:
        """By the names that the failed writes have for them."""
        return [*self.columns, *(name for name in self.values if name not in self.columns.values())]

    def __str__(self) -> str:
        """It is for the audit trail, which must not hold values."""
        parts = [f"renaming {old} to {new}" if new else f"dropping {old}" for old, new in self.columns.items()]
        parts += [f"setting {name}" for name in self.values]
        return "".join(f", {part}" for part in parts + [f"moving {old} to {new}" for old, new in self.tables.items()])

    def applied_to(self, write: Write) -> Write:
        shape, row = write
        if shape.query:
            return self._applied_to_statement(write)
        if self.columns:
            if any(self.columns.get(name) in shape.columns for name in shape.columns):
                raise InvalidWrite(f"{shape.table}: the renaming would give it the same column twice")
            shape, kept = with_columns_renamed(shape, self.columns)
            row = tuple([self._renamed(row[at]) for at in kept])
        row = tuple(map(self.values.get, shape.columns + shape.where, row))
        table = next((new for old, new in self.tables.items() if old.may_be(shape.table)), None)
        return Write(
            replace(shape, table=Name(table.schema or shape.table.schema, table.name)) if table else shape, row
        )

    def _applied_to_statement(self, write: Write) -> Write:
        """Its values have numbers, and only its SQL knows which column each is for."""
        (shape, row), values = write, {**self.values, **self.added}
        renamed = {old: new for old, new in self.columns.items() if new}
        renamed |= {old.name: new.name for old, new in self.tables.items()}
        query, dropped = with_names(shape.query, renamed), self.columns.keys() - renamed.keys()
        if named := (dropped | values.keys()) & {token.name for token in tokens_of(query)}:
            raise InvalidWrite(
                f"it is a statement, so {min(named)!r} cannot be set or dropped by name: "
                "use --set '$1=VALUE' with the number that `failed show` gives, or edit the query in its payload"
            )
        row = tuple(values.get(f"${number}", value) for number, value in enumerate(row, 1))
        return Write(_with_query(shape, query, shape.parameters), row)

    def _renamed(self, value: object) -> object:
        return (
            Reference(value.write, self.columns.get(value.column) or value.column)
            if type(value) is Reference
            else value
        )


def corrected(message: Message, corrections: Corrections, edits: Edits | None, describer: Describer) -> Message:
    """`message` needs only its body, its channel and its place. Raises InvalidWrite, saying why it cannot be run."""
    try:
        before = _writes_in(message := _opened(message))
    except (*UNDECODABLE, Failed):
        before = []
    if not before:
        raise InvalidWrite("it is not in pgsluice's format")
    writes = _edited(before, message, edits, describer) if edits else before
    if corrections != Corrections():
        writes = list(map(corrections.applied_to, writes))
    return message if writes is before else _encoded(message, writes)


def with_added_columns(message: Message, added: Mapping[str, str], tables: Destinations) -> Message:
    writes = _writes_in(message)
    extended = [_with_added(write, added, tables[key_of(write.shape)]) for write in writes]
    return message if extended == writes else _encoded(message, extended)


def _with_query(shape: Shape, query: str, parameters: int) -> Shape:
    if (query, parameters) == (shape.query, shape.parameters):
        return shape
    return shape_of(query, parameters, bool(shape.returning), shape.guard, shape.time_zone, shape.has_literals)


def _with_added(write: Write, added: Mapping[str, str], table: Table) -> Write:
    shape, row = write
    fresh = {name: value for name, value in added.items() if name in table.columns and name not in shape.column_names}
    if not fresh or not (shape.operation in ("insert", "upsert") or shape.create):
        return write
    rules = shape.rules or ("",) * len(shape.columns)
    if shape.create:
        rules = ("Add",) * len(shape.columns) + ("",) * len(shape.where)
        columns = shape.columns + shape.where
        shape = replace(shape, operation="upsert", columns=columns, key=shape.where, where=(), create=False)
    rules = () if shape.operation == "insert" else rules + ("OnInsert",) * len(fresh)
    return Write(replace(shape, columns=(*shape.columns, *fresh), rules=rules), (*row, *fresh.values()))


def _writes_in(message: Message) -> list[Write]:
    runs = zip(message.content.shapes, blocks_of(message), strict=True)
    return [Write(shape, row) for shape, block in runs for row in block.rows]


def _opened(message: Message) -> Message:
    rows = count_rows(message.body)
    return replace(message, rows=rows, content=open_body(message.body, rows, message.channel))


def _encoded(message: Message, writes: list[Write]) -> Message:
    runs: list[tuple[Shape, list[bytes]]] = []
    for shape, row in writes:
        check_shape(shape)
        if not runs or runs[-1][0] != shape:
            runs.append((shape, []))
        runs[-1][1].append(encode_row(row))
    encoded = [EncodedRun(msgspec.Raw(msgspec.msgpack.encode(shape)), join_rows(rows)) for shape, rows in runs]
    body = msgspec.msgpack.encode(Body(VERSION, options_of(message), encoded))
    mentions = {each for shape, _ in runs for each in shape.mentions}
    channel = channel_of(StreamName.parse(message.channel).kind, {shape.table for shape, _ in runs}, mentions)
    message = _opened(replace(message, body=body, channel=channel))
    if not message.content.shapes:
        raise InvalidWrite("as it was corrected, it is not a write that a producer could send")
    return message


def _edited(writes: list[Write], message: Message, edits: Edits, describer: Describer) -> list[Write]:
    """The same list, unless the row no longer says what the service wrote in it. Unedited values keep their types."""
    is_atomic, stream, result = message.content.options.atomic, StreamName.parse(message.channel), writes
    stored, shown = _parsed(edits.payload), [_parsed_again(describer.payload_of(*each, is_atomic)) for each in writes]
    is_only_a_size = isinstance(stored, dict) and stored.keys() == {"bytes"}
    if not is_only_a_size and (stored := stored if is_atomic else [stored]) != shown:
        if not isinstance(stored, list) or len(stored) != len(writes):
            raise InvalidWrite("its edited payload must keep one entry for each of its writes")
        result = list(map(_edited_write, writes, shown, stored))
    if edits.destination != describer.clean(stream.destination):
        if any(shape.query for shape, _ in result):
            raise InvalidWrite("it is a statement, so edit the query in its payload, and not its destination")
        if len(stream.names) > 1:
            raise InvalidWrite("it writes several tables, so edit those in its payload, and not its destination")
        table = parse_destination(edits.destination)
        result = [Write(replace(shape, table=table), row) for shape, row in result]
    return result


def _edited_write(write: Write, shown: dict[str, Any], stored: object) -> Write:
    shape, row = write
    try:
        edited = msgspec.convert(stored, _Payload)
    except msgspec.ValidationError as error:
        raise InvalidWrite(f"its edited payload cannot be used: {error}") from None
    if edited.operation not in (None, shape.operation) or bool(edited.where) != bool(shape.where):
        raise InvalidWrite("an edit can change its names and values, but not what kind of write it is")
    if shape.query:
        return _edited_statement(write, shown, edited)
    count, rules = len(shape.columns), shape.rules or ("",) * len(shape.columns)
    values = _edited_cells(list(map(_Cell, shape.columns, rules, row)), shown.get("values", {}), edited.values)
    sought = [_Cell(name, "", value) for name, value in zip(shape.where, row[count:], strict=True)]
    where = _edited_cells(sought, shown.get("where", {}), edited.where)
    shape = replace(
        shape,
        table=shape.table if edited.table in (None, shown.get("table")) else parse_destination(edited.table or ""),
        columns=tuple(cell.column for cell in values),
        rules=tuple(cell.rule for cell in values) if any(cell.rule for cell in values) else (),
        where=tuple(cell.column for cell in where),
    )
    return Write(shape, tuple(cell.value for cell in values + where))


class _Payload(msgspec.Struct, forbid_unknown_fields=True):
    values: dict[str, Any] = {}
    where: dict[str, Any] = {}
    operation: str | None = None
    table: str | None = None
    query: str | None = None


def _edited_statement(write: Write, shown: dict[str, Any], edited: _Payload) -> Write:
    shape, row = write
    labels = [f"${number}" for number in range(1, len(edited.values) + 1)]
    if edited.values.keys() != set(labels):
        raise InvalidWrite("its edited values must be named $1, $2 and so on")
    before = shown.get("values", {})
    cells = _edited_cells(
        [_Cell(label, "", value) for label, value in zip(before, row, strict=True)], before, edited.values
    )
    values = {cell.column: cell.value for cell in cells}
    query = shape.query if edited.query in (None, shown["query"]) else edited.query or ""
    return Write(_with_query(shape, query, len(labels)), tuple(map(values.get, labels)))


class _Cell(NamedTuple):
    column: str
    rule: str
    value: object


def _edited_cells(cells: list[_Cell], shown: dict[str, Any], stored: dict[str, Any]) -> list[_Cell]:
    before = dict(zip(shown, cells, strict=False))
    result = []
    for label in [*(each for each in shown if each in stored), *(each for each in stored if each not in shown)]:
        value, column = stored[label], before[label].column if label in before else label
        # A value under a new name is the old value if it looks the same as one whose name has gone.
        origins = [label] if label in shown else [each for each in shown if each not in stored]
        if same := [each for each in origins if (type(shown[each]), shown[each]) == (type(value), value)]:
            result.append(before[same[0]]._replace(column=column))
        elif (
            any(cell.rule for cell in cells)
            and isinstance(value, dict)
            and len(value) == 1
            and value.keys() <= RULES.keys()
        ):
            result.append(_Cell(column, *value.popitem()))
        else:
            result.append(_Cell(column, before[label].rule if label in before else "", value))
    return result


def _parsed(text: str | bytes) -> Any:
    """jsonb writes a large float without its exponent, so whole numbers are all read alike."""
    return json.loads(text, parse_float=lambda digits: _whole_if_it_can_be(Decimal(digits)))


def _whole_if_it_can_be(number: Decimal) -> Decimal | int:
    return int(number) if number == number.to_integral_value() and "." not in f"{number:f}" else number


def _parsed_again(payload: object) -> Any:
    return _parsed(msgspec.json.encode(payload))
