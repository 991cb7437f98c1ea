"""Applies a batch that holds bad writes, so that exactly those fail which would fail alone.

It runs on the batch's turn, in the order accepted. A *stretch* of writes runs in the reference form under a
savepoint. If one fails, the server's error names it. The stretch is rolled back, the writes before that one are
applied again, and the failure is recorded. That costs two round trips for each bad write, where bisection would cost
a dozen. While no write fails the stretches double, and long ones use the fast forms again: `stretches` has the rules.
After a few failures in a row, `probe` looks for more.

A write that fails here still had company in its transaction, and its deferred constraints were checked early. If
either could be the cause, it gets a transaction of its own, and only that decides.
"""

import time
from collections import Counter
from collections.abc import Sequence

from pgsluice_writer.commit.each import commit_each
from pgsluice_writer.commit.execute import report_bug
from pgsluice_writer.commit.kept import Signature
from pgsluice_writer.commit.probe import follows_failures, probe_failures
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.transaction import IMMEDIATE, RELEASE, SAVE, UNDO, Transactions
from pgsluice_writer.decode.runs import Run, Unit, joined, statements_of, statements_that_ran
from pgsluice_writer.errors import INTERNAL_ERROR, Cause, Failed, Failure, Setback
from pgsluice_writer.forms.command import Command
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.order.effects import Touched
from pgsluice_writer.order.plan import Plan, Step, plan, unplanned

# A transaction with more than 64 subtransactions slows every other session's snapshots.
MAX_SAVEPOINTS = 56
# These bound how long one transaction holds its locks, and how long recording failures holds the event loop.
MAX_SECONDS = 0.5
MAX_FAILURES = 2000


async def isolate_failures(transactions: Transactions, units: list[Unit]) -> None:
    transactions.following.expect_failures()
    taken = await transactions.taken_keys({unit.digest for unit in units})
    await _Isolation(transactions, units, taken).run()


def plan_or_keep_order(runs: list[Run], earlier: Sequence[Touched] = ()) -> Plan:
    try:
        return plan(runs, earlier)
    except Exception as error:
        report_bug("the planner", error)
    steps = list(map(unplanned, runs))
    for step in steps:
        step.statement = step.statement.without_row_keys  # With no keys to compare, each row gets a statement.
    return Plan([], steps, Touched.everything())


class _Isolation:
    def __init__(self, transactions: Transactions, units: list[Unit], taken: set[str]) -> None:
        self._transactions, self._units, self._taken = transactions, units, taken
        statements = statements_of(run for unit in units for run in unit.runs)
        self._next, self._stretches = 0, Stretches(any(each.search and each.shares_statements for each in statements))
        self._general: dict[Signature, Failure] = {}
        """Failures that every write with that signature would have."""
        self._suspects_flood = False
        # The rest describes the open transaction.
        self._first = self._savepoints = 0
        self._repeats = Counter[str]()
        self._applied: list[Unit] = []
        self._failures: list[FailedWrite] = []
        self._must_probe = False

    async def run(self) -> None:
        while self._next < len(self._units):
            await self._transactions.begin(IMMEDIATE)
            has_suspect = await self._fill_transaction()
            await self._commit()
            if has_suspect:
                await commit_each(self._transactions, [self._units[self._next]], self._taken)
                self._first = self._next = self._next + 1
                self._suspects_flood = follows_failures(self._units, self._next)
            if self._suspects_flood:
                await probe_failures(self._transactions, self._units, self._next)
                self._suspects_flood = False

    async def _fill_transaction(self) -> bool:
        """True if it stopped at a unit that failed, but might pass in a transaction of its own."""
        deadline = time.monotonic() + MAX_SECONDS
        while self._next < len(self._units) and self._savepoints < MAX_SAVEPOINTS:
            unit = self._units[self._next]
            if self._is_settled(unit):
                self._pass_over(unit)
            elif await self._try(self._next_stretch()):
                return True
            if self._suspects_flood or len(self._failures) >= MAX_FAILURES or time.monotonic() > deadline:
                break
        return False

    async def _try(self, stretch: list[Unit]) -> bool:
        transactions, is_short = self._transactions, self._stretches.is_short(len(stretch))
        # A failed write notes the version of its row, which must be before any later write changes that.
        before = [*transactions.keep_failures(self._failures), SAVE] if self._must_probe else [SAVE]
        self._must_probe = False
        try:
            if is_short:
                await self._run_in_order(stretch, before)
            else:
                await transactions.execute(_planned(stretch), before, [RELEASE])
        except Failed as failed:
            if is_short:
                return await self._set_aside(stretch, failed)
            await transactions.run_own([UNDO, RELEASE])
            self._stretches.note_failure_among(len(stretch))
            return False
        self._keep(stretch)
        self._stretches.note_success(len(stretch))
        return False

    async def _run_in_order(self, stretch: list[Unit], before: list[Command]) -> None:
        outcome, writes_run = self._transactions.outcome, len(stretch)
        seconds_before = outcome.work_seconds
        try:
            await self._transactions.execute_in_order(stretch, before, [RELEASE])
        except Failed as failed:
            writes_run = (failed.write or 0) + 1
            raise
        finally:
            self._stretches.note_reference_time(writes_run, outcome.work_seconds - seconds_before)

    async def _set_aside(self, stretch: list[Unit], failed: Failed) -> bool:
        assert failed.write is not None
        good, unit, failure = stretch[: failed.write], stretch[failed.write], failed.failure
        await self._apply_again(good)
        self._stretches.note_failure_after(len(good))
        if not failure.is_general and _might_pass_alone(unit, failure, has_company=bool(self._applied)):
            return True
        if failure.is_general and (signature := self._signature(unit)):
            self._general[signature] = failure
        unit.failure = failure
        self._pass_over(unit)
        self._suspects_flood = follows_failures(self._units, self._next) and not failure.is_general
        return False

    async def _apply_again(self, units: list[Unit]) -> None:
        """These have passed once, so the fast forms should serve."""
        try:
            await self._transactions.execute(_planned(units), [UNDO], [RELEASE])
        except Failed:
            try:
                await self._transactions.execute_in_order(units, [UNDO], [RELEASE])
            except Failed:
                raise Setback(Cause.CONFLICT, "writes that had passed were refused when they ran again") from None
        self._keep(units)

    async def _commit(self) -> None:
        units = self._units[self._first : self._next]
        statements = statements_that_ran(run for unit in self._applied for run in unit.runs)
        digests = {unit.digest for unit in self._applied if unit.digest}
        try:
            await self._transactions.commit([unit.part for unit in units], statements, digests, self._failures)
            self._transactions.outcome.deduplicated += self._repeats
        except Failed:  # Nothing says whose fault a failed COMMIT is, until each write has a COMMIT of its own.
            self._taken -= digests
            await commit_each(self._transactions, units, self._taken)
        self._first, self._savepoints, self._applied, self._failures = self._next, 0, [], []
        self._repeats.clear()

    def _next_stretch(self) -> list[Unit]:
        stretch, digests = [], set()
        for unit in self._units[self._next : self._next + self._stretches.next_writes]:
            if unit.digest in digests or self._is_settled(unit):
                break
            stretch.append(unit)
            if unit.digest:
                digests.add(unit.digest)
        return stretch

    def _is_settled(self, unit: Unit) -> bool:
        """Whether its fate is known without running it."""
        if self._general and not unit.failure and (signature := self._signature(unit)):
            unit.failure = self._general.get(signature)
        return unit.failure is not None or unit.digest in self._taken

    def _signature(self, unit: Unit) -> Signature | None:
        if not unit.runs or (run := unit.runs[0]).in_transaction:
            return None
        try:
            block = with_json(run.statement.columns, run.block)
            command = next(self._transactions.binder.commands(run.statement, block, [0]))
        except Failed:
            return None
        return command.sql, tuple(command.types)

    def _keep(self, units: list[Unit]) -> None:
        self._applied += units
        self._taken.update(unit.digest for unit in units if unit.digest)
        self._next += len(units)
        if units:
            self._savepoints += 1

    def _pass_over(self, unit: Unit) -> None:
        if unit.failure is None or unit.digest in self._taken:
            self._repeats[unit.part.message.channel] += unit.part.rows
        else:
            self._failures.append(FailedWrite.of(unit))
            self._must_probe |= self._failures[-1].has_row_to_probe
        self._next += 1


def _might_pass_alone(unit: Unit, failure: Failure, has_company: bool) -> bool:
    """Its constraints were checked early, and earlier writes shared its transaction. Could either be why it failed?"""
    if failure.sqlstate == INTERNAL_ERROR:
        return True
    for run in unit.runs:
        statement = run.statement
        # Code may put right what a deferred constraint forbids, and so may a later write of the same transaction.
        may_repair = run.in_transaction or statement.code.has_triggers
        if statement.effects.code_writes or statement.removes_keys or statement.table.is_indirect:
            return True
        if may_repair and statement.table.has_deferrable_constraint:
            return True
        if (has_company and statement.code.stamps) or statement.in_shared_transaction.guards_stamps:
            return True
    return False


def _planned(units: list[Unit]) -> list[Step]:
    planned = plan_or_keep_order(joined(units))
    return planned.early + planned.late
