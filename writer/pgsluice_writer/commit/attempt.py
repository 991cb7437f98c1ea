"""Commits one batch: regrouped and at full speed if all goes well, and sifted in order if not."""

from collections.abc import Sequence
from typing import Protocol

import anyio

from pgsluice_writer.batch import Outcome, Part
from pgsluice_writer.commit.calls import commit_call, is_call
from pgsluice_writer.commit.isolate import needs_own_transaction, sift
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.transaction import IMMEDIATE, Job, Transactions
from pgsluice_writer.decode.runs import digest_of, runs_of
from pgsluice_writer.errors import Cause, Refused, Setback
from pgsluice_writer.order.effects import Touched
from pgsluice_writer.order.plan import Step, plan
from pgsluice_writer.statement.statement import bind


class Turn(Protocol):
    """A batch's place among the uncommitted batches that it must follow, or that must follow it."""

    async def earlier(self) -> Sequence[Touched]:
        """What the batches before it may touch."""

    def announce(self, touched: Touched) -> bool:
        """Tell later batches what this one may touch. True if none of it may start before its turn."""

    async def wait(self) -> None:
        """Until all earlier batches have committed. Raises Setback if one has not."""


async def commit_batch(session: Session, job: Job, turn: Turn) -> Outcome:
    """Raises Setback if the batch must go back to the queue. Some of it may have committed even so."""
    transactions = Transactions(session, job)
    parts = [part for part in job.parts if part.start < part.stop]
    if not parts:
        turn.announce(Touched())
        await turn.wait()  # The queue is trimmed in order.
        # The marks that say these writes were applied may be from a commit that never reached the standby.
        await transactions.begin()
        await transactions.commit([])
        return transactions.outcome
    if is_call(parts[0].entry):
        await commit_call(transactions, parts[0])
        return transactions.outcome
    _check_privileges(job, parts)
    try:
        if await _commit_whole(transactions, parts, turn):
            return transactions.outcome
    except Refused:
        await session.rollback()
    turn.announce(Touched.everything())
    await turn.wait()
    await sift(transactions, parts)
    return transactions.outcome


async def _commit_whole(transactions: Transactions, parts: list[Part], turn: Turn) -> bool:
    """False if the batch has writes that cannot share a transaction."""
    tables, outcome = transactions.job.tables, transactions.outcome
    earlier = await turn.earlier()
    keyed = [(part, digest) for part in parts if part.entry.key and (digest := digest_of(part.entry, tables))]
    digests = {digest for _, digest in keyed}
    if any(not digests.isdisjoint(batch.keys) for batch in earlier):
        await turn.wait()
    taken = await transactions.taken_keys(digests)
    repeats = _repeats(keyed, taken)
    runs = runs_of([part for part in parts if id(part) not in repeats] if repeats else parts, tables)
    templates = {run.template for run in runs}
    if any(template.refusal for template in templates) or needs_own_transaction(templates, parts):
        return False
    planned = plan(runs, earlier)
    # If the first write under a key fails, a repeat that is not in the plan takes its place.
    touched = Touched.everything() if len(digests) < len(keyed) else planned.touched
    touched.keys = digests
    early, late = ([], planned.early + planned.late) if turn.announce(touched) else (planned.early, planned.late)
    outcome.early_share = 1 - sum(len(step.rows) for step in late) / max(1, sum(len(run.rows) for run in runs))
    if not early:
        await turn.wait()
    # Checking deferred constraints after each statement is stricter than checking at each message's end.
    await transactions.begin(IMMEDIATE)
    await _execute_in_time(transactions, early)
    await turn.wait()
    await _execute_in_time(transactions, late)
    await transactions.commit(parts, templates, digests - taken)
    outcome.deduplicated = sum(repeats.values())
    return True


async def _execute_in_time(transactions: Transactions, steps: list[Step]) -> None:
    with anyio.move_on_after(transactions.job.patience_seconds) as scope:
        await transactions.execute(steps)
    if scope.cancelled_caught:
        raise Setback(Cause.RESOURCES, "the batch ran far longer than expected")


def _repeats(keyed: list[tuple[Part, str]], taken: set[str]) -> dict[int, int]:
    """The rows of each part, by its id, whose key an earlier write has."""
    seen, repeats = set(taken), {}
    for part, digest in keyed:
        if digest in seen:
            repeats[id(part)] = part.stop - part.start
        seen.add(digest)
    return repeats


def _check_privileges(job: Job, parts: list[Part]) -> None:
    """A table that was written before, and now cannot be, is more likely a migration than a bad write."""
    if not any(table.lost_privileges for table in job.tables.values()):
        return
    for shape in {shape for part in parts for shape, _ in part.entry.runs}:
        table = job.tables[shape.table]
        if not table.exists and table.lost_privileges:
            raise Setback(Cause.HELD, f"the table {shape.table} was written before, and is now missing", shape.table)
        if lost := table.lost_privileges & bind(shape, table).privileges:
            raise Setback(
                Cause.HELD, f"the service has lost its {min(lost).upper()} grant on {shape.table}", shape.table
            )
