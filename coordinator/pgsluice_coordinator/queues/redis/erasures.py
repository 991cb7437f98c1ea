"""Works out which accepted writes are missing, after someone has trimmed or deleted entries of a stream. No I/O.

Redis counts the entries that have left a stream, and the service counts those that it has trimmed. While the two
differ, nothing in that channel is acknowledged, so no receipt can pass an erased write. The leader then reads all that
the channel still holds, and compares it with what each producer has pending there.

Say that a producer's writes are done up to 10, and its last is 20. If only 15 and 18 to 20 are left, its gaps are 11
to 14 and 16 to 17. A gap may also hold numbers that went to other channels, so it counts for this channel alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import msgspec

from pgsluice.wire.names import StreamName
from pgsluice_coordinator.queues.redis.acknowledgements import packed_name
from pgsluice_writer.batch import Message

Gap = tuple[int, int]
"""A first and a last sequence number."""

# Every question about a producer's receipts passes over its gaps. Beyond this many, the later ones become one.
MAX_GAPS = 100


class Holding(NamedTuple):
    """What a stream should hold, and what Redis says that it does."""

    name: str
    is_suspect: bool
    rows: int
    bytes: int
    head: int
    last: int
    last_deleted: int
    """These three are positions, and 0 where there is none."""
    gone: int
    """How many entries have left it."""

    @classmethod
    def of(cls, reply: list[Any]) -> Self:
        name, is_suspect, *numbers = reply
        return cls(name.decode("latin-1"), bool(is_suspect), *numbers)

    @property
    def channel(self) -> str:
        return self.name.partition("@")[0]

    @property
    def erased_until(self) -> float:
        """No later entry has been erased."""
        if not self.is_suspect:
            return 0
        return max(self.head - 1, self.last_deleted) if self.head else math.inf


class Pending(NamedTuple):
    """A producer's writes in a channel, after `done` and up to `last`."""

    producer: str
    channel: str
    done: int
    last: int

    @classmethod
    def of(cls, reply: list[Any]) -> Self:
        producer, channel, done, last = reply
        return cls(producer.decode("latin-1"), channel.decode("latin-1"), done, last)


class Kept(NamedTuple):
    first: int
    last: int
    position: int


class Audit:
    def __init__(self, holdings: list[Holding], pending: list[Pending]) -> None:
        self._holdings, self._pending = holdings, pending
        self._erased_until: dict[str, float] = defaultdict(int)
        for each in holdings:
            self._erased_until[each.channel] = max(each.erased_until, self._erased_until[each.channel])
        self._rows, self._bytes = Counter[str](), Counter[str]()
        self._kept: dict[tuple[str, str], list[Kept]] = defaultdict(list)
        """By producer and stream."""

    def note(self, stream: str, messages: Iterable[Message]) -> None:
        """The messages that the stream still holds, in order."""
        for message in messages:
            if not message.size:
                continue  # No producer sent it, so it was never counted.
            self._rows[stream] += message.rows
            self._bytes[stream] += message.size
            kept, last = self._kept[message.producer, stream], message.first + message.rows - 1
            # Nothing is missing behind a message that came after the last erased one.
            if kept and (kept[-1].position > self._erased_until[message.channel] or kept[-1].last + 1 == message.first):
                kept[-1] = Kept(kept[-1].first, last, message.position)
            else:
                kept.append(Kept(message.first, last, message.position))

    def lost_rows(self) -> Counter[str]:
        """By destination."""
        lost = Counter[str]()
        for each in self._holdings:
            lost[StreamName.parse(each.name).destination] += self._missing_rows(each)
        return +lost

    def repairs(self) -> bytes:
        """The last argument of mend_erased.lua."""
        streams = [
            (packed_name(each.name), self._missing_rows(each), each.bytes - self._bytes[each.name], each.gone)
            for each in self._holdings
            if each.is_suspect
        ]
        short = {each.name for each in self._holdings if self._missing_rows(each)}
        producers = []
        for each in self._pending:
            own_streams = each.channel, f"{each.channel}@{each.producer}"
            kept = sorted(run for stream in own_streams for run in self._kept[each.producer, stream])
            if not short.isdisjoint(own_streams) and (gaps := gaps_in(each, kept)):
                last_kept = max((run.last for run in kept if run.last > each.done), default=0)
                producers.append((packed_name(each.producer), packed_name(each.channel), each.last, last_kept, gaps))
        return msgspec.msgpack.encode([streams, producers])

    def _missing_rows(self, holding: Holding) -> int:
        """There are more than were counted if the counts themselves were deleted."""
        return max(0, holding.rows - self._rows[holding.name]) if holding.is_suspect else 0


def gaps_in(pending: Pending, kept: list[Kept]) -> list[Gap]:
    gaps, reached = [], pending.done
    for first, last, _ in [*kept, Kept(pending.last + 1, pending.last + 1, 0)]:
        if first > reached + 1:
            gaps.append((reached + 1, first - 1))
        reached = max(reached, last)
    return gaps if len(gaps) <= MAX_GAPS else [*gaps[: MAX_GAPS - 1], (gaps[MAX_GAPS - 1][0], gaps[-1][1])]
