"""What a worker is given, and what it gives back. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import msgspec

from pgsluice.wire.message import Options, Result
from pgsluice.wire.names import Name
from pgsluice.wire.returned import ReturnedValues
from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.model import Destinations
from pgsluice_writer.errors import Failure, Setback
from pgsluice_writer.statement.statement import Statement

Encoded = msgspec.Raw | bytes
Form = Literal["copy", "unnest", "merged", "reference", "alone"]
"""The last two are a statement for each write, in a shared transaction and in one of its own."""
News = tuple[str, Result | ReturnedValues]
"""A producer, and what one of its receipts is to be told."""


class Content(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What a message's body says, apart from its values and tags. Messages that differ only in those share one."""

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
    entry: tuple[bytes, int] = (b"", 0)
    """In a Redis stream, the id and the first number of the entry that holds it."""
    next_in_entry: int = 0
    """The position of that entry's next message, if it has one."""


Number = tuple[str, int]
"""A producer, and the sequence number at which one of its writes or transactions starts."""


class AsideWrite(NamedTuple):
    message: Message
    """It holds a single write or transaction."""
    drawn: bytes | None
    """The ids and times that it keeps."""

    @property
    def number(self) -> Number:
        return self.message.producer, self.message.first


class Caution(IntEnum):
    """How a batch finds the writes whose rows are locked."""

    NONE = 0
    LOOK_FIRST = 1
    """It asks which of its rows are locked before it writes any."""
    SINGLY = 2
    """Asking has missed one, so each write gets a transaction of its own, and a lock timeout names it."""


class Part(msgspec.Struct, frozen=True, gc=False):
    """A message's writes from index `start` up to `stop`. It is empty if they have all been applied already."""

    message: Message
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def number_of_message(self) -> Number:
        return self.message.producer, self.message.first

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
    bystanders: Destinations = field(default_factory=dict)
    """Other tables that have writes waiting. It may pass those only if their descriptions, too, still hold."""
    declared: Declared = field(default_factory=Declared)
    is_shared: bool = False
    """It holds several destinations' partial batches, which could as well commit apart."""
    caution: Caution = Caution.NONE
    from_aside: Mapping[Number, bytes | None] = field(default_factory=dict)
    """If its writes were aside, and so are in no stream, what each has drawn."""
    is_patient: bool = False
    """Its first write waits for its lock, and the others want the same."""

    def __post_init__(self) -> None:
        for parts in self.by_stream.values():
            # One mark can say how far a stream has been applied only if each batch takes its oldest writes.
            assert parts and all(_follows(earlier, later) for earlier, later in pairwise(parts))

    def before(self, write: Part) -> "Batch":
        """The batch of those of its writes that come before this one."""
        end = next(
            at for at, part in enumerate(self.parts) if part.rows and part.number_of_message == write.number_of_message
        )
        whole, last = self.parts[:end], self.parts[end]
        begun = {id(last): Part(last.message, last.start, write.start)} if last.start < write.start else {}
        kept = {id(part): part for part in whole} | begun
        by_stream = {name: [kept[id(each)] for each in own if id(each) in kept] for name, own in self.by_stream.items()}
        return replace(self, parts=list(kept.values()), by_stream={name: own for name, own in by_stream.items() if own})

    @property
    def is_from_aside(self) -> bool:
        return bool(self.from_aside)

    @cached_property
    def contents(self) -> set[Content]:
        """Those of the writes that it has still to apply."""
        return {part.message.content for part in self.parts if part.start < part.stop}

    @cached_property
    def is_divisible(self) -> bool:
        """Whether it has more than one write or transaction still to apply."""
        return is_divisible(self.parts)


def _follows(earlier: Part, later: Part) -> bool:
    return earlier.stop == earlier.message.rows and earlier.message.position <= later.message.position


def is_divisible(parts: Sequence[Part]) -> bool:
    units = (1 if part.message.content.is_indivisible else part.rows for part in parts if part.start < part.stop)
    return sum(islice(units, 2)) > 1


class Stop(NamedTuple):
    """The first write of a batch that cannot go on, and why."""

    part: Part
    setback: Setback


class Recorded(NamedTuple):
    """A write that is now in the failed table."""

    id: int
    message: Message
    sqlstate: str


@dataclass
class Outcome:
    batch: Batch
    """The writes that are now committed, failed or set aside, durably."""
    setback: Setback | None = None
    """If the worker was given more writes than those, why the rest go back to the queue."""
    set_aside: list[AsideWrite] = field(default_factory=list)
    troubles: dict[Number, Setback] = field(default_factory=dict)
    """For the writes that stay aside for another reason than a lock."""
    met: Caution = Caution.NONE
    """What it took to find the locks that the batch met, if any."""
    results: list[News] = field(default_factory=list)
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many writes failed, by channel and SQLSTATE."""
    failures: list[Recorded] = field(default_factory=list)
    deduplicated: Counter[str] = field(default_factory=Counter)
    """By channel."""
    unmatched: Counter[Name] = field(default_factory=Counter)
    """By table, as the producer spelled it."""
    ran: Counter[tuple[Statement, Form]] = field(default_factory=Counter)
    """How many of each statement's writes were sent in each form."""
    work_seconds: float = 0.0
    """The time of its statements, less the round trips."""
    scanning: set[Shape] = field(default_factory=set)
    """The shapes whose statements scan a large table, however few their writes."""
    kept_apart: set[str] = field(default_factory=set)
    """The channels with queries that turned out to need a transaction each."""
    locks: "LockUse | None" = None
    """It is measured only for a table with many partitions."""

    @property
    def forms(self) -> Counter[str]:
        forms = Counter[str]()
        for (_, form), writes in self.ran.items():
            forms["reference" if form == "alone" else form] += writes
        return forms

    @classmethod
    def given_back(cls, batch: Batch, setback: Setback) -> "Outcome":
        """Some of the batch may have committed even so, which its marks will show."""
        return cls(replace(batch, parts=[], by_stream={}), setback.with_traceback(None))


class LockUse(NamedTuple):
    share: float
    """Of all the locks that the server has room for."""
    grows_with_rows: bool
    """Each write locks only its own partition. Otherwise even one write locks them all."""
