"""One batch's part in keeping the followers of failed inserts. `ledger.followers` has the theory.

A retry runs beside the service, and two things must not overlap with it. One is a write that may become a follower,
which could miss its row just before the retry inserts that. The other is code that writes a table, which has never had
to allow for a second writer. A batch that has either holds a shared lock, which a retry takes exclusively.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence

from pgsluice_writer.commit.execute import Tally
from pgsluice_writer.decode.runs import Run, Unit, statements_of
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.ledger.failures import FailedWrite, traits_of_failed
from pgsluice_writer.ledger.followers import followers_in, reach_of, traits_among
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.ledger.traits import traits_sought
from pgsluice_writer.statement.statement import Statement

RunOwn = Callable[[list[Command]], Awaitable[list[Reply]]]
"""It is not kept, since a cycle of references would hold a batch's values in memory long after its commit."""


class Following:
    def __init__(self, ledger: Ledger, statements: Collection[Statement]) -> None:
        """`statements` are all of the batch's."""
        self._ledger = ledger
        self._changed = {each.table for each in statements if each.table.exists and each.changes_rows}
        self._code_writes = any(
            each.verb != "call" and (each.effects.code_writes or each.effects.unbounded) for each in statements
        )
        self._awaiting = {table for table in self._changed if table.is_awaiting}
        self._expects_failures = False

    @property
    def is_needed(self) -> bool:
        return bool(self._awaiting)

    @property
    def keeps_retries_out(self) -> bool:
        return self._code_writes or self.is_needed

    def opening(self) -> list[Command]:
        return [self._ledger.keep_retries_out] if self.keeps_retries_out else []

    def check(self) -> list[Command]:
        """That no other batch or tool has changed which of its tables are awaiting."""
        return [self._ledger.check_awaiting(self._changed)] if self._changed and not self._expects_failures else []

    def after_failures(self, failures: Sequence[FailedWrite]) -> Iterator[Command]:
        if roots := {root for each in failures for root in each.creates_in}:
            self._expect_failures()
            yield self._ledger.note_awaiting(roots)

    def noting(self, statements: Collection[Statement]) -> list[Command]:
        """These must commit with the first write of each statement that comes after a failure."""
        return [self._ledger.note_reach(reach)] if (reach := reach_of(statements, self._awaiting)) else []

    async def of_shared(
        self, runs: Sequence[Run], units: Iterable[Unit], tallies: Iterable[Tally], run: RunOwn
    ) -> list[Command]:
        """Both have the writes that ran. The units are read only if some of those are followers."""
        sought = traits_among(runs, self._awaiting) if self._awaiting else set()
        watched = await self._find_watched(sought, run)
        keeping = self.keeping(units, watched, tallies) if watched or None in sought else []
        return [*self.noting(statements_of(runs)), *keeping]

    async def watched_among(self, units: Sequence[Unit], run: RunOwn) -> set[int]:
        """For writes that get a transaction each. Some are known to fail, and are not on record yet."""
        failing = [each for unit in units if unit.failure for each in unit.runs if each.statement.inserts]
        if failing:
            self._expect_failures()
        if not self._awaiting:
            return set()
        sought = traits_among((each for unit in units if not unit.failure for each in unit.runs), self._awaiting)
        return (await self._find_watched(sought, run)).union(traits_of_failed(failing))

    def has_followers(self, unit: Unit, watched: Collection[int]) -> bool:
        return any(trait is None or trait in watched for trait in traits_among(unit.runs, self._awaiting))

    def keeping(self, units: Iterable[Unit], watched: Collection[int], tallies: Iterable[Tally]) -> list[Command]:
        hit = {trait for tally in tallies for each in tally.hits for trait in traits_sought(*each)}
        followers = [each for unit in units for each in followers_in(unit, self._awaiting, watched, hit)]
        return [self._ledger.keep_followers(followers)] if followers else []

    def _expect_failures(self) -> None:
        """From now on, any of its tables may be awaiting a write of its own."""
        self._expects_failures, self._awaiting = True, self._changed

    async def _find_watched(self, sought: Collection[int | None], run: RunOwn) -> set[int]:
        if not (traits := [each for each in sought if each is not None]):
            return set()
        [reply] = await run([self._ledger.find_watched(traits)])
        return {int(trait or 0) for (trait,) in reply.rows}
