"""Packs a send's row writes into one Redis entry for each channel. No I/O.

A request that writes three tables in turn, under a tag of its own, makes three messages. A producer may not regroup
them, since it cannot know whether the tables are connected. But an entry costs Redis far more than its bytes do, so
the messages of one channel travel together, as a *bundle*, and each carries its index in the send:

    the send      0 events   1 users   2 events   3 users   4 events
    the entries   events: 0, 2, 4      users: 1, 3

The queue sets a position aside for each index, and the service gives every message its own again. So order, marks and
receipts are the same as if each had been an entry. An entry's id is the position of its last message.
"""

from collections import defaultdict

import msgspec

from pgsluice.wire.message import VERSION, Envelope

# The service reads a bundle whole, and copies it to open it, so large messages go by themselves.
MAX_BUNDLED_BYTES = 1 << 20

Item = tuple[int, int, int, bytes]
"""A message's index in its send, its first number, how many writes it has, and its body."""


class Bundle(msgspec.Struct, array_like=True, gc=False):
    """append.lua reads the three numbers."""

    first_index: int
    last_index: int
    last_number: int
    items: list[Item]


class _Options(msgspec.Struct, gc=False):
    bundle: Bundle


_decode_body = msgspec.msgpack.Decoder(tuple[int, _Options, tuple[()]]).decode


def bundled(messages: list[Envelope]) -> list[Envelope]:
    """They are left as they are if no entry would be saved, or if the queue may have to part them among streams."""
    items, widths, size = defaultdict[str, list[Item]](list), dict[str, int](), 0
    for index, message in enumerate(messages):
        items[message.channel].append((index, message.first, message.rows, message.body))
        widths[message.channel] = message.width
        size += len(message.body)
    if len(items) == len(messages) or size > MAX_BUNDLED_BYTES or not all(name.startswith("row:") for name in items):
        return messages
    return [_envelope(channel, own, widths[channel]) for channel, own in items.items()]


def opened(body: bytes) -> Bundle:
    """Raises one of UNDECODABLE."""
    return _decode_body(body)[1].bundle


def _envelope(channel: str, items: list[Item], width: int) -> Envelope:
    (first_index, first, _, _), (last_index, last_first, last_rows, _) = items[0], items[-1]
    bundle = Bundle(first_index, last_index, last_first + last_rows - 1, items)
    # As an option, it makes a service that does not know bundles hold the entry until it is upgraded.
    body = msgspec.msgpack.encode((VERSION, _Options(bundle), ()))
    return Envelope(channel, first, sum([rows for _, _, rows, _ in items]), width, body)
