"""The values that `returning=` asks for, on their way from the service to a receipt."""

from typing import Any

import msgspec

from pgsluice.errors import ValuesUnavailable

# For one write or transaction. Values are for ids and small rows, and are kept in both the database and the queue.
MAX_RETURNED_BYTES = 256 << 10
# Even a row of one NULL takes two bytes.
MAX_RETURNED_ROWS = MAX_RETURNED_BYTES // 2
# How long they are kept after the commit.
RETURNED_SECONDS = 3600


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
    import psycopg  # It is slow to import, and many programs never come here.
    from psycopg.adapt import Transformer
    from psycopg.pq import Format

    transformer, names = Transformer(), [column.name for column in statement.columns]
    loaders = [transformer.get_loader(column.oid, Format(column.is_binary)) for column in statement.columns]
    try:
        return [
            {
                name: None if data is None else loader.load(data)
                for name, loader, data in zip(names, loaders, row, strict=True)
            }
            for row in statement.rows
        ]
    except psycopg.DataError as error:
        raise ValuesUnavailable(f"the write is committed, but Python cannot hold a value of it: {error}") from None
