"""Commits one batch: regrouped and at full speed where that is proved harmless, and in order where it is not.

Most batches take the shared way. The batch draws its ids and times, plans its steps, and announces what it will
touch. It runs its early steps while earlier batches are still open, waits for them to commit, runs its late steps,
and commits all of it with its marks. If anything fails, nothing is concluded: the batch rolls back, and `isolate`
goes through it again in order.

A batch with writes that need a transaction each waits for its turn first, and then runs in the order accepted.
Between such writes, a long run of ordinary ones still takes the shared way.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import anyio

from pgsluice.wire.shape import Shape
from pgsluice_writer.batch import Outcome, Part
from pgsluice_writer.catalog.model import Destinations
from pgsluice_writer.commit.each import commit_each
from pgsluice_writer.commit.following import Following
from pgsluice_writer.commit.isolate import isolate_failures, plan_or_keep_order
from pgsluice_writer.commit.locks import must_yield
from pgsluice_writer.commit.settings import failing_reserved_settings
from pgsluice_writer.commit.supply import Supply, demand_of
from pgsluice_writer.commit.targets import UndefinedTargets
from pgsluice_writer.commit.transaction import IMMEDIATE, Transactions
from pgsluice_writer.decode.runs import Run, digest_of, joined, runs_of, statements_of, statements_that_ran, units_of
from pgsluice_writer.errors import Cause, Failed, Setback
from pgsluice_writer.forms.command import Command
from pgsluice_writer.order.effects import Touched
from pgsluice_writer.order.plan import Plan, Step
from pgsluice_writer.statement.binding import statement_for
from pgsluice_writer.statement.held import why_held
from pgsluice_writer.statement.statement import Statement

# Fewer ordinary writes than this cost less as a transaction each than the round trips of a shared one.
MIN_SHARED_WRITES = 32
# For a larger batch, one more round trip is little beside the time of its statements.
MAX_WRITES_SENT_WITH_COMMIT = 256


class Turn(Protocol):
    """A batch's place among the uncommitted batches that it must follow, or that must follow it."""

    async def earlier(self) -> Sequence[Touched]:
        """What the uncommitted batches before it may touch."""

    async def give_way(self, touched: Touched) -> None:
        """Wait for any bulk batch or short call that it may overtake, but should not run beside."""

    def announce(self, touched: Touched) -> None:
        """Tell later batches what this one may touch, and so let them draw and begin. Only the first call counts."""

    async def wait(self) -> None:
        """Wait until all earlier batches have committed. Raises Setback if one has not."""


async def commit_batch(transactions: Transactions, turn: Turn) -> Outcome:
    """Raises Setback if the batch must go back to the queue. Some of it may have committed even so."""
    destinations = transactions.batch.destinations
    parts = [part for part in transactions.batch.parts if part.start < part.stop]
    contents = {part.message.content for part in parts}
    shapes = {shape for content in contents for shape in content.shapes}
    statements = {shape: statement_for(shape, destinations) for shape in shapes}
    every_statement = set(statements.values())
    _check_held(every_statement)
    transactions.following = Following(transactions.ledger, destinations, every_statement)
    if any(content.options.settings for content in contents):
        parts = failing_reserved_settings(parts, await transactions.reserved_prefixes())
    if (targets := UndefinedTargets(every_statement)).commands:
        targets.define(await transactions.begin(*targets.commands, Command(b"commit")))
    transactions.has_stamps = any(statement.code.stamps for statement in every_statement)
    transactions.yields_locks = transactions.batch.is_divisible and must_yield(every_statement)
    is_strict = transactions.default_is_strict
    alone = {shape for shape, statement in statements.items() if statement.needs_own_transaction(is_strict)}
    if not parts:
        await _confirm_earlier_commit(transactions, turn)
    elif not alone:
        await _commit_shared(transactions, parts, turn)
    else:
        await _wait_for_whole_turn(turn)
        for is_shared, segment in _segments(parts, alone):
            if is_shared:
                await _commit_shared(transactions, segment, turn)
            else:
                units = list(units_of(segment, destinations))
                await commit_each(transactions, units, await transactions.taken_keys({each.digest for each in units}))
    return transactions.outcome


async def _confirm_earlier_commit(transactions: Transactions, turn: Turn) -> None:
    """The marks say that every write was applied, but the commit that moved them may not have reached the standby."""
    turn.announce(Touched())
    await turn.wait()  # The queue is trimmed in order.
    await transactions.begin()
    await transactions.commit([])


async def _wait_for_whole_turn(turn: Turn) -> None:
    """For a batch that cannot say what it will touch, or when it will draw. Later batches then start nothing early."""
    turn.announce(Touched.everything())
    await turn.give_way(Touched.everything())
    await turn.wait()


def _segments(parts: list[Part], alone: set[Shape]) -> list[tuple[bool, list[Part]]]:
    """Consecutive parts, each with whether its writes share a transaction."""
    segments: list[tuple[bool, list[Part]]] = []
    for needs_own, group in groupby(parts, lambda part: not alone.isdisjoint(part.message.content.shapes)):
        members = list(group)
        is_shared = not needs_own and sum(part.rows for part in members) >= MIN_SHARED_WRITES
        if segments and not (is_shared or segments[-1][0]):
            segments[-1][1].extend(members)
        else:
            segments.append((is_shared, members))
    return segments


async def _commit_shared(transactions: Transactions, parts: list[Part], turn: Turn) -> None:
    destinations, supply = transactions.batch.destinations, None
    try:
        runs = runs_of(parts, destinations)
        if not any(statement.failure for statement in statements_of(runs)):
            supply = await _draw(transactions, runs, turn)
            await _commit_planned(transactions, parts, runs, supply, turn)
            return
    except Failed:
        await transactions.rollback()
    units = list(units_of(parts, destinations))
    runs = [run for unit in units if not unit.failure for run in unit.runs]
    await _wait_for_whole_turn(turn)
    (supply or await _draw(transactions, runs, turn)).apply_to(runs)
    await isolate_failures(transactions, units)


async def _draw(transactions: Transactions, runs: list[Run], turn: Turn) -> Supply:
    earlier, with_ids = await turn.earlier(), not any(each.draws_other_values for each in statements_of(runs))
    demand = demand_of(runs, with_ids)
    if not with_ids:
        await _wait_for_whole_turn(turn)
    elif (demand.ids or demand.times) and not (earlier or transactions.batch.is_divisible):
        turn.announce(Touched.everything())
        return Supply()  # A lone write can leave its defaults to the server, which saves a round trip.
    elif (demand.ids or demand.times or transactions.has_stamps) and any(each.is_everything for each in earlier):
        await turn.wait()  # That batch has yet to draw, and to read the clock.
    try:
        return await transactions.draw(demand)
    except Failed:  # A sequence may have run out. Which write that fails is for the server to say.
        await transactions.rollback()
    await _wait_for_whole_turn(turn)
    return await transactions.draw(demand._replace(ids={}))


async def _commit_planned(
    transactions: Transactions, parts: list[Part], runs: list[Run], supply: Supply, turn: Turn
) -> None:
    destinations, outcome = transactions.batch.destinations, transactions.outcome
    keyed = [part for part in parts if part.message.content.options.idempotency_key is not None]
    digests = {digest_of(part.message.content, destinations) or "" for part in keyed}
    if any(not digests.isdisjoint(each.digests) for each in await turn.earlier()):
        await turn.wait()
    taken = await transactions.taken_keys(digests)
    has_repeats, repeated_writes = len(digests) < len(keyed), Counter[str]()
    if taken or has_repeats:
        runs, repeated_writes = _without_used_keys(parts, destinations, supply, taken)
    else:
        supply.apply_to(runs)
    planned = plan_or_keep_order(runs, await turn.earlier())
    # If the first write under a key fails, a repeat that is not in the plan takes its place.
    touched = Touched.everything() if has_repeats else planned.touched
    touched.digests = digests
    unsent = await _run(transactions, planned, touched, turn)
    await transactions.commit(parts, statements_that_ran(runs), digests - taken, last_steps=unsent)
    outcome.deduplicated += repeated_writes
    outcome.early_share = 1 - _rows(planned.late) / max(1, _rows(planned.early) + _rows(planned.late))


async def _run(transactions: Transactions, planned: Plan, touched: Touched, turn: Turn) -> list[Step]:
    """Returns the steps that are left to be sent with the COMMIT.

    A write whose trigger stamps its row refuses a row from a later transaction, and that sends it to `isolate`.
    So that our own batches do not cause this, one with stamps begins before it lets later batches begin.
    """
    await transactions.let_clock_pass()
    await turn.give_way(planned.touched)
    if not transactions.has_stamps:
        turn.announce(touched)
    if not (planned.early or transactions.has_stamps):
        await turn.wait()
        planned = Plan(planned.late, [], touched)
    # Checking deferred constraints after each statement is stricter than checking them at each message's end.
    await transactions.begin_with_next(IMMEDIATE)
    if transactions.has_stamps and transactions.batch.is_divisible:
        await transactions.execute([])
        turn.announce(touched)
    is_settled_early = not (planned.late or transactions.following.notes_misses)
    if is_settled_early and _can_go_with_commit(planned.early) and not await turn.earlier():
        turn.announce(touched)
        return planned.early
    await anyio.sleep(0)  # The next batch can now send for its ids, which the server then draws while this one encodes.
    await _execute_in_time(transactions, planned.early)
    turn.announce(touched)
    await turn.wait()
    await _execute_in_time(transactions, planned.late)
    return []


def _can_go_with_commit(steps: list[Step]) -> bool:
    """Then its rows stay locked only while the server works, and never while a reply travels or waits to be read.

    The steps must be sure to be quick, since a batch cannot be given up once its COMMIT has been sent.
    """
    if not 0 < _rows(steps) <= MAX_WRITES_SENT_WITH_COMMIT or any(step.returned or step.awaits for step in steps):
        return False
    return all(step.statement.is_plain and not step.statement.table.partitions for step in steps)


async def _execute_in_time(transactions: Transactions, steps: list[Step]) -> None:
    with anyio.move_on_after(transactions.batch.most_seconds) as scope:
        await transactions.execute(steps)
    if scope.cancelled_caught:
        raise Setback(Cause.RESOURCES, "the batch ran far longer than expected").of_size()


def _without_used_keys(
    parts: list[Part], destinations: Destinations, supply: Supply, taken: set[str]
) -> tuple[list[Run], Counter[str]]:
    """Leave out each write whose idempotency key an earlier one has. Also returns how many, by channel."""
    units, seen, kept, left_out = list(units_of(parts, destinations)), set(taken), [], Counter[str]()
    supply.apply_to(run for unit in units for run in unit.runs)
    for unit in units:
        if unit.digest in seen:
            left_out[unit.part.message.channel] += unit.part.rows
        else:
            kept.append(unit)
        if unit.digest:
            seen.add(unit.digest)
    return joined(kept), left_out


def _rows(steps: list[Step]) -> int:
    return sum(len(step.block) for step in steps)


def _check_held(statements: set[Statement]) -> None:
    for statement in statements:
        if statement.table.lost_uses and (reason := why_held(statement)):
            raise Setback(Cause.HELD, reason, statement.shape.table).of_one_write()
