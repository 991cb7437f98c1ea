"""Turns the parts of a batch into runs: consecutive writes of one statement, with their values decoded."""

import hashlib
from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet
from operator import attrgetter

import msgspec

from pgsluice.wire.shape import Shape
from pgsluice.wire.values import Reference
from pgsluice_writer.batch import Content, Message, Part
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Destinations, key_of
from pgsluice_writer.decode.body import UNREADABLE, blocks_of, single_rows
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.statement.binding import bind, statement_for
from pgsluice_writer.statement.statement import Statement


class Returned:
    """The columns that later writes want from one write's row, and their values once it has run."""

    __slots__ = ("columns", "values")

    def __init__(self) -> None:
        self.columns: tuple[str, ...] = ()
        self.values: dict[str, object] = {}


class Awaited(msgspec.Struct, eq=False):
    """Stands in a row for a value that an earlier write of the same transaction returns."""

    source: Returned
    column: str


class Run(msgspec.Struct, gc=False):
    statement: Statement
    block: Block
    in_transaction: bool = False
    """It is part of one `transaction()`."""
    continues: bool = False
    """It is in the same `transaction()` as the run before it, and must not start earlier."""
    returned: Returned | None = None
    """Later writes want values from it. Such a run has a single row."""
    awaits: AbstractSet[Returned] = frozenset()


class Unit(msgspec.Struct):
    """What succeeds or fails as one: a single write, or a whole transaction."""

    part: Part
    runs: list[Run]
    """There are none if the message cannot be read."""
    digest: str | None = None
    """The digest of its idempotency key."""
    failure: Failure | None = None
    """Set if it is known to fail without being run."""


def runs_of(parts: Iterable[Part], destinations: Destinations) -> list[Run]:
    """Neighbouring messages of one shape become one run. Raises Failed if any part cannot be read."""
    runs: list[Run] = []
    singles: list[bytes] = []
    last = Content()

    def add_singles() -> None:
        if singles:
            runs[-1].block.extend(Block(single_rows(singles, last)))
            singles.clear()

    for part in parts:
        message = part.message
        if (content := message.content) is not last:
            add_singles()
            if not content.is_indivisible and (last.is_indivisible or content.shapes[0] is not last.shapes[0]):
                runs.append(Run(statement_for(content.shapes[0], destinations), Block([])))
            last = content
        if content.is_indivisible:
            runs += _transaction(message, destinations)
        elif message.rows == 1 and type(content.values) is int:
            singles.append(message.body)
        else:
            add_singles()
            runs[-1].block.extend(blocks_of(message)[0].slice(part.start, part.stop))
    add_singles()
    return runs


def units_of(parts: Iterable[Part], destinations: Destinations) -> Iterator[Unit]:
    for part in parts:
        message = part.message
        try:
            runs = runs_of([part], destinations)
        except Failed as failed:
            yield Unit(part, [], failure=failed.failure)
            continue
        failure = next((run.statement.failure for run in runs if run.statement.failure), None)
        if message.rows == 1 or message.content.is_indivisible:
            yield Unit(part, runs, digest_of(message.content, destinations), failure)
        else:
            for index, row in enumerate(runs[0].block.rows, part.start):
                yield Unit(Part(message, index, index + 1), [Run(runs[0].statement, Block([row]))], None, failure)


def joined(units: Iterable[Unit]) -> list[Run]:
    """The units' runs, with neighbouring single writes of one statement made into one. The units are not changed."""
    runs: list[Run] = []
    for unit in units:
        head = unit.runs[0]
        if head.in_transaction:
            runs += unit.runs
        elif runs and runs[-1].statement is head.statement and not runs[-1].in_transaction:
            runs[-1].block.extend(head.block)
        else:
            runs.append(Run(head.statement, Block(list(head.block.rows))))
    return runs


def statements_of(runs: Iterable[Run]) -> set[Statement]:
    """There are far fewer of these than runs."""
    return set(map(attrgetter("statement"), runs))


def digest_of(content: Content, destinations: Destinations) -> str | None:
    """An idempotency key counts within one operation on one destination, however that was spelled."""
    if (key := content.options.idempotency_key) is None:
        return None
    operation = "transaction" if content.options.atomic else content.shapes[0].operation
    names = sorted({destinations[key_of(shape)].name.sql for shape in content.shapes})
    return hashlib.blake2b(msgspec.msgpack.encode([operation, names, key]), digest_size=16).hexdigest()


def _transaction(message: Message, destinations: Destinations) -> list[Run]:
    runs = [
        Run(statement_for(shape, destinations), block, in_transaction=True, continues=True)
        for block, shape in zip(blocks_of(message), message.content.shapes, strict=True)
    ]
    rows = [row for run in runs for row in run.block.rows]
    if referenced := {value.write for row in rows for value in row if type(value) is Reference}:
        runs = _with_references(runs, referenced)
    runs[0].continues = False
    return runs


def _with_references(runs: list[Run], referenced: set[int]) -> list[Run]:
    """A write that is referred to becomes a run by itself."""
    result: list[Run] = []
    sources: dict[int, Run] = {}
    for number, (statement, row) in enumerate((run.statement, row) for run in runs for row in run.block.rows):
        values = tuple([_awaited(value, sources) if type(value) is Reference else value for value in row])
        if not result or result[-1].statement is not statement or not referenced.isdisjoint((number, number - 1)):
            result.append(Run(statement, Block([]), in_transaction=True, continues=True, awaits=set()))
        result[-1].block.rows.append(values)
        result[-1].awaits |= {value.source for value in values if type(value) is Awaited}
        if number in referenced:
            sources[number] = result[-1]
    return result


def _awaited(reference: Reference, sources: dict[int, Run]) -> Awaited:
    if (run := sources.get(reference.write)) is None:
        raise Failed(Failure(UNREADABLE, "a value refers to a write that does not come before it"))
    run.returned = run.returned or Returned()
    if reference.column not in run.returned.columns:
        # Binding an insert of that column alone checks that the table has it.
        check = bind(Shape("insert", run.statement.shape.table, (reference.column,)), run.statement.table)
        if failure := run.statement.failure or check.failure:
            raise Failed(failure)
        run.returned.columns += (reference.column,)
    return Awaited(run.returned, reference.column)
