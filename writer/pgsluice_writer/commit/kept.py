"""The prepared statements that a session keeps from one commit to the next. No I/O.

Parsing and planning are a third of what a commit of many small inserts costs the database. But a kept statement holds
on to the types that its parameters first had, so all are dropped when a table is described anew. A statement that is
out of date even so fails, or its batch's check of the catalog does. No write is condemned without that check.

An update or delete also holds on to its way of finding rows, and reading a whole table is the best way only while the
table is tiny. So those statements are planned afresh every second. So are those of writes with a transaction each.
"""

import math
import secrets
from collections.abc import Sequence
from itertools import count

from pgsluice_writer.catalog.model import Destinations, Key, Table

Signature = tuple[bytes, Sequence[int]]
"""A statement's text and the types of its parameters."""

# Each takes a few tens of kilobytes in the server.
MAX_KEPT = 256
EXPIRY_SECONDS = 1.0


class KeptStatements:
    def __init__(self) -> None:
        self.names: dict[Signature, bytes] = {}
        """Those that the server has confirmed, and that may still be used."""
        self._expiring: list[Signature] = []
        self._expire_at = -math.inf
        self._count = 0
        """How many the server may have. Those that have expired stay there until all are dropped."""
        self._tables: dict[Key, Table] = {}
        self._prefix, self._numbers = b"pgsluice_" + secrets.token_hex(8).encode(), count()

    def new_name(self) -> bytes:
        """Behind a pooler, the backend may still have another session's, from a run that failed."""
        return b"%b_%d" % (self._prefix, next(self._numbers))

    def add(self, signature: Signature, name: bytes, expires: bool) -> None:
        self.names[signature] = name
        self._count += 1
        if expires:
            self._expiring.append(signature)

    def clear(self, is_certain: bool = True) -> None:
        """Call it when the server is told to drop them all. If it may not have, it is told again at the next BEGIN."""
        self.names, self._expiring, self._count = {}, [], 0 if is_certain else MAX_KEPT + 1

    def must_drop_for(self, tables: Destinations, now: float) -> bool:
        """Call it before writing to these tables. If it says so, all statements must be deallocated first."""
        if now >= self._expire_at:
            for signature in self._expiring:
                self.names.pop(signature, None)
            self._expiring, self._expire_at = [], now + EXPIRY_SECONDS
        is_outdated = any(self._tables.get(key, table) is not table for key, table in tables.items())
        if must_drop := is_outdated or max(self._count, len(self._tables)) > MAX_KEPT:
            self.clear()
            self._tables = {}
        self._tables |= tables
        return must_drop
