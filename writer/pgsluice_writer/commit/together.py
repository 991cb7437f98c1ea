"""Commits many writes in one transaction, regrouped by a plan. Only its success means anything.

It begins, draws its ids and times, plans its steps, and announces what it will touch. It runs its early steps while
earlier batches are still open, waits for them to commit, runs its late steps, and commits all of it with its marks.
"""

from collections.abc import Sequence

from pgsluice_writer.batch import Part, is_divisible
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.execute import report_bug
from pgsluice_writer.commit.supply import Supply, demand_of
from pgsluice_writer.commit.transaction import OVERDUE_SECONDS, Transactions
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.decode.runs import Run, statements_of, statements_that_ran, units_of
from pgsluice_writer.errors import Failed, Failure, Interrupted, TooHot
from pgsluice_writer.forms.command import MANY_WRITES
from pgsluice_writer.order.plan import Plan, Step, plan, unplanned
from pgsluice_writer.order.rounds import inserts_a_key_twice, share_for_short_chains
from pgsluice_writer.statement.effects import Touched

# For a larger batch, one more round trip is little beside the time of its statements.
MAX_WRITES_SENT_WITH_COMMIT = 256


async def commit_together(transactions: Transactions, parts: Sequence[Part], runs: list[Run], turn: Turn) -> None:
    """`runs` has the writes of `parts`. Raises Failed or Interrupted if they have to be taken in order instead."""
    following = transactions.following
    drawn_after = await turn.earlier()
    supply = await _begin(transactions, runs, is_divisible(parts), drawn_after, turn)
    earlier = await turn.earlier()
    planned = plan_or_keep_order(supply.applied_to(runs) if supply else runs, earlier)
    planned.touched.began_at = transactions.began_at
    _check_nothing_went_aside(transactions)
    turn.announce(planned.touched)
    if not (planned.early or supply):
        await turn.wait()  # It has not begun, and so holds nothing meanwhile.
        _check_nothing_went_aside(transactions)
        planned, earlier = Plan(planned.late, [], planned.touched), []
    if not (earlier or following.is_needed) and _can_go_with_commit(planned.early):
        await transactions.commit(parts, statements_of(runs), last_steps=planned.early)
        return
    await transactions.execute(planned.early)
    await _wait_while_holding_rows(transactions, turn)
    _check_nothing_went_aside(transactions)
    if supply and any(each.is_withdrawn for each in drawn_after):
        raise Interrupted("an earlier batch has drawn later ids and times than these")
    await transactions.execute(planned.late)
    units = units_of(parts, transactions.batch.destinations)
    records = await following.of_shared(runs, units, transactions.tallies, transactions.run_own)
    await transactions.commit(parts, statements_that_ran(runs), records)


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
        await turn.wait_for_whole()
    elif uses_order and any(each.is_everything for each in earlier):
        await turn.wait()
    await turn.give_way()
    _check_nothing_went_aside(transactions)
    if uses_order and not is_lone:
        return await transactions.begin_and_draw(demand, turn.clock_read_at)
    await transactions.begin_with_next()
    return None


def plan_or_keep_order(runs: list[Run], earlier: Sequence[Touched]) -> Plan:
    """Raises Failed or TooHot if the plan is not worth running."""
    try:
        planned = plan(runs, earlier)
    except Exception as error:
        report_bug("the planner", error)
    else:
        steps = [*planned.early, *planned.late]
        if any(map(inserts_a_key_twice, steps)):
            raise Failed(Failure("23505", "two of its inserts have one key"), MANY_WRITES)
        share = share_for_short_chains(steps)
        if share < 1 / 2 and not (runs[0].in_transaction and all(run.continues for run in runs[1:])):
            raise TooHot(share)
        return planned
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
