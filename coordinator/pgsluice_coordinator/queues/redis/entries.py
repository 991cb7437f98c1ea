"""Translates between what Redis stores and what the leader works with. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from pgsluice.wire.message import Result
from pgsluice.wire.values import UNDECODABLE
from pgsluice_coordinator.queues import AsideSpan
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_writer.api.messages import ContentReader, is_producer
from pgsluice_writer.api.records import channel_id
from pgsluice_writer.batch import Batch, Content, Message, News, Part

# These two are as in append.lua.
FENCE_BYTES = 256 << 10
ENTRY_OVERHEAD_BYTES = 64
# A position is the time in microseconds, or just after the last position if that is later.
POSITIONS_A_SECOND = 1_000_000
# Lua's numbers are exact up to here.
MAX_SEQUENCE = 1 << 53
STRAY = "stray:"

_decode_entry = msgspec.msgpack.Decoder(tuple[str, int, int, int, bytes]).decode
_decode_state = msgspec.msgpack.Decoder(list[int]).decode


def stream_state(name: bytes, last: int, packed: bytes | None) -> StreamState:
    rows, added, removed, _, head, width, partial, *_ = _decode_state(packed) if packed else [0] * 7
    # Stream names are ASCII unless another program made them, and Latin-1 carries any bytes there and back.
    text, accepted_at = name.decode("latin-1"), head / POSITIONS_A_SECOND
    return StreamState(text, rows, added - removed, head, last, width, accepted_at, partial=partial)


def parts_of(channel: str, entries: list[Any]) -> list[Part]:
    """`entries` is the reply to XRANGE."""
    parts, content_of = [], ContentReader(channel).content_of
    producers: dict[str, str] = {}  # Messages share one copy of each name, which is checked and hashed only once.
    for entry_id, fields in entries:
        try:
            name, first, rows, _, body = _decode_entry(packed := fields[1])
            if (producer := producers.get(name)) is None:
                producer = producers[name] = _checked_producer(name)
            size = len(packed)
            if not (0 < first < MAX_SEQUENCE and 0 < rows < size):
                raise ValueError("no message could have this number, or hold so many rows")
            content = content_of(body, rows)
            size += ENTRY_OVERHEAD_BYTES
        except UNDECODABLE:
            # Something other than our script added it. It is kept in the failed table, under a mark of its own.
            producer, first, rows, body = STRAY + entry_id.decode(), 1, 1, b"\xc1" + b"\n".join(fields)
            content, size = Content(), 0
        position = int(entry_id.partition(b"-")[0])
        accepted_at = position / POSITIONS_A_SECOND
        message = Message(producer, first, rows, body, content, channel, position, accepted_at, size, entry_id)
        parts.append(Part(message, 0, rows))
    return parts


def _checked_producer(name: str) -> str:
    if not is_producer(name):
        raise ValueError("no producer could have this name")
    return name


def end_of_read(fences: list[bytes], most_bytes: int, last: int) -> int:
    """The position to read up to. `fences` alternates the bytes added so far, and the position by which they were."""
    marks = [(int(added), int(float(position))) for added, position in zip(fences[::2], fences[1::2], strict=True)]
    within = [position for added, position in marks if added - marks[0][0] + FENCE_BYTES <= most_bytes]
    if len(within) == len(marks) and len(marks) <= most_bytes // FENCE_BYTES:
        return last  # No fence lies beyond them, so less than one fence's worth follows.
    return min(last, within[-1] if within else marks[0][1])


def acknowledgement(
    batches: Sequence[Batch], news: Sequence[News], added: Sequence[AsideSpan], removed: Sequence[AsideSpan]
) -> bytes:
    """The first argument of acknowledge.lua. `added` have gone aside, and `removed` are no longer there."""
    by_stream: dict[str, list[Part]] = {}
    results: dict[str, list[Result]] = {}
    returned: list[tuple[str, msgspec.Raw]] = []
    marks = {(each.producer, each.channel): 0 for each in removed}
    for stream, parts in (each for batch in batches for each in batch.by_stream.items()):
        by_stream.setdefault(stream, []).extend(parts)
        for producer, last in {part.message.producer: part for part in parts}.items():
            key = producer, last.message.channel
            marks[key] = max(last.numbers[1], marks.get(key, 0))
    for producer, result in news:
        if isinstance(result, Result):
            results.setdefault(producer, []).append(result)
        else:
            returned.append((f"{producer} {result.number}", _string(result.data)))
    streams = [_stream_acknowledgement(stream, parts) for stream, parts in by_stream.items()]
    moved = [(producer, packed_name(channel), last) for (producer, channel), last in marks.items()]
    return msgspec.msgpack.encode([streams, moved, results, returned, _packed_spans(added), _packed_spans(removed)])


def aside_spans(place: str, members: list[bytes]) -> list[AsideSpan]:
    """`members` is the reply to ZRANGE WITHSCORES, for the key that ends in `place`."""
    producer, _, channel = place.partition(" ")
    pairs = zip(members[::2], members[1::2], strict=True)
    return [AsideSpan(producer, channel, int(first), int(float(last))) for first, last in pairs]


def last_commit(batch: Batch) -> tuple[str, str, int] | None:
    """A mark that the batch moved: its producer, the id of its channel, and its value."""
    part = None if batch.is_from_aside else next((part for part in reversed(batch.parts) if part.rows), None)
    return None if part is None else (part.message.producer, channel_id(part.message.channel), part.numbers[1])


def channels_before(call: Message, record: list[bytes]) -> frozenset[str]:
    """The row channels in which a producer has earlier writes pending. `record` is its hash, as HGETALL gives it."""
    done = {
        name[5:].decode("latin-1"): at
        for name, at in zip(record[::2], record[1::2], strict=True)
        if name[:9] == b"done:row:"
    }
    return frozenset(channel for channel, at in done.items() if int(at) < call.first - 1)


def _stream_acknowledgement(stream: str, parts: list[Part]) -> tuple[object, ...]:
    rows = size = 0
    for part in parts:
        message = part.message
        if part.stop == message.rows and message.size:
            rows, size = rows + message.rows, size + message.size
    first, last = parts[0].message, parts[-1].message
    partial = parts[-1].stop if parts[-1].stop < last.rows else 0
    producer = last.producer if last.size else ""
    return packed_name(stream), first.id.decode(), last.id.decode(), producer, last.first, rows, size, partial


def _packed_spans(spans: Sequence[AsideSpan]) -> list[tuple[object, ...]]:
    return [(each.producer, packed_name(each.channel), each.first, each.last) for each in spans]


def packed_name(name: str) -> msgspec.Raw:
    return _string(name.encode("latin-1"))


def _string(data: bytes) -> msgspec.Raw:
    """The bytes as a MessagePack string, since Redis's decoder knows no binary type."""
    return msgspec.Raw(b"\xdb" + len(data).to_bytes(4) + data)
