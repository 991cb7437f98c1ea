"""Reads what Redis stores into what the leader works with. No I/O."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from pgsluice.queues.redis import bundles
from pgsluice.wire.values import UNDECODABLE
from pgsluice_coordinator.queues import AsideSpan
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_writer.api.messages import ContentReader, is_producer
from pgsluice_writer.batch import Content, Message, Part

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
_UNOPENED = Content()


def stream_state(name: bytes, last: int, packed: bytes | None) -> StreamState:
    rows, added, removed, _, first_entry, width, partial, *later = _decode_state(packed) if packed else [0] * 7
    head = later[1] if len(later) > 1 else first_entry  # keys.lua says why there are two.
    # Stream names are ASCII unless another program made them, and Latin-1 carries any bytes there and back.
    text, accepted_at = name.decode("latin-1"), head / POSITIONS_A_SECOND
    return StreamState(text, rows, added - removed, head, last, width, accepted_at, partial=partial)


def parts_of(channel: str, entries: list[Any], after: float = -math.inf, last: float = math.inf) -> list[Part]:
    """`entries` is the reply to XRANGE. A bundle may reach beyond the positions that were asked for."""
    parts, content_of = list[Part](), ContentReader(channel).content_of
    producers: dict[str, str] = {}  # Messages share one copy of each name, which is checked and hashed only once.
    for entry_id, fields in entries:
        is_bundle = len(fields) == 4 and fields[2] == b"from" and fields[3].isdigit()
        position = int(fields[3] if is_bundle else entry_id.partition(b"-")[0])
        try:
            name, first, rows, _, body = _decode_entry(packed := fields[1])
            if (producer := producers.get(name)) is None:
                producer = producers[name] = _checked_producer(name)
            size = len(packed) + ENTRY_OVERHEAD_BYTES
            if not (0 < first < MAX_SEQUENCE and 0 < rows < len(packed)):
                raise ValueError("no message could have this number, or hold so many rows")
            content = _UNOPENED if is_bundle else content_of(body, rows)
            accepted_at, entry = position / POSITIONS_A_SECOND, (entry_id, first)
            message = Message(producer, first, rows, body, content, channel, position, accepted_at, size, entry)
            if is_bundle:
                parts += _unbundled(message, content_of, after, last)
            elif after < position <= last:
                parts.append(Part(message, 0, rows))
        except UNDECODABLE:
            if after < position <= last:
                parts.append(_stray(channel, entry_id, fields, position))
    return parts


def position_of(entry: Any) -> int:
    """That of its last message."""
    return int(entry[0].partition(b"-")[0])


def _stray(channel: str, entry_id: bytes, fields: list[bytes], position: int) -> Part:
    """Something other than our library added it. It is kept in the failed table, under a mark of its own."""
    producer, body, accepted_at = STRAY + entry_id.decode(), b"\xc1" + b"\n".join(fields), position / POSITIONS_A_SECOND
    return Part(Message(producer, 1, 1, body, _UNOPENED, channel, position, accepted_at, 0, (entry_id, 1)), 0, 1)


def _unbundled(whole: Message, content_of: Callable[[bytes, int], Content], after: float, last: float) -> list[Part]:
    """Raises one of UNDECODABLE."""
    bundle = bundles.opened(whole.body)
    _check_bundle(bundle, whole)
    producer, channel, entry = whole.producer, whole.channel, whole.entry
    # Room is given back message by message, so their sizes add up to what the queue counted for the entry.
    share, rest = divmod(whole.size - sum([len(item[3]) for item in bundle.items]), len(bundle.items))
    parts, base, following = [], whole.position - bundle.first_index, 0
    for index, first, rows, body in reversed(bundle.items):
        position, size = base + index, len(body) + share + (0 if following else rest)
        if after < position <= last:
            content, accepted_at = content_of(body, rows), position / POSITIONS_A_SECOND
            message = Message(
                producer, first, rows, body, content, channel, position, accepted_at, size, entry, following
            )
            parts.append(Part(message, 0, rows))
        following = position
    return parts[::-1]


def _check_bundle(bundle: bundles.Bundle, whole: Message) -> None:
    next_index, next_number, all_rows = bundle.first_index, whole.first, 0
    for index, first, rows, body in bundle.items:
        if index < next_index or first < next_number or not 0 < rows < len(body):
            raise ValueError("its messages are out of order, or could not hold so many rows")
        next_index, next_number, all_rows = index + 1, first + rows, all_rows + rows
    found = all_rows, next_index - 1, next_number - 1
    if found != (whole.rows, bundle.last_index, bundle.last_number) or bundle.items[0][0] != bundle.first_index:
        raise ValueError("its messages are not those that the queue counted")
    if next_number > MAX_SEQUENCE:
        raise ValueError("no message could have this number")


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


def aside_spans(place: str, members: list[bytes]) -> list[AsideSpan]:
    """`members` is the reply to ZRANGE WITHSCORES, for the key that ends in `place`."""
    producer, _, channel = place.partition(" ")
    pairs = zip(members[::2], members[1::2], strict=True)
    return [AsideSpan(producer, channel, int(first), int(float(last))) for first, last in pairs]


def channels_before(call: Message, record: list[bytes]) -> frozenset[str]:
    """The row channels in which a producer has earlier writes pending. `record` is its hash, as HGETALL gives it."""
    done = {
        name[5:].decode("latin-1"): at
        for name, at in zip(record[::2], record[1::2], strict=True)
        if name[:9] == b"done:row:"
    }
    return frozenset(channel for channel, at in done.items() if int(at) < call.first - 1)
