"""Settles a run of failing writes in one round trip.

An error ends a pipeline, so each failure normally costs two round trips. That is slow when a bad deploy has queued a
million writes that all fail. So after a few failures in a row, the next writes are *probed*: each runs in a transaction
of its own, behind a Sync of its own, and is rolled back whatever happens.

A write that fails has changed nothing, so up to the first one that passes, each probe saw what it would have seen
alone. Those failures are final. The rest of the probes say nothing, and their writes run again in the usual way.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat, takewhile

from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.commit.settings import set_local
from pgsluice_writer.commit.transaction import COMMIT, IMMEDIATE, Transactions
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.errors import setback_for
from pgsluice_writer.forms.command import Command
from pgsluice_writer.forms.json_values import with_json

# Probing costs two round trips, so it is not for bad rows that meet by chance.
FAILURES_IN_A_ROW = 3
# The number doubles while every probe fails, so at most half of the work is in vain.
FIRST_PROBES, MAX_PROBES = 8, 512

# With a chain the session is never idle at a Sync, which is when a pooler would give its backend to another client.
_START_AFRESH = Command(b"rollback and chain")
# Code can catch a lock timeout and raise an error of its own, which would pass for the write's. It cannot catch this.
_SETTINGS = b"select set_config('application_name', $1, true), set_config('statement_timeout', '100ms', true)"


def follows_failures(units: Sequence[Unit], index: int) -> bool:
    return index >= FAILURES_IN_A_ROW and all(unit.failure for unit in units[index - FAILURES_IN_A_ROW : index])


async def probe_failures(transactions: Transactions, units: Sequence[Unit], start: int) -> None:
    """Give their failures to the units from `start`, up to the first that might pass.

    All before them must be settled, and committed if they passed. It leaves a transaction to roll back.
    """
    count = FIRST_PROBES
    while probed := list(takewhile(partial(_can_probe, transactions), units[start : start + count])):
        await transactions.begin(COMMIT, Command(b"begin"))  # This one has the database's own isolation.
        transactions.note_unfinished(Closure.union(run.statement.code for unit in probed for run in unit.runs))
        with transactions.timing_work():
            errors = await transactions.session.run_apart([_commands(transactions, each) for each in probed])
        for unit, error in zip(probed, errors, strict=True):
            if not unit.failure and (error is None or error.write is None or setback_for(error)):
                return
            unit.failure = unit.failure or (error.failure if error else None)
        start, count = start + len(probed), min(2 * count, MAX_PROBES)


def _can_probe(transactions: Transactions, unit: Unit) -> bool:
    catches_cancel = any(run.statement.code.catches_cancel for run in unit.runs)
    return not (catches_cancel or unit.plain_runs or transactions.sorting.must_wait(unit))


def _commands(transactions: Transactions, unit: Unit) -> Iterator[Command]:
    yield _START_AFRESH
    if unit.failure:
        return
    if any(run.statement.code.leaves_state for run in unit.runs):
        yield from transactions.session.reset_commands  # An advisory lock outlasts a rollback.
    yield Command(_SETTINGS, [transactions.batch.tag.encode()])
    if settings := unit.runs[0].settings:
        yield set_local(settings, None)
    for run in unit.runs:
        if run.awaits:
            return  # Its values would take a round trip, so a transaction that gets this far counts as passing.
        block = with_json(run.statement, run.block)
        yield from transactions.binder.commands(run.statement, block, repeat(0))
    yield Command(IMMEDIATE.sql, write=0)
