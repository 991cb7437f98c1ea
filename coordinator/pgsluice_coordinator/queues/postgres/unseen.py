"""The ids at which a new message may still appear in the queue inside the database. No I/O.

Looking for messages from the lowest id would pass every message that has been applied and not yet vacuumed. While a
snapshot is open, as during `pg_dump`, none can be vacuumed, so each look would take longer than the last. But looking
only above the highest id would miss a transaction that drew its id earlier and commits later.

So the service remembers the gaps too. If it has placed 7 and 9, it looks at 8 and from 10 on. The transaction that
drew 8 is older than the one that placed 9. Once every transaction that old has ended, and one more look has not found
8, it was rolled back, and its gap is forgotten.

Placing a row write also means looking for its producer's earlier bulk writes and calls. Whenever none of those is in
the queue, the floor for that look rises to the lowest id that has not been seen.
"""

from collections.abc import Iterable, Mapping

from psycopg.types.multirange import Multirange
from psycopg.types.range import Range


class Unseen:
    def __init__(self) -> None:
        self.ids = Multirange([Range[int](0)])
        self._waiting: tuple[int, int] | None = None
        """A transaction that placed messages, and the highest id that it placed."""
        self._bulk_floor = 0
        self._bulk_streams: dict[str, int] = {}
        """The last position of each stream of bulk writes or calls that has any left."""

    def bulk_floor(self) -> int:
        """No bulk write or call with a lower id is in the queue, or can still appear in it."""
        if not self._bulk_streams:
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

    def note(self, ids: Multirange[int], highest_id: int, own_xid: int, oldest_xid: int, found_all: bool) -> None:
        """After messages have been placed. `oldest_xid` is the oldest transaction that was open before the look."""
        self.ids = ids
        if self._waiting and found_all and oldest_xid > self._waiting[0]:
            self.ids = Multirange([gap for gap in ids if gap.upper is None or gap.upper > self._waiting[1]])
            self._waiting = None
        self._waiting = self._waiting or (own_xid, highest_id)
