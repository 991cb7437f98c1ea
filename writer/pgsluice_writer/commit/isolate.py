"""Applies a batch that holds bad writes: in order, on its turn, so that only they fail.

A stretch of writes runs in the reference form under a savepoint. If one fails, the stretch is rolled back,
the writes before it are applied again, and it is recorded. That costs two round trips a bad write, where
bisection would cost a dozen.
"""

import time
from collections.abc import Collection, Iterable, Sequence

from pgsluice_writer.batch import Part
from pgsluice_writer.commit.transaction import IMMEDIATE, RELEASE, SAVE, UNDO, Transactions
from pgsluice_writer.decode.runs import Unit, units_of
from pgsluice_writer.errors import Cause, Fault, Refused, Setback
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.ledger.failures import Failure
from pgsluice_writer.order.plan import Run, Step, in_order, plan
from pgsluice_writer.statement.statement import Template

# A transaction with more than 64 subtransactions slows every other session's snapshots.
MAX_SAVEPOINTS = 56
# Bounds how long one transaction holds its locks, and how long recording failures holds the event loop.
MAX_SECONDS = 0.5
MAX_FAILURES = 2000
# A longer stretch is tried in the fast forms, which cannot say which write failed.
MIN_STRETCH, MAX_REFERENCE_STRETCH = 8, 256


def needs_own_transaction(templates: Collection[Template], parts: Iterable[Part]) -> bool:
    """A deferred trigger must see the end of its own transaction, and no other's."""
    if any(template.solo for template in templates):
        return True
    return any(template.table.deferred_triggers for template in templates) and any(p.entry.atomic for p in parts)


async def sift(transactions: Transactions, parts: Sequence[Part]) -> None:
    units = list(units_of(parts, transactions.job.tables))
    taken = await transactions.taken_keys({unit.digest for unit in units if unit.digest})
    await _Sifter(transactions, units, taken).run()


class _Sifter:
    def __init__(self, transactions: Transactions, units: list[Unit], taken: set[str]) -> None:
        self._transactions, self._units, self._taken = transactions, units, taken
        self._next, self._stretch = 0, 32
        self._general: dict[tuple[bytes, tuple[int, ...]], Fault] = {}
        """Faults that every write of one statement and its types would have."""
        # Of the open transaction:
        self._first = self._savepoints = 0
        self._applied: list[Unit] = []
        self._failures: list[Failure] = []

    async def run(self) -> None:
        while self._next < len(self._units):
            unit = self._units[self._next]
            if not self._is_settled(unit) and _is_solo(unit):
                await self._alone(unit)
                continue
            await self._transactions.begin(IMMEDIATE)
            suspect = await self._fill_transaction()
            await self._commit()
            if suspect:
                await self._alone(suspect)

    async def _fill_transaction(self) -> Unit | None:
        """Returns a unit that failed, but might pass in a transaction of its own."""
        deadline = time.monotonic() + MAX_SECONDS
        while self._next < len(self._units) and self._savepoints < MAX_SAVEPOINTS:
            unit = self._units[self._next]
            if self._is_settled(unit):
                self._settle(unit, None if unit.digest in self._taken else unit.fault)
            elif _is_solo(unit):
                break
            elif suspect := await self._try(self._next_stretch()):
                return suspect
            if len(self._failures) >= MAX_FAILURES or time.monotonic() > deadline:
                break
        return None

    async def _try(self, stretch: list[Unit]) -> Unit | None:
        careful = len(stretch) <= MAX_REFERENCE_STRETCH
        try:
            steps = _in_order(stretch) if careful else _planned(stretch)
            await self._transactions.execute(steps, [SAVE], [RELEASE], careful)
        except Refused as refused:
            if not careful:
                await self._transactions.run_own([UNDO, RELEASE])
                self._stretch = max(MAX_REFERENCE_STRETCH, len(stretch) // 4)
                return None
            return await self._set_aside(stretch, refused)
        self._keep(stretch)
        self._stretch = max(self._stretch, len(stretch) * 2)
        return None

    async def _set_aside(self, stretch: list[Unit], refused: Refused) -> Unit | None:
        good, writes = 0, refused.command
        while good < len(stretch) - 1 and (writes := writes - _size(stretch[good])) >= 0:
            good += 1
        try:
            await self._transactions.execute(_planned(stretch[:good]), [UNDO], [RELEASE])
        except Refused:
            await self._transactions.run_own([UNDO])
            try:
                await self._transactions.execute(_in_order(stretch[:good]), [], [RELEASE], True)
            except Refused:
                raise Setback(Cause.CONFLICT, "writes that had passed were refused when they ran again") from None
        self._keep(stretch[:good])
        self._stretch = min(MAX_REFERENCE_STRETCH, max(MIN_STRETCH, self._stretch // 2 + good))
        unit = stretch[good]
        if not refused.fault.general and _might_pass_alone(unit, has_company=bool(self._applied)):
            return unit
        if refused.fault.general and (signature := self._signature(unit)):
            self._general[signature] = refused.fault
        self._settle(unit, refused.fault)
        return None

    async def _alone(self, unit: Unit) -> None:
        """In a transaction of its own, with its constraints deferred as declared."""
        fault = await self._transactions.attempt_alone(_in_order([unit]))
        if fault:
            self._settle(unit, fault)
        else:
            self._keep([unit])
        await self._commit()

    async def _commit(self) -> None:
        await self._transactions.commit(
            [unit.part for unit in self._units[self._first : self._next]],
            {run.template for unit in self._applied for run in unit.runs},
            {unit.digest for unit in self._applied if unit.digest},
            self._failures,
        )
        self._first, self._savepoints, self._applied, self._failures = self._next, 0, [], []

    def _next_stretch(self) -> list[Unit]:
        stretch, digests = [], set()
        for unit in self._units[self._next : self._next + self._stretch]:
            if unit.digest in digests or self._is_settled(unit) or _is_solo(unit):
                break
            stretch.append(unit)
            if unit.digest:
                digests.add(unit.digest)
        return stretch

    def _is_settled(self, unit: Unit) -> bool:
        """Whether its fate is known without running it."""
        if self._general and not unit.fault and (signature := self._signature(unit)):
            unit.fault = self._general.get(signature)
        return unit.fault is not None or unit.digest in self._taken

    def _signature(self, unit: Unit) -> tuple[bytes, tuple[int, ...]] | None:
        if unit.part.entry.atomic or not unit.runs:
            return None
        template, rows = unit.runs[0].template, unit.runs[0].rows
        try:
            command = next(self._transactions.binder.commands(template, with_json(template.columns, rows)))
        except Refused:
            return None
        return command.sql, tuple(command.types)

    def _keep(self, units: list[Unit]) -> None:
        self._applied += units
        self._taken.update(unit.digest for unit in units if unit.digest)
        self._next += len(units)
        self._savepoints += bool(units)

    def _settle(self, unit: Unit, fault: Fault | None) -> None:
        if fault:
            self._failures.append(Failure(unit.part, fault))
        else:
            self._transactions.outcome.deduplicated += _size(unit)
        self._next += 1


def _size(unit: Unit) -> int:
    return unit.part.stop - unit.part.start


def _is_solo(unit: Unit) -> bool:
    if len(unit.runs) == 1 and not unit.part.entry.atomic:
        return unit.runs[0].template.solo
    return needs_own_transaction([run.template for run in unit.runs], [unit.part])


def _might_pass_alone(unit: Unit, has_company: bool) -> bool:
    """Constraints were checked early, and earlier writes shared its transaction. Could either be why it failed?"""
    for template in {run.template for run in unit.runs}:
        may_defer = template.footprint.barrier or (
            template.table.deferrable and (unit.part.entry.atomic or template.sees_its_transaction)
        )
        if may_defer or (has_company and template.sees_its_transaction):
            return True
    return False


def _joined(units: list[Unit]) -> list[Run]:
    """Neighbouring single writes of one shape as one run, without changing the units' own."""
    runs: list[Run] = []
    open_template = None
    for unit in units:
        if unit.part.entry.atomic:
            runs += unit.runs
            open_template = None
        elif unit.runs[0].template is open_template:
            runs[-1].rows += unit.runs[0].rows
        else:
            open_template = unit.runs[0].template
            runs.append(Run(open_template, list(unit.runs[0].rows)))
    return runs


def _in_order(units: list[Unit]) -> list[Step]:
    return in_order(_joined(units))


def _planned(units: list[Unit]) -> list[Step]:
    return plan(_joined(units)).early
