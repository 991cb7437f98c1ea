"""Sends failed writes again: once, in their original order, at the back of the queue."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pgsluice._send.buffer import Gatherer
from pgsluice._send.context import Context
from pgsluice._send.drafts import SEND_MESSAGES, Draft
from pgsluice._send.encode import Layout
from pgsluice._send.sender import DEFAULT_TIMEOUT_SECONDS, Sender
from pgsluice.errors import InvalidWrite
from pgsluice.queues.runtime import Asyncio
from pgsluice.wire.names import StreamName
from pgsluice.wire.shape import Shape, check_shape
from pgsluice.wire.values import UNDECODABLE, Reference
from pgsluice_coordinator.installation import Installation
from pgsluice_writer.batch import Message
from pgsluice_writer.connection import Connection
from pgsluice_writer.decode.body import blocks_of, count_rows, open_body
from pgsluice_writer.errors import Failed

Renames = Mapping[str, str]
"""Columns: the old name, and the new."""

_IN_ORDER = "order by position, producer, sequence, id"


async def retry(
    installation: Installation, connection: Connection, ids: Sequence[int], renames: Renames
) -> tuple[int, list[int]]:
    """Returns how many were queued, and the ids of those that cannot be read and so stay where they are.

    A row is deleted only after its write is accepted. If that step is lost and the retry is repeated, an
    idempotency key keeps the write from being applied twice.
    """
    sql = f"select id from {{schema}}.failed where id = any(%s::int8[]) {_IN_ORDER}"
    ordered = [each for (each,) in await installation.fetch(connection, sql, list(ids))]
    sender = Sender(Asyncio(), installation.queue_url or "postgresql://", installation.name, DEFAULT_TIMEOUT_SECONDS)
    queued, unreadable = 0, list[int]()
    try:
        for start in range(0, len(ordered), SEND_MESSAGES):
            async with connection.transaction():
                chunk = ordered[start : start + SEND_MESSAGES]
                queued += await _retry_chunk(installation, connection, Gatherer(sender), chunk, renames, unreadable)
    finally:
        sender.close()
    return queued, unreadable


async def _retry_chunk(
    installation: Installation,
    connection: Connection,
    gatherer: Gatherer,
    ids: list[int],
    renames: Renames,
    unreadable: list[int],
) -> int:
    sql = f"select id, channel, body from {{schema}}.failed where id = any(%s::int8[]) {_IN_ORDER} for update"
    sent: list[int] = []
    for failed_id, channel, body in await installation.fetch(connection, sql, ids):
        drafts = drafts_of(channel, body, f"pgsluice-retry-{failed_id}", renames)
        (sent if drafts else unreadable).append(failed_id)
        for draft in drafts:
            gatherer.add_draft(draft)
            if gatherer.full:
                await gatherer.send()
    await gatherer.send()
    await installation.fetch(connection, "delete from {schema}.failed where id = any(%s::int8[])", sent)
    return len(sent)


def drafts_of(channel: str, body: bytes, key: str, renames: Renames) -> list[Draft]:
    """One for each write or transaction, and none if the message cannot be read. An idempotency key is kept."""
    try:
        content = open_body(body, rows := count_rows(body), channel)
        blocks = blocks_of(Message("", 1, rows, body, content, channel))
    except (*UNDECODABLE, Failed):
        return []
    options, drafts = content.options, list[Draft]()
    context = Context(options.application).with_settings(options.settings).with_tags(options.tags)
    for shape, block in zip(content.shapes, blocks, strict=True):
        layout = Layout(StreamName.parse(channel).kind, _renamed(shape, renames))
        for row in block.rows:
            if not (drafts and options.atomic):
                own_key = options.idempotency_key or (f"{key}-{len(drafts)}" if drafts else key)
                drafts.append(Draft(channel, options.priority, own_key, context, options.atomic))
            try:
                drafts[-1].add(layout, layout.encode([_renamed_value(value, renames) for value in row]))
            except InvalidWrite:
                return []  # Another program has sent a value that the library refuses.
    return drafts


def _renamed(shape: Shape, renames: Renames) -> Shape:
    def rename(names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(renamed := tuple(renames.get(name, name) for name in names))) < len(set(names)):
            raise InvalidWrite(f"{shape.table}: the renaming would give a write the same column twice")
        return renamed

    renamed = {field: rename(getattr(shape, field)) for field in ("columns", "where", "key", "returning")}
    shape = replace(shape, **renamed, if_newer=rename(shape.newer_by) or None)
    check_shape(shape)
    return shape


def _renamed_value(value: object, renames: Renames) -> object:
    return Reference(value.write, renames.get(value.column, value.column)) if type(value) is Reference else value
