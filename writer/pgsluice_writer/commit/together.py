"""Commits many writes in one transaction, regrouped by a plan. Only its success means anything.

It begins, draws its ids and times, plans its steps, and announces what it will touch. It runs its early steps while
earlier batches are still open, waits for them to commit, runs its late steps, and commits all of it with its marks.
Both functions raise Failed or Interrupted if the writes have to be taken in order instead.
"""

from collections.abc import Collection, Iterable, Sequence

from pgsluice_writer.batch import Part, is_divisible
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.execute import report_bug
from pgsluice_writer.commit.supply import Supply, demand_of
from pgsluice_writer.commit.transaction import OVERDUE_SECONDS, Transactions
from pgsluice_writer.commit.turn import Turn, wait_for_whole_turn
from pgsluice_writer.decode.runs import Run, Unit, joined, repeats_among, statements_of, statements_that_ran, units_of
from pgsluice_writer.errors import Interrupted
from pgsluice_writer.order.plan import Plan, Step, plan, unplanned
from pgsluice_writer.statement.effects import Touched

# For a larger batch, one more round trip is little beside the time of its statements.
MAX_WRITES_SENT_WITH_COMMIT = 256


async def commit_units(transactions: Transactions, units: Sequence[Unit], turn: Turn) -> None:
    """It leaves out each write whose idempotency key an earlier one has."""
    digests = {unit.digest for unit in units if unit.digest}
    if any(not digests.isdisjoint(each.digests) for each in await turn.earlier()):
        await turn.wait()
    taken = await transactions.taken_keys(digests)
    if (repeats := repeats_among(units, taken)) and len(digests) < sum(bool(unit.digest) for unit in units):
        turn.withdraw()  # If the first write under a key fails, a repeat that is not in the plan takes its place.
    running = [unit for index, unit in enumerate(units) if index not in repeats]
    await _commit(transactions, [unit.part for unit in units], joined(running), running, turn, digests - taken)
    note_repeats(transactions, [units[index] for index in repeats])


def note_repeats(transactions: Transactions, repeats: Iterable[Unit]) -> None:
    for unit in repeats:
        transactions.outcome.deduplicated[unit.part.message.channel] += unit.part.rows


async def commit_runs(transactions: Transactions, parts: Sequence[Part], runs: list[Run], turn: Turn) -> None:
    """For writes that have no idempotency keys."""
    await _commit(transactions, parts, runs, units_of(parts, transactions.batch.destinations), turn, ())


async def _commit(
    transactions: Transactions,
    parts: Sequence[Part],
    runs: list[Run],
    units: Iterable[Unit],
    turn: Turn,
    digests: Collection[str],
) -> None:
    """`runs` and `units` both have the writes that are to run. `digests` are the idempotency keys that they take."""
    following, claims = transactions.following, [transactions.ledger.claim_keys(digests)] if digests else []
    drawn_after = await turn.earlier()
    supply = await _begin(transactions, runs, is_divisible(parts), drawn_after, turn)
    earlier = await turn.earlier()
    planned = plan_or_keep_order(supply.applied_to(runs) if supply else runs, earlier)
    planned.touched.digests, planned.touched.began_at = set(digests), transactions.began_at
    await turn.give_way(planned.touched)
    _check_nothing_went_aside(transactions)
    turn.announce(planned.touched)
    if not (planned.early or supply):
        await turn.wait()  # It has not begun, and so holds nothing meanwhile.
        _check_nothing_went_aside(transactions)
        planned, earlier = Plan(planned.late, [], planned.touched), []
    if not (earlier or following.is_needed) and _can_go_with_commit(planned.early):
        await transactions.commit(parts, statements_of(runs), claims, last_steps=planned.early)
        return
    await transactions.execute(planned.early)
    await _wait_while_holding_rows(transactions, turn)
    _check_nothing_went_aside(transactions)
    if supply and any(each.is_withdrawn for each in drawn_after):
        raise Interrupted("an earlier batch has drawn later ids and times than these")
    await transactions.execute(planned.late)
    records = await following.of_shared(runs, units, transactions.tallies, transactions.run_own)
    await transactions.commit(parts, statements_that_ran(runs), [*records, *claims])


async def _wait_while_holding_rows(transactions: Transactions, turn: Turn) -> None:
    waited = 0.0
    while not await turn.wait(locks.ASK_SECONDS):
        waited += locks.ASK_SECONDS
        if waited > OVERDUE_SECONDS or await transactions.is_in_anyones_way():
            raise Interrupted("it must not hold its rows while an earlier batch is slow")


def _check_nothing_went_aside(transactions: Transactions) -> None:
    """It must be asked after every wait, since such a write may be applied, and forgotten, before the next."""
    if transactions.sorting.is_needed:
        raise Interrupted("an earlier batch has set writes aside, which these may have to follow")


async def _begin(
    transactions: Transactions, runs: list[Run], is_many: bool, earlier: Sequence[Touched], turn: Turn
) -> Supply | None:
    """Ids and times must rise from batch to batch, so a batch that uses any begins only after the earlier ones have.

    Returns None if it need not begin yet. Its BEGIN then goes with its first statement.
    """
    statements = statements_of(runs)
    server_draws = any(each.draws_other_values for each in statements)
    demand = demand_of(runs, draws_ids=not server_draws)
    uses_order = bool(demand.ids or demand.times or transactions.has_stamps)
    is_lone = not (is_many or earlier)  # Leaving its defaults to the server then saves a round trip.
    if server_draws or (uses_order and is_lone):
        await wait_for_whole_turn(turn)
    elif uses_order and any(each.is_everything for each in earlier):
        await turn.wait()
    await turn.give_way(Touched())
    _check_nothing_went_aside(transactions)
    if uses_order and not is_lone:
        return await transactions.begin_and_draw(demand, turn.clock_read_at)
    await transactions.begin_with_next()
    return None


def plan_or_keep_order(runs: list[Run], earlier: Sequence[Touched]) -> Plan:
    try:
        return plan(runs, earlier)
    except Exception as error:
        report_bug("the planner", error)
    steps = list(map(unplanned, runs))
    for step in steps:
        step.statement = step.statement.without_row_keys  # With no keys to compare, each row gets a statement.
    return Plan([], steps, Touched.everything())


def _can_go_with_commit(steps: list[Step]) -> bool:
    """Then its rows stay locked only while the server works, and never while a reply travels or waits to be read.

    The steps must be sure to be quick, since a batch cannot be given up once its COMMIT has been sent.
    """
    rows = sum(len(step.block) for step in steps)
    if not 0 < rows <= MAX_WRITES_SENT_WITH_COMMIT or any(step.returned or step.awaits for step in steps):
        return False
    return all(step.statement.is_plain and not step.statement.table.partitions for step in steps)
