"""What a worker is given, and what it gives back. No I/O."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from pgsluice.wire.message import Priority, Shape, Verdict

Encoded = msgspec.Raw | bytes


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A message in a queue. The first five fields are its envelope, as Redis stores it."""

    producer: str
    first: int
    rows: int
    width: int
    body: bytes
    position: int = 0
    accepted_at: float = 0.0
    channel: str = ""
    size: int = 0
    """The bytes that the queue counts for it."""
    id: bytes = b""
    done: int = 0
    """Rows that are committed, failed, or in a batch."""
    # Set from the body:
    runs: list[tuple[Shape, Encoded]] = []
    """Empty if the body cannot be read."""
    priority: Priority = "normal"
    key: str | None = None
    atomic: bool = False
    whole: bool = False
    """A batch cannot end inside it."""
    work: str = ""
    """Names writes that should cost about the same."""


class Part(msgspec.Struct, gc=False):
    """An entry's rows from `start` up to `stop`."""

    entry: Entry
    start: int
    stop: int


@dataclass
class Outcome:
    """Of a batch whose every write is now committed or failed."""

    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)
    """By producer."""
    failed: Counter[str] = field(default_factory=Counter)
    """Rows, by SQLSTATE."""
    deduplicated: int = 0
    unmatched: int = 0
    forms: Counter[str] = field(default_factory=Counter)
    """Rows sent, by statement form."""
    work_seconds: float = 0.0
    """The time that grows with the rows."""
    fixed_seconds: float = 0.0
    """Round trips and the commit. Waiting for the batch's turn is in neither."""
    early_share: float = 1.0
    """How much of it could run beside earlier batches."""
