"""Asks about the rows that failed writes would change, as the service sees them. It changes nothing."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from pgsluice.wire.names import quote_identifier
from pgsluice_writer.block import Row
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import SettingsInForce
from pgsluice_writer.decode.runs import Run, StandIn
from pgsluice_writer.errors import Cause, Failed, setback_for
from pgsluice_writer.forms.command import Command, Reply, Rows
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.versions import row_key
from pgsluice_writer.resources import own_sql
from pgsluice_writer.retry.judging import Mode, facts_of_absence, facts_of_change, mode_for
from pgsluice_writer.retry.stored import CHANGED, Stored
from pgsluice_writer.statement.finding import search_of

MAX_SHOWN_ROWS = 10

_OPEN = """select {schema}.act_as_service(),
               set_config('lock_timeout', '1s', true), set_config('statement_timeout', '5s', true)"""
_STATE = """select count(*) filter (where {schema}.has_changed(t.xmin, $1, $2, $3, $4, $5)),
                case when count(*) = 0 then {schema}.why_missing($6, $7, $8, $9, $10, $11, $12) end"""
_CONTENT = "select pg_catalog.to_jsonb(t.*)"


class _Target(NamedTuple):
    """One row of a write."""

    write: Stored
    run: Run
    row: Row


class Overwrites(NamedTuple):
    rows: dict[tuple[str, Hashable], int]
    """How many changed rows each search finds, by its table's name and by a key that is the same for the same row."""
    uncounted: int
    """How many writes could not be asked about."""

    @property
    def by_table(self) -> Counter[str]:
        tables = Counter[str]()
        for (table, _), count in self.rows.items():
            tables[table] += count
        return +tables


class Looker:
    def __init__(self, session: Session, schema: str) -> None:
        self._session, self._schema, self._binder = session, schema, Binder(session.connection)

    async def verdicts(self, writes: Sequence[Stored], mode: Mode) -> dict[Stored, str]:
        """The SQLSTATEs of writes that are sure to be kept back. An error would take a round trip for each.

        A row that has changed stays so. One that is missing may be made by an earlier write.
        """
        verdicts, may_make_rows = dict[Stored, str](), False
        answers = await self._states([each for each in writes if each.message.rows == 1])
        states = {target.write: (int(rows[0][0] or 0), rows[0][1]) for target, rows in answers}
        for write in writes:
            changed, missing = states.get(write, (0, None))
            if changed and mode_for(write.runs[0].statement, mode) == "safe":
                verdicts[write] = CHANGED
            elif missing and not may_make_rows:
                verdicts[write] = missing.decode()
            else:
                may_make_rows = True
        return verdicts

    async def overwrites(self, writes: Sequence[Stored]) -> Overwrites:
        answers, rows = await self._states(writes), dict[tuple[str, Hashable], int]()
        for (write, run, row), [(changed, _)] in answers:
            rows[str(run.statement.table.name), row_key(run.statement, row) or (write.id, id(row))] = int(changed or 0)
        asked = Counter(target.write for target, _ in answers)
        changing = {each: sum(len(run.block) for run in each.runs if run.statement.changes_rows) for each in writes}
        return Overwrites(rows, sum(asked[each] < count for each, count in changing.items() if not each.failure))

    async def present_rows(self, writes: Sequence[Stored]) -> dict[Stored, list[object]]:
        """A write is left out if it does not say how to find its rows."""
        found: dict[Stored, list[object]] = {}
        targets = [each for write in writes for each in list(_targets_of(write))[:MAX_SHOWN_ROWS]]
        for target, rows in await self._ask(targets, lambda each: self._finding(each, _CONTENT, (), MAX_SHOWN_ROWS)):
            found.setdefault(target.write, []).extend(json.loads(row or b"", parse_float=str) for (row,) in rows)
        return found

    async def _states(self, writes: Sequence[Stored]) -> list[tuple[_Target, Rows]]:
        def asking(target: _Target) -> Command:
            facts = target.write, target.run.statement, target.row
            return self._finding(target, _STATE, (*facts_of_change(*facts), *facts_of_absence(*facts)), 1)

        targets = (each for write in writes if not write.failure for each in _targets_of(write))
        return await self._ask([each for each in targets if _finds_as_its_write_would(each)], asking)

    async def _ask(self, targets: list[_Target], asking: Callable[[_Target], Command]) -> list[tuple[_Target, Rows]]:
        """It leaves out any whose question fails, as one does that has a bad value for its key."""
        answers: list[tuple[_Target, Rows]] = []
        start = 0
        while start < len(targets):
            replies, rest = list[Reply](), targets[start:]
            try:
                await self._session.run(self._commands(rest, asking), replies, by_name=True)
            except Failed as failed:
                if (setback := setback_for(failed)) and setback.cause == Cause.CONNECTION:
                    raise setback from None
                start = start + 1 if failed.write is not None else len(targets)
            await self._session.rollback()
            answers += zip(rest, (reply.rows for reply in replies), strict=False)
            start += len(replies)
        return answers

    def _commands(self, targets: list[_Target], asking: Callable[[_Target], Command]) -> Iterator[Command]:
        yield from (Command(b"begin"), Command(own_sql(_OPEN, self._schema).encode()))
        settings = SettingsInForce(is_shared=True)
        for target in targets:
            yield from filter(None, [settings.change_to(target.run.settings, 0), asking(target)])

    def _finding(self, target: _Target, select: str, facts: Sequence[object], limit: int) -> Command:
        statement, search = target.run.statement, search_of(target.run.statement)
        assert search is not None
        tests, values = [], [each if each is None else str(each) for each in facts]
        for name, at in search.compared.items():
            values += [] if target.row[at] is None else [target.row[at]]
            tests.append(
                f"t.{quote_identifier(name)} " + ("is null" if target.row[at] is None else f"= ${len(values)}")
            )
        source = f"from {statement.table.name.sql} as t where {' and '.join(tests)}"
        sql = f"{own_sql(select, self._schema)} {source} limit {limit}"
        command = self._binder.bind(sql.encode(), values, write=0)
        command.wants_reply = True
        return command


def _targets_of(write: Stored) -> Iterator[_Target]:
    for run in write.runs:
        table, search = run.statement.table, search_of(run.statement)
        if search and not table.forbidden and table.columns.keys() >= search.compared.keys():
            rows = (
                row for row in run.block.rows if not any(type(row[at]) is StandIn for at in search.compared.values())
            )
            yield from (_Target(write, run, row) for row in rows)


def _finds_as_its_write_would(target: _Target) -> bool:
    """An upsert's key may be rounded or computed on its way, or be that of a partial index."""
    statement = target.run.statement
    is_plain_search = not statement.inserts or (statement.finds_one_row and row_key(statement, target.row) is not None)
    return statement.changes_rows and statement.table.has_versions and is_plain_search
