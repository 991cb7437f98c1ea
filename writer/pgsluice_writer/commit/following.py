"""One batch's part in keeping the followers of failed inserts. `ledger.followers` has the theory. No I/O.

A retry runs beside the service, and two things must not overlap with it. One is a write that may become a follower,
which could miss its row just before the retry inserts that. The other is code that writes a table, which has never had
to allow for a second writer. A batch that has either holds a shared lock, which a retry takes exclusively.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence

from pgsluice_writer.batch import Part
from pgsluice_writer.catalog.model import Destinations, Table, key_of
from pgsluice_writer.decode.runs import Unit, units_of
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.ledger.followers import Candidate, Miss, Traits, candidates_of, traits_created, traits_sought
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement

RunOwn = Callable[[list[Command]], Awaitable[list[Reply]]]


class Following:
    def __init__(self, ledger: Ledger, destinations: Destinations, statements: Collection[Statement] = ()) -> None:
        """`statements` are all of the batch's."""
        self._ledger, self._destinations = ledger, destinations
        self._changing = [each for each in statements if each.table.exists and each.verb in ("update", "delete")]
        self._changed = {each.table for each in self._changing}
        self._code_writes = any(
            each.verb != "call" and (each.effects.code_writes or each.effects.unbounded) for each in statements
        )
        self._awaiting = {table for table in self._changed if table.is_awaiting}
        self._expects_failures = False

    @property
    def notes_misses(self) -> bool:
        return bool(self._awaiting)

    def expect_failures(self) -> None:
        """From now on, any of its tables may be awaiting a write of its own."""
        self._expects_failures, self._awaiting = True, self._changed

    @property
    def keeps_retries_out(self) -> bool:
        return self._code_writes or bool(self._awaiting)

    def opening(self) -> list[Command]:
        return [self._ledger.keep_retries_out] if self.keeps_retries_out else []

    def check(self) -> list[Command]:
        """That no other batch or tool has changed which of its tables are awaiting."""
        return [self._ledger.check_awaiting(self._changed)] if self._changed and not self._expects_failures else []

    def after_failures(self, failures: Sequence[FailedWrite]) -> Iterator[Command]:
        if roots := {root for each in failures for root in each.creates_in}:
            self.expect_failures()
            yield self._ledger.note_awaiting(roots)

    def of_shared(self, parts: Sequence[Part], digests: Collection[str], misses: Collection[Miss]) -> list[Command]:
        """For a transaction that writes share. `digests` are the idempotency keys of the writes that ran."""
        may_matter = {each.table for each in self._changing if self._awaiting and _may_matter_if_it_hits(each)}
        if not (tables := self._awaiting & may_matter.union(table for table, _ in misses)):
            return []
        units = units_of([part for part in parts if self._searches(part, tables)], self._destinations)
        ran = _that_ran(units, (), digests)
        return self._keeping([each for unit in ran for each in candidates_of(unit, tables, misses)])

    async def find_possible_followers(self, units: Sequence[Unit], run: RunOwn) -> set[int]:
        """For writes that get a transaction each, and whose replies would come only after they have committed.

        Returns the indexes of those that look for a row which any failed write would have created.
        """
        if created := traits_created(each for unit in units if unit.failure for each in unit.runs):
            self.expect_failures()
        sought = [(at, traits) for at, unit in enumerate(units) if self._awaiting for traits in self._sought_by(unit)]
        if not sought:
            return set()
        [reply] = await run([self._ledger.find_awaited([traits for _, traits in sought])])
        found = {sought[int(number or 0) - 1][0] for (number,) in reply.rows}
        return found.union(at for at, traits in sought if created.issuperset(traits))

    def of_own_transaction(self, unit: Unit, misses: Collection[Miss]) -> list[Command]:
        return self._keeping(list(candidates_of(unit, self._awaiting, misses)))

    def _sought_by(self, unit: Unit) -> Iterator[Traits]:
        for run in () if unit.failure else unit.runs:
            if run.statement.table in self._awaiting and not run.statement.inserts:
                yield from filter(None, (traits_sought(run.statement, row) for row in run.block.rows))

    def _searches(self, part: Part, tables: Collection[Table]) -> bool:
        shapes = part.message.content.shapes
        return any(shape.operation != "insert" and self._destinations[key_of(shape)] in tables for shape in shapes)

    def _keeping(self, candidates: list[Candidate]) -> list[Command]:
        return [self._ledger.keep_followers(candidates)] if candidates else []


def _may_matter_if_it_hits(statement: Statement) -> bool:
    search = search_of(statement)
    return statement.verb == "delete" or not (search and search.is_unique)


def _that_ran(units: Iterable[Unit], failures: Sequence[FailedWrite], digests: Collection[str]) -> Iterator[Unit]:
    """Of those with one idempotency key, only the first that did not fail has run."""
    failed, unused = {(each.part.message.producer, each.part.numbers[0]) for each in failures}, set(digests)
    for unit in units:
        if (unit.part.message.producer, unit.part.numbers[0]) not in failed and (
            unit.digest in unused or not unit.digest
        ):
            unused.discard(unit.digest or "")
            yield unit
