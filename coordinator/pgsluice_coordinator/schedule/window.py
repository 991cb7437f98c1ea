"""The oldest messages of one stream: those that have been read, and are not yet in a batch."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pgsluice.wire.message import Priority
from pgsluice_writer.batch import Message, Part


class Chunk(NamedTuple):
    """What one read of a stream returns."""

    parts: list[Part]
    """The writes of each message that have yet to be applied."""
    through: int
    """The stream holds nothing else up to this position."""
    may_repeat: bool = False
    """In this queue a producer's numbers rise within a stream, so a message whose numbers do not is a second copy."""


class Window:
    """Messages never change. All that moves as they are read and taken is kept here."""

    __slots__ = ("_high_until", "_last_numbers", "_normal_until", "bytes", "cursor", "last", "parts", "rows")

    def __init__(self, head: int, last: int) -> None:
        self.cursor = head - 1
        """The stream has been read up to this position."""
        self.last = last
        """The position of the stream's last message."""
        self.parts: deque[Part] = deque()
        self.rows = self.bytes = 0
        self._last_numbers: dict[str, int] = {}
        """The last sequence number that was read, by producer."""
        self._high_until = self._normal_until = 0
        """The positions of the last messages that have these priorities."""

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def head(self) -> Message:
        return self.parts[0].message

    @property
    def has_unread(self) -> bool:
        return self.cursor < self.last

    @property
    def front(self) -> float:
        """Nothing that is still to be taken lies before this position."""
        if self.parts:
            return self.parts[0].message.position
        return self.cursor + 1 if self.has_unread else math.inf

    @property
    def priority(self) -> Priority:
        front = self.parts[0].message.position if self.parts else self.front
        if front <= self._high_until:
            return "high"
        return "normal" if front <= self._normal_until or self.has_unread else "low"

    def extend(self, chunk: Chunk) -> None:
        last_numbers, rows, size = self._last_numbers, 0, 0
        for part in chunk.parts:
            message = part.message
            if chunk.may_repeat and message.first <= last_numbers.get(message.producer, 0):
                part = Part(message, message.rows, message.rows)
            else:
                last_numbers[message.producer] = message.first + message.rows - 1
            if (priority := message.content.options.priority) == "normal":
                self._normal_until = message.position
            elif priority == "high":
                self._high_until = message.position
            rows += part.stop - part.start
            size += message.size
            self.parts.append(part)
        self.rows, self.bytes, self.cursor = self.rows + rows, self.bytes + size, chunk.through

    def take_whole(self, until: float, rows: int, size: int, is_parked: Callable[[str], bool] | None) -> list[Part]:
        """Take leading parts of one kind of work, up to a position, for as long as they fit in `rows` and `size`."""
        parts, taken, work, width = self.parts, [], self.head.content.work, self.head.content.width
        rows_left, size_left = rows, size
        while parts:
            part = parts[0]
            message, count = part.message, part.stop - part.start
            if message.position > until or count > rows_left or message.size > size_left:
                break
            if message.content.work != work or message.content.width != width:
                break
            if is_parked and is_parked(message.producer):
                break
            taken.append(parts.popleft())
            rows_left -= count
            size_left -= message.size
        self.rows, self.bytes = self.rows - (rows - rows_left), self.bytes - (size - size_left)
        return taken

    def take_rows(self, count: int) -> Part:
        """Take so many writes of the first message, or all that it has."""
        part = self.parts.popleft()
        taken = Part(part.message, part.start, min(part.start + count, part.stop))
        if taken.stop < part.stop:
            self.parts.appendleft(Part(part.message, taken.stop, part.stop))
        else:
            self.bytes -= part.message.size
        self.rows -= taken.rows
        return taken

    def shed(self) -> None:
        """Give the messages up, to read them again later. One that a batch has begun must stay."""
        while self.parts and self.parts[-1].start == 0:
            message = self.parts.pop().message
            self.rows, self.bytes = self.rows - message.rows, self.bytes - message.size
            self.cursor, self._last_numbers[message.producer] = message.position - 1, message.first - 1

    def forget_past_producers(self) -> None:
        if len(self._last_numbers) > 4 * (len(self.parts) + 1024):
            present = {part.message.producer for part in self.parts}
            self._last_numbers = {producer: self._last_numbers[producer] for producer in present}
