"""The values that `returning=` asks for, on their way from the service to a receipt."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from pgsluice.errors import ValuesUnavailable
from pgsluice.wire.text_forms import has_psycopg

# For one write or transaction. Values are for ids and small rows, and are kept in both the database and the queue.
MAX_RETURNED_BYTES = 256 << 10
# Even a row of one NULL takes two bytes.
MAX_RETURNED_ROWS = MAX_RETURNED_BYTES // 2
# How long they are kept after the commit.
RETURNED_SECONDS = 3600

# By OID: the integers, the texts, numeric and uuid.
_LOADERS_OF_KEYS: dict[int, Callable[[bytes], Any]] = {
    **dict.fromkeys((20, 21, 23), int),
    **dict.fromkeys((25, 1042, 1043), bytes.decode),
    1700: lambda data: Decimal(data.decode()),
    2950: lambda data: UUID(data.decode()),
}


class ReturnedColumn(msgspec.Struct, frozen=True, array_like=True):
    name: str
    oid: int
    is_binary: bool
    """Its values are in PostgreSQL's binary form. Otherwise they are its text, in UTF-8."""


class ReturnedRows(msgspec.Struct, frozen=True, array_like=True):
    """What one statement returned."""

    columns: tuple[ReturnedColumn, ...]
    rows: list[list[bytes | None]]


class ReturnedValues(msgspec.Struct, frozen=True):
    """For the write, or the transaction, that starts at this sequence number."""

    number: int
    data: bytes


def pack_returned(statements: list[ReturnedRows] | None) -> bytes:
    """None stands for values that are too large."""
    data = msgspec.msgpack.encode(statements)
    return data if len(data) <= MAX_RETURNED_BYTES else msgspec.msgpack.encode(None)


def load_returned(data: bytes | None) -> list[dict[str, Any]]:
    """`data` is None if the queue no longer has it."""
    if data is None:
        raise ValuesUnavailable("the write is committed, but its values are no longer kept: wait for them sooner")
    if (statements := msgspec.msgpack.decode(data, type=list[ReturnedRows] | None)) is None:
        raise ValuesUnavailable(
            f"the write is committed, but it returned over {MAX_RETURNED_BYTES >> 10} KiB: ask for its keys alone"
        )
    return [row for statement in statements for row in _loaded(statement)]


def _loaded(statement: ReturnedRows) -> list[dict[str, Any]]:
    names, loaders = [column.name for column in statement.columns], list(map(_loader_for, statement.columns))
    return [
        {name: None if data is None else load(data) for name, load, data in zip(names, loaders, row, strict=True)}
        for row in statement.rows
    ]


def _loader_for(column: ReturnedColumn) -> Callable[[bytes], Any]:
    if not has_psycopg():
        if column.oid in _LOADERS_OF_KEYS:
            return _LOADERS_OF_KEYS[column.oid]
        raise ValuesUnavailable(
            f"the write is committed, but without psycopg only integers, numerics, text and UUIDs are read: "
            f"cast {column.name!r} to text"
        )
    import psycopg  # It is slow to import, and many programs never come here.

    loader = psycopg.adapt.Transformer().get_loader(column.oid, psycopg.pq.Format(column.is_binary))

    def load(data: bytes) -> Any:
        try:
            return loader.load(data)
        except psycopg.DataError as error:
            raise ValuesUnavailable(f"the write is committed, but Python cannot hold a value of it: {error}") from None

    return load
