"""Takes a batch's writes in the order accepted, so that exactly those fail which would fail alone.

Only one thing condemns a write: the reference form, in a transaction of its own, with nothing supplied. That is `each`,
and for a flood of bad writes `probe`. But a transaction each is slow, so a long *stretch* of writes that may share one
is first tried `together`. If that fails, nothing is concluded, and a shorter stretch is tried.

Say that write 700 of 1,000 is bad. All 1,000 have failed together. The first 250 commit together, and so do the next.
Those from 501 fail, and are tried 62 at a time. That is too few to be worth a round trip, so they go down one pipeline,
up to write 700, which fails by itself. From there the stretches double again. In that pipeline, writes that need
nothing supplied go a few to a transaction.

A lock is not narrowed down like that, since every try would roll back good writes and use up their ids. The batch first
asks which rows are locked. If that misses one, each write gets a transaction with a brief lock timeout. The write that
is stuck then goes aside, and so do those that must follow it.

Other trouble that is no write's fault is narrowed down as a bad write is, and the batch stops at the write that meets
it. So it does at a locked table, and when there is no room aside.
"""

import time
from collections.abc import Collection, Hashable, Iterator
from itertools import groupby, takewhile

from pgsluice_writer.aside.sorting import is_call
from pgsluice_writer.batch import Caution, Stop
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.each import Grouping, commit_each
from pgsluice_writer.commit.execute import MIN_UNNEST_ROWS
from pgsluice_writer.commit.passing import commit_passing
from pgsluice_writer.commit.probe import follows_failures, probe_failures
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.transaction import OVERDUE_SECONDS, Transactions
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.errors import Cause, Failed, Interrupted, Setback, Stuck
from pgsluice_writer.order.company import Company

# Fewer writes than this cost less as a transaction each than the round trips and the commit of a shared one.
MIN_TOGETHER = 64
# Where each statement scans its table, a few writes are already worth one statement.
MIN_TOGETHER_IF_SCANNING = 4
# The server's replies to this many transactions fit in its buffers.
MAX_EACH = 512
# Half of a group is rolled back with its bad write, so there are several groups between one bad write and the next.
GROUPS_IN_A_STRETCH, MAX_GROUP = 12, 32


class InOrder:
    def __init__(
        self, transactions: Transactions, units: list[Unit], company: Company, stretches: Stretches, turn: Turn
    ) -> None:
        """All earlier batches must have committed."""
        self._transactions, self._company, self._stretches, self._turn = transactions, company, stretches, turn
        self._units, self._next, self._sorting = units, 0, transactions.sorting
        self._least = MIN_TOGETHER_IF_SCANNING if transactions.outcome.scanning else MIN_TOGETHER
        self._suspects_end = self._last_trouble = 0
        """The index after the last group that failed, and that of the last write which had trouble."""
        self._is_suited: dict[int, bool] = {}
        self._calm_since = time.monotonic()
        self._patient_seconds = locks.PATIENT_SECONDS if transactions.batch.is_patient else None
        """Set if the next write is to wait this long for a lock, by itself."""

    async def commit(self) -> Stop | None:
        """None if every write has committed, failed or gone aside."""
        while self._next < len(self._units):
            setback = None
            if time.monotonic() - self._calm_since > OVERDUE_SECONDS:
                setback = Setback(Cause.RESOURCES, "its writes have become slow")
            elif together := self._next_together():
                await self._try_together(together)
            elif waiting := list(takewhile(self._sorting.must_wait, self._ahead(MAX_EACH))):
                setback = await self._set_aside(waiting)
            else:
                setback = await self._commit_each(self._next_each())
            if setback:
                return Stop(self._units[self._next].part, setback)
        return None

    def _ahead(self, count: int) -> Iterator[Unit]:
        return (self._units[at] for at in range(self._next, min(len(self._units), self._next + count)))

    def _suits(self, unit: Unit) -> bool:
        """Nothing is drawn for a write that was aside, since its place in the order of times has passed."""
        if unit.failure or id(unit) in self._is_suited:
            return not unit.failure and self._is_suited[id(unit)]
        is_undrawn = self._transactions.batch.is_from_aside and not unit.plain_runs
        lacks_time = is_undrawn and any(run.statement.suppliable_times for run in unit.runs)
        return self._is_suited.setdefault(id(unit), self._company.suits_unit(unit) and not lacks_time)

    def _next_together(self) -> list[Unit]:
        if self._transactions.caution == Caution.SINGLY or self._stretches.slow_suspects:
            return []
        length, head = self._stretches.length, self._units[self._next]
        is_untried = self._next == 0 and length >= len(self._units) and not (self._stretches.suspects or head.is_stuck)
        least = MAX_EACH if self._stretches.has_met_failure and self._may_group(head) else self._least
        if self._next < self._suspects_end or not (is_untried or (length >= least and not self._patient_seconds)):
            return []
        stretch = list(takewhile(self._suits, self._ahead(length)))
        is_whole = is_untried and len(stretch) == len(self._units)
        if self._patient_seconds:
            return stretch if is_whole and self._transactions.batch.is_patient and len(stretch) > 1 else []
        return stretch if is_whole or len(stretch) >= least else []

    def _may_group(self, unit: Unit) -> bool:
        if unit.digest or unit.plain_runs or not self._suits(unit):
            return False
        run, transactions = unit.runs[0], self._transactions
        if run.in_transaction or run.returned or run.settings or transactions.caution or transactions.outcome.scanning:
            return False
        return run.statement.shares_statements and not (run.statement.suppliable_times or run.statement.code.stamps)

    def _next_each(self) -> list[Unit]:
        """It stops where many writes could share a transaction, or where one must wait."""
        stretch, is_singly = list[Unit](), self._transactions.caution == Caution.SINGLY
        length = 1 if self._patient_seconds else min(MAX_EACH, max(self._stretches.length, self._least // 4))
        if self._next < self._suspects_end:
            return list(self._ahead(self._suspects_end - self._next))
        free = takewhile(lambda unit: not self._sorting.must_wait(unit), self._ahead(length))
        for may_go_together, group in groupby(free, self._suits):
            if (
                len(alike := list(group)) >= self._least
                and may_go_together
                and stretch
                and not is_singly
                and not self._may_group(alike[-1])
            ):
                break
            stretch += alike
        return stretch

    async def _try_together(self, stretch: list[Unit]) -> None:
        transactions = self._transactions
        try:
            await commit_passing(transactions, stretch, self._company, self._turn)
        except (Failed, Interrupted) as trouble:
            await note_trouble(transactions, self._stretches, len(stretch), trouble)
            self._calm_since = time.monotonic()
        else:
            self._next += len(stretch)
            self._stretches.note_success(len(stretch))

    async def _commit_each(self, stretch: list[Unit]) -> Setback | None:
        transactions, patient_seconds, self._patient_seconds = self._transactions, self._patient_seconds, None
        usual = transactions.lock_seconds if any(map(is_call, stretch)) else locks.BRIEF_SECONDS
        is_grouping = self._stretches.has_met_failure and self._next >= self._suspects_end
        size = min(MAX_GROUP, self._stretches.length // GROUPS_IN_A_STRETCH) if is_grouping else 1
        grouping = Grouping(size, self._may_group if size >= MIN_UNNEST_ROWS else lambda _: False)
        settled, stuck, suspects = await commit_each(transactions, stretch, patient_seconds or usual, grouping)
        self._next += settled
        if patient_seconds or any(unit.failure for unit in stretch):
            self._calm_since = time.monotonic()
        if settled == len(stretch):
            self._stretches.note_success(settled)
            return None
        if suspects:
            self._suspects_end = self._next + suspects
            return None
        self._stretches.note_trouble_after(self._next - self._last_trouble)
        self._last_trouble, self._suspects_end = self._next, 0
        unit = stretch[settled]
        if stuck:
            return await self._go_round(unit, stuck, has_waited=bool(patient_seconds))
        if unit.plain_runs:  # What it kept may be why it failed, as after a sequence was restarted.
            unit.runs, unit.plain_runs, unit.failure = unit.plain_runs, None, None
            self._is_suited.pop(id(unit), None)
        elif follows_failures(self._units, self._next + 1):
            await probe_failures(transactions, self._units, self._next + 1)
        return None

    async def _go_round(self, unit: Unit, stuck: Stuck, has_waited: bool) -> Setback | None:
        transactions = self._transactions
        if not transactions.batch.is_from_aside and (is_call(unit) or has_waited or not stuck.is_locked):
            return stuck.setback
        if stuck.is_on_parent:
            self._sorting.note_locked_parent(unit)
        if not stuck.is_locked:
            transactions.outcome.troubles[unit.part.number_of_message] = stuck.setback
        transactions.outcome.met = max(transactions.outcome.met, Caution.LOOK_FIRST)
        tables = {
            family for run in unit.runs for family in run.statement.effects.concerns or run.statement.table.families
        }
        if await self._set_aside([unit], tables):
            unit.is_stuck, self._patient_seconds = False, transactions.lock_seconds
        return None

    async def _set_aside(
        self, units: list[Unit], unless_locked: Collection[Hashable] = (), draws: bool = True
    ) -> Setback | None:
        if not (units := list(takewhile(lambda unit: not is_call(unit), units))):
            return Setback(Cause.PREDECESSOR, "a write that the call must follow has gone aside")
        for unit in units:
            unit.is_stuck = True
        try:
            await commit_passing(self._transactions, units, self._company if draws else None, self._turn, unless_locked)
        except (Failed, Interrupted) as trouble:
            await self._transactions.rollback()
            if isinstance(trouble, Stuck):
                return trouble.setback
            if not draws:
                return Setback(Cause.HELD, "its writes cannot be set aside")
            return await self._set_aside(units, unless_locked, draws=False)  # A sequence may be near its end.
        self._next += len(units)
        self._calm_since = time.monotonic()
        return None


async def note_trouble(
    transactions: Transactions, stretches: Stretches, writes: int, trouble: Failed | Interrupted
) -> None:
    """After a shared transaction of so many writes has failed."""
    if isinstance(trouble, Stuck) and transactions.batch.is_shared:
        raise trouble.setback from None  # The other destinations must not wait while it finds that write.
    stretches.note_trouble_among(writes, trouble)
    if isinstance(trouble, Stuck) and trouble.is_locked:
        transactions.note_lock()
    await transactions.rollback()
