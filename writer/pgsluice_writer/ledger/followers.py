"""Keeps the writes that may have been meant for a row whose insert failed, so that they can follow its retry. No I/O.

Say the insert of order 7 fails, and a later update marks order 7 as paid. That update matches nothing, and succeeds.
Retrying only the insert would bring back an order that is unpaid, or one that the application has since deleted.

So a table that has a failed insert is *awaiting*, and each later write that could change a row of it is a *follower*.
Only one thing rules a write out: it finds its row by a unique key, and no failed insert has that value of the key.
`traits` compares those. Nothing here guesses what a write would have matched. At the retry, the server evaluates each
follower on the restored rows. What cannot be kept puts the failed inserts in *doubt*, and a retry keeps those back.

| A later write | So |
| --- | --- |
| Has a key that no failed insert has | It is ruled out. The key is noted, in case an insert has an uncertain one |
| Is any other update or delete | It is kept |
| Is any other upsert, which has then made the row itself | Doubt |
| Has found another row with that key, and has run triggers that must not run twice | Doubt |
| Cannot be run apart from its transaction, or is one too many | Doubt |
| Is to another table, and may reach this one by a cascade or by code | Doubt |

A table that is not awaiting does none of this.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import VERSION, Body, EncodedRun, Options, join_rows
from pgsluice.wire.names import StreamName, channel_of
from pgsluice.wire.values import encode_row
from pgsluice_writer.block import Row
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.decode.body import options_of
from pgsluice_writer.decode.runs import Run, StandIn, Unit
from pgsluice_writer.ledger.traits import key_id, tells, traits_sought
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement

# Few rows change this often between a bad deploy and its repair.
MAX_FOLLOWERS = 1000
# The first is for one table's writes that have no trait, and the second for all followers together.
MAX_WIDE_FOLLOWERS, MAX_FOLLOWER_BYTES = 100_000, 256 << 20


class Follower(NamedTuple):
    """In the order of the parameters of `keep_followers`."""

    root: int
    trait: int | None
    producer: str
    sequence: int
    position: int
    channel: str
    body: str
    """The write as a message, in hexadecimal. It is empty if the write cannot be run again."""


class Doubt(NamedTuple):
    """What some statements may have done to failed inserts' rows, apart from what their followers say."""

    keys: frozenset[tuple[int, int]]
    """Each table's root, and a key by which its writes are ruled out."""
    families: frozenset[Hashable] | None
    """The tables that they change in ways which cannot be kept. None stands for all."""

    def __bool__(self) -> bool:
        return bool(self.keys) or self.families != frozenset()


def reach_of(statements: Collection[Statement], awaiting: Collection[Table]) -> Doubt:
    searching = ((each.table, search_of(each)) for each in statements if each.changes_rows and each.table in awaiting)
    keys = frozenset(
        (table.root, key_id(table, each.key)) for table, each in searching if each and tells(table, each.key)
    )
    if any(each.code.unbounded for each in statements):
        return Doubt(keys, None)
    return Doubt(keys, frozenset().union(*map(_changed_indirectly, statements)))


def followers_in(
    unit: Unit, awaiting: Collection[Table], watched: Collection[int], hit: Collection[int | None]
) -> Iterator[Follower]:
    """For a unit that has run. `watched` has the traits of failed inserts, and `hit` those that found a row."""
    message, number = unit.part.message, unit.part.numbers[0]
    for run in unit.runs:
        statement, first, number = run.statement, number, number + len(run.block)
        if not (statement.changes_rows and statement.table in awaiting):
            continue
        channel = channel_of(StreamName.parse(message.channel).kind, {statement.shape.table}, statement.shape.mentions)
        for at, trait in enumerate(traits_sought(statement, run.block)):
            if trait is None or trait in watched:
                body = "" if trait and trait in hit else _body_of(unit, run, run.block.rows[at])
                yield Follower(
                    statement.table.root, trait, message.producer, first + at, message.position, channel, body
                )


def traits_among(runs: Iterable[Run], awaiting: Collection[Table]) -> set[int | None]:
    changing = (run for run in runs if run.statement.changes_rows and run.statement.table in awaiting)
    return set[int | None]().union(*(traits_sought(run.statement, run.block) for run in changing))


def _changed_indirectly(statement: Statement) -> frozenset[Hashable]:
    table, families = statement.table, statement.code.writes
    if statement.removes_keys:
        families |= table.swept
    return families | table.families if table.passes_writes_on and statement.verb != "insert" else families


def _body_of(unit: Unit, run: Run, row: Row) -> str:
    statement, sent = run.statement, options_of(unit.part.message)
    shape = statement.sent_shape if statement.sent_shape and statement.shape.query else statement.shape
    if statement.inserts or not statement.can_be_run_again or shape.guard or run.guard or StandIn in map(type, row):
        return ""
    try:
        rows = join_rows([encode_row(row[: shape.width])])
    except InvalidWrite:
        return ""
    encoded = EncodedRun(msgspec.Raw(msgspec.msgpack.encode(replace(shape, returning=()))), rows)
    options = Options(application=sent.application, settings=sent.settings, tags=sent.tags)
    return msgspec.msgpack.encode(Body(VERSION, options, [encoded])).hex()
