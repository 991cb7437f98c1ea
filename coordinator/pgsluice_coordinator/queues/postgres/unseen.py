"""The ids at which a new message may still appear in the queue inside the database. No I/O.

Looking for messages from the lowest id would pass every message that has been applied and not yet vacuumed. While a
snapshot is open, as during `pg_dump`, none can be vacuumed, so each look would take longer than the last. But looking
only above the highest id would miss a transaction that drew its id earlier and commits later.

So the service remembers the gaps too. If it has placed 7 and 9, it looks at 8 and from 10 on. The transaction that
drew 8 is older than the one that placed 9. Once every transaction that old has ended, and one more look has not found
8, it was rolled back, and its gap is forgotten.

One long transaction keeps every gap open, and each write that an application rolls back adds one. But a gap can fill
only when one of those older transactions ends. So once there are many they are *parked*, and a look checks only that
those transactions are still open.

Placing a row write also means looking for its producer's earlier bulk writes and calls. Whenever none of those is in
the queue, the floor for that look rises to the lowest id that has not been seen.
"""

from collections.abc import Collection, Iterable, Mapping

from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

# A look costs a descent of the index for each gap.
MAX_GAPS = 64


class Unseen:
    def __init__(self) -> None:
        self.ids = Multirange([Range[int](0)])
        self._waiting: tuple[int, int] | None = None
        """A transaction that placed messages, and the highest id that it placed."""
        self._parked: dict[frozenset[int], list[Range[int]]] = {}
        """By the transactions that may have drawn their ids."""
        self._bulk_floor = 0
        self._bulk_streams: dict[str, int] = {}
        """The last position of each stream of bulk writes or calls that has any left."""

    @property
    def awaited_xids(self) -> list[int]:
        """If one of these has ended, `ids` is incomplete until `unpark` has been called."""
        return list(frozenset().union(*self._parked))

    def unpark(self, open_xids: Collection[int]) -> None:
        ended = [xids for xids in self._parked if not xids.issubset(open_xids)]
        gaps = [*self.ids, *(gap for xids in ended for gap in self._parked.pop(xids))]
        self.ids = Multirange(sorted(gaps))

    def bulk_floor(self) -> int:
        """No bulk write or call with a lower id is in the queue, or can still appear in it."""
        if not (self._bulk_streams or self._parked):
            self._bulk_floor = self.ids[0].lower or 0
        return self._bulk_floor

    def note_streams(self, lasts: Mapping[str, int], asked_about: Iterable[str] = ()) -> None:
        """`lasts` has streams' last positions. One that was asked about, and is not among them, is empty."""
        for name in asked_about:
            self._bulk_streams.pop(name, None)
        self._bulk_streams |= {name: last for name, last in lasts.items() if not name.startswith("row:")}

    def note_applied(self, stream: str, position: int) -> None:
        """All of the stream's messages up to this position have left the queue."""
        if self._bulk_streams.get(stream) == position:
            del self._bulk_streams[stream]

    def note(self, ids: Multirange[int], highest_id: int, own_xid: int, open_xids: list[int], found_all: bool) -> None:
        """After messages have been placed. `open_xids` are the transactions that were open before the look."""
        self.ids = ids
        if self._waiting and found_all:
            older_xids = frozenset(xid for xid in open_xids if xid < self._waiting[0])
            if not older_xids or len(ids) > MAX_GAPS:
                self._set_aside_gaps(self._waiting[1], older_xids)
                self._waiting = None
        self._waiting = self._waiting or (own_xid, highest_id)

    def _set_aside_gaps(self, below: int, may_fill: frozenset[int]) -> None:
        gaps = [gap for gap in self.ids if gap.upper is not None and gap.upper <= below]
        self.ids = Multirange(self.ids[len(gaps) :])
        if gaps and may_fill:
            self._parked.setdefault(may_fill, []).extend(gaps)
