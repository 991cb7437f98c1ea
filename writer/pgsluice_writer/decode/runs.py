"""Turns the parts of a batch into runs: consecutive writes of one statement, with their values decoded."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from pgsluice.wire.shape import Shape
from pgsluice.wire.values import Reference
from pgsluice_writer.batch import Content, Message, Part
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Destinations, key_of
from pgsluice_writer.decode.body import UNREADABLE, blocks_of, single_rows
from pgsluice_writer.errors import NO_COLUMN, Failed, Failure
from pgsluice_writer.statement.binding import failure_of_column, statement_for
from pgsluice_writer.statement.statement import Statement

TIME_ZONE = "timezone"
"""The one setting of the server's own that a write may bring, in its shape."""


class Returned:
    """What is wanted from a write, by its transaction's later writes or by its receipt. Running it fills this in."""

    __slots__ = ("changed_row", "columns", "receipt", "values")

    def __init__(self, receipt: tuple[str, int]) -> None:
        self.receipt = receipt
        """The producer, and the sequence number at which the write or its transaction starts."""
        self.columns: tuple[str, ...] = ()
        self.values: dict[str, object] = {}
        """These two are for later writes."""
        self.changed_row = False


class StandIn(msgspec.Struct, eq=False):
    """Stands in a row for a value that an earlier write of the same transaction returns."""

    source: Returned
    column: str
    type: int = 0
    """What a query binds it as. It is 0 for text."""


class Run(msgspec.Struct, gc=False):
    statement: Statement
    block: Block
    in_transaction: bool = False
    """It is part of one `transaction()`."""
    continues: bool = False
    """It is in the same `transaction()` as the run before it, and must not start earlier."""
    returned: Returned | None = None
    """It is a guard, or values are wanted from it. Such a run has a single row."""
    awaits: AbstractSet[Returned] = frozenset()
    guard: Returned | None = None
    """The last guard before it in its transaction."""
    settings: Mapping[str, str] = {}

    @property
    def is_skipped(self) -> bool:
        """This is known only once its guard has had its turn."""
        return self.guard is not None and not self.guard.changed_row

    def can_take_in(self, following: "Run") -> bool:
        """Writes of one statement either all return values, or none does."""
        is_apart = self.statement is not following.statement or self.in_transaction or following.in_transaction
        return not (is_apart or self.returned) and self.settings == following.settings


class Unit(msgspec.Struct):
    """What succeeds or fails as one: a single write, or a whole transaction."""

    part: Part
    runs: list[Run]
    """There are none if the message cannot be read."""
    digest: str | None = None
    """The digest of its idempotency key."""
    failure: Failure | None = None
    """Set if it is known to fail without being run."""
    plain_runs: list[Run] | None = None
    """If `runs` have ids or times that were drawn for them, these are the same without."""
    is_stuck: bool = False
    """It is to wait without another try."""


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
            if not (content.is_indivisible or content.returns or _is_same_run(last, content)):
                runs.append(_run(content, content.shapes[0], Block([]), destinations))
            last = content
        if content.is_indivisible:
            runs += _transaction(message, destinations)
        elif content.returns:
            runs += _returning(part, destinations)
        elif message.rows == 1 and type(content.values) is int:
            singles.append(message.body)
        else:
            add_singles()
            runs[-1].block.extend(blocks_of(message)[0].slice(part.start, part.stop))
    add_singles()
    for run in runs:
        if run.statement.kept is not None:
            run.block = run.block.only_columns(run.statement.kept)
    return runs


def units_of(parts: Iterable[Part], destinations: Destinations) -> Iterator[Unit]:
    for part in parts:
        message = part.message
        try:
            runs = runs_of([part], destinations)
        except Failed as failed:
            yield Unit(part, [], failure=failed.failure)
            continue
        failure = next((run.statement.failure for run in runs if run.statement.failure and not run.guard), None)
        if message.rows == 1 or message.content.is_indivisible:
            yield Unit(part, runs, digest_of(message.content, destinations), failure)
        else:
            singles = (replace(run, block=Block([row])) for run in runs for row in run.block.rows)
            for index, run in enumerate(singles, part.start):
                yield Unit(Part(message, index, index + 1), [run], None, failure)


def joined(units: Iterable[Unit]) -> list[Run]:
    """The units' runs, with neighbouring single writes of one statement made into one. The units are not changed."""
    runs: list[Run] = []
    for unit in units:
        head = unit.runs[0]
        if head.in_transaction:
            runs += unit.runs
        elif runs and runs[-1].can_take_in(head):
            runs[-1].block.extend(head.block)
        else:
            runs.append(replace(head, block=Block(list(head.block.rows))))
    return runs


def repeats_among(units: Sequence[Unit], taken: Collection[str]) -> set[int]:
    """The indexes of the units whose idempotency key is used up, supposing that each earlier one commits."""
    repeats, claimed = set(), set(taken)
    for index, unit in enumerate(units):
        if unit.digest in claimed:
            repeats.add(index)
        elif unit.digest and not unit.failure:
            claimed.add(unit.digest)
    return repeats


def statements_of(runs: Iterable[Run]) -> set[Statement]:
    """There are far fewer of these than runs."""
    return set(map(attrgetter("statement"), runs))


def statements_that_ran(runs: Iterable[Run]) -> set[Statement]:
    return {run.statement for run in runs if not run.is_skipped}


def digest_of(content: Content, destinations: Destinations) -> str | None:
    """An idempotency key counts within one operation on one destination, however that was spelled."""
    if (key := content.options.idempotency_key) is None:
        return None
    operation = "transaction" if content.options.atomic else content.shapes[0].operation
    names = sorted({destinations[key_of(shape)].first_name.sql for shape in content.shapes})
    return hashlib.blake2b(msgspec.msgpack.encode([operation, names, key]), digest_size=16).hexdigest()


def _is_same_run(last: Content, content: Content) -> bool:
    if last.is_indivisible or content.shapes[0] is not last.shapes[0]:
        return False
    return content.options.settings == last.options.settings


def _run(content: Content, shape: Shape, block: Block, destinations: Destinations) -> Run:
    statement = statement_for(shape, destinations)
    if content.failure:
        statement = Statement(shape, statement.table, statement.verb, failure=content.failure)
    is_atomic = content.options.atomic
    settings, zone = content.options.settings, statement.shape.time_zone
    settings = settings | {TIME_ZONE: zone} if zone else settings
    return Run(statement, block, in_transaction=is_atomic, continues=is_atomic, settings=settings)


def _returning(part: Part, destinations: Destinations) -> list[Run]:
    message = part.message
    whole = _run(message.content, message.content.shapes[0], blocks_of(message)[0], destinations)
    return [
        replace(whole, block=Block([whole.block.rows[at]]), returned=Returned((message.producer, message.first + at)))
        for at in range(part.start, part.stop)
    ]


def _transaction(message: Message, destinations: Destinations) -> list[Run]:
    content = message.content
    runs = [
        _run(content, shape, block, destinations)
        for block, shape in zip(blocks_of(message), content.shapes, strict=True)
    ]
    rows = [row for run in runs for row in run.block.rows]
    referenced = {value.write for row in rows for value in row if type(value) is Reference}
    if referenced or content.returns or any(shape.guard for shape in content.shapes):
        runs = _with_dependencies(runs, referenced, (message.producer, message.first))
    runs[0].continues = False
    return runs


def _with_dependencies(runs: list[Run], referenced: set[int], receipt: tuple[str, int]) -> list[Run]:
    """A write that is referred to, is a guard, or returns values becomes a run by itself."""
    result: list[Run] = []
    sources: dict[int, Run] = {}
    guard: Returned | None = None
    for number, (run, row) in enumerate((each, row) for each in runs for row in each.block.rows):
        values = tuple([_stand_in(value, sources) if type(value) is Reference else value for value in row])
        shape = run.statement.shape
        is_alone = number in referenced or shape.guard or bool(shape.returning)
        if is_alone or not result or result[-1].returned or result[-1].statement is not run.statement:
            returned = Returned(receipt) if is_alone else None
            awaits = {guard} if guard else set()
            result.append(replace(run, block=Block([]), returned=returned, awaits=awaits, guard=guard))
        own = result[-1]
        own.block.rows.append(values)
        own.awaits |= {value.source for value in values if type(value) is StandIn}
        if is_alone:
            sources[number] = own
        if shape.guard:
            guard = own.returned
    return result


def _stand_in(reference: Reference, sources: dict[int, Run]) -> StandIn:
    if (run := sources.get(reference.write)) is None or run.returned is None:
        raise Failed(Failure(UNREADABLE, "a value refers to a write that does not come before it"))
    statement, shape = run.statement, run.statement.shape
    name = reference.column if shape.query else statement.table.column_aliases.get(reference.column) or reference.column
    if (column := statement.column_returned(name)) is None and not statement.failure:
        missing = Failure(NO_COLUMN, f'a later write wants "{name}", which the statement\'s RETURNING does not give')
        raise Failed(missing if shape.query else failure_of_column(shape.table, statement.table, name))
    if name not in run.returned.columns:
        run.returned.columns += (name,)
    return StandIn(run.returned, name, column.type if column and column.has_binary_form else 0)
