"""Reads the oldest queued writes of a destination, and changes nothing."""

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from operator import attrgetter

import msgspec

from pgsluice.wire.message import Priority
from pgsluice.wire.names import Lane, Name, StreamName
from pgsluice_coordinator.aside.stored import of_channels, summaries
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_ops.destinations import Spellings
from pgsluice_ops.target import Target
from pgsluice_ops.text import moment
from pgsluice_writer.api.records import Describer
from pgsluice_writer.batch import Part

# A message may hold thousands of rows, so a few are read first.
FIRST_MESSAGES = 4


class QueuedWrite(msgspec.Struct):
    accepted_at: datetime
    destination: str
    lane: Lane
    operation: str
    priority: Priority
    producer: str
    application: str | None
    tags: dict[str, object]
    settings: dict[str, str]
    payload: object
    """As in the failed table."""


async def oldest_writes(target: Target, name: Name, limit: int) -> list[QueuedWrite]:
    async with target.reading() as (connection, installed):
        if installed:
            await target.check_queue(connection)
        elif not target.redis:
            return []
        async with opened_source(target, connection) as source:
            states = sorted((await source.overview()).streams, key=attrgetter("head_accepted_at"))
            streams = {state.name: StreamName.parse(state.name) for state in states}
            database = Database(target, connection)
            aside = {each: StreamName.parse(each) for each in await summaries(database)} if installed else {}
            spellings = await Spellings.load(target, connection, [name], [*streams.values(), *aside.values()])
            own = [text for text, stream in streams.items() if spellings.covers(name, stream)]
            parts = await _unapplied(source, own[: limit + FIRST_MESSAGES], limit, installed)
            if channels := [text for text, stream in aside.items() if spellings.covers(name, stream)]:
                waiting = await of_channels(database, channels, limit)
                parts = [*(Part(message, 0, message.rows) for message, _ in waiting), *parts]
    describer = Describer(utf8=True)
    return [_described(write, describer) for write in islice(_writes(parts), limit)]


def lines_of(write: QueuedWrite) -> Iterator[str]:
    sender = f"{write.application} ({write.producer})" if write.application else write.producer
    yield f"{moment(write.accepted_at)}  {write.operation} {write.destination}, from {sender}"
    for label, value in [("tags: ", write.tags), ("settings: ", write.settings), ("", write.payload)]:
        if value:
            yield f"  {label}{json.dumps(value, ensure_ascii=False)}"


async def _unapplied(source: Source, streams: list[str], limit: int, has_marks: bool) -> list[Part]:
    count = FIRST_MESSAGES
    while True:
        parts = await source.oldest(streams, count)
        is_all = len(parts) < count
        # Beyond these, a stream that was cut short may have older messages than the others show.
        parts = (await source.recall(parts[:count]))[0] if has_marks else parts[:count]
        if is_all or sum(1 for _ in islice(_writes(parts), limit)) == limit:
            return parts
        count *= 4


def _writes(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        if not part.message.content.is_indivisible:
            yield from (Part(part.message, at, at + 1) for at in range(part.start, part.stop))
        elif part.rows:
            yield part


def _described(write: Part, describer: Describer) -> QueuedWrite:
    row = describer.describe(write)
    lane, priority = StreamName.parse(write.message.channel).lane, write.message.content.options.priority
    documents = map(json.loads, (row.tags, row.settings, row.payload))
    return QueuedWrite(
        row.accepted_at,
        row.destination,
        lane,
        row.operation,
        priority,
        write.message.producer,
        row.application,
        *documents,
    )
