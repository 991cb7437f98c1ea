"""Opens a message's body, and trusts nothing in it: any program may have appended it."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from pgsluice.wire.columns import holds_columns
from pgsluice.wire.counting import MAX_VALUES, count_in_run
from pgsluice.wire.message import VERSION, Body, EncodedRun, Options, join_rows
from pgsluice.wire.names import PRODUCER_PATTERN, StreamName, parse_target
from pgsluice.wire.options import check_settings, check_tags, is_application
from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.shape import Shape, check_shape, misplaced_fields
from pgsluice.wire.values import UNDECODABLE, decode_rows, encode_row
from pgsluice_writer.batch import Content, Encoded, Message, Part
from pgsluice_writer.block import Block, Row
from pgsluice_writer.decode import format_1
from pgsluice_writer.decode.columns import vectors_of
from pgsluice_writer.decode.unknown import unknown_in, version_of
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.query.text import skeleton_of
from pgsluice_writer.statement.rules import RULES

# PostgreSQL calls this code invalid_binary_representation.
UNREADABLE = "22P03"
_UNREADABLE = Failure(UNREADABLE, "the message is not in pgsluice's format")
# A message may hold some ordinary writes beside the largest that a producer allows.
MAX_MESSAGE_VALUES = MAX_VALUES * 3 // 2
_TOO_MANY_VALUES = Failure(
    "54000", f"it has more than {MAX_VALUES:,} values: apply it with `pgsluice failed retry`, which needs the memory"
)
CALL_WORK = "call "
# The tags among options that take no more than this are sure to be within their limit.
SHORT_TAGS_BYTES = 256

_decode_body = msgspec.msgpack.Decoder(Body).decode
_decode_shape = msgspec.msgpack.Decoder(Shape).decode
_decode_single_run = msgspec.msgpack.Decoder(tuple[int, Options, tuple[tuple[msgspec.Raw, msgspec.Raw]]]).decode
_decode_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class ContentReader:
    """Opens the bodies of one channel, one after another.

    Most messages have the shape and the options of an earlier one, and differ only in their rows, tags or idempotency
    key. Rows come last, and are checked when they are decoded. A content leaves tags out. So such messages share the
    earlier one's content, and a body that starts just like the one before costs a single comparison.
    """

    def __init__(self, channel: str) -> None:
        self._channel, self._prefix, self._last = channel, b"", Content()
        self._known: dict[Hashable, Content] = {}

    def content_of(self, body: bytes, rows: int) -> Content:
        if len(body) > MAX_MESSAGE_VALUES and _has_too_many_values(body):
            return Content(failure=_TOO_MANY_VALUES)
        if self._prefix and body.startswith(self._prefix):
            return self._last
        try:
            version, options, [(shape, values)] = _decode_single_run(body)
            offset = len(body) - len(values)
            if options.tags and (offset - len(shape) > SHORT_TAGS_BYTES or body.find(0, 0, offset) >= 0):
                check_tags(options.tags)
        except UNDECODABLE:
            return open_body(body, rows, self._channel)
        if version != VERSION or options.atomic or (rows > 1 and options.idempotency_key is not None):
            return open_body(body, rows, self._channel)
        likeness = bytes(shape), offset, options.priority, options.application, *options.settings.items()
        if (content := self._known.get(likeness)) is None:
            content = self._known[likeness] = open_body(body, rows, self._channel)
        if content.shapes and content.options.idempotency_key != options.idempotency_key:
            return replace(content, options=replace(content.options, idempotency_key=options.idempotency_key))
        if options.idempotency_key is None:
            self._prefix, self._last = body[:offset], content
        return content


def options_of(message: Message) -> Options:
    """With its tags, which its content leaves out."""
    return _parts_of(message.body)[1] if message.content.shapes else message.content.options


def open_body(body: bytes, rows: int, channel: str) -> Content:
    """A body that cannot be read gets a content with no shapes. It then fails, or is held for a newer service."""
    try:
        return _content(body, rows, channel)
    except UNDECODABLE:
        unknown = unknown_in(body)
    return Content(needs_upgrade=unknown and f"its next message has {unknown}: upgrade the service")


def blocks_of(message: Message) -> list[Block]:
    """Decode each run's values. Raises Failed if they are not what the envelope and the shapes say."""
    if message.content.failure is _TOO_MANY_VALUES:
        raise Failed(_TOO_MANY_VALUES)
    try:
        blocks = list(map(block_of, encoded_runs(message)))
    except UNDECODABLE:
        raise Failed(_UNREADABLE) from None
    count = 0
    for block, shape in zip(blocks, message.content.shapes, strict=True):
        count += len(block)
        if ({len(block.vectors)} if block.vectors else set(map(len, block.rows))) != {shape.width}:
            raise Failed(_UNREADABLE)
    if count != message.rows:
        raise Failed(_UNREADABLE)
    return blocks


def block_of(run: Encoded) -> Block:
    """Raises one of UNDECODABLE."""
    try:
        return Block(decode_rows(run))
    except msgspec.ValidationError:  # Asking first would slow the many short runs, which are rows.
        return Block.of_vectors(vectors_of(run))


def single_rows(bodies: list[bytes], content: Content) -> list[Row]:
    """A quicker `blocks_of`, for messages that share a content and hold one write each."""
    offset = content.values
    assert isinstance(offset, int)
    try:
        try:
            rows = [row for [row] in [decode_rows(body[offset:]) for body in bodies]]
        except msgspec.ValidationError:  # Even a single write may be sent as columns.
            rows = [row for [row] in [block_of(body[offset:]).rows for body in bodies]]
        if set(map(len, rows)) == {content.width}:
            return rows
    except UNDECODABLE:
        pass
    raise Failed(_UNREADABLE)


def encoded_runs(message: Message) -> Sequence[Encoded]:
    values = message.content.values
    return [message.body[values:]] if isinstance(values, int) else values


def row_encoder(run: Encoded) -> Callable[[int], Encoded]:
    """Returns what gives each of a run's rows, by its index, as it would travel alone."""
    if not holds_columns(run):
        return _decode_items(run).__getitem__
    block = block_of(run)
    return lambda index: encode_row(block.slice(index, index + 1).rows[0])


def alone(write: Part) -> Message:
    """One write or transaction, as a message of its own."""
    message = write.message
    if write.rows == message.rows:
        return message
    options, row_at = _split(message)
    shape, row = msgspec.msgpack.encode(message.content.shapes[0]), bytes(row_at(write.start))
    body = msgspec.msgpack.encode(Body(VERSION, options, [EncodedRun(msgspec.Raw(shape), join_rows([row]))]))
    content = open_body(body, 1, message.channel)
    return replace(message, first=write.numbers[0], rows=1, body=body, content=content, size=len(body))


@lru_cache(maxsize=1)
def _split(message: Message) -> tuple[Options, Callable[[int], Encoded]]:
    """A long message is split once, however many of its writes are taken out."""
    return options_of(message), row_encoder(encoded_runs(message)[0])


def count_rows(body: bytes) -> int:
    """Raises one of UNDECODABLE."""
    runs = [run.rows for run in _parts_of(body)[2]]
    return sum(len(block_of(run) if holds_columns(run) else _decode_items(run)) for run in runs)


@lru_cache(maxsize=16_384)
def is_producer(name: str) -> bool:
    return re.fullmatch(PRODUCER_PATTERN, name) is not None


def _has_too_many_values(body: bytes) -> bool:
    left = MAX_MESSAGE_VALUES
    try:
        for run in _parts_of(body)[2]:
            if (left := left - count_in_run(run.rows, left)) < 0:
                return True
    except UNDECODABLE:
        pass  # Opening it will say so.
    return False


def _content(body: bytes, rows: int, channel: str) -> Content:
    version, options, runs = _parts_of(body)
    _check_options(options)
    options = replace(options, tags={}) if options.tags else options
    if options.atomic and runs and channel.startswith("row:"):
        shapes = tuple([_checked_shape(bytes(run.shape), version, channel)[0] for run in runs])
        width = max(shape.width for shape in shapes)
        returns = any(shape.returning for shape in shapes)
        return Content(options, shapes, tuple([run.rows for run in runs]), width, channel, returns=returns)
    [run] = runs
    if options.atomic or (rows > 1 and options.idempotency_key is not None):
        raise ValueError("these options are for one write, or for a transaction in the row lane")
    shape, work, width = _checked_shape(bytes(run.shape), version, channel)
    if shape.guard:
        raise ValueError("a guard belongs in a transaction")
    values = len(body) - len(run.rows) if body.endswith(memoryview(run.rows)) else (run.rows,)
    return Content(options, (shape,), values, width, work, is_indivisible=False, returns=bool(shape.returning))


def _check_options(options: Options) -> None:
    if options.settings:
        check_settings(options.settings)
    if options.tags:
        check_tags(options.tags)
    if not is_application(options.application):
        raise ValueError("no application could have this name")


def _parts_of(encoded: bytes) -> tuple[int, Options, Sequence[EncodedRun | format_1.EncodedRun]]:
    # Looking at the usual first bytes saves decoding twice.
    version = encoded[1] if encoded[:2] in (b"\x93\x02", b"\x95\x01") else version_of(encoded)
    if version == 1:
        return 1, *format_1.decode_body(encoded)
    if version != VERSION:
        raise ValueError("this release has no such format")
    body = _decode_body(encoded)
    return VERSION, body.options, body.runs


@cached_by_text
def _checked_shape(encoded: bytes, version: int, channel: str) -> tuple[Shape, str, int]:
    """Returns the shape, the label of its work, and its width."""
    shape = format_1.decode_shape(encoded) if version == 1 else _decode_shape(encoded)
    stream, operation = StreamName.parse(channel), shape.operation
    parse_target([part for part in shape.table if part is not None])
    check_shape(shape)
    if shape.table not in stream.names or (operation == "call") != (stream.kind == "call"):
        raise ValueError("a write in the wrong stream would escape the order that its table's writes keep")
    if not all(map(stream.covers, shape.mentions)):
        raise ValueError("its stream does not name all that the statement does")
    if operation != "update" and bool(shape.where) != (operation in ("delete", "increment")):
        raise ValueError("a delete or an increment needs a `where`, and only an update may have one too")
    if (
        (operation == "delete" and shape.columns)
        or (shape.create and operation != "increment")
        or misplaced_fields(shape)
    ):
        raise ValueError("the shape has a field that its operation does not take")
    if not RULES.keys() >= set(shape.rules):
        raise ValueError("the shape has a rule that this release does not know")
    work = (
        f"{operation} {shape.table.sql} {hash(skeleton_of(shape.query)) if shape.query else shape.where or shape.key}"
    )
    return shape, work, shape.width
