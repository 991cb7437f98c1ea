"""The ids at which a new message may still appear in the queue inside the database. No I/O.

Looking for messages from the lowest id would pass every message that has been applied and not yet vacuumed. While a
snapshot is open, as during `pg_dump`, none can be vacuumed, so each look would take longer than the last. But looking
only above the highest id would miss a transaction that drew its id earlier and commits later.

So the service remembers the gaps too. If it has placed 7 and 9, it looks at 8 and from 10 on. The transaction that
drew 8 is older than the one that placed 9. Once every transaction that old has ended, and one more look has not found
8, it was rolled back, and its gap is forgotten.
"""

from psycopg.types.multirange import Multirange
from psycopg.types.range import Range


class Unseen:
    def __init__(self) -> None:
        self.ids = Multirange([Range[int](0)])
        self._waiting: tuple[int, int] | None = None
        """A transaction that placed messages, and the highest id that it placed."""

    def note(self, ids: Multirange[int], highest_id: int, own_xid: int, oldest_xid: int, found_all: bool) -> None:
        """After messages have been placed. `oldest_xid` is the oldest transaction that was open before the look."""
        self.ids = ids
        if self._waiting and found_all and oldest_xid > self._waiting[0]:
            self.ids = Multirange([gap for gap in ids if gap.upper is None or gap.upper > self._waiting[1]])
            self._waiting = None
        self._waiting = self._waiting or (own_xid, highest_id)
