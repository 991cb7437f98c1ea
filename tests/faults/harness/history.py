"""What the producers were told, and what the database held in the end. Data only."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

# Rare enough that most batches are clean, and frequent enough that faults land on split ones too.
BAD_INSERT_EVERY = 997
UPDATED_KEYS = 4
# A key is upserted 8 times, 32 numbers apart, and then left alone: so its last value tells of its order.
UPSERTS_PER_KEY, UPSERT_STRIDE = 8, 32
ROWS_PER_TRANSACTION = 3


class Kind(StrEnum):
    INSERT = "insert"
    INCREMENT = "increment"
    UPDATE = "update"
    UPSERT = "upsert"
    TRANSACTION = "transaction"
    CALL = "call"


class Outcome(StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class Answer(StrEnum):
    """What a receipt said."""

    NOT_ASKED = "not asked"
    PENDING = "pending"
    COMMITTED = "committed"
    EARLY = "committed, before the database showed it"
    FAILED = "failed"
    CANNOT_TELL = "cannot tell"


class Server(StrEnum):
    """As the table of losses names them. A queue inside the database counts as the database."""

    QUEUE = "queue"
    DATABASE = "database"


class Write(NamedTuple):
    """Each client numbers its writes of each kind from 0, in the order that it sends them.

    `producer` is the client's number. Several clients may share one producer object.
    """

    kind: Kind
    producer: int
    number: int

    @property
    def is_bad(self):
        """Whether it breaks a constraint on purpose."""
        return self.kind == Kind.INSERT and self.number % BAD_INSERT_EVERY == BAD_INSERT_EVERY - 1

    @property
    def key(self):
        """The row that an update or upsert goes to, among its producer's."""
        if self.kind == Kind.UPDATE:
            return self.number % UPDATED_KEYS
        block = self.number // (UPSERTS_PER_KEY * UPSERT_STRIDE)
        return block * UPSERT_STRIDE + self.number % UPSERT_STRIDE


class Span(NamedTuple):
    start: float
    end: float

    def overlaps(self, other):
        return self.start <= other.end and other.start <= self.end


class Loss(NamedTuple):
    """In this round of faults, a server was made to forget some of the writes that were sent during `span`."""

    server: Server
    span: Span
    round: int


class LossReport(NamedTuple):
    """A row that appeared in `pgsluice.losses` during this round of faults."""

    server: Server
    description: str
    round: int


@dataclass
class Send:
    """Consecutive writes of one producer call that shared one outcome and one receipt."""

    kind: Kind
    producer: int
    numbers: range
    outcome: Outcome
    span: Span
    answer: Answer = Answer.NOT_ASKED
    answered_at: float = float("inf")
    enlisted: bool = False  # It was sent with `using()`, and so has a witness if its transaction committed.

    @property
    def writes(self):
        return [Write(self.kind, self.producer, number) for number in self.numbers]


@dataclass
class Found:
    """The database, once the queue is empty."""

    applied: Counter[Write] = field(default_factory=Counter)  # Every kind but upserts.
    updates_in_order: list[Write] = field(default_factory=list)
    last_upserts: list[Write] = field(default_factory=list)
    # For each transaction, the database transaction that wrote each of its rows.
    transaction_rows: dict[Write, list[int]] = field(default_factory=dict)
    failed: Counter[Write] = field(default_factory=Counter)
    other_failures: list[str] = field(default_factory=list)
    witnessed: set[Write] = field(default_factory=set)
