"""Holds background writes, in order, until they are made into parcels. No I/O.

Any number of threads and signal handlers add writes, and any of them may also be the one that sends. As in the
outbox, each may be stopped between any two bytecodes, so there is no lock. Writes collect in a chain of *trays*, and
only the last is open. A write is added by one append to a list.

A sender closes a tray and then counts its entries. A caller appends and then looks whether the tray is closed. If it
is not, the count has yet to be taken, and will include that entry. If it is, the caller takes a count too. The first
count to be recorded stands for everyone, and a caller whose entry it leaves out adds that to the next tray.
"""

import msgspec

from pgsluice._send.context import Context
from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, SEND_ROWS, Draft, Origin, Parcel, Place
from pgsluice._send.encode import Held, Layout
from pgsluice.errors import SluiceError
from pgsluice.wire.message import Priority


class Write(msgspec.Struct, eq=False, gc=False):
    layout: Layout
    row: Held
    size: int
    priority: Priority
    key: str | None
    context: Context
    place: Place
    """Its receipt needs one before it is known which draft the write will be in."""
    may_be_dropped: bool


Entry = Write | Parcel
"""A parcel comes from a transaction or a bulk call."""


class Load(msgspec.Struct, eq=False):
    """A tray's entries, ready to be sent."""

    parcels: list[Parcel] = []
    places: dict[Draft, list[Place]] = {}
    """For each draft that was made of single writes, the place of each."""
    logged: dict[Parcel, SluiceError] = {}
    """The parcels whose failures someone has logged."""

    def tell(self, parcel: Parcel, failure: SluiceError | None) -> None:
        """`failure` is for the drafts that were not accepted. It does no harm to be interrupted, or to do it twice."""
        for draft in parcel.drafts:
            places, origin, returns = self.places.get(draft, ()), draft.place.origin, draft.place.returns
            if origin is None:
                for place in (draft.place, *places):
                    place.failure = failure
                continue
            producer, accepted_at, floor = origin.producer, origin.accepted_at, origin.floor
            for number, place in enumerate(places, origin.first):
                place.returns = returns
                place.origin = Origin(producer, number, accepted_at, None, floor)


class Tray:
    def __init__(self, number: int = 0, rows_before: int = 0, size_before: int = 0) -> None:
        self.number, self.rows_before, self.size_before = number, rows_before, size_before
        self.entries: list[Entry] = []
        self.rows = self.size = 0
        """These only decide when to go on to the next tray, so a race may leave them a little out."""
        self.is_announced = False
        """A thread has been told to send it."""
        self.is_closed = self.is_settled = False
        self.successor: dict[None, Tray] = {}
        self._count: dict[None, int] = {}
        self._load: dict[None, Load] = {}

    def add(self, entry: Entry, rows: int, size: int) -> bool:
        """False if the entry must go in the next tray."""
        if self.is_closed or self.rows >= SEND_ROWS or self.size >= SEND_BYTES:
            return False
        self.entries.append(entry)
        self.rows += rows
        self.size += size
        return not self.is_closed or entry not in self.entries[self._counted() :]

    def close(self) -> "Tray":
        """Returns the next."""
        self.is_closed = True
        following = Tray(self.number + 1, self.rows_before + self.rows, self.size_before + self.size)
        return self.successor.setdefault(None, following)

    def load(self) -> Load:
        """It is the same for all who ask. They must ask each tray in turn, and only once it is closed."""
        return self._load.get(None) or self._load.setdefault(None, self._loaded())

    def _counted(self) -> int:
        return self._count.setdefault(None, len(self.entries))

    def _loaded(self) -> Load:
        load, drafts, last = Load(), dict[Draft, None](), None
        for entry in self.entries[: self._counted()]:
            if isinstance(entry, Parcel):
                # A parcel is handed over again after an interruption, and belongs to the first tray that has it.
                entry.tray = self.number if entry.tray is None else entry.tray
                drafts.update(dict.fromkeys(entry.drafts if entry.tray == self.number else ()))
                last = None
                continue
            if not (last and _can_share_a_draft(last, entry)):
                draft = Draft(entry.layout.channel, entry.priority, entry.key, entry.context)
                draft.may_be_dropped = entry.may_be_dropped
                drafts[draft], places = None, load.places.setdefault(draft, [])
            draft.add(entry.layout, entry.row, entry.size)
            places.append(entry.place)
            last = entry
        in_order = list(drafts)
        load.parcels += [Parcel(in_order[at : at + SEND_MESSAGES]) for at in range(0, len(in_order), SEND_MESSAGES)]
        return load


def _can_share_a_draft(last: Write, write: Write) -> bool:
    if write.layout is not last.layout or write.key is not None or last.key is not None:
        return False
    if write.priority != last.priority or write.may_be_dropped != last.may_be_dropped:
        return False
    return write.context is last.context or write.context == last.context
