"""Runs steps on a connection, each in the quickest form that is safe, in as few round trips as can be."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from psycopg.abc import Buffer

from pgsluice.wire.names import Name
from pgsluice_writer.block import Block, Row
from pgsluice_writer.commit.session import Runner, Session
from pgsluice_writer.decode.runs import Awaited, Unit, joined
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.arrays import unnest_command
from pgsluice_writer.forms.binary_copy import can_copy, copy_data
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.forms.returned import returned_value
from pgsluice_writer.order.plan import Keys, Step, unplanned
from pgsluice_writer.order.rounds import Round, rounds
from pgsluice_writer.statement.statement import Statement

log = logging.getLogger("pgsluice")

# Below these, building arrays or leaving the pipeline for COPY costs more than it saves.
MIN_UNNEST_ROWS = 4
MIN_COPY_ROWS = 500
# An update or delete of many rows plans and locks every partition, at about twice the cost of a single write for each.
ROWS_FOR_EACH_PARTITION, MAX_JOINED_PARTITIONS = 2, 128


@dataclass
class Tally:
    unmatched: Counter[Name] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)


class _Queued(NamedTuple):
    commands: Iterable[Command]
    replies: int = 0
    handle: Callable[[list[Reply]], None] | None = None


class Execution:
    """Commands are queued, and sent together when a value is needed or by `finish`. Any method may raise Failed."""

    def __init__(self, runner: Runner, binder: Binder, is_shared: bool = False) -> None:
        """`is_shared` says that the writes share a transaction."""
        self._runner, self._binder, self._is_shared = runner, binder, is_shared
        self._queued: list[_Queued] = []
        self.tally = Tally()

    def add_own(self, commands: Iterable[Command], handle: Callable[[list[Reply]], None] | None = None) -> None:
        """With `handle`, one of the commands must want a reply."""
        self._queued.append(_Queued(commands, 1 if handle else 0, handle))

    async def add_in_order(self, units: Iterable[tuple[int, Unit]]) -> None:
        """Add units in the reference form, each with the index by which a failure will name it."""
        for run_units in _neighbours(units):
            indexes = [index for index, _ in run_units]
            for run in joined(unit for _, unit in run_units):
                await self._add_reference_step(unplanned(run), repeat(indexes[0]) if run.in_transaction else indexes)

    async def add_planned(self, session: Session, steps: Iterable[Step]) -> None:
        """Add steps in the fast forms, where those apply. A failure then names no write."""
        for step in steps:
            if step.returned or not step.statement.shares_statements or len(step.block) < MIN_UNNEST_ROWS:
                await self._add_reference_step(step, repeat(MANY_WRITES))
                continue
            statement, block = self._statement_of(step), await self._values_of(step, MANY_WRITES)
            for each, prepared in _in_fast_forms(session, statement, block, step.keys):
                await self._add_round(session, statement, each, prepared)

    async def finish(self) -> Tally:
        await self._flush()
        return self.tally

    async def _add_reference_step(self, step: Step, writes: Iterable[int]) -> None:
        statement, block = self._statement_of(step), await self._values_of(step, next(iter(writes)))
        if step.returned:
            commands = self._binder.commands(statement, block, writes, step.returned[0].columns)
            self._queued.append(_Queued(commands, len(block), partial(_keep_returned, step)))
            self.tally.forms["reference"] += len(block)
        else:
            self._add_reference(statement, Round(block), writes)

    def _statement_of(self, step: Step) -> Statement:
        return step.statement.in_shared_transaction if self._is_shared else step.statement

    async def _values_of(self, step: Step, write: int) -> Block:
        if step.awaits:
            await self._flush()
        block = Block([_resolved(row, write) for row in step.block.rows]) if step.awaits else step.block
        return with_json(step.statement.columns, block)

    async def _add_round(
        self, session: Session, statement: Statement, each: Round, prepared: Command | Buffer | None
    ) -> None:
        if prepared is None:
            self._add_reference(statement, each, repeat(MANY_WRITES))
        elif isinstance(prepared, Command):
            count_misses = partial(self._count_unnest, statement, each)
            self._queued.append(_Queued([prepared], 1, count_misses) if prepared.wants_reply else _Queued([prepared]))
            self.tally.forms["unnest"] += len(each.block)
        else:
            await self._flush()
            await session.copy(sql.copy(statement), prepared)
            self.tally.forms["copy"] += len(each.block)

    def _add_reference(self, statement: Statement, each: Round, writes: Iterable[int]) -> None:
        commands = self._binder.commands(statement, each.block, writes)
        if statement.verb in ("update", "delete"):
            self._queued.append(_Queued(commands, len(each.block), partial(self._count_reference, statement, each)))
        else:
            self._queued.append(_Queued(commands))
        self.tally.forms["reference"] += len(each.block)

    async def _flush(self) -> None:
        queued, self._queued, replies = self._queued, [], list[Reply]()
        if not any(each.commands for each in queued):
            return
        try:
            await self._runner.run(chain.from_iterable(each.commands for each in queued), replies)
        finally:
            # After a failure these are the replies that came before it, whose writes may have committed.
            start = 0
            for _, count, handle in queued:
                if handle and start < len(replies):
                    handle(replies[start : start + count])
                start += count

    def _count_reference(self, statement: Statement, each: Round, replies: list[Reply]) -> None:
        self._count(statement, each, [at for at, reply in enumerate(replies) if not reply.count])

    def _count_unnest(self, statement: Statement, each: Round, replies: list[Reply]) -> None:
        if _must_name_misses(statement, each):
            self._count(statement, each, [int(number or 0) - 1 for (number,) in replies[0].rows])
        else:
            self.tally.unmatched[statement.shape.table] += len(each.block) - replies[0].count

    def _count(self, statement: Statement, each: Round, missed: list[int]) -> None:
        writes = sum(each.weights[at] for at in missed) if each.weights else len(missed)
        self.tally.unmatched[statement.shape.table] += writes


def report_bug(where: str, error: Exception) -> None:
    # Its message is left out, since it may quote a value.
    trace = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s raised %s, which is a bug in pgsluice:\n%s", where, type(error).__name__, trace)


def _in_fast_forms(
    session: Session, statement: Statement, block: Block, keys: Keys
) -> list[tuple[Round, Command | Buffer | None]]:
    """Each round, with its `unnest` command, its data for COPY, or None if it needs the reference form."""
    try:
        return [(each, _prepared(session, statement, each)) for each in rounds(statement, block, keys)]
    except Exception as error:
        report_bug("a fast form", error)  # The reference form does not need the code that failed.
        return [(Round(block), None)]


def _prepared(session: Session, statement: Statement, each: Round) -> Command | Buffer | None:
    if len(each.block) < MIN_UNNEST_ROWS or _is_quicker_singly(statement, len(each.block)):
        return None
    may_copy = len(each.block) >= MIN_COPY_ROWS and can_copy(statement)
    data = copy_data(session.connection, statement, each.block) if may_copy else None
    return data or unnest_command(statement, each.block, _must_name_misses(statement, each))


def _is_quicker_singly(statement: Statement, rows: int) -> bool:
    """A single write is planned for its own partition alone. A join would also unpack compressed chunks in vain."""
    table = statement.table
    if statement.inserts or not statement.picks_partition:
        return False
    is_large = table.is_hypertable or table.partitions > MAX_JOINED_PARTITIONS
    return is_large or rows < ROWS_FOR_EACH_PARTITION * table.partitions


def _must_name_misses(statement: Statement, each: Round) -> bool:
    """The count of rows changed is enough, unless one write can change several rows or stands for several writes."""
    return not statement.inserts and (not statement.finds_one_row or each.weights is not None)


def _neighbours(units: Iterable[tuple[int, Unit]]) -> Iterator[Sequence[tuple[int, Unit]]]:
    """Groups single writes of one statement. A transaction is a group by itself."""
    group: list[tuple[int, Unit]] = []
    for index, unit in units:
        head, last = unit.runs[0], group[-1][1].runs[0] if group else None
        if last and (head.in_transaction or last.in_transaction or head.statement is not last.statement):
            yield group
            group = []
        group.append((index, unit))
    if group:
        yield group


def _keep_returned(step: Step, replies: list[Reply]) -> None:
    columns = step.statement.table.columns
    for returned, reply in zip(step.returned, replies, strict=False):
        row = reply.rows[0] if len(reply.rows) == 1 else []
        pairs = zip(returned.columns, row, strict=False)
        returned.values = {name: returned_value(columns[name], data) for name, data in pairs}


def _resolved(row: Row, write: int) -> Row:
    try:
        return tuple([value.source.values[value.column] if type(value) is Awaited else value for value in row])
    except KeyError as missing:
        message = f"{missing} was wanted from an earlier write, which did not leave exactly one row"
        raise Failed(Failure("P0002", message), write) from None
