"""A queue in memory. It chooses each message's stream by the same rule as `append.lua`."""

from collections import Counter
from dataclasses import dataclass

from order.writes import Message


@dataclass(frozen=True)
class Queued:
    message: Message
    position: int
    first: int
    """The producer's sequence number for the message's first write."""
    has_own_stream: bool


class Queue:
    def __init__(self):
        self.accepted = []
        """Every message that was ever appended, in order. Positions count from 1."""
        self.unfinished = {}
        """The messages that have not been acknowledged, by position."""
        self._sent, self.firsts = Counter(), {}

    def append(self, message):
        own = [queued.message for queued in self.unfinished.values() if queued.message.producer == message.producer]
        has_own_stream = not all(each.is_row_lane for each in [*own, message])
        self.accepted.append(message)
        position = len(self.accepted)
        self.unfinished[position] = Queued(message, position, self._sent[message.producer] + 1, has_own_stream)
        self.firsts[position] = self.unfinished[position].first
        self._sent[message.producer] += len(message.writes)

    def message_at(self, position):
        return self.accepted[position - 1]

    def acknowledge(self, position):
        del self.unfinished[position]
