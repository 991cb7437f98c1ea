"""Holds background writes, in order, until they are made into parcels. No I/O.

Any number of threads and signal handlers add writes, and any of them may also be the one that sends. As in the
outbox, each may be stopped between any two bytecodes, so there is no lock. Writes collect in a chain of *trays*, and
only the last is open. A write is added by one append to a list.

A sender closes a tray and then counts its entries. A caller appends and then looks whether the tray is closed. If it
is not, the count has yet to be taken, and will include that entry. If it is, the caller takes a count too. The first
count to be recorded stands for everyone, and a caller whose entry it leaves out adds that to the next tray.
"""

import msgspec

from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, SEND_ROWS, AnyDraft, Draft, Origin, Parcel, Place, Single
from pgsluice.errors import SluiceError

Entry = Single | Parcel
"""A parcel comes from a transaction or a bulk call."""


class Load(msgspec.Struct, eq=False):
    """A tray's entries, ready to be sent."""

    parcels: list[Parcel] = []
    places: dict[AnyDraft, list[Place]] = {}
    """For each draft that was made of several single writes, the place of each."""
    logged: dict[Parcel, SluiceError] = {}
    """The parcels whose failures someone has logged."""

    def tell(self, parcel: Parcel, failure: SluiceError | None) -> None:
        """`failure` is for the drafts that were not accepted. It does no harm to be interrupted, or to do it twice."""
        for draft in parcel.drafts:
            places, origin = self.places.get(draft, ()), draft.place.origin
            if origin is None:
                for place in (draft.place, *places):
                    place.failure = failure
                continue
            for number, place in enumerate(places, origin.first):
                place.origin = Origin(origin.producer, number, origin.accepted_at, None, origin.floor)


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
        load, drafts = Load(), list[AnyDraft]()
        seen, last = set[Parcel](), None
        for entry in self.entries[: self._counted()]:
            if isinstance(entry, Parcel):
                # A parcel is handed over again after an interruption, and belongs to the first tray that has it.
                entry.tray = self.number if entry.tray is None else entry.tray
                drafts += entry.drafts if entry.tray == self.number and entry not in seen else ()
                seen.add(entry)
                last = None
            elif last and entry.layout is last.layout and _can_share_a_draft(last, entry):
                if isinstance(draft := drafts[-1], Single):
                    drafts[-1] = draft = _draft_of(last)
                    load.places[draft] = places = [last.place]
                draft.add(entry.layout, entry.row, entry.size)
                places.append(entry.place)
            else:
                drafts.append(last := entry)
        load.parcels += [Parcel(drafts[at : at + SEND_MESSAGES]) for at in range(0, len(drafts), SEND_MESSAGES)]
        return load


def _draft_of(write: Single) -> Draft:
    draft = Draft(write.layout.channel, write.priority, write.key, write.context)
    draft.may_be_dropped = write.may_be_dropped
    draft.add(write.layout, write.row, write.size)
    return draft


def _can_share_a_draft(last: Single, write: Single) -> bool:
    if write.key is not None or last.key is not None:
        return False
    if write.priority != last.priority or write.may_be_dropped != last.may_be_dropped:
        return False
    return write.context is last.context or write.context == last.context
