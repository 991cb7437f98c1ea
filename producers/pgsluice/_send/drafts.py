"""Encoded writes on their way to becoming messages. No I/O."""

import math
import time
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from pgsluice._send.context import NO_CONTEXT, Context
from pgsluice._send.encode import Held, Layout
from pgsluice._send.frames import Chunk
from pgsluice.errors import InvalidWrite, SluiceError
from pgsluice.wire.columns import Columns, pack_rows
from pgsluice.wire.message import VERSION, Body, EncodedRun, Envelope, Options, Priority, join_rows
from pgsluice.wire.names import plain_str
from pgsluice.wire.values import encode_row

# Enough to spread a round trip and an fsync thin, and little enough not to stall Redis for its other clients.
SEND_BYTES = 256 << 10
SEND_ROWS = 8192
SEND_MESSAGES = 512
MAX_KEY_BYTES = 1024
ARRAY_OF_ONE = b"\x91"
# Fewer rows than this are quicker to send, and for the service to read, as rows.
MIN_COLUMN_ROWS = 128
# Rows that turn out far larger than those before them are not sent in one piece.
MAX_CHUNK_BYTES = 4 * SEND_BYTES


class Origin(msgspec.Struct, frozen=True, gc=False):
    """The name and the first number under which the queue accepted a draft."""

    producer: str
    first: int
    accepted_at: float
    transaction_id: int | None = None
    """The application's own transaction, if the draft was appended in one."""
    floor: int = 0
    """The first number of its send."""


class Place(msgspec.Struct, eq=False, gc=False):
    """All that a receipt needs of a draft. It is apart, so that a receipt does not keep the rows alive."""

    channel: str
    origin: Origin | None = None
    returns: bool = False
    """Its writes ask for values."""
    failure: SluiceError | None = None
    """Why it could not be sent, if its call had returned by then."""


class Draft:
    """One message's writes, before they have sequence numbers."""

    __slots__ = (
        "atomic",
        "context",
        "dropped_for",
        "key",
        "may_be_dropped",
        "packed",
        "place",
        "priority",
        "runs",
        "size",
    )

    def __init__(
        self, channel: str, priority: Priority, key: str | None, context: Context = NO_CONTEXT, atomic: bool = False
    ) -> None:
        if priority not in ("normal", "high", "low"):
            raise InvalidWrite(f'priority is "high", "normal" or "low", not {priority!r}')
        if key is not None:
            key = _checked_key(key)
        self.place, self.priority, self.key, self.atomic = Place(channel), priority, key, atomic
        self.runs: list[tuple[Layout, list[Held], int]] = []
        """Each has its layout, its rows, and how many rows come before it."""
        self.context, self.size = context, context.size
        self.packed: bytes | None = None
        """The columns of a chunk. Its one run then has no rows of its own, and counts these as coming before it."""
        self.may_be_dropped = False
        self.dropped_for: SluiceError | None = None
        """These two are for background writes: if its destination is full, the rest of its parcel goes without it."""

    @classmethod
    def of_chunk(cls, layout: Layout, chunk: Chunk, priority: Priority, context: Context) -> "Draft":
        draft = cls(layout.channel, priority, None, context)
        draft.runs, draft.packed = [(layout, [], chunk.columns[0].count)], chunk.encoded
        draft.size += chunk.size
        return draft

    @property
    def rows(self) -> int:
        # It is never counted apart from the rows, since an interruption could leave the two at odds.
        if not self.runs:
            return 0
        _, rows, before = self.runs[-1]
        return before + len(rows)

    def add(self, layout: Layout, row: Held, size: int = 0) -> None:
        """`size` is needed for a row that is not encoded yet."""
        self.size += size or len(row)
        if self.runs and self.runs[-1][0] is layout:
            self.runs[-1][1].append(row)
        else:
            self.size += len(layout.encoded)
            if layout.shape.returning:
                self.place.returns = True
            self.runs.append((layout, [row], self.rows if self.runs else 0))

    def can_join(self, other: "Draft") -> bool:
        ordinary = self.key is None and other.key is None and not (self.atomic or other.atomic)
        ordinary = ordinary and self.packed is None and other.packed is None
        is_alike = self.priority == other.priority and self.context == other.context
        return ordinary and is_alike and self.runs[0][0] is other.runs[0][0]


class Single(msgspec.Struct, eq=False, gc=False):
    """One background write. If no neighbour can share its message, it stands for a draft, at a fraction of the cost."""

    layout: Layout
    row: Held
    size: int
    priority: Priority
    key: str | None
    context: Context
    place: Place
    may_be_dropped: bool
    dropped_for: SluiceError | None = None
    rows: ClassVar[int] = 1


AnyDraft = Draft | Single


class Parcel:
    """One caller's drafts, which the queue accepts together. Its flags only ever go from false to true."""

    __slots__ = (
        "accepted",
        "drafts",
        "enlisted_as",
        "full_channel",
        "given_up_for",
        "in_doubt",
        "insistent",
        "refusal",
        "sealed",
        "tray",
        "wanted_until",
        "withdrawn",
    )

    def __init__(self, drafts: list[AnyDraft], insistent: bool = False) -> None:
        self.drafts = drafts
        self.insistent = insistent
        """It holds writes whose calls have returned, so it is submitted again after an interruption."""
        self.sealed = False
        """It has been submitted, so nothing more may be put in it."""
        self.accepted = False
        self.in_doubt = False
        """A send that held it was given up with no answer. It is never put in another."""
        self.wanted_until = math.inf
        """Other callers send it along only until this time."""
        self.withdrawn = False
        self.refusal: SluiceError | None = None
        self.full_channel: str | None = None
        """The last of its channels that the queue had no room for."""
        self.enlisted_as: tuple[str, int] | None = None
        """Its producer and first number, if it travels in the application's own transaction."""
        self.tray: int | None = None
        self.given_up_for: SluiceError | None = None
        """These two are for background writes."""

    @property
    def is_settled(self) -> bool:
        return self.accepted or self.in_doubt

    @property
    def is_over(self) -> bool:
        """Nobody is to make another attempt at it."""
        return self.accepted or self.in_doubt or self.withdrawn

    def is_wanted(self, now: float) -> bool:
        return self.wanted_until > now and not self.withdrawn

    def drop_for_want_of_room(self, refusal: SluiceError) -> bool:
        """Leave out of later sends those drafts for the full channel that may be dropped. False if none may."""
        unwanted = [draft for draft in self.drafts if draft.may_be_dropped and draft.place.channel == self.full_channel]
        fresh = [draft for draft in unwanted if not draft.dropped_for]
        for draft in fresh:
            draft.dropped_for = refusal
        return bool(fresh)


def accept(
    parcels: list[Parcel], drafts: Sequence[AnyDraft], producer: str, first: int, transaction_id: int | None
) -> None:
    """`drafts` are the parcels', less any that were dropped. It does no harm to be interrupted, or to do it twice."""
    now, floor = time.time(), first
    for draft in drafts:
        draft.place.origin = Origin(producer, first, now, transaction_id, floor)
        first += draft.rows
    for parcel in parcels:
        parcel.accepted = True


def rows_for_a_send(rows: int, size: int) -> int:
    """How many rows fill a send, given the size of so many."""
    return min(SEND_ROWS, rows * SEND_BYTES // size + 1)


def number(drafts: Sequence[AnyDraft], first: int) -> list[Envelope]:
    """Messages with consecutive numbers from `first`. Neighbours of one shape share a message."""
    groups: list[list[Draft] | Single] = []
    for draft in drafts:
        if isinstance(draft, Single):
            groups.append(draft)
        elif groups and isinstance(last := groups[-1], list) and draft.can_join(last[0]):
            last.append(draft)
        else:
            groups.append([draft])
    messages = []
    for group in groups:
        messages.append(message := _message(group, first) if isinstance(group, list) else _lone_message(group, first))
        first += message.rows
    return messages


def _lone_message(write: Single, first: int) -> Envelope:
    layout, row, context = write.layout, write.row, write.context
    options = Options(write.priority, write.key, False, context.application, context.settings, context.tags)
    run = EncodedRun(layout.encoded, msgspec.Raw(ARRAY_OF_ONE + (row if type(row) is bytes else encode_row(row))))
    return Envelope(layout.channel, first, 1, layout.width, msgspec.msgpack.encode(Body(VERSION, options, [run])))


def _message(group: list[Draft], first: int) -> Envelope:
    head = group[0]
    runs, width, count = [], 0, 0
    for layout, rows, before in head.runs:
        joined = rows if len(group) == 1 else [row for draft in group for row in draft.runs[0][1]]
        runs.append(EncodedRun(layout.encoded, msgspec.Raw(head.packed) if head.packed else _encoded(joined)))
        count = before + len(joined)
        if layout.width > width:
            width = layout.width
    context = head.context
    options = Options(head.priority, head.key, head.atomic, context.application, context.settings, context.tags)
    body = msgspec.msgpack.encode(Body(VERSION, options, runs))
    return Envelope(head.place.channel, first, count, width, body)


def _encoded(rows: list[Held]) -> msgspec.Raw:
    if len(rows) >= MIN_COLUMN_ROWS and rows[0] and bytes not in set(map(type, rows)):
        return msgspec.Raw(msgspec.msgpack.encode(Columns(pack_rows(rows, len(rows[0])))))
    return join_rows([row if isinstance(row, bytes) else encode_row(row) for row in rows])


def _checked_key(key: object) -> str:
    if not isinstance(key, str) or not key.isprintable() or not 0 < len(key.encode()) <= MAX_KEY_BYTES:
        raise InvalidWrite(f"idempotency_key must be a printable str of 1 to {MAX_KEY_BYTES} bytes")
    return plain_str(key)
