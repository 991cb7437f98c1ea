"""Commits many writes in one transaction, and sets aside those that must wait. Only its success means anything.

It is `together` for writes that must be looked at one by one: for a lock, a write that is aside, or an idempotency key.
It starts nothing early, since an earlier batch may yet set aside what this one must follow, or take its keys. The
package `aside` has the theory.
"""

from collections.abc import Collection, Hashable, Sequence
from itertools import islice

from msgspec.structs import replace

from pgsluice_writer.aside.wanted import wanted_by
from pgsluice_writer.batch import Caution
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.supply import demand_of
from pgsluice_writer.commit.together import plan_or_keep_order
from pgsluice_writer.commit.transaction import IMMEDIATE, Transactions
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.decode.runs import Unit, joined, repeats_among, statements_of, statements_that_ran
from pgsluice_writer.errors import Cause, Setback, Stuck
from pgsluice_writer.forms.command import MANY_WRITES
from pgsluice_writer.order.company import Company


async def commit_passing(
    transactions: Transactions,
    units: Sequence[Unit],
    company: Company | None,
    turn: Turn,
    unless_locked: Collection[Hashable] = (),
) -> None:
    """Each unit must suit company, or be stuck. Without `company`, nothing is drawn.

    Raises Stuck if one of the tables in `unless_locked` is locked as a whole.
    """
    await turn.wait_for_whole()
    sorting, is_from_aside = transactions.sorting, transactions.batch.is_from_aside
    units = await _begin(transactions, units, company, turn)
    locked = await _find_locked(transactions, units) if transactions.caution else set()
    settled, waiting = sorting.split(units, locked)
    if refusal := sorting.refusal_of(waiting):
        raise Stuck(Setback(Cause.LOCKED, refusal), MANY_WRITES)
    taken = await transactions.taken_keys({unit.digest for unit in settled})
    repeats = repeats_among(settled, taken)
    running = [unit for index, unit in enumerate(settled) if index not in repeats]
    runs = joined(running)
    planned = plan_or_keep_order(runs, [])
    await transactions.execute([*planned.early, *planned.late])
    records = await transactions.following.of_shared(runs, running, transactions.tallies, transactions.run_own)
    if digests := {unit.digest for unit in running if unit.digest}:
        records.append(transactions.ledger.claim_keys(digests))
    if waiting and not is_from_aside:
        records.append(transactions.ledger.set_aside([each.write for each in waiting], unless_locked))
    if parts := [unit.part for unit in (settled if is_from_aside else units)]:
        await transactions.commit(parts, statements_that_ran(runs), records, applied=[unit.part for unit in settled])
    else:
        await transactions.rollback()
    sorting.note(waiting)
    transactions.note_repeats([settled[index] for index in repeats])
    if locked:
        transactions.outcome.met = max(transactions.outcome.met, Caution.LOOK_FIRST)


async def _begin(
    transactions: Transactions, units: Sequence[Unit], company: Company | None, turn: Turn
) -> Sequence[Unit]:
    """Returns the units with their ids and times. Those that go aside draw in their turn, like any other."""
    may_draw = [bool(company and not transactions.batch.is_from_aside and company.suits_unit(unit)) for unit in units]
    for index, unit in enumerate(units):
        if may_draw[index] and transactions.sorting.must_draw_later(unit):
            may_draw[index], unit.is_stuck = False, True
    runs = [run for unit, draws in zip(units, may_draw, strict=True) if draws for run in unit.runs]
    demand = demand_of(runs, draws_ids=not any(each.draws_other_values for each in statements_of(runs)))
    if not (demand.ids or demand.times):
        await transactions.begin(IMMEDIATE)
        return units
    supplied = iter((await transactions.begin_and_draw(demand, turn.clock_read_at)).applied_to(runs))
    return [
        replace(unit, runs=list(islice(supplied, len(unit.runs))), plain_runs=unit.runs) if draws else unit
        for unit, draws in zip(units, may_draw, strict=True)
    ]


async def _find_locked(transactions: Transactions, units: Sequence[Unit]) -> set[int]:
    """It locks all the other rows, so that nobody can take one before its write has run."""
    ledger, wanted = transactions.ledger, wanted_by(units)
    if transactions.batch.is_patient and units[0].part is transactions.batch.parts[0]:
        waiting = [ledger.locked_among(rows, list(keys), waits=True) for rows, keys in wanted_by(units[:1]).items()]
        patience, haste = map(transactions.settings, (locks.PATIENT_SECONDS, transactions.yielding_seconds))
        await transactions.run_own([patience, *waiting, haste])
    asked = [ledger.locked_among(rows, list(keys), waits=False) for rows, keys in wanted.items()]
    with transactions.timing_work():
        replies = await transactions.run_own(asked) if asked else []
    by_number = (list(keys.values()) for keys in wanted.values())
    return {
        index
        for indexes, reply in zip(by_number, replies, strict=True)
        for (number,) in reply.rows
        for index in indexes[int(number or 0) - 1]
    }
