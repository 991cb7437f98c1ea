"""Takes a batch's writes in the order accepted, so that exactly those fail which would fail alone.

Only one thing condemns a write: the reference form, in a transaction of its own, with nothing supplied. That is `each`,
and for a flood of bad writes `probe`. But a transaction each is slow, so a long *stretch* of writes that may share one
is first tried `together`. If that fails, nothing is concluded, and a shorter stretch is tried.

Say that write 700 of 1,000 is bad. All 1,000 have failed together. The first 250 commit together, and so do the next.
Those from 501 fail, and are tried 62 at a time. That is too few to share, so each gets a transaction, up to write 700,
which fails by itself. From there the stretches double again.

Trouble that is no write's fault, such as a lock, is narrowed down in the same way. So all the writes before the one
that meets it commit, and the batch stops there.
"""

import time
from collections.abc import Sequence
from itertools import groupby, takewhile

from pgsluice_writer.batch import Part, Stop
from pgsluice_writer.commit.company import Company
from pgsluice_writer.commit.each import commit_each
from pgsluice_writer.commit.probe import follows_failures, probe_failures
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.together import commit_units
from pgsluice_writer.commit.transaction import OVERDUE_SECONDS, Transactions
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.decode.runs import Unit, units_of
from pgsluice_writer.errors import Cause, Failed, Interrupted, Setback

# Fewer writes than this cost less as a transaction each than the round trips and the commit of a shared one.
MIN_TOGETHER = 64
# Where each statement scans its table, a few writes are already worth one statement.
MIN_TOGETHER_IF_SCANNING = 4
# The server's replies to this many transactions fit in its buffers.
MAX_EACH = 512


class InOrder:
    def __init__(
        self, transactions: Transactions, parts: Sequence[Part], company: Company, stretches: Stretches, turn: Turn
    ) -> None:
        """All earlier batches must have committed."""
        self._transactions, self._company, self._stretches, self._turn = transactions, company, stretches, turn
        self._units, self._next = list(units_of(parts, transactions.batch.destinations)), 0
        self._least = MIN_TOGETHER_IF_SCANNING if transactions.outcome.scanning else MIN_TOGETHER
        self._calm_since = time.monotonic()

    async def commit(self) -> Stop | None:
        """None if every write has committed or failed."""
        while self._next < len(self._units):
            if time.monotonic() - self._calm_since > OVERDUE_SECONDS:
                return Stop(self._units[self._next].part, Setback(Cause.RESOURCES, "its writes have become slow"))
            if together := self._next_together():
                await self._try_together(together)
            elif setback := await self._commit_each(self._next_each()):
                return Stop(self._units[self._next].part, setback)
        return None

    def _next_together(self) -> list[Unit]:
        if self._stretches.slow_suspects or self._stretches.length < self._least:
            return []
        ahead = (
            self._units[at] for at in range(self._next, min(len(self._units), self._next + self._stretches.length))
        )
        stretch = list(takewhile(self._company.suits_unit, ahead))
        return stretch if len(stretch) >= self._least else []

    def _next_each(self) -> list[Unit]:
        """It stops where many writes could share a transaction."""
        stretches, stretch = self._stretches, list[Unit]()
        length = min(MAX_EACH, max(stretches.length, self._least // 4))
        for may_share, group in groupby(self._units[self._next : self._next + length], self._company.suits_unit):
            if len(alike := list(group)) >= self._least and may_share and stretch:
                break
            stretch += alike
        return stretch

    async def _try_together(self, stretch: list[Unit]) -> None:
        try:
            await commit_units(self._transactions, stretch, self._turn)
        except (Failed, Interrupted) as trouble:
            self._stretches.note_trouble_among(len(stretch), trouble)
            await self._transactions.rollback()
            self._calm_since = time.monotonic()
        else:
            self._next += len(stretch)
            self._stretches.note_success(len(stretch))

    async def _commit_each(self, stretch: list[Unit]) -> Setback | None:
        settled, setback = await commit_each(self._transactions, stretch)
        self._next += settled
        if any(unit.failure for unit in stretch):
            self._calm_since = time.monotonic()
        if settled == len(stretch):
            self._stretches.note_success(settled)
        elif not setback:
            self._stretches.note_trouble_after(settled)
            if follows_failures(self._units, self._next + 1):
                await probe_failures(self._transactions, self._units, self._next + 1)
        return setback
