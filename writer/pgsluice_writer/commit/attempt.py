"""Commits one batch. There are two ways to run: planned, and in order.

Most batches are *planned*: `together` regroups their writes, and commits them all in one transaction. If anything goes
wrong there, nothing is concluded. The batch rolls back, waits for its turn, and is taken again by `in_order`. So is a
batch whose writes need a transaction each, have idempotency keys, or may meet locks.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from pgsluice_writer.aside.drawn import with_drawn
from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.batch import Batch, Outcome, Part, Stop
from pgsluice_writer.catalog.load import load_destinations
from pgsluice_writer.catalog.model import Destinations, Key
from pgsluice_writer.commit.definitions import with_definitions
from pgsluice_writer.commit.in_order import InOrder, note_trouble
from pgsluice_writer.commit.parser import Server
from pgsluice_writer.commit.parsing import forget_parses, with_parses
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import failing_reserved_settings
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.together import commit_together
from pgsluice_writer.commit.transaction import Transactions
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.decode.runs import Run, runs_of, units_of
from pgsluice_writer.errors import Cause, Failed, Failure, Interrupted, Setback, Stuck
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.ledger.failures import FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.order.company import Company
from pgsluice_writer.statement.effects import Touched
from pgsluice_writer.statement.held import why_held


async def commit_batch(session: Session, batch: Batch, ledger: Ledger, turn: Turn) -> Outcome:
    """Raises Setback if the whole batch must go back to the queue. Some of it may have committed even so."""
    try:
        return await _commit(await _open(session, batch, ledger, turn.aside), turn)
    except Setback as setback:
        if setback.cause == Cause.CATALOG:
            shapes = {shape for content in batch.contents for shape in content.shapes}
            forget_parses(batch.destinations, shapes, session.connection.backslash_escapes)
        raise


async def _commit(transactions: Transactions, turn: Turn) -> Outcome:
    batch = transactions.batch
    parts, held = _up_to_held(transactions)
    if any(content.options.settings for content in batch.contents):
        parts = failing_reserved_settings(parts, await transactions.reserved_prefixes())
    stop = (await _commit_parts(transactions, parts, turn) if parts else None) or held
    settled, waiting = batch.before(stop.part) if stop else batch, [each.write for each in transactions.sorting.waiting]
    if stop and not settled.parts:
        if stop is held:  # The leader learns from its parses which writes are held.
            return Outcome.given_back(batch, stop.setback)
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
    server = _server_of(transactions)
    defined = await with_definitions(batch.destinations, transactions.statements.values(), server.ask)
    defined = await with_parses(defined, batch.parts, server)
    if defined is batch.destinations:
        return transactions
    return Transactions(session, replace(batch, destinations=defined), ledger, aside)


def _server_of(transactions: Transactions) -> Server:
    connection, schema = transactions.session.connection, transactions.ledger.name

    async def ask(commands: list[Command]) -> list[Reply]:
        # It holds no row, so it may wait long enough for the leader to see who has the table locked.
        patience = [] if transactions.batch.is_shared else [transactions.settings(transactions.lock_seconds)]
        try:
            return await transactions.begin(*patience, *commands, Command(b"rollback"))
        except Stuck as stuck:
            raise stuck.setback from None
        except Failed:
            await transactions.rollback()
            raise

    async def describe(keys: Collection[Key]) -> Destinations:
        with connection.for_own_queries():
            return await load_destinations(connection, schema, keys, transactions.batch.declared)

    return Server(ask, describe, schema, connection.backslash_escapes)


def _up_to_held(transactions: Transactions) -> tuple[list[Part], Stop | None]:
    """The parts before any that needs a table, a column or a grant which has gone."""
    parts = [part for part in transactions.batch.parts if part.start < part.stop]
    reasons = {shape: why for shape, statement in transactions.statements.items() if (why := why_held(statement))}
    if not reasons:
        return parts, None
    free = list(takewhile(lambda part: reasons.keys().isdisjoint(part.message.content.shapes), parts))
    shape = next(shape for shape in parts[len(free)].message.content.shapes if shape in reasons)
    sqlstate = "42000" if shape.query else None  # Only another try can show that a query's hold has ended.
    return free, Stop(parts[len(free)], Setback(Cause.HELD, reasons[shape], shape.table, sqlstate))


async def _commit_parts(transactions: Transactions, parts: list[Part], turn: Turn) -> Stop | None:
    company = Company(transactions.statements, transactions.session.connection.has_strict_default)
    transactions.outcome.kept_apart = {
        part.message.channel
        for part in {each.message.content: each for each in parts}.values()
        if not company.suits_content(part.message.content) and any(each.query for each in part.message.content.shapes)
    }
    stretches = Stretches(sum([part.stop - part.start for part in parts]))
    if runs := _runs_to_plan(transactions, parts, company):
        try:
            await commit_together(transactions, parts, runs, turn)
        except (Failed, Interrupted) as trouble:
            await note_trouble(transactions, stretches, stretches.length, trouble)
        else:
            return None
    await turn.wait_for_whole()
    batch = transactions.batch
    units = [
        with_drawn(each, batch.from_aside.get(each.part.number_of_message))
        for each in units_of(parts, batch.destinations)
    ]
    return await InOrder(transactions, units, company, stretches, turn).commit()


def _runs_to_plan(transactions: Transactions, parts: list[Part], company: Company) -> list[Run]:
    """There are none if its writes have to be looked at one by one."""
    batch = transactions.batch
    has_keys = any(content.options.idempotency_key is not None for content in batch.contents)
    if has_keys or transactions.caution or transactions.sorting.is_needed:
        return []
    try:
        runs = runs_of(parts, batch.destinations) if all(map(company.suits_content, batch.contents)) else []
    except Failed:
        return []
    return runs if company.suits_runs(runs) else []
