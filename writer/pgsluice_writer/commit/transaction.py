"""Begins and commits the transactions of one batch. Rows, marks, keys and failures commit together."""

import time
from collections import ChainMap
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta

import anyio
import msgspec

from pgsluice_writer.batch import Batch, LockUse, Outcome, Part
from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.catalog.model import EXECUTE, MANY_PARTITIONS, FunctionName
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.execute import Execution, Tally
from pgsluice_writer.commit.following import Following
from pgsluice_writer.commit.resting import Resting
from pgsluice_writer.commit.returning import Allowance
from pgsluice_writer.commit.session import DEALLOCATE, Runner, Session
from pgsluice_writer.commit.settings import FIND_RESERVED_PREFIXES, RESERVED_PREFIXES_SECONDS, prefixes_in
from pgsluice_writer.commit.supply import TICK, Demand, Supply
from pgsluice_writer.connection import INCARNATION
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.errors import CANCELLED, NO_PRIVILEGE, Cause, Failed, Setback, setback_for
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.ledger.returned import ReceiptValues, values_for_receipts
from pgsluice_writer.order.plan import Step
from pgsluice_writer.statement.statement import Statement

IMMEDIATE = Command(b"set constraints all immediate")
SAVE, RELEASE, UNDO = (Command(verb + b" attempt") for verb in (b"savepoint", b"release", b"rollback to"))
# This checks deferred constraints as a commit would, and leaves them deferred for the rest of the transaction.
AS_IF_COMMITTED = [SAVE, IMMEDIATE, UNDO, RELEASE]
_BEGIN, _ROLLBACK = Command(b"begin isolation level read committed"), Command(b"rollback")
# A session that has cached part of a sequence would give out lower values than another session has since.
_DISCARD_SEQUENCES = Command(b"discard sequences")
# With its id taken at once, a transaction can tell which row versions are from transactions that began after it.
_TAKE_ID = Command(b"select pg_current_xact_id()")

# These are local to the transaction, which is the only kind of setting that PgBouncer keeps apart. Compiling a
# statement that runs once never pays. A commit that is not yet on disk could vanish after its messages have gone.
_SETTINGS = f"""
    select pg_backend_pid(), {INCARNATION}, set_config('client_min_messages', 'warning', true),
        set_config('application_name', $1, true), set_config('lock_timeout', $2, true),
        set_config('idle_in_transaction_session_timeout', '60s', true), set_config('jit', 'off', true),
        case current_setting('synchronous_commit')
            when 'off' then set_config('synchronous_commit', 'on', true) end""".encode()
_DRAW = b"select array_to_json(array(select nextval($1::oid) from generate_series(1, $2::int)))"
_FIND_BACKEND = b"select pid from pg_stat_get_activity($1)"
_CLOCK = Command(b"select (extract(epoch from clock_timestamp()) * 1000000)::int8", wants_reply=True)
_EPOCH = datetime.fromtimestamp(0, UTC)
# The fixed part of a round trip is only an estimate, and some time must be left to the rows.
MAX_FIXED_SHARE = 0.9


class Transactions:
    """Its methods raise Failed for what may be a write's fault, and Setback for what is not."""

    def __init__(self, session: Session, batch: Batch, ledger: Ledger, incarnation: str | None = None) -> None:
        """`incarnation` is the server that the leader has checked for losses. Writing to another could hide one."""
        self.session, self.batch, self.ledger, self._incarnation = session, batch, ledger, incarnation
        self.binder, self.outcome = Binder(session.connection), Outcome()
        self.default_is_strict = session.connection.has_strict_default
        self.lock_seconds = locks.lock_seconds(any(isinstance(key, FunctionName) for key in batch.destinations))
        self.following = Following(ledger, batch.destinations)
        self.allowance = Allowance()
        self.has_stamps = False
        """Whether a trigger stamps the rows of some of its writes with the transaction's time."""
        self.yields_locks = False
        """If set, a transaction that writes share waits only briefly for a lock. `locks` says why."""
        self.unfinished_code: Closure | None = None
        """The code of writes that had a transaction each, if no barrier has followed them yet."""
        self._describer = Describer(session.connection.info.parameter_status("server_encoding") == "UTF8")
        self._resting = Resting(session)
        self._began_at = self._clock_passes_at = 0.0
        self._bystanders = list(batch.bystanders.values())
        self._unsent_opening: list[Command] = []
        self._tallies: list[Tally] = []
        self._failures_kept = 0
        """How many of the open transaction's failures are in the failed table already."""

    async def begin(self, *then: Command) -> list[Reply]:
        """Begin a transaction that writes can share. Returns the replies to `then`."""
        await self.let_clock_pass()
        last_backend, was_unfinished = self.session.backend, self.unfinished_code is not None
        first, *rest = await self.run_own([*self._opening(), *then])
        self._note_opened([first])
        if was_unfinished and last_backend != self.session.backend and not await self._backend_lives(last_backend):
            raise Setback(Cause.PREDECESSOR, "the pooler changed backends before a barrier")
        self.outcome.fixed_seconds += time.monotonic() - self._began_at
        return rest

    async def begin_with_next(self, *then: Command) -> None:
        """As `begin`, but in the same round trip as the next `execute`, where that is safe."""
        if self.unfinished_code:
            await self.begin(*then)
        else:
            await self.let_clock_pass()
            self._unsent_opening = [*self._opening(), *then]

    async def execute(
        self,
        steps: Sequence[Step],
        before: Sequence[Command] = (),
        after: Sequence[Command] = (),
        runner: Runner | None = None,
    ) -> None:
        before = [*before, *self._when_held_long()] if steps else before
        async with self._execution(runner or self.session, before, after) as execution:
            await execution.add_planned(self.session, steps)

    async def execute_in_order(
        self, units: Sequence[Unit], before: Sequence[Command], after: Sequence[Command]
    ) -> None:
        """In the reference form, so that a failure names its unit by index."""
        async with self._execution(self.session, [*before, *self._when_held_long()], after) as execution:
            await execution.add_in_order(enumerate(units))

    async def commit(
        self,
        parts: Sequence[Part],
        statements: Collection[Statement] = (),
        digests: Collection[str] = (),
        failures: Sequence[FailedWrite] = (),
        last_steps: Sequence[Step] = (),
    ) -> None:
        """`statements` and `digests` are those of the writes that succeeded. With no parts, this is a barrier.

        `last_steps` run first, in the same round trip. If the application may want their rows, the claim goes before
        them, so that those rows are locked for less time.
        """
        claims_first = bool(last_steps) and self.yields_locks
        partitioned = [each for each in statements if each.table.partitions > MANY_PARTITIONS]
        returned = values_for_receipts(parts, failures, ChainMap(*(tally.returned for tally in self._tallies)))

        def commands() -> Iterator[Command]:
            if parts:
                yield from self.checks()
                yield from () if claims_first else [self.ledger.claim(parts)]
                yield from self.records(failures, returned)
            else:
                yield self.ledger.barrier
            misses = {miss for tally in self._tallies for miss in tally.misses}
            yield from self.following.of_shared(parts, failures, digests, misses)
            if digests:
                yield self.ledger.claim_keys(digests)
            yield from self.ledger.note_use(self.binder, statements)
            if partitioned and sum(part.rows for part in parts) >= locks.MIN_COUNTED_ROWS:
                yield locks.COUNT_LOCKS
            yield Command(b"commit", write=MANY_WRITES if statements else None)

        if last_steps:
            await self._execute_and_end(
                [self.ledger.claim(parts)] if claims_first else [], last_steps, list(commands())
            )
        else:
            for counted in await self._end(commands()):
                grows_with_rows = all(each.picks_partition for each in partitioned)
                self.outcome.locks = LockUse(float(counted.rows[0][0] or 0), grows_with_rows)
        self.account_for(statements, failures, returned, self._tallies)

    async def rollback(self) -> None:
        await self.session.rollback()

    async def draw(self, demand: Demand) -> Supply:
        """In a transaction of its own. Call `let_clock_pass` before any later batch may draw."""
        if not (demand.ids or demand.times):
            return Supply()
        draws = [
            Command(_DRAW, [b"%d" % sequence, b"%d" % count], write=MANY_WRITES, wants_reply=True)
            for sequence, count in demand.ids.items()
        ]
        started, fixed_before = time.monotonic(), self.outcome.fixed_seconds
        *drawn, clock = (reply.rows[0][0] or b"" for reply in await self.begin(*draws, _CLOCK, Command(b"commit")))
        self._clock_passes_at = time.monotonic() + demand.times * TICK.total_seconds()
        ids = dict(zip(demand.ids, map(msgspec.json.decode, drawn), strict=True))
        self.outcome.fixed_seconds = fixed_before
        self.outcome.work_seconds += time.monotonic() - started
        return Supply(ids, _EPOCH + timedelta(microseconds=int(clock)) + TICK)

    async def let_clock_pass(self) -> None:
        """Wait until the server's clock has passed the last time that was drawn. Planning mostly takes that long."""
        if (left := self._clock_passes_at - time.monotonic()) > 0:
            await anyio.sleep(left)
        self._clock_passes_at = 0.0

    async def taken_keys(self, digests: Collection[str | None]) -> set[str]:
        if not (wanted := list(filter(None, digests))):
            return set()
        [reply] = await self.run_own([self.ledger.find_keys(wanted)])
        return {(digest or b"").decode() for (digest,) in reply.rows}

    async def reserved_prefixes(self) -> set[str]:
        asked_at, prefixes = self.session.reserved_prefixes
        if time.monotonic() - asked_at > RESERVED_PREFIXES_SECONDS:
            prefixes = prefixes_in(*await self.run_own([FIND_RESERVED_PREFIXES]))
            self.session.reserved_prefixes = time.monotonic(), prefixes
        return prefixes

    async def run_own(self, commands: Iterable[Command]) -> list[Reply]:
        replies: list[Reply] = []
        with self._judging_errors():
            await self.session.run(commands, replies)
        return replies

    @contextmanager
    def timing_work(self) -> Iterator[None]:
        started, trips = self._resting.working_time(), self.session.trips
        try:
            with self._judging_errors():
                yield
        finally:
            spent = self._resting.working_time() - started
            travel = min((self.session.trips - trips) * self.session.trip_seconds, spent * MAX_FIXED_SHARE)
            self.outcome.work_seconds += spent - travel
            self.outcome.fixed_seconds += travel
            self.session.kept.note_work(spent - travel)

    def settings(self, lock_seconds: float, wants_reply: bool = False) -> Command:
        values = [self.batch.tag.encode(), b"%d" % (lock_seconds * 1000)]
        return Command(_SETTINGS, values, wants_reply=wants_reply, is_kept=True)

    def checks(self) -> Iterator[Command]:
        """These fail if what the batch was planned on no longer holds."""
        if self.batch.destinations:
            yield self.ledger.check_catalog(self.batch.destinations.values())
        yield from self.following.check()

    def records(self, failures: Sequence[FailedWrite], returned: ReceiptValues) -> Iterator[Command]:
        if failures:
            yield from self._checks_for_lost_grants(failures)
            yield from self.keep_failures(failures)
            yield from self.following.after_failures(failures)
            yield self.ledger.keep_results(self._describer.results(failures))
            self._failures_kept = 0
        if returned:
            yield self.ledger.keep_returned(returned)

    def keep_failures(self, failures: Sequence[FailedWrite]) -> list[Command]:
        """`failures` are all of the open transaction's so far. This adds those that are not yet in the failed table."""
        fresh, self._failures_kept = failures[self._failures_kept :], len(failures)
        return list(self.ledger.keep_failed(self.binder, map(self._describer.row, fresh))) if fresh else []

    def account_for(
        self,
        statements: Iterable[Statement],
        failures: Sequence[FailedWrite],
        returned: ReceiptValues,
        tallies: Iterable[Tally],
    ) -> None:
        """After a commit. `statements` are those whose use it put on record."""
        self.session.connection.check_durable()
        outcome = self.outcome
        outcome.results += [*self._describer.results(failures), *returned]
        for part, failure, _ in failures:
            outcome.failed[part.message.channel, failure.sqlstate] += part.rows
        for tally in tallies:
            outcome.unmatched += tally.unmatched
            outcome.forms += tally.forms
        for statement in statements:
            statement.table.uses_on_record.update([EXECUTE] if statement.verb == "call" else statement.uses)
            statement.table.searches_on_record.add(statement.search)

    def _checks_for_lost_grants(self, failures: Sequence[FailedWrite]) -> Iterator[Command]:
        """A write that is refused for want of a grant which it once had is held, and does not fail."""
        refused = [run for each in failures if each.failure.sqlstate == NO_PRIVILEGE for run in each.runs]
        yield from map(self.ledger.check_lost_uses, {run.statement.table for run in refused if run.statement.table.oid})
        calls = {(call, each.failure.sqlstate == NO_PRIVILEGE) for each in failures if (call := each.unreached_call)}
        for call, was_found in calls:
            name = call.shape.table.sql
            if was_found or self._describer.clean(name) == name:  # The database's encoding may lack a character.
                yield self.ledger.check_lost_call(call, was_found)

    async def _end(self, ending: Iterable[Command]) -> list[Reply]:
        started = time.monotonic()
        replies = await self.run_own(ending)
        self.session.commit_seconds = time.monotonic() - started
        self.outcome.fixed_seconds += self.session.commit_seconds
        return replies

    async def _execute_and_end(self, before: list[Command], steps: Sequence[Step], ending: list[Command]) -> None:
        """One round trip cannot show how long its COMMIT took, so that is taken to be as the last one's was."""
        outcome, session = self.outcome, self.session
        if session.commit_seconds is None:
            await self.execute(steps, before)
            await self._end(ending)
            return
        runner = self._resting if self.batch.is_unhurried else session
        if before and self.batch.is_unhurried:
            await self.execute([], before, runner=runner)  # The claim is a third of the server's work.
            before = []
        work_before = outcome.work_seconds
        await self.execute(steps, before, ending, runner)
        commit_seconds = min(session.commit_seconds, (outcome.work_seconds - work_before) * MAX_FIXED_SHARE)
        outcome.work_seconds -= commit_seconds
        outcome.fixed_seconds += commit_seconds

    @asynccontextmanager
    async def _execution(
        self, runner: Runner, before: Sequence[Command], after: Sequence[Command]
    ) -> AsyncIterator[Execution]:
        execution = Execution(
            runner, self.binder, is_shared=True, notes_misses=self.following.notes_misses, allowance=self.allowance
        )
        opening, self._unsent_opening = self._unsent_opening, []
        with self.timing_work():
            if opening:
                execution.add_own(opening, self._note_opened)
            execution.add_own(before)
            yield execution
            execution.add_own(after)
            self._tallies.append(await execution.finish())

    def _opening(self) -> Iterator[Command]:
        """What a failure left behind goes in the same round trip as the next BEGIN, so that a pooler cannot step in."""
        self._began_at, self._tallies, self._failures_kept = time.monotonic(), [], 0
        if not self.session.is_idle:
            yield _ROLLBACK
        if self.unfinished_code and self.unfinished_code.leaves_state:
            yield from (_BEGIN, *self.session.reset_commands, Command(b"commit"))
        yielding_seconds = locks.yielding_seconds(self.session.connection.deadlock_seconds, self.batch.is_shared)
        yield _BEGIN
        if self.session.kept.must_drop_for(self.batch.destinations, self._began_at):
            yield DEALLOCATE
        if self.has_stamps:
            yield _TAKE_ID
        yield self.settings(yielding_seconds if self.yields_locks else self.lock_seconds, wants_reply=True)
        yield from self.following.opening()
        yield _DISCARD_SEQUENCES
        if self._bystanders:
            yield self.ledger.check_catalog(self._bystanders)

    def _note_opened(self, replies: list[Reply]) -> None:
        backend, incarnation, *_ = replies[0].rows[0]
        if self._incarnation not in (None, (incarnation or b"").decode()):
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")
        self.session.backend, self.unfinished_code, self._bystanders = int(backend or 0), None, []

    async def _backend_lives(self, backend: int) -> bool:
        """A crash ends every backend. So while that one lives, its commits that were not yet on disk still stand."""
        [reply] = await self.run_own([Command(_FIND_BACKEND, [b"%d" % backend], wants_reply=True)])
        return bool(reply.rows)

    def _when_held_long(self) -> list[Command]:
        limit = locks.HELD_LONG_SHARE * self.session.connection.deadlock_seconds
        return [locks.STOP_WAITING] if self.yields_locks and time.monotonic() - self._began_at > limit else []

    @contextmanager
    def _judging_errors(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            if failed.failure.sqlstate == CANCELLED and self.session.take_cancellation():
                setback: Setback | None = Setback(Cause.LOCKED, "waiting for a lock").of_one_write()
            else:
                setback = setback_for(failed)
            holders, self.session.blocked_by = self.session.blocked_by, []
            if setback and setback.cause == Cause.LOCKED and holders:
                setback.reason += f", behind the database's process {', '.join(map(str, holders))}"
            raise setback or failed from None
