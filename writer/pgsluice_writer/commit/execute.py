"""Runs steps on a session, each in the quickest form that is safe, in as few round trips as can be."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from pgsluice_writer import oids
from pgsluice_writer.commit.session import Command, Reply, Runner, Session
from pgsluice_writer.errors import Fault, Refused
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.arrays import unnest_command
from pgsluice_writer.forms.binary_copy import can_copy, copy_data
from pgsluice_writer.forms.fit import by_column
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.order.plan import Awaited, Step
from pgsluice_writer.order.rounds import Round, rounds
from pgsluice_writer.order.row_keys import Row
from pgsluice_writer.statement.statement import Template

# Below these, building arrays or leaving the pipeline for COPY costs more than it saves.
MIN_UNNEST_ROWS = 4
MIN_COPY_ROWS = 200


@dataclass
class Tally:
    unmatched: int = 0
    forms: Counter[str] = field(default_factory=Counter)


class Execution:
    """One attempt. In the reference form, `Refused.command` counts the writes before the one that failed."""

    def __init__(self, runner: Runner, binder: Binder, fast: Session | None = None) -> None:
        """With no session for the `fast` forms, everything runs in the reference form."""
        self._runner, self._binder, self._fast = runner, binder, fast
        self._queued: list[tuple[Iterable[Command], int, Callable[[list[Reply]], None] | None]] = []
        self._writes_sent = 0
        self.tally = Tally()

    async def run(self, steps: Iterable[Step], before: Sequence[Command] = (), after: Sequence[Command] = ()) -> Tally:
        self._queued.append((before, len(before), None))
        self._writes_sent = -len(before)
        for step in steps:
            if step.awaits:
                await self._flush()
            await self._add(step)
        self._queued.append((after, len(after), None))
        await self._flush()
        return self.tally

    async def _add(self, step: Step) -> None:
        template = step.template
        try:
            rows = with_json(template.columns, [_resolve(row) for row in step.rows] if step.awaits else step.rows)
        except Refused as refused:
            raise Refused(refused.fault, self._writes_sent) from None
        if step.returned:
            commands = self._binder.commands(template, rows, step.returned[0].columns)
            self._queue(commands, len(rows), partial(self._keep_returned, step), "reference", len(rows))
        elif self._fast is None or template.one_by_one or len(rows) < MIN_UNNEST_ROWS:
            self._add_reference(template, Round(rows))
        else:
            for each in rounds(template, rows, step.names):
                await self._add_round(self._fast, template, each)

    async def _add_round(self, session: Session, template: Template, each: Round) -> None:
        count = len(each.rows)
        if count < MIN_UNNEST_ROWS:
            return self._add_reference(template, each)
        if count >= MIN_COPY_ROWS and can_copy(template):
            data = copy_data(session.connection, template, each.rows)
            if data is not None:
                await self._flush()
                await session.copy(sql.copy(template), data)
                self.tally.forms["copy"] += count
                return None
        # The count of rows changed is enough unless one write can change several, or stands for several.
        report = not template.inserts and (not template.names_one_row or each.weights is not None)
        if (command := unnest_command(template, by_column(template.columns, each.rows), report)) is None:
            return self._add_reference(template, each)
        handle = None if template.inserts else partial(self._count_unnest, each, report)
        return self._queue([command], 1, handle, "unnest", count)

    def _add_reference(self, template: Template, each: Round) -> None:
        handle = None if template.inserts else partial(self._count_reference, each)
        self._queue(self._binder.commands(template, each.rows), len(each.rows), handle, "reference", len(each.rows))

    def _queue(
        self,
        commands: Iterable[Command],
        count: int,
        handle: Callable[[list[Reply]], None] | None,
        form: str,
        rows: int,
    ) -> None:
        self._queued.append((commands, count, handle))
        self.tally.forms[form] += rows

    async def _flush(self) -> None:
        queued, self._queued = self._queued, []
        if not any(count for _, count, _ in queued):
            return
        commands: Iterator[Command] = chain.from_iterable(each for each, _, _ in queued)
        try:
            replies = await self._runner.run(commands)
        except Refused as refused:
            raise Refused(refused.fault, self._writes_sent + refused.command) from None
        self._writes_sent += len(replies)
        start = 0
        for _, count, handle in queued:
            if handle:
                handle(replies[start : start + count])
            start += count

    def _count_reference(self, each: Round, replies: list[Reply]) -> None:
        self._count(each, [at for at, reply in enumerate(replies) if not reply.count])

    def _count_unnest(self, each: Round, reported: bool, replies: list[Reply]) -> None:
        if reported:
            self._count(each, [int(number or 0) - 1 for (number,) in replies[0].rows])
        else:
            self.tally.unmatched += len(each.rows) - replies[0].count

    def _count(self, each: Round, missed: list[int]) -> None:
        self.tally.unmatched += sum(each.weights[at] for at in missed) if each.weights else len(missed)

    def _keep_returned(self, step: Step, replies: list[Reply]) -> None:
        columns = step.template.table.columns
        for returned, reply in zip(step.returned, replies, strict=True):
            returned.values = {}
            for name, text in zip(returned.columns, reply.rows[0], strict=True) if len(reply.rows) == 1 else ():
                # Any type's text form can be bound again without loss. An integer keeps the fast forms open.
                is_integer = columns[name].type in oids.INTEGERS
                returned.values[name] = None if text is None else int(text) if is_integer else text.decode()


def _resolve(row: Row) -> Row:
    try:
        return tuple([value.source.values[value.column] if type(value) is Awaited else value for value in row])
    except KeyError as missing:
        raise Refused(
            Fault("P0002", f"{missing} was wanted from an earlier write, which did not leave exactly one row")
        ) from None
