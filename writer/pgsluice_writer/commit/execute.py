"""Runs steps on a connection, each in the quickest form that is safe, in as few round trips as can be."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from msgspec.structs import replace
from psycopg.abc import Buffer

from pgsluice.wire.names import Name
from pgsluice_writer.batch import Form
from pgsluice_writer.block import Block
from pgsluice_writer.commit.returning import Allowance, ReturnedByReceipt
from pgsluice_writer.commit.session import Runner, Session
from pgsluice_writer.commit.settings import SettingsInForce
from pgsluice_writer.commit.stand_ins import resolved
from pgsluice_writer.decode.runs import Returned, Unit
from pgsluice_writer.errors import Failed
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.arrays import unnest_command
from pgsluice_writer.forms.binary_copy import can_copy, copy_data
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.merge import merge_commands
from pgsluice_writer.forms.missing import without_nans
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.order.plan import Step, unplanned
from pgsluice_writer.order.rounds import hot_writes, rounds, without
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
    ran: Counter[tuple[Statement, Form]] = field(default_factory=Counter)
    returned: ReturnedByReceipt = field(default_factory=ReturnedByReceipt)
    hits: list[tuple[Statement, Block]] = field(default_factory=list)
    """The updates and deletes that found a row, and ran code which must see each write once."""


class _Queued(NamedTuple):
    commands: Iterable[Command]
    replies: int = 0
    handle: Callable[[list[Reply]], None] | None = None


class Execution:
    """Commands are queued, and sent together when a value is needed or by `finish`. Any method may raise Failed."""

    def __init__(
        self, runner: Runner, binder: Binder, is_shared: bool = False, allowance: Allowance | None = None
    ) -> None:
        """`is_shared` says that the writes share a transaction."""
        self._runner, self._binder, self._is_shared = runner, binder, is_shared
        self._queued: list[_Queued] = []
        self._unanswered: set[Returned | None] = set()
        """What the queued commands are to return."""
        self._settings, self.tally = SettingsInForce(is_shared), Tally(returned=ReturnedByReceipt(allowance))

    def add_own(self, commands: Iterable[Command], handle: Callable[[list[Reply]], None] | None = None) -> None:
        """With `handle`, one of the commands must want a reply."""
        self._queued.append(_Queued(commands, 1 if handle else 0, handle))

    async def add_in_order(self, units: Iterable[tuple[int, Unit]]) -> None:
        """Add units in the reference form, each with the index by which a failure will name it."""
        for run_units in _neighbours(units):
            indexes, runs = [index for index, _ in run_units], [run for _, unit in run_units for run in unit.runs]
            if runs[0].in_transaction:
                for run in runs:
                    await self._add_reference_step(unplanned(run), repeat(indexes[0]))
            else:
                block = Block([run.block.rows[0] for run in runs])
                await self._add_reference_step(Step(runs[0].statement, block, [], runs), indexes)

    async def add_planned(self, session: Session, steps: Iterable[Step], write: int = MANY_WRITES) -> None:
        """Add steps in the fast forms, where those apply. A failure then names `write`, and no one of their own."""
        for step in steps:
            if not (step.returned or step.awaits) and session.connection.has_array_nulls:
                step = self._without_merged(step, write)
            if not step.block:
                continue
            if step.returned or not step.statement.shares_statements or len(step.block) < MIN_UNNEST_ROWS:
                await self._add_reference_step(step, repeat(write))
                continue
            step = await self._ready(step, write)
            for block, prepared in _in_fast_forms(session, step) if step.block else ():
                self._add_settings(step, write)
                await self._add_round(session, step.statement, block, prepared, write)

    async def finish(self) -> Tally:
        """More may be added afterwards."""
        if self._is_shared and (reset := self._settings.change_to({}, None)):
            self.add_own([reset])
        await self._flush()
        return self.tally

    async def _add_reference_step(self, step: Step, writes: Iterable[int]) -> None:
        step = await self._ready(step, next(iter(writes)))
        if not step.block:
            return
        statement, returned = step.statement, step.returned
        commands = self._binder.commands(statement, step.block, writes, returned.columns if returned else ())
        if returned:
            commands = self._taking_rows(step, commands)
        if self._settings.matter_to(statement):
            changes = [
                self._settings.change_to(run.settings, write) for run, write in zip(step.runs, writes, strict=False)
            ]
            commands = _each_after(changes, commands) if any(changes) else commands
        if returned:
            self._queued.append(_Queued(commands, len(step.block), partial(self._note_changed_rows, step)))
            self._unanswered.update(run.returned for run in step.runs)
            self.tally.ran[statement, self._reference_form] += len(step.block)
        else:
            self._add_reference(statement, step.block, commands)

    async def _ready(self, step: Step, write: int) -> Step:
        """The step as it will be sent, once what it depends on has run."""
        if step.awaits:
            step = await self._resolved(step, write)
        statement = step.statement.in_shared_transaction if self._is_shared else step.statement
        return replace(step, statement=statement, block=with_json(statement, step.block))

    async def _resolved(self, step: Step, write: int) -> Step:
        """One round trip serves all the steps that wait for the same ones."""
        if not all(self._unanswered.isdisjoint(run.awaits) for run in step.runs):
            await self._flush()
        try:
            return resolved(step, write)
        except Failed:
            await self._flush()  # If an earlier write fails too, that is the failure which would have been met.
            raise

    def _without_merged(self, step: Step, write: int) -> Step:
        """Adds the writes of its hot rows, if they can be merged, and returns the rest."""
        statement = step.statement.in_shared_transaction
        if not (hot := hot_writes(step)):
            return step
        block = with_json(statement, step.block if len(hot) == len(step.block) else step.block.take(hot))
        try:
            commands = merge_commands(self._binder, statement, block)
        except Exception as error:
            report_bug("the merging form", error)
            commands = None
        if commands is None:
            return step
        self._add_settings(step, write)
        count_misses = partial(self._count_merged, statement)
        self._queued.append(_Queued([replace(each, write=write) for each in commands], 1, count_misses))
        self.tally.ran[statement, "merged"] += len(block)
        return without(step, hot)

    def _add_settings(self, step: Step, write: int) -> None:
        """All of its writes have the same."""
        if self._settings.matter_to(step.statement) and (
            change := self._settings.change_to(step.runs[0].settings, write)
        ):
            self.add_own([change])

    async def _add_round(
        self, session: Session, statement: Statement, block: Block, prepared: Command | Buffer | None, write: int
    ) -> None:
        if prepared is None:
            self._add_reference(statement, block, self._binder.commands(statement, block, repeat(write)))
        elif isinstance(prepared, Command):
            prepared.write, count_misses = write, partial(self._count_unnest, statement, len(block))
            self._queued.append(_Queued([prepared], 1, count_misses) if prepared.wants_reply else _Queued([prepared]))
            self.tally.ran[statement, "unnest"] += len(block)
        else:
            await self._flush()
            await session.copy(sql.copy(statement), prepared)
            self.tally.ran[statement, "copy"] += len(block)

    def _add_reference(self, statement: Statement, block: Block, commands: Iterable[Command]) -> None:
        if statement.verb in ("update", "delete"):
            self._queued.append(_Queued(commands, len(block), partial(self._count_reference, statement, block)))
        else:
            self._queued.append(_Queued(commands))
        self.tally.ran[statement, self._reference_form] += len(block)

    @property
    def _reference_form(self) -> Form:
        return "reference" if self._is_shared else "alone"

    async def _flush(self) -> None:
        queued, self._queued, replies = self._queued, [], list[Reply]()
        self._unanswered.clear()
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

    def _taking_rows(self, step: Step, commands: Iterable[Command]) -> Iterator[Command]:
        for run, command in zip(step.runs, commands, strict=True):
            assert run.returned is not None
            command.take_rows = partial(self.tally.returned.take, step.statement, command.types, run.returned)
            yield command

    def _note_changed_rows(self, step: Step, replies: list[Reply]) -> None:
        for run, reply in zip(step.runs, replies, strict=False):
            assert run.returned is not None
            run.returned.changed_row = reply.count > 0
        self._count_reference(step.statement, step.block, replies)

    def _count_reference(self, statement: Statement, block: Block, replies: list[Reply]) -> None:
        hits = [at for at, reply in enumerate(replies) if reply.count]
        self._count_misses(statement, len(replies) - len(hits))
        if statement.code.notices_each_write or statement.code.writes:
            self.tally.hits.append((statement, block.take(hits)))

    def _count_unnest(self, statement: Statement, writes: int, replies: list[Reply]) -> None:
        self._count_misses(statement, replies[0].count if _must_name_misses(statement) else writes - replies[0].count)

    def _count_merged(self, statement: Statement, replies: list[Reply]) -> None:
        self._count_misses(statement, int(replies[0].rows[0][0] or 0))

    def _count_misses(self, statement: Statement, writes: int) -> None:
        if statement.counts_misses and writes:
            self.tally.unmatched[statement.shape.table] += writes


def report_bug(where: str, error: Exception) -> None:
    # Its message is left out, since it may quote a value.
    trace = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s raised %s, which is a bug in pgsluice:\n%s", where, type(error).__name__, trace)


def _in_fast_forms(session: Session, step: Step) -> list[tuple[Block, Command | Buffer | None]]:
    """Each round, with its `unnest` command, its data for COPY, or None if it needs the reference form."""
    try:
        return [
            (each, _prepared(session, step.statement, each)) for each in rounds(step.statement, step.block, step.keys)
        ]
    except Exception as error:
        report_bug("a fast form", error)  # The reference form does not need the code that failed.
        return [(step.block, None)]


def _prepared(session: Session, statement: Statement, block: Block) -> Command | Buffer | None:
    if len(block) < MIN_UNNEST_ROWS or _is_quicker_singly(statement, len(block)):
        return None
    may_copy = len(block) >= MIN_COPY_ROWS and can_copy(statement)
    data = copy_data(session.connection, statement, block) if may_copy else None
    has_array_nulls = session.connection.has_array_nulls
    if prepared := data or unnest_command(statement, block, _must_name_misses(statement), has_array_nulls):
        return prepared
    # Looking for NaN takes a pass over every value, so it is left until the fast forms have refused some.
    cleaned = without_nans(statement, block)
    return None if cleaned is block else _prepared(session, statement, cleaned)


def _is_quicker_singly(statement: Statement, rows: int) -> bool:
    """A single write is planned for its own partition alone. A join would also unpack compressed chunks in vain."""
    table = statement.table
    if statement.inserts or not statement.picks_partition:
        return False
    is_large = table.is_hypertable or table.partitions > MAX_JOINED_PARTITIONS
    return is_large or rows < ROWS_FOR_EACH_PARTITION * table.partitions


def _must_name_misses(statement: Statement) -> bool:
    """The count of rows changed is enough, unless one write can change several rows."""
    return statement.counts_misses and not statement.finds_one_row


def _neighbours(units: Iterable[tuple[int, Unit]]) -> Iterator[Sequence[tuple[int, Unit]]]:
    """Groups the single writes that can be one run. Any other unit is a group by itself."""
    group: list[tuple[int, Unit]] = []
    for index, unit in units:
        if group and not group[-1][1].runs[0].can_take_in(unit.runs[0]):
            yield group
            group = []
        group.append((index, unit))
    if group:
        yield group


def _each_after(preludes: list[Command | None], commands: Iterable[Command]) -> Iterator[Command]:
    for prelude, command in zip(preludes, commands, strict=True):
        if prelude:
            yield prelude
        yield command
