"""Begins and commits the transactions of one batch. Rows, marks, keys and failures commit together."""

import math
import time
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

import anyio
import msgspec

from pgsluice.wire.columns import MICROSECOND
from pgsluice_writer.aside.sorting import Sorting
from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.batch import Batch, Caution, LockUse, Outcome, Part, Recorded
from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.catalog.model import MANY_PARTITIONS
from pgsluice_writer.commit import locks, scans
from pgsluice_writer.commit.execute import Execution, Tally
from pgsluice_writer.commit.following import Following
from pgsluice_writer.commit.returning import Allowance
from pgsluice_writer.commit.session import DEALLOCATE, Session
from pgsluice_writer.commit.settings import FIND_RESERVED_PREFIXES, RESERVED_PREFIXES_SECONDS, prefixes_in
from pgsluice_writer.commit.supply import TICK, Demand, Supply, first_time_before
from pgsluice_writer.connection import INCARNATION
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.errors import (
    CANCELLED,
    NO_PRIVILEGE,
    Cause,
    Failed,
    Interrupted,
    Overdue,
    Setback,
    Stuck,
    setback_for,
)
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.ledger.returned import ReceiptValues, values_for_receipts
from pgsluice_writer.order.plan import Step
from pgsluice_writer.statement.binding import statement_for
from pgsluice_writer.statement.statement import Statement

COMMIT, IMMEDIATE = Command(b"commit"), Command(b"set constraints all immediate")
_BEGIN, _ROLLBACK = Command(b"begin isolation level read committed"), Command(b"rollback")
# With its id taken at once, a transaction can tell which row versions are from transactions that began after it.
_TAKE_ID = Command(b"select pg_current_xact_id()")

# These are local to the transaction, which is the only kind of setting that PgBouncer keeps apart. Compiling a
# statement that runs once never pays. A commit that is not yet on disk could vanish after its messages have gone.
_SETTINGS = f"""
    select pg_backend_pid(), {INCARNATION}, (extract(epoch from now()) * 1000000)::int8,
        set_config('client_min_messages', 'warning', true),
        set_config('application_name', $1, true), set_config('lock_timeout', $2, true),
        set_config('idle_in_transaction_session_timeout', '60s', true), set_config('jit', 'off', true),
        case current_setting('synchronous_commit')
            when 'off' then set_config('synchronous_commit', 'on', true) end""".encode()
_FIND_BACKEND = b"select pid from pg_stat_get_activity($1)"
_EPOCH = datetime.fromtimestamp(0, UTC)
# This is many times what a batch should take, so one of its writes is slow, or all have become so.
OVERDUE_SECONDS = 5.0
# Steps that go with their COMMIT are sure to be quick, so any more time than this was the disk's or the standby's.
MAX_SECONDS_WITH_COMMIT = 0.02


class Transactions:
    """Its methods raise Failed for what may be a write's fault, and Interrupted or Setback for what is not."""

    def __init__(self, session: Session, batch: Batch, ledger: Ledger, aside: Aside) -> None:
        ledger = ledger.of_aside if batch.is_from_aside else ledger
        self.session, self.batch, self.ledger, self.caution = session, batch, ledger, batch.caution
        self.binder, self.outcome, self.allowance = Binder(session.connection), Outcome(batch), Allowance()
        shapes = {shape for content in batch.contents for shape in content.shapes}
        self.statements = {shape: statement_for(shape, batch.destinations) for shape in shapes}
        self.has_stamps = any(statement.code.stamps for statement in self.statements.values())
        self.lock_seconds = locks.lock_seconds(any(each.verb == "call" for each in self.statements.values()))
        self.following = Following(ledger, self.statements.values())
        self.sorting = Sorting(batch, aside, self.statements.values())
        self.began_at = -math.inf
        """The open transaction had begun by this moment."""
        self._clock_read_at, self._server_began_at = time.monotonic(), _EPOCH
        self._describer = Describer(session.connection.info.parameter_status("server_encoding") == "UTF8")
        self._unfinished_code: Closure | None = None
        self.lacks_barrier = False
        """Some of its commits may not be durable yet."""
        self.unnoted: set[Statement] = set()
        """Writes of these have committed, in stretches that ended before they could put that use on record."""
        self._bystanders, self._has_checked = list(batch.bystanders.values()), False
        self._unsent_opening: list[Command] = []
        self.tallies: list[Tally] = []
        """Those of the open transaction."""
        self._failed_ids: dict[tuple[str, int], int] = {}

    async def begin(self, *then: Command) -> list[Reply]:
        """Begin a transaction that writes can share. Returns the replies to `then`."""
        last_backend, was_unfinished = self.session.backend, self._unfinished_code is not None
        first, *rest = await self.run_own([*self._opening(), *then])
        self._note_opened([first])
        if was_unfinished and last_backend != self.session.backend and not await self._backend_lives(last_backend):
            raise Setback(Cause.PREDECESSOR, "the pooler changed backends before a barrier")
        return rest

    async def begin_with_next(self) -> None:
        """As `begin`, but in the same round trip as the next statements, where that is safe."""
        # Its COMMIT may go along too, before any reply could show that the server is another one.
        connection = self.session.connection
        is_same_server = connection.is_direct and self.ledger.incarnation in (None, connection.incarnation)
        # Checking deferred constraints after each statement is stricter than checking them at each message's end.
        if self._unfinished_code or not is_same_server:
            await self.begin(IMMEDIATE)
        else:
            self._unsent_opening = [*self._opening(), IMMEDIATE]

    async def begin_and_draw(self, demand: Demand, clock_read_at: float) -> Supply:
        """Its times will come after any that was read from the server's clock by that moment."""
        free_at = max(clock_read_at, self._clock_read_at) + demand.times * TICK.total_seconds()
        if (seconds := free_at - time.monotonic()) > 0:
            await anyio.sleep(seconds)
        locking = {each.table.name: sql.lock(each) for each in demand.drawing}
        draws = [
            self.ledger.draw_ids(sequence, count, demand.largest_ids[sequence], bool(locking))
            for sequence, count in demand.ids.items()
        ]
        replies = await self.begin(IMMEDIATE, *locking.values(), *draws)
        if (first_time := first_time_before(self._server_began_at, demand.times)) is None:
            raise Interrupted("its times would span midnight somewhere")
        ids = [msgspec.json.decode(reply.rows[0][0] or b"") for reply in replies]
        return Supply(dict(zip(demand.ids, ids, strict=True)) if locking else {}, first_time)

    async def execute(self, steps: Sequence[Step]) -> None:
        await self._find_scans(steps)
        is_limited = self.batch.is_divisible and not self.outcome.scanning
        self.session.cancel_at = time.monotonic() + OVERDUE_SECONDS if is_limited else math.inf
        try:
            with self.timing_work():
                await self._execute(self._when_held_long() if steps else [], steps, [])
        finally:
            self.session.cancel_at = math.inf

    async def commit(
        self,
        parts: Sequence[Part],
        statements: Collection[Statement] = (),
        records: Sequence[Command] = (),
        last_steps: Sequence[Step] = (),
        applied: Sequence[Part] | None = None,
    ) -> None:
        """`statements` are those of the writes that ran, and `records` commit with them. With no parts it is a barrier.

        `last_steps` run in the same round trip, after the claim, so that their rows are locked for the least time.
        `applied` is given if the other parts are only going aside.
        """
        values = ChainMap(*(tally.returned for tally in self.tallies))
        returned = values_for_receipts(parts if applied is None else applied, (), values)
        used = self.unnoted.union(statements)
        partitioned = [each for each in statements if each.table.partitions > MANY_PARTITIONS]
        claim = self.ledger.claim(parts) if parts else self.ledger.barrier
        ending = [
            *(self.checks() if parts else ()),
            *self.records([], returned),
            *records,
            *self.ledger.note_use(self.binder, used),
        ]
        if partitioned and sum(part.rows for part in parts) >= locks.MIN_COUNTED_ROWS:
            ending.append(locks.COUNT_LOCKS)
        ending.append(Command(COMMIT.sql, write=MANY_WRITES if statements else None))
        if last_steps:
            with self.timing_work(MAX_SECONDS_WITH_COMMIT):
                await self._execute([claim], last_steps, ending)
        else:
            for counted in await self.run_own([claim, *ending]):
                grows_with_rows = all(each.picks_partition for each in partitioned)
                self.outcome.locks = LockUse(float(counted.rows[0][0] or 0), grows_with_rows)
        self.lacks_barrier = False
        self.account_for(used, (), returned, self.tallies)

    async def commit_failures(self, failures: Sequence[FailedWrite]) -> None:
        claim = self.ledger.claim([each.part for each in failures]) if failures else self.ledger.barrier
        await self.begin(self.settings(self.lock_seconds), claim)
        await self.run_own([*self.records(failures, []), COMMIT])
        self.account_for((), failures, [], ())

    async def make_durable(self) -> None:
        """A commit can be visible before it is durable. After this, all that are visible are."""
        await self.begin()
        await self.commit([])

    async def is_in_anyones_way(self) -> bool:
        [reply] = await self.run_own([locks.FIND_BLOCKED])
        return bool(reply.rows)

    def note_lock(self) -> None:
        """A shared transaction has met one, though it took its present caution."""
        self.outcome.met = self.caution = Caution(min(self.caution + 1, Caution.SINGLY))

    @property
    def yielding_seconds(self) -> float:
        is_brief = self.batch.is_shared or self.caution > Caution.NONE
        return locks.yielding_seconds(self.session.connection.deadlock_seconds, is_brief)

    async def rollback(self) -> None:
        self._unsent_opening = []
        await self.session.rollback()

    def note_unfinished(self, code: Closure) -> None:
        """Writes with this code have had a transaction each, and no barrier has followed them yet."""
        self._unfinished_code = code

    async def taken_keys(self, digests: Collection[str | None]) -> set[str]:
        if not (wanted := list(filter(None, digests))):
            return set()
        [reply] = await self.run_own([self.ledger.find_keys(wanted)])
        return {(digest or b"").decode() for (digest,) in reply.rows}

    def note_repeats(self, repeats: Iterable[Unit]) -> None:
        for unit in repeats:
            self.outcome.deduplicated[unit.part.message.channel] += unit.part.rows

    async def reserved_prefixes(self) -> set[str]:
        asked_at, prefixes = self.session.reserved_prefixes
        if time.monotonic() - asked_at > RESERVED_PREFIXES_SECONDS:
            prefixes = prefixes_in(*await self.run_own([FIND_RESERVED_PREFIXES]))
            self.session.reserved_prefixes = time.monotonic(), prefixes
        return prefixes

    async def run_own(self, commands: Iterable[Command]) -> list[Reply]:
        with self._judging_errors():
            return await self.session.replies(commands)

    @contextmanager
    def timing_work(self, most_seconds: float = math.inf) -> Iterator[None]:
        started, trips = time.monotonic(), self.session.trips
        try:
            with self._judging_errors():
                yield
        finally:
            travel = (self.session.trips - trips) * self.session.trip_seconds
            self.outcome.work_seconds += min(max(0.0, time.monotonic() - started - travel), most_seconds)

    def settings(self, lock_seconds: float, wants_reply: bool = False) -> Command:
        values = [self.batch.tag.encode(), b"%d" % (lock_seconds * 1000)]
        return Command(_SETTINGS, values, wants_reply=wants_reply, is_kept=True)

    def checks(self) -> Iterator[Command]:
        """These fail if what the batch was planned on no longer holds."""
        if self.batch.destinations:
            yield self.ledger.check_catalog(self.batch.destinations.values())
        yield from self.following.check()

    def first_checks(self) -> list[Command]:
        """Only the first time that it is asked."""
        was_checked, self._has_checked = self._has_checked, True
        return [] if was_checked else list(self.checks())

    def records(self, failures: Sequence[FailedWrite], returned: ReceiptValues) -> Iterator[Command]:
        if failures:
            yield from self._checks_for_lost_grants(failures)
            yield from self.ledger.keep_failed(self.binder, map(self._describer.row, failures), self._failed_ids)
            yield from self.following.after_failures(failures)
            yield self.ledger.keep_results(self._describer.results(failures))
        if returned:
            yield self.ledger.keep_returned(returned)

    def account_for(
        self,
        statements: Iterable[Statement],
        failures: Sequence[FailedWrite],
        returned: ReceiptValues,
        tallies: Iterable[Tally],
    ) -> None:
        """After a commit. `statements` are those whose use it put on record."""
        self.session.connection.check_durable()
        self.ledger.note_recorded(statements)
        outcome, self._clock_read_at = self.outcome, time.monotonic()
        outcome.results += [*self._describer.results(failures), *returned]
        for part, failure, _ in failures:
            outcome.failed[part.message.channel, failure.sqlstate] += part.rows
            failed_id = self._failed_ids.get((part.message.producer, part.numbers[0]), 0)
            outcome.failures.append(Recorded(failed_id, part.message, failure.sqlstate))
        for tally in tallies:
            outcome.unmatched += tally.unmatched
            outcome.ran += tally.ran

    def _checks_for_lost_grants(self, failures: Sequence[FailedWrite]) -> Iterator[Command]:
        """A write that is refused for want of a grant which it once had is held, and does not fail."""
        refused = [run for each in failures if each.failure.sqlstate == NO_PRIVILEGE for run in each.runs]
        tables = {table for run in refused for table in run.statement.uses_by_table}
        yield from map(self.ledger.check_lost_uses, {each for each in tables if each.oid})
        calls = {(call, each.failure.sqlstate == NO_PRIVILEGE) for each in failures if (call := each.unreached_call)}
        for call, was_found in calls:
            name = call.shape.table.sql
            if was_found or self._describer.clean(name) == name:  # The database's encoding may lack a character.
                yield self.ledger.check_lost_call(call, was_found)

    async def _find_scans(self, steps: Sequence[Step]) -> None:
        searching = {step.statement: step for step in steps if step.statement.may_scan and not step.awaits}
        if not searching:
            return
        execution = self._execution()
        for statement, step in searching.items():
            first_row = with_json(statement, step.block.slice(0, 1))
            [command] = self.binder.commands(statement, first_row, [MANY_WRITES])
            execution.add_own([scans.explaining(command)], partial(self._note_plan, statement))
        with self._judging_errors():
            await execution.finish()

    def _note_plan(self, statement: Statement, replies: list[Reply]) -> None:
        if scans.shows_a_scan(replies[0]):
            self.outcome.scanning.add(statement.sent_shape or statement.shape)

    async def _execute(self, before: list[Command], steps: Sequence[Step], after: list[Command]) -> None:
        execution = self._execution()
        execution.add_own(before)
        await execution.add_planned(self.session, steps)
        execution.add_own(after)
        self.tallies.append(await execution.finish())

    def _execution(self) -> Execution:
        execution = Execution(self.session, self.binder, is_shared=True, allowance=self.allowance)
        if self._unsent_opening:
            execution.add_own(self._unsent_opening, self._note_opened)
            self._unsent_opening = []
        return execution

    def _opening(self) -> Iterator[Command]:
        """What a failure left behind goes in the same round trip as the next BEGIN, so that a pooler cannot step in."""
        self.tallies, self.began_at = [], -math.inf
        if not self.session.is_idle:
            yield _ROLLBACK
        if self._unfinished_code and self._unfinished_code.leaves_state:
            yield from (_BEGIN, *self.session.reset_commands, COMMIT)
        yield _BEGIN
        if self.session.kept.must_drop_for(self.batch.destinations, time.monotonic()):
            yield DEALLOCATE
        if self.has_stamps:
            yield _TAKE_ID
        yield self.settings(self.yielding_seconds, wants_reply=True)
        yield from self.following.opening()
        if self._bystanders:
            yield self.ledger.check_catalog(self._bystanders)

    def _note_opened(self, replies: list[Reply]) -> None:
        backend, incarnation, began_at, *_ = replies[0].rows[0]
        if self.ledger.incarnation not in (None, (incarnation or b"").decode()):
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")
        self.session.backend, self._unfinished_code, self._bystanders = int(backend or 0), None, []
        self.began_at, self._server_began_at = time.monotonic(), _EPOCH + int(began_at or 0) * MICROSECOND

    async def _backend_lives(self, backend: int) -> bool:
        """A crash ends every backend. So while that one lives, its commits that were not yet on disk still stand."""
        [reply] = await self.run_own([Command(_FIND_BACKEND, [b"%d" % backend], wants_reply=True)])
        return bool(reply.rows)

    def _when_held_long(self) -> list[Command]:
        limit = locks.HELD_LONG_SHARE * self.session.connection.deadlock_seconds
        return [locks.STOP_WAITING] if limit < time.monotonic() - self.began_at < math.inf else []

    @contextmanager
    def _judging_errors(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            raise self._trouble_in(failed) from None

    def _trouble_in(self, failed: Failed) -> Exception:
        session, was_cancelled = self.session, failed.failure.sqlstate == CANCELLED
        if was_cancelled and time.monotonic() >= session.cancel_at:
            return Overdue()
        if was_cancelled and session.take_cancellation():
            setback = Setback(Cause.LOCKED, "waiting for a lock", failed.table)
        elif (found := setback_for(failed)) is None:
            return failed
        else:
            setback = found
        holders, session.blocked_by = session.blocked_by, ""
        if setback.cause == Cause.LOCKED and holders:
            setback.reason += f", behind {holders}"
        is_of_no_write = failed.write is None or setback.may_be_size
        return setback if is_of_no_write else Stuck(setback, failed.write or 0, failed.failure.is_of_parent)
