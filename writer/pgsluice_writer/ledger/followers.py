"""Keeps the writes that found no row because its insert had failed, so that they can follow its retry. No I/O.

Say the insert of order 7 fails, and a later update marks order 7 as paid. That update matches nothing, and succeeds.
Retrying only the insert would bring back an order that is unpaid, or one that the application has since deleted.

So a failed write that would have created rows is stored with their *traits*: a hash of each column's name and value.
While a table has such a write it is *awaiting*. Its updates and deletes then offer the traits of their own `where`,
and the database links them to each failed write that has all of those. A chance match does no harm, since a follower
runs only on rows that its retry has just written. A table that is not awaiting does none of this.

| A later write | Is offered as | So the retry |
| --- | --- | --- |
| Matched no row, or may match many | A follower | Runs it after the insert |
| Deleted a row by its unique key | `deleted` | Keeps the insert back, since it would undo that |
| Cannot be run apart from its transaction | `lost` | Keeps the insert back, as it does when there are too many |
"""

import zlib
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal, NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import VERSION, Body, Options, join_rows
from pgsluice.wire.message import Run as EncodedRun
from pgsluice.wire.names import StreamName, channel_of
from pgsluice.wire.values import encode_row
from pgsluice_writer.block import Row
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.decode.runs import Awaited, Run, Unit
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement

# Few rows change this often between a bad deploy and its repair. The second bound is for all failed writes together.
MAX_FOLLOWERS, MAX_FOLLOWER_BYTES = 1000, 256 << 20
# Nobody finds a row by a longer text, and a prefix still matches if somebody does.
MAX_TRAIT_LENGTH = 200

Traits = tuple[int, ...]
Miss = tuple[Table, Traits]
Kind = Literal["of one row", "of any rows", "deleted", "lost"]
"""The first two are followers."""


class Candidate(NamedTuple):
    """In the order of the parameters of `keep_followers`."""

    root: int
    traits: str
    kind: Kind
    producer: str
    sequence: int
    position: int
    channel: str
    body: str
    """For a follower, the write as a message, in hexadecimal. For any other it is empty."""


def traits_created(runs: Iterable[Run]) -> set[int]:
    traits: set[int | None] = set()
    for run in (each for each in runs if each.statement.inserts):
        shape, columns = run.statement.shape, run.statement.table.columns
        given = shape.columns + shape.where
        # A column that the table lacks may be a misspelling of any key that the write leaves out.
        keys_left_out = [name for name, column in columns.items() if column.indexed and name not in given]
        for at, name in enumerate(given):
            for meant in [name] if name in columns else [name, *keys_left_out]:
                traits.update(_trait(meant, row[at]) for row in run.block.rows)
    return {trait for trait in traits if trait is not None}


def traits_sought(statement: Statement, row: Row) -> Traits:
    search = search_of(statement)
    traits = (_trait(name, row[at]) for name, at in search.positions.items()) if search else ()
    return tuple([trait for trait in traits if trait is not None])


def candidates_of(unit: Unit, awaiting: Collection[Table], misses: Collection[Miss]) -> Iterator[Candidate]:
    """For a unit that has run, and has not failed."""
    message, writes = unit.part.message, ((run, row) for run in unit.runs for row in run.block.rows)
    for number, (run, row) in enumerate(writes, unit.part.numbers[0]):
        statement, table = run.statement, run.statement.table
        if statement.inserts or table not in awaiting or not (traits := traits_sought(statement, row)):
            continue
        is_unique, body = bool((search := search_of(statement)) and search.is_unique), None
        kind: Kind
        if (table, traits) in misses or not is_unique:
            body = _body_of(unit, run, row)
            kind = "lost" if body is None else "of one row" if is_unique else "of any rows"
        elif statement.verb == "delete" and not run.is_skipped:
            kind = "deleted"
        else:
            continue
        channel = channel_of(StreamName.parse(message.channel).kind, {statement.shape.table}) if body else ""
        yield Candidate(
            table.root, literal_of(traits), kind, message.producer, number, message.position, channel, body or ""
        )


def literal_of(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _body_of(unit: Unit, run: Run, row: Row) -> str | None:
    """None if what the write does depends on the rest of its transaction."""
    shape, sent = run.statement.shape, unit.part.message.content.options
    if shape.guard or run.guard or Awaited in map(type, row):
        return None
    try:
        rows = join_rows([encode_row(row[: shape.width])])
    except InvalidWrite:
        return None
    encoded = EncodedRun(msgspec.Raw(msgspec.msgpack.encode(replace(shape, returning=()))), rows)
    options = Options(application=sent.application, settings=sent.settings, tags=sent.tags)
    return msgspec.msgpack.encode(Body(VERSION, options, [encoded])).hex()


def _trait(column: str, value: object) -> int | None:
    """Values that the database may take for equal have the same trait. None for one that finds no row by itself."""
    if isinstance(value, datetime) and value.tzinfo and 1 < value.year < 9999:
        value = value.astimezone(UTC)
    elif isinstance(value, float | Decimal):
        value = Decimal(str(value))
        value = f"{value.normalize():f}" if value.is_finite() and abs(value.adjusted()) < MAX_TRAIT_LENGTH else None
    if isinstance(value, int) and value.bit_length() > 512:
        return None
    if not isinstance(value, int | str | UUID | date | bytes):
        return None
    text = str(value[:MAX_TRAIT_LENGTH] if isinstance(value, str | bytes) else value).strip().lower().replace("-", "")
    return zlib.crc32(f"{column}={text}".encode(errors="replace")) >> 1
