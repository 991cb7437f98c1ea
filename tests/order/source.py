"""The service's side of the model's queue. Messages are encoded as a producer would, and opened by the product."""

from collections import defaultdict

import msgspec

from order.catalog import function_for
from pgsluice.wire.message import VERSION, Body, EncodedRun, Options, join_rows
from pgsluice.wire.names import Name, channel_of
from pgsluice.wire.shape import Shape
from pgsluice.wire.values import encode_row
from pgsluice_coordinator.queues import Survey
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.batch import Message, Part
from pgsluice_writer.decode.body import open_body

_MESSAGE_BYTES = 100


class Source:
    def __init__(self, database, queue, read_messages):
        self._database, self._queue, self._read_messages = database, queue, read_messages
        self._messages = {}

    async def survey(self, also):
        states = []
        for name, held in self._streams().items():
            rows, size = sum(message.rows for message in held), len(held) * _MESSAGE_BYTES
            states.append(StreamState(name, rows, size, held[0].position, held[-1].position, 1, 0.0))
        return Survey(states, 0.0)

    async def read(self, reads):
        streams, chunks = self._streams(), []
        for read in reads:
            unread = [message for message in streams[read.stream] if read.after < message.position <= read.last]
            parts = [Part(message, 0, message.rows) for message in unread[: self._read_messages]]
            chunks.append(Chunk(parts, parts[-1].message.position))
        return chunks

    async def recall(self, parts):
        return [Part(part.message, self._applied(part.message), part.stop) for part in parts], []

    async def channels_before(self, calls):
        shared = [message for name, held in self._streams().items() if "@" not in name for message in held]
        return [
            frozenset(m.channel for m in shared if m.producer == call.producer and m.position < call.position)
            for call in calls
        ]

    async def told_aside(self):
        return []

    async def release_aside(self, spans):
        pass

    def _applied(self, message):
        mark = self._database.marks.get((message.producer, message.channel), 0)
        return min(max(mark - message.first + 1, 0), message.rows)

    def _streams(self):
        streams = defaultdict(list)
        for position, queued in self._queue.unfinished.items():
            if position not in self._messages:
                self._messages[position] = _encoded(queued)
            message = self._messages[position]
            streams[message.channel + (f"@{message.producer}" if queued.has_own_stream else "")].append(message)
        return streams


def _encoded(queued):
    message, rows = queued.message, len(queued.message.writes)
    if message.kind == "call":
        # The function's one argument says which write it is to make.
        runs = [(Shape("call", Name(None, function_for(message.writes[0].table)), ("",)), [(queued.position,)])]
    elif message.kind == "transaction":
        runs = [(_shape_of(write), [_row_of(write)]) for write in message.writes]
    else:
        runs = [(_shape_of(message.writes[0]), [_row_of(write) for write in message.writes])]
    channel = channel_of("row" if message.is_row_lane else message.kind, {shape.table for shape, _ in runs})
    encode = msgspec.msgpack.encode
    encoded = [
        EncodedRun(msgspec.Raw(encode(shape)), join_rows(list(map(encode_row, values)))) for shape, values in runs
    ]
    body = encode(Body(VERSION, Options("normal", message.key, message.kind == "transaction"), encoded))
    content = open_body(body, rows, channel)
    assert content.shapes, "the service cannot read the message"
    return Message(message.producer, queued.first, rows, body, content, channel, queued.position, size=_MESSAGE_BYTES)


def _shape_of(write):
    if write.operation in ("insert", "upsert"):
        return Shape(write.operation, Name(None, write.table), (*write.values, "id"))
    return Shape(write.operation, Name(None, write.table), tuple(write.values), where=("id",))


def _row_of(write):
    return (*write.values.values(), write.id)
