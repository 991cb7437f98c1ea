"""Translates between what Redis stores and what the coordinator works with. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from pgsluice.wire.message import Verdict
from pgsluice.wire.values import UNDECODABLE
from pgsluice_coordinator.queues import Settled
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.decode.body import is_producer
from pgsluice_writer.ledger.records import channel_id, progress_of

# As in append.lua.
FENCE_BYTES = 256 << 10
ENTRY_OVERHEAD_BYTES = 64
# A position is the time in microseconds, or just after the last position if that is later.
POSITIONS_A_SECOND = 1_000_000
# Keeps sequence numbers exact in Lua.
MAX_SEQUENCE = 1 << 53
STRAY = "stray:"

_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_state = msgspec.msgpack.Decoder(list[int]).decode


def stream_state(name: bytes, last: int, packed: bytes | None) -> StreamState:
    rows, added, removed, _, head, width, _ = _decode_state(packed) if packed else [0] * 7
    # Stream names are ASCII unless another program made them, and Latin-1 carries any bytes there and back.
    return StreamState(name.decode("latin-1"), rows, added - removed, head, last, width, head / POSITIONS_A_SECOND)


def entries_of(channel: str, reply: list[Any]) -> list[Entry]:
    entries, producers = [], set()
    for entry_id, fields in reply:
        try:
            entry = _decode_entry(packed := fields[1])
            if entry.producer not in producers and not is_producer(entry.producer):
                raise ValueError
            if not (0 < entry.first < MAX_SEQUENCE and 0 < entry.rows < len(packed)):
                raise ValueError
            producers.add(entry.producer)
            entry.size, entry.done = len(packed) + ENTRY_OVERHEAD_BYTES, 0
        except UNDECODABLE:
            # It is kept in the failed table, once, under a mark of its own.
            entry = Entry(STRAY + entry_id.decode(), 1, 1, 1, b"\xc1" + b"\n".join(fields))
        entry.id, entry.channel = entry_id, channel
        entry.position = position = int(entry_id.partition(b"-")[0])
        entry.accepted_at = position / POSITIONS_A_SECOND
        entries.append(entry)
    return entries


def end_of_read(fences: list[bytes], most_bytes: int, last: int) -> int:
    """The position to read up to. `fences` alternates bytes added so far, and the position by which they were."""
    marks = [(int(added), int(float(position))) for added, position in zip(fences[::2], fences[1::2], strict=True)]
    within = [position for added, position in marks if added - marks[0][0] + FENCE_BYTES <= most_bytes]
    if len(within) == len(marks) and len(marks) <= most_bytes // FENCE_BYTES:
        return last  # No fence lies beyond them, so less than one fence's worth follows.
    return min(last, within[-1] if within else marks[0][1])


def acknowledgement(batches: Sequence[Settled]) -> bytes:
    """The argument of acknowledge.lua."""
    by_stream: dict[str, list[Part]] = {}
    verdicts: dict[str, list[Verdict]] = {}
    marks: dict[tuple[str, str], int] = {}
    for batch in batches:
        for stream, parts in batch.parts.items():
            by_stream.setdefault(stream, []).extend(parts)
            for key, (_, last) in progress_of(parts).items():
                marks[key] = max(last, marks.get(key, 0))
        for producer, verdict in batch.verdicts:
            verdicts.setdefault(producer, []).append(verdict)
    streams = [_stream_acknowledgement(stream, parts) for stream, parts in by_stream.items()]
    return msgspec.msgpack.encode(
        [streams, [(producer, _text(channel), last) for (producer, channel), last in marks.items()], verdicts]
    )


def last_commit(batch: Settled) -> tuple[str, str, int] | None:
    """A mark that the batch moved, as its producer, the id of its channel, and its value."""
    for parts in batch.parts.values():
        if (part := parts[-1]).start < part.stop:
            return part.entry.producer, channel_id(part.entry.channel), part.entry.first + part.stop - 1
    return None


def _stream_acknowledgement(stream: str, parts: list[Part]) -> tuple[object, ...]:
    rows = size = 0
    for part in parts:
        entry = part.entry
        if part.stop == entry.rows and entry.size:
            rows, size = rows + entry.rows, size + entry.size
    last = parts[-1].entry
    partial = parts[-1].stop if parts[-1].stop < last.rows else 0
    producer = last.producer if last.size else ""
    return (_text(stream), parts[0].entry.id.decode(), last.id.decode(), producer, last.first, rows, size, partial)


def _text(name: str) -> msgspec.Raw:
    """As a MessagePack string of the original bytes, since Redis's decoder knows no binary type."""
    return msgspec.Raw(b"\xdb" + len(name).to_bytes(4) + name.encode("latin-1"))
