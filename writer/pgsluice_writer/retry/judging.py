"""The statements that apply a failed write again, and refuse it if that would undo something later. No I/O.

A retry runs each write in a transaction of its own, which also deletes its row of the failed table. It does not go
through the queue. A queued write to the same row is a later one, and so should come after it, as it then does.

An update, an upsert or a delete is given one more condition, `may_change`. The server asks it of each row that the
write finds, under that row's lock. It compares versions, since writing the same value again is a change too.

| The row's version is | So the write is |
| --- | --- |
| The one that was noted when the write failed | Applied |
| From a transaction that had ended by then | Applied. This serves where no unique key finds the row |
| From a safe retry of an earlier write | Applied, which is how several failures on one row go in order |
| Any other | Kept back, unless it only counts and the operator has asked for that |
| Missing, and it was missing then too | Applied, unless its insert is still among the failed writes, or is in doubt |
| Missing otherwise | Kept back. A delete that is merely in doubt is applied, as it does nothing |

An insert needs no condition. It notes the rows that it makes, and its followers run on those alone.
"""

from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import Literal

from msgspec.structs import replace

from pgsluice_writer.array_text import array_literal
from pgsluice_writer.block import Block, Row
from pgsluice_writer.commit.execute import Execution
from pgsluice_writer.commit.locks import lock_seconds
from pgsluice_writer.commit.settings import set_local
from pgsluice_writer.decode.runs import Run, Unit, statements_of
from pgsluice_writer.errors import Failure
from pgsluice_writer.forms.command import Command
from pgsluice_writer.ledger.followers import Doubt, reach_of, traits_among
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.ledger.traits import traits_sought
from pgsluice_writer.ledger.versions import absent_table_key, row_key
from pgsluice_writer.resources import own_sql
from pgsluice_writer.retry.stored import CHANGED, GONE, IN_DOUBT, NOT_INSERTED, Stored, code_of
from pgsluice_writer.statement.statement import Statement, remembered

Mode = Literal["safe", "counters", "overwrite"]

_KEPT_BACK = {
    CHANGED: "its row has changed since it failed, or may have",
    GONE: "its row has gone since it failed, or may have",
    NOT_INSERTED: "the insert of its row is still among the failed writes",
}
_CONDITIONS = {
    "safe": "{schema}.may_change({row}.xmin, null)",
    "counters": "{schema}.may_change({row}.xmin, null)",
    "overwrite": "{schema}.may_change({row}.xmin, pg_catalog.to_jsonb({row}.*))",
    "follow": "{row}.ctid = any((select {schema}.restored_places())::tid[])"
    " and {schema}.is_restored({row}.tableoid, {row}.ctid)",
    "": "",
}
_NOTE_RESTORED = "{schema}.note_restored({row}.tableoid, {row}.ctid)"


def mode_for(statement: Statement, chosen: Mode) -> Mode:
    return "safe" if chosen == "counters" and not statement.only_counts else chosen


def reason_to_keep_back(write: Stored, sqlstate: str) -> Failure | None:
    """For a write whose statements have raised this."""
    if sqlstate == GONE and write.doubt:
        return write.doubt
    return Failure(sqlstate, _KEPT_BACK[sqlstate]) if sqlstate in _KEPT_BACK else None


def reason_not_to_try(write: Stored, mode: Mode) -> Failure | None:
    """An upsert that is in doubt may still change a row which exists, so it is tried."""
    if mode == "overwrite":
        return None
    for statement in statements_of(write.runs):
        if write.doubt and statement.inserts and not statement.changes_rows:
            return write.doubt
        if not statement.can_be_judged:
            return Failure(IN_DOUBT, "the statement may change rows whose versions a retry cannot compare")
        if statement.changes_rows and not (statement.failure or statement.table.has_versions):
            return Failure(IN_DOUBT, f"the versions of the rows of {statement.shape.table} cannot be read")
    return None


def facts_of_change(write: Stored, statement: Statement, row: Row) -> tuple[object, ...]:
    """The arguments of `has_changed`, after the row's version."""
    version = write.versions.get(row_key(statement, row) or "")
    return statement.table.root, version, write.horizon, write.message.position, write.message.first


def facts_of_absence(write: Stored, statement: Statement, row: Row) -> tuple[object, ...]:
    """The arguments of `why_missing`."""
    trait, key = None if statement.inserts else traits_sought(statement, Block([row]))[0], row_key(statement, row)
    is_in_doubt, message = statement.inserts and write.doubt is not None, write.message
    may_be_absent = not is_in_doubt and _may_be_absent(write, statement, row)
    return (
        write.id,
        statement.table.root,
        None if is_in_doubt else key,
        trait,
        may_be_absent,
        message.position,
        message.first,
    )


class Judge:
    def __init__(self, ledger: Ledger, mode: Mode) -> None:
        self._ledger, self._mode = ledger, mode

    def opening(self, group: Sequence[Stored]) -> list[Command]:
        failed = [each for each in group if not each.is_follower]
        statements = {run.statement for each in group for run in each.runs}
        code, last = code_of(group), group[-1].message
        # Code may change rows that no condition has judged.
        tables = {each.table for each in statements if not code.unbounded}
        roots = list({table.root for table in tables if code.writes.isdisjoint(table.families)})
        ids = [each.id for each in failed]
        values = array_literal(ids, {int}), array_literal(roots, {int}), last.position, last.first
        commands = [self._call("open_retry", None, *values, group[-1].id if len(group) > 1 else None)]
        if not code.catches_errors:  # WHEN OTHERS would swallow the timeout.
            seconds = lock_seconds(any(each.verb == "call" for each in statements))
            commands.append(set_local({"lock_timeout": f"{seconds:g}s"}, None))
        if reach := _reach_of([run for each in failed for run in each.runs]):
            commands.append(self._ledger.note_reach(reach, before=max(ids)))
        return commands

    async def add(self, execution: Execution, write: Stored, index: int, is_followed: bool) -> None:
        """A failure of any of its statements names `index`. Its settings are left in force."""
        for unit in write.units:
            for run in unit.runs:
                statement = run.statement
                has_versions = statement.table.has_versions and statement.takes_conditions
                notes_rows = is_followed and has_versions and not statement.table.has_rules
                if statement.changes_rows and has_versions and not write.is_follower:
                    await self._add_judged(execution, write, Unit(unit.part, [run]), index, notes_rows)
                    continue
                if notes_rows:
                    execution.add_own([set_local({"pgsluice.is_overwriting": "false"}, index)])
                variant = _variant(statement, "follow" if write.is_follower else "", notes_rows, self._ledger.name)
                await execution.add_in_order([(index, Unit(unit.part, [replace(run, statement=variant)]))])

    async def _add_judged(self, execution: Execution, write: Stored, unit: Unit, index: int, notes_rows: bool) -> None:
        [run] = unit.runs
        statement, mode = run.statement, mode_for(run.statement, self._mode)
        variant = _variant(statement, mode, notes_rows, self._ledger.name)
        for row in run.block.rows:
            expected = facts_of_change(write, statement, row)
            execution.add_own([self._call("expect_rows", index, mode, write.id, *expected)])
            await execution.add_in_order(
                [(index, Unit(unit.part, [replace(run, statement=variant, block=Block([row]))]))]
            )
            if mode != "overwrite" and not run.is_skipped:
                facts = statement.verb == "delete", *facts_of_absence(write, statement, row)
                execution.add_own([self._call("check_row_was_met", index, *facts)])

    def _call(self, function: str, index: int | None, *values: object) -> Command:
        parameters = ", ".join(f"${number}" for number in range(1, len(values) + 1))
        sql = own_sql(f"select {{schema}}.{function}({parameters})", self._ledger.name).encode()
        texts = [each if each is None or isinstance(each, bytes) else str(each).encode() for each in values]
        return Command(sql, texts, write=index)


def _reach_of(runs: list[Run]) -> Doubt:
    """A retried write comes after the inserts that failed before it, and is not kept to follow those that remain."""
    tables = {run.statement.table for run in runs}
    keys, families = reach_of(statements_of(runs), tables)
    wide = (run.statement.table.families for run in runs if None in traits_among([run], tables))
    return Doubt(keys, families if families is None else families.union(*wide))


def _may_be_absent(write: Stored, statement: Statement, row: Row) -> bool:
    if (version := write.versions.get(row_key(statement, row) or "")) is not None:
        return version == 0
    if absent_table_key(statement) in write.versions and not statement.table.names:
        return True
    has_new_key = any(each.is_fresh and each.name in statement.conflict_target for each in statement.omitted)
    return statement.verb == "delete" or has_new_key


@remembered
def _variant(statement: Statement, mode: str, notes_rows: bool, schema: str) -> Statement:
    afterwards = own_sql(_NOTE_RESTORED, schema) if notes_rows and statement.verb != "delete" else ""
    return replace_fields(statement, condition=own_sql(_CONDITIONS[mode], schema), afterwards=afterwards)
