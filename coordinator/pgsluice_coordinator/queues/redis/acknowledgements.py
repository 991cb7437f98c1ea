"""Packs what Redis is told after a commit. No I/O."""

from collections.abc import Sequence

import msgspec

from pgsluice.wire.message import Result
from pgsluice_coordinator.queues import AsideSpan
from pgsluice_writer.api.records import channel_id
from pgsluice_writer.batch import Batch, News, Part


class _Applied(msgspec.Struct, gc=False):
    """What acknowledge.lua is told of one stream."""

    name: msgspec.Raw
    first_id: str
    first_position: int
    last_id: str
    producer: str
    entry_first: int
    """These two are what the last entry must begin with. The producer is empty for a stray entry."""
    rows: int
    bytes: int
    """These two count the messages that are finished."""
    partial: int
    """How many rows are applied of a last message that is not."""
    resume_at: int
    """If the last entry is not finished, and so stays, the position of its first message that is not."""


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


def last_commit(batch: Batch) -> tuple[str, str, int] | None:
    """A mark that the batch moved: its producer, the id of its channel, and its value."""
    part = None if batch.is_from_aside else next((part for part in reversed(batch.parts) if part.rows), None)
    return None if part is None else (part.message.producer, channel_id(part.message.channel), part.numbers[1])


def _stream_acknowledgement(stream: str, parts: list[Part]) -> _Applied:
    rows = size = 0
    for part in parts:
        message = part.message
        if part.stop == message.rows and message.size:
            rows, size = rows + message.rows, size + message.size
    first, last = parts[0].message, parts[-1].message
    partial = parts[-1].stop if parts[-1].stop < last.rows else 0
    return _Applied(
        name=packed_name(stream),
        first_id=first.entry[0].decode(),
        first_position=first.position,
        last_id=last.entry[0].decode(),
        producer=last.producer if last.size else "",
        entry_first=last.entry[1],
        rows=rows,
        bytes=size,
        partial=partial,
        resume_at=last.position if partial else last.next_in_entry,
    )


def _packed_spans(spans: Sequence[AsideSpan]) -> list[tuple[object, ...]]:
    return [(each.producer, packed_name(each.channel), each.first, each.last) for each in spans]


def packed_name(name: str) -> msgspec.Raw:
    return _string(name.encode("latin-1"))


def _string(data: bytes) -> msgspec.Raw:
    """The bytes as a MessagePack string, since Redis's decoder knows no binary type."""
    return msgspec.Raw(b"\xdb" + len(data).to_bytes(4) + data)
