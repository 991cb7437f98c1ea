"""One statement as it is sent to the server, and what comes back."""

from collections.abc import Callable, Sequence

import msgspec
from psycopg.abc import Buffer

from pgsluice.wire.names import Name

Rows = Sequence[list[bytes | None]]
MANY_WRITES = -1
"""Stands for the writes of a fast form, which cannot say which of them failed."""


class Command(msgspec.Struct, gc=False):
    sql: bytes
    values: Sequence[Buffer | None] = ()
    types: Sequence[int] = ()
    formats: Sequence[int] | None = None
    write: int | None = None
    """The index of the write that it stands for, so that an error names that write. None for our own statements."""
    wants_reply: bool = False
    has_binary_reply: bool = False
    only_describes: bool = False
    """It is parsed and not run. Its reply has three rows: its parameters' types, and its results' types and names."""
    replan: bool = False
    """It must be parsed again, even if the same statement has been prepared."""
    is_kept: bool = False
    """Its plan suits any values, so the session may keep it for later commits."""
    expires: bool = False
    """It is kept only for a moment, as an update must be, whose plan suits only its table's present size."""
    table: Name | None = None
    """The table that it writes, as the producer spelled it."""
    take_rows: Callable[[Rows], None] | None = None
    """If set, it is given the reply's rows as they arrive, so that a long pipeline need not hold them all."""

    def reply(self, count: int, rows: Rows) -> "Reply":
        if self.take_rows is None:
            return Reply(count, rows)
        self.take_rows(rows)
        return Reply(count)


class Reply(msgspec.Struct, gc=False):
    count: int
    rows: Rows = ()
