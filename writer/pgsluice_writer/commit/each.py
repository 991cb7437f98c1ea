"""Gives each write a transaction of its own, which is exact whatever code the write runs, and keeps that quick.

Run alone, a write waits for a round trip and for the disk. Here a *stretch* of writes goes down one pipeline:

    begin
    move the mark over write 1;  write 1;  commit and chain
    move the mark over write 2;  write 2;  commit and chain
    barrier;  commit

Each transaction has the database's own isolation level, and only the barrier waits for the disk and the standby. A
crash loses some tail of the stretch, rows and marks together, and those writes are applied again. Nobody is told
anything before the barrier has committed.

Among writes that could share a transaction, but for a few bad ones, a small *group* may stand in the place of one
write. Its failure condemns none of them, and they are then taken singly.

After an error the server skips all the rest of the pipeline, so no mark can jump over a write that has not been
settled. The command that failed names its write, and an error at COMMIT does too. The next stretch starts by recording
that failure. A pooler may have given it another backend, and would hide a crash that took the unconfirmed commits in
between, so `Transactions.begin` checks that there was none.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.commit.execute import MIN_UNNEST_ROWS, Execution
from pgsluice_writer.commit.transaction import COMMIT, IMMEDIATE, Transactions
from pgsluice_writer.decode.runs import Unit, joined, repeats_among, statements_of, statements_that_ran
from pgsluice_writer.errors import Failed, Stuck
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.ledger.returned import ReceiptValues, values_for_receipts
from pgsluice_writer.order.plan import plan
from pgsluice_writer.statement.statement import Statement

_BEGIN, _COMMIT_AND_CHAIN = Command(b"begin"), Command(b"commit and chain")


class Reached(NamedTuple):
    settled: int
    """If that is not all of the units, the next has been given its failure, or is stuck."""
    stuck: Stuck | None = None
    suspects: int = 0
    """If a group was not committed instead, its size."""


class Grouping(NamedTuple):
    size: int
    admits: Callable[[Unit], bool]


async def commit_each(
    transactions: Transactions, units: Sequence[Unit], lock_seconds: float, grouping: Grouping
) -> Reached:
    return await _Stretch(transactions, units, lock_seconds, grouping).commit()


def _kept_briefly(command: Command) -> Command:
    """A bad write, or a value that is waited for, ends a round trip. The next must not parse everything again."""
    if not command.is_kept:
        command = replace(command, is_kept=True, expires=True)
    return command


class _Stretch:
    """It stands between an `Execution` and the session, and puts each write's commands in their transaction."""

    def __init__(
        self, transactions: Transactions, units: Sequence[Unit], lock_seconds: float, grouping: Grouping
    ) -> None:
        self._grouping = grouping
        self._groups: dict[int, int] = {}
        """The size of each, by the index of its first unit."""
        self._transactions, self._units, self._repeats = transactions, units, set[int]()
        self._lock_seconds = lock_seconds
        self._runs = [run for unit in units if not unit.failure for run in unit.runs]
        self._code = Closure.union(statement.code for statement in statements_of(self._runs))
        self._execution = Execution(weakref.proxy(self), transactions.binder, allowance=transactions.allowance)
        self._ledger, self._tag, self._following = transactions.ledger, transactions.batch.tag, transactions.following
        # WHEN OTHERS would catch a lock timeout, so such code has none, and is cancelled instead.
        timeout = None if self._code.catches_errors else b"%d" % (lock_seconds * 1000)
        self._opening = self._ledger.open_for_one(self._tag, timeout)
        self._claim = self._ledger.claim_for_one(self._tag, timeout, keeps_retries_out=False)
        self._claim_and_lock = self._ledger.claim_for_one(self._tag, timeout, keeps_retries_out=True)
        self._open: int | None = None
        """The index of the unit whose transaction is open."""
        self._next = 0
        """The index of the first unit for which nothing has been sent."""

    async def commit(self) -> Reached:
        transactions, units = self._transactions, self._units
        execution, settled, stuck = self._execution, len(units), None
        await self._begin()
        self._repeats = repeats_among(units, await transactions.taken_keys({each.digest for each in units}))
        watched = await self._following.watched_among(units, transactions.run_own)
        try:
            with transactions.timing_work():
                execution.add_own([COMMIT, _BEGIN])
                await self._add_units(watched)
                execution.add_own(self._ending())
                await execution.finish()
        except Failed as failed:
            assert failed.write is not None  # Any other error has become a setback.
            if (settled := failed.write) not in self._groups:
                units[settled].failure = failed.failure
            # A value that cannot be sent is found before its transaction is opened.
            settled = min(settled, self._next if self._open is None else self._open)
        except Stuck as trouble:
            settled, stuck = trouble.write, trouble
        reached_barrier, transactions.session.cancel_after_lock_seconds = settled == len(units), None
        transactions.lacks_barrier = not reached_barrier
        if not reached_barrier:
            transactions.note_unfinished(self._code)
            transactions.unnoted.update(
                statements_that_ran([run for each in units[:settled] if not each.failure for run in each.runs])
            )
        on_record, indexes = self._to_note() if reached_barrier else (), range(settled)
        transactions.account_for(on_record, self._failures(indexes), self._returned(indexes), [execution.tally])
        transactions.note_repeats(units[index] for index in self._repeats if index < settled)
        if suspects := self._groups.get(settled, 0):
            return Reached(settled, None, suspects)
        return Reached(settled, stuck)

    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        session, commands = self._transactions.session, self._in_transactions(commands)
        # A pooler loses prepared statements between round trips, and unknown code may drop them.
        if session.connection.is_direct and not self._code.leaves_state:
            await session.run(map(_kept_briefly, commands), replies)
        else:
            await session.run(commands, replies, by_name=True)

    async def _begin(self) -> None:
        """The catalog is checked beforehand, since these writes may change it, as a partitioning trigger does."""
        transactions, ledger = self._transactions, self._ledger
        holds = ledger.hold_receipts([unit.part for unit in self._units])
        await transactions.begin(*transactions.first_checks(), *holds, ledger.open_for_one(self._tag, None))
        if self._code.may_be_cancelled:
            transactions.session.cancel_after_lock_seconds = self._lock_seconds

    async def _add_units(self, watched: set[int]) -> None:
        """Followers, and values for a receipt, are stored in their write's transaction. Each costs a round trip."""
        execution, following = self._execution, self._following
        waiting, noted = list[tuple[int, Unit]](), set[Statement]()
        for index, unit in enumerate(self._units):
            if self._is_settled(index):
                noted.clear()
                continue
            waiting.append((index, unit))
            notes = following.noting(fresh) if (fresh := statements_of(unit.runs) - noted) else []
            noted |= fresh
            has_followers = following.is_needed and following.has_followers(unit, watched)
            if notes or has_followers or unit.part.message.content.returns:
                await self._add(waiting)
                execution.add_own(notes)
                waiting = []
            if has_followers or unit.part.message.content.returns:
                tally = await execution.finish()
                if returned := self._returned(range(index, index + 1)):
                    execution.add_own([self._ledger.keep_returned(returned)])
                execution.add_own(following.keeping([unit], watched, [tally]) if has_followers else [])
        await self._add(waiting)

    async def _add(self, units: list[tuple[int, Unit]]) -> None:
        size, admits = self._grouping
        # A gap in the indexes is a unit that is settled without being run, which no group may span.
        for (is_admitted, _), alike in groupby(
            enumerate(units), lambda each: (admits(each[1][1]), each[1][0] - each[0])
        ):
            neighbours = [each for _, each in alike]
            while is_admitted and len(group := neighbours[:size]) >= MIN_UNNEST_ROWS:
                first, neighbours = group[0][0], neighbours[size:]
                planned, self._groups[first] = plan(joined(unit for _, unit in group)), len(group)
                await self._execution.add_planned(self._transactions.session, planned.early, first)
            await self._execution.add_in_order(neighbours)

    def _in_transactions(self, commands: Iterable[Command]) -> Iterator[Command]:
        for command in commands:
            if (write := command.write) != self._open and write is not None:
                yield from self._up_to(write)
                self._open, self._next = write, write + self._groups.get(write, 1)
                yield from self._claims(self._units[write : self._next])
            yield command

    def _claims(self, units: Sequence[Unit]) -> Iterator[Command]:
        if len(units) > 1:
            yield from (self._opening, *self._following.opening(), IMMEDIATE)
            yield self._ledger.claim([unit.part for unit in units])
            return
        yield (self._claim_and_lock if self._following.keeps_retries_out else self._claim)(units[0].part)
        if digest := units[0].digest:
            yield self._ledger.claim_keys([digest])

    def _up_to(self, index: int) -> Iterator[Command]:
        """Commit the open transaction, and record the units before `index` that are settled without being run."""
        if self._open is not None:
            yield Command(_COMMIT_AND_CHAIN.sql, write=self._open)
            self._open = None
            if self._code.leaves_state:
                # The next write may roll back, and must not bring the state back with it.
                yield from self._transactions.session.reset_commands
                yield from (self._ledger.open_for_one(self._tag, None), _COMMIT_AND_CHAIN)
        if skipped := range(self._next, index):
            parts = [self._units[at].part for at in skipped]
            yield self._ledger.open_for_one(self._tag, b"%d" % (self._transactions.lock_seconds * 1000))
            yield from self._transactions.checks()
            yield self._ledger.claim(parts)
            yield from self._transactions.records(self._failures(skipped), self._returned(skipped))
            yield _COMMIT_AND_CHAIN
            self._next = index

    def _ending(self) -> Iterator[Command]:
        yield from self._up_to(len(self._units))
        yield self._transactions.settings(self._transactions.lock_seconds)
        yield from self._ledger.note_use(self._transactions.binder, self._to_note())
        yield from (self._ledger.barrier, COMMIT)

    def _to_note(self) -> set[Statement]:
        return self._transactions.unnoted.union(statements_that_ran(self._runs))

    def _is_settled(self, index: int) -> bool:
        return index in self._repeats or self._units[index].failure is not None

    def _failures(self, indexes: range) -> list[FailedWrite]:
        units = (self._units[at] for at in indexes if at not in self._repeats)
        return [FailedWrite.of(unit) for unit in units if unit.failure]

    def _returned(self, indexes: range) -> ReceiptValues:
        parts = [self._units[at].part for at in indexes]
        return values_for_receipts(parts, self._failures(indexes), self._execution.tally.returned)
