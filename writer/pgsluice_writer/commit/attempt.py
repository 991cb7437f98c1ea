"""Commits one batch. There are two ways to run: planned, and in order.

Most batches are *planned*: `together` regroups their writes, and commits them all in one transaction. If anything goes
wrong there, nothing is concluded. The batch rolls back, waits for its turn, and is taken again by `in_order`. So is a
batch whose writes need a transaction each.
"""

from dataclasses import replace
from itertools import takewhile

from pgsluice_writer.aside.drawn import with_drawn
from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.batch import Batch, Caution, Outcome, Part, Stop
from pgsluice_writer.commit.in_order import InOrder, may_share, note_trouble
from pgsluice_writer.commit.passing import commit_passing
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import failing_reserved_settings
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.targets import with_targets
from pgsluice_writer.commit.together import commit_runs, commit_units
from pgsluice_writer.commit.transaction import COMMIT, Transactions
from pgsluice_writer.commit.turn import Turn, wait_for_whole_turn
from pgsluice_writer.decode.runs import Unit, runs_of, units_of
from pgsluice_writer.errors import Cause, Failed, Failure, Interrupted, Setback, Stuck
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.order.company import Company
from pgsluice_writer.statement.effects import Touched
from pgsluice_writer.statement.held import why_held


async def commit_batch(session: Session, batch: Batch, ledger: Ledger, turn: Turn) -> Outcome:
    """Raises Setback if the whole batch must go back to the queue. Some of it may have committed even so."""
    transactions = await _open(session, batch, ledger, turn.aside)
    parts, held = _up_to_held(transactions)
    if any(content.options.settings for content in batch.contents):
        parts = failing_reserved_settings(parts, await transactions.reserved_prefixes())
    stop = (await _commit_parts(transactions, parts, turn) if parts else None) or held
    settled, waiting = batch.before(stop.part) if stop else batch, [each.write for each in transactions.sorting.waiting]
    if stop and not settled.parts:
        raise stop.setback
    if batch.is_from_aside:
        left, waiting = {each.number for each in waiting}, []
        settled = replace(settled, parts=[part for part in settled.parts if part.number_of_message not in left])
    if stop or not parts or (transactions.lacks_barrier and settled.parts):
        # The marks may say that writes were applied by a commit which has not reached the disk or the standby.
        turn.announce(Touched())
        await turn.wait()  # The queue is trimmed in order.
        await transactions.make_durable()
    return replace(transactions.outcome, batch=settled, setback=stop and stop.setback, set_aside=waiting)


async def fail_batch(session: Session, batch: Batch, ledger: Ledger, failure: Failure) -> Outcome:
    """Move all of its writes to the failed table, unrun. Raises Setback."""
    transactions = Transactions(session, batch, ledger, Aside())
    units = units_of([part for part in batch.parts if part.rows], batch.destinations)
    await transactions.commit_failures([FailedWrite(unit.part, failure, unit.runs) for unit in units])
    return transactions.outcome


async def _open(session: Session, batch: Batch, ledger: Ledger, aside: Aside) -> Transactions:
    transactions = Transactions(session, batch, ledger, aside)
    defined = await with_targets(
        batch.destinations, transactions.statements.values(), lambda asked: transactions.begin(*asked, COMMIT)
    )
    if defined is batch.destinations:
        return transactions
    return Transactions(session, replace(batch, destinations=defined), ledger, aside)


def _up_to_held(transactions: Transactions) -> tuple[list[Part], Stop | None]:
    """The parts before any that needs a table, a column or a grant which has gone."""
    parts = [part for part in transactions.batch.parts if part.start < part.stop]
    reasons = {shape: why for shape, statement in transactions.statements.items() if (why := why_held(statement))}
    if not reasons:
        return parts, None
    free = list(takewhile(lambda part: reasons.keys().isdisjoint(part.message.content.shapes), parts))
    shape = next(shape for shape in parts[len(free)].message.content.shapes if shape in reasons)
    return free, Stop(parts[len(free)], Setback(Cause.HELD, reasons[shape], shape.table))


async def _commit_parts(transactions: Transactions, parts: list[Part], turn: Turn) -> Stop | None:
    company = Company(transactions.statements, transactions.session.connection.has_strict_default)
    stretches = Stretches(sum([part.stop - part.start for part in parts]))
    caution = None
    while caution != transactions.caution < Caution.SINGLY:  # After a first lock, it tries once more with more caution.
        caution = transactions.caution
        try:
            if await _try_planned(transactions, parts, company, turn):
                return None
        except (Failed, Interrupted) as trouble:
            if isinstance(trouble, Stuck) and transactions.batch.is_shared:
                raise trouble.setback from None  # The other destinations must not wait while it finds that write.
            await note_trouble(transactions, stretches, stretches.length, trouble)
    await wait_for_whole_turn(turn)
    return await InOrder(transactions, _units(transactions, parts), company, stretches, turn).commit()


def _units(transactions: Transactions, parts: list[Part]) -> list[Unit]:
    batch = transactions.batch
    units = units_of(parts, transactions.batch.destinations)
    return (
        [with_drawn(each, batch.from_aside[each.part.number_of_message]) for each in units]
        if batch.is_from_aside
        else list(units)
    )


async def _try_planned(transactions: Transactions, parts: list[Part], company: Company, turn: Turn) -> bool:
    """False if the batch has a write that is known to need a transaction of its own."""
    batch = transactions.batch
    if not all(map(company.suits_content, batch.contents)) or (batch.is_patient and not batch.is_divisible):
        return False
    is_passing = transactions.caution or transactions.sorting.is_needed
    if is_passing or any(content.options.idempotency_key is not None for content in batch.contents):
        units = _units(transactions, parts)
        if is_suited := all(may_share(unit, company, batch) for unit in units):
            await (
                commit_passing(transactions, units, company, turn)
                if is_passing
                else commit_units(transactions, units, turn)
            )
        return is_suited
    try:
        runs = runs_of(parts, batch.destinations)
    except Failed:
        return False
    if is_suited := company.suits_runs(runs):
        await commit_runs(transactions, parts, runs, turn)
    return is_suited
