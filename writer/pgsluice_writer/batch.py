"""What a worker is given, and what it gives back. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import msgspec

from pgsluice.wire.message import Options, Result
from pgsluice.wire.names import Name
from pgsluice.wire.returned import ReturnedValues
from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.model import Destinations
from pgsluice_writer.errors import Failure

Encoded = msgspec.Raw | bytes
News = tuple[str, Result | ReturnedValues]
"""A producer, and what one of its receipts is to be told."""


class Content(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What a message's body says, apart from its values. Messages that differ only in their values share one."""

    options: Options = Options()
    shapes: tuple[Shape, ...] = ()
    """There is one for each run, and none if the body cannot be read."""
    values: int | tuple[Encoded, ...] = ()
    """Each run's encoded rows. Where a single run's rows end the body, this is only their offset in it."""
    width: int = 1
    work: str = ""
    """A label that is the same for writes which should cost about the same."""
    is_indivisible: bool = True
    """A batch cannot end inside the message, because it is a transaction or cannot be read."""
    needs_upgrade: str | None = None
    """Why only a newer service can read the message, if that is so."""
    returns: bool = False
    """Its writes ask for values."""
    failure: Failure | None = None
    """Set if its options make every one of its writes fail."""


class Message(msgspec.Struct, frozen=True, gc=False):
    """A message as the service has read it from a queue. Its writes are numbered from `first`."""

    producer: str
    first: int
    rows: int
    body: bytes
    content: Content
    channel: str
    position: int = 0
    accepted_at: float = 0.0
    size: int = 0
    """How many bytes the queue counts for it."""
    id: bytes = b""
    """Its id in a Redis stream."""


class Part(msgspec.Struct, frozen=True, gc=False):
    """A message's writes from index `start` up to `stop`. It is empty if they have all been applied already."""

    message: Message
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def numbers(self) -> tuple[int, int]:
        """The sequence numbers of its first and last writes."""
        return self.message.first + self.start, self.message.first + self.stop - 1


@dataclass(frozen=True, eq=False)
class Batch:
    """Writes that one worker applies, from the moment they are cut until the queue is told."""

    tag: str
    """It names the batch's sessions to the server, so that they can be ended if they are orphaned."""
    parts: Sequence[Part]
    """Those that could notice each other are in the order accepted."""
    by_stream: Mapping[str, Sequence[Part]]
    destinations: Destinations
    """The tables and functions that it writes, as the catalog described them when it was cut."""
    most_seconds: float | None = None
    """How long it may run before it is given up, to be tried in smaller batches."""
    bystanders: Destinations = field(default_factory=dict)
    """Other tables that have writes waiting. It may pass those only if their descriptions, too, still hold."""
    is_shared: bool = False
    """It holds several destinations' partial batches, which could as well commit apart."""
    is_unhurried: bool = False
    """The load is steady, so writes are being gathered for far longer than the rests of `commit.resting` take."""

    @property
    def is_divisible(self) -> bool:
        """Whether it has more than one write or transaction still to apply."""
        return is_divisible(self.parts)


def is_divisible(parts: Sequence[Part]) -> bool:
    units = (1 if part.message.content.is_indivisible else part.rows for part in parts if part.start < part.stop)
    return sum(islice(units, 2)) > 1


@dataclass
class Outcome:
    """The account of a batch whose every write is now committed or failed, durably."""

    results: list[News] = field(default_factory=list)
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many writes failed, by channel and SQLSTATE."""
    deduplicated: Counter[str] = field(default_factory=Counter)
    """By channel."""
    unmatched: Counter[Name] = field(default_factory=Counter)
    """By table, as the producer spelled it."""
    forms: Counter[str] = field(default_factory=Counter)
    """How many writes were sent in each statement form."""
    work_seconds: float = 0.0
    """The time that grows with the number of rows."""
    fixed_seconds: float = 0.0
    """The time of round trips and the commit. Waiting for the batch's turn is in neither figure."""
    early_share: float = 1.0
    """The share of its writes that could run while earlier batches were still open."""
    locks: "LockUse | None" = None
    """It is measured only for a table with many partitions."""


class LockUse(NamedTuple):
    share: float
    """Of all the locks that the server has room for."""
    grows_with_rows: bool
    """Each write locks only its own partition. Otherwise even one write locks them all."""
