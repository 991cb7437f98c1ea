"""One statement as it is sent to the server, and what comes back."""

from collections.abc import Sequence

import msgspec
from psycopg.abc import Buffer

from pgsluice.wire.names import Name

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
    replan: bool = False
    """It must be parsed again, even if the same statement has been prepared."""
    is_kept: bool = False
    """Its plan suits any values, so the session may keep it for later commits."""
    is_search: bool = False
    """It is an update or a delete, whose plan suits only its table's present size."""
    table: Name | None = None
    """The table that it writes, as the producer spelled it."""


class Reply(msgspec.Struct, gc=False):
    count: int
    rows: Sequence[list[bytes | None]] = ()
