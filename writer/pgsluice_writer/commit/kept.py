"""The prepared statements that a session keeps from one commit to the next. No I/O.

Parsing and planning are a third of what a commit of many small inserts costs the database. But a kept statement holds
on to the types that its parameters first had, so all are dropped when a table is described anew. A statement that is
out of date even so fails, or its commit's check of the catalog does, and nothing is concluded from either.
"""

from collections.abc import Sequence
from itertools import count

from pgsluice_writer.catalog.model import Destinations, Key, Table

Signature = tuple[bytes, Sequence[int]]
"""A statement's text and the types of its parameters."""

# Each takes a few tens of kilobytes in the server.
MAX_KEPT = 256


class KeptStatements:
    def __init__(self) -> None:
        self.names: dict[Signature, bytes] = {}
        """Those that the server has confirmed."""
        self._tables: dict[Key, Table] = {}
        self._numbers = count()

    def new_name(self) -> bytes:
        return b"pgsluice_%d" % next(self._numbers)

    def must_drop_for(self, tables: Destinations) -> bool:
        """Call it before writing to these tables. If it says so, all statements must be deallocated first."""
        is_outdated = any(self._tables.get(key, table) is not table for key, table in tables.items())
        if must_drop := is_outdated or max(len(self.names), len(self._tables)) > MAX_KEPT:
            self.names, self._tables = {}, {}
        self._tables |= tables
        return must_drop
