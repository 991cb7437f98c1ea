"""Begins and commits the transactions of one batch. Rows, marks, keys and failures commit together."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import anyio
import msgspec

from pgsluice_writer.batch import Batch, Outcome, Part
from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.catalog.model import FunctionName
from pgsluice_writer.commit import locks
from pgsluice_writer.commit.execute import Execution, Tally
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.supply import TICK, Demand, Supply
from pgsluice_writer.connection import INCARNATION
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.errors import CANCELLED, Cause, Failed, Setback, setback_for
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.order.plan import Step
from pgsluice_writer.statement.statement import Statement

IMMEDIATE = Command(b"set constraints all immediate")
SAVE, RELEASE, UNDO = (Command(verb + b" attempt") for verb in (b"savepoint", b"release", b"rollback to"))
_BEGIN, _ROLLBACK = Command(b"begin isolation level read committed"), Command(b"rollback")
# A session that has cached part of a sequence would give out lower values than another session has since.
_DISCARD_SEQUENCES = Command(b"discard sequences")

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


class Transactions:
    """Its methods raise Failed for what may be a write's fault, and Setback for what is not."""

    def __init__(self, session: Session, batch: Batch, ledger: Ledger, incarnation: str | None = None) -> None:
        """`incarnation` is the server that the leader has checked for losses. Writing to another could hide one."""
        self.session, self.batch, self.ledger, self._incarnation = session, batch, ledger, incarnation
        self.binder, self.outcome = Binder(session.connection), Outcome()
        self.default_is_strict = session.connection.has_strict_default
        has_calls = any(isinstance(key, FunctionName) for key in batch.destinations)
        self._lock_seconds = locks.lock_seconds(has_calls)
        self._lock_milliseconds = b"%d" % (self._lock_seconds * 1000)
        self._settings = self._shared_settings = Command(_SETTINGS, [batch.tag.encode(), self._lock_milliseconds])
        self._yields, self._began_at, self._clock_passes_at = False, 0.0, 0.0
        self._describer = Describer(session.connection.info.parameter_status("server_encoding") == "UTF8")
        self._trip_seconds = float("inf")
        self._tallies: list[Tally] = []
        self._broken_stretch: Closure | None = None
        """The code of a stretch that ended before its barrier, until the next transaction has begun."""
        self._stretch_code = Closure()

    def yield_locks(self) -> None:
        """From now on, a transaction that writes share waits only briefly for a lock. `locks` says why."""
        milliseconds = b"%d" % (locks.yielding_seconds(self.session.connection.deadlock_seconds) * 1000)
        self._yields, self._shared_settings = True, Command(_SETTINGS, [self.batch.tag.encode(), milliseconds])

    async def begin(self, *then: Command) -> list[Reply]:
        """Begin a transaction that writes can share. Returns the replies to `then`."""
        await self.let_clock_pass()
        self._began_at = started = time.monotonic()
        self._tallies, settings = [], msgspec.structs.replace(self._shared_settings, wants_reply=True)
        first, *rest = await self.run_own([*self._tidying(), _BEGIN, settings, _DISCARD_SEQUENCES, *then])
        backend, incarnation = int(first.rows[0][0] or 0), (first.rows[0][1] or b"").decode()
        if self._incarnation not in (None, incarnation):
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")
        if self._broken_stretch and backend != self.session.backend and not await self._last_backend_lives():
            raise Setback(Cause.PREDECESSOR, "the pooler changed backends before a barrier")
        self.session.backend, self._broken_stretch = backend, None
        self._trip_seconds = min(self._trip_seconds, time.monotonic() - started)
        self.outcome.fixed_seconds += time.monotonic() - started
        return rest

    async def execute(
        self, steps: Sequence[Step], before: Sequence[Command] = (), after: Sequence[Command] = ()
    ) -> None:
        execution = Execution(self.session, self.binder)
        with self.timing_work():
            execution.add_own([*before, *self._when_held_long()] if steps else before)
            await execution.add_planned(self.session, steps)
            execution.add_own(after)
            self._tallies.append(await execution.finish())

    async def execute_in_order(
        self, units: Sequence[Unit], before: Sequence[Command], after: Sequence[Command]
    ) -> None:
        """In the reference form, so that a failure names its unit by index."""
        execution = Execution(self.session, self.binder)
        with self.timing_work():
            execution.add_own([*before, *self._when_held_long()])
            await execution.add_in_order(enumerate(units))
            execution.add_own(after)
            self._tallies.append(await execution.finish())

    async def commit(
        self,
        parts: Sequence[Part],
        statements: Collection[Statement] = (),
        digests: Collection[str] = (),
        failures: Sequence[FailedWrite] = (),
    ) -> None:
        """`statements` and `digests` are those of the writes that succeeded. With no parts, this is a barrier."""

        def commands() -> Iterator[Command]:
            yield from self._records(parts, failures) if parts else [self.ledger.barrier]
            if digests:
                yield self.ledger.claim_keys(digests)
            yield from self.ledger.note_use(self.binder, statements)
            yield Command(b"commit", write=MANY_WRITES if statements else None)

        started = time.monotonic()
        await self.run_own(commands())
        self.session.connection.check_durable()
        self._account_for(failures, self._tallies)
        _note_on_record(statements)
        self.outcome.fixed_seconds += time.monotonic() - started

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
        self.outcome.fixed_seconds, self._trip_seconds = fixed_before, float("inf")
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

    async def run_own(self, commands: Iterable[Command]) -> list[Reply]:
        replies: list[Reply] = []
        with self._judging_errors():
            await self.session.run(commands, replies)
        return replies

    @contextmanager
    def timing_work(self) -> Iterator[None]:
        started, trips = time.monotonic(), self.session.trips
        try:
            with self._judging_errors():
                yield
        finally:
            spent = time.monotonic() - started
            travel = min((self.session.trips - trips) * self._trip_seconds, spent * 0.9)
            self.outcome.work_seconds += spent - travel
            self.outcome.fixed_seconds += travel

    # The rest serves `each`, whose writes have a transaction each.

    async def begin_stretch(self, parts: Sequence[Part], code: Closure, checks_catalog: bool) -> None:
        """The catalog is checked beforehand, since these writes may change it, as a partitioning trigger does."""
        checks = [self.ledger.check_catalog(self.batch.destinations.values())] if checks_catalog else []
        await self.begin(*checks, *self.ledger.hold_receipts(parts), self.ledger.open_for_one(self.batch.tag, None))
        self._stretch_code = code
        # WHEN OTHERS catches a lock timeout, but not a cancel.
        self.session.cancel_after_lock_seconds = self._lock_seconds if code.may_be_cancelled else None

    def claim_for_one(self, code: Closure) -> Callable[[Part], Command]:
        return self.ledger.claim_for_one(self.batch.tag, None if code.catches_errors else self._lock_milliseconds)

    def records_without_waiting(self, parts: Sequence[Part], failures: Sequence[FailedWrite]) -> Iterator[Command]:
        yield self.ledger.open_for_one(self.batch.tag, self._lock_milliseconds)
        yield from self._records(parts, failures)

    def reset_session(self) -> list[Command]:
        """Each write finds the session as a new connection would be."""
        return [*self.session.reset_commands, self.ledger.open_for_one(self.batch.tag, None)]

    def barrier(self, statements: Collection[Statement]) -> Iterator[Command]:
        yield self._settings
        yield from self.ledger.note_use(self.binder, statements)
        yield from (self.ledger.barrier, Command(b"commit"))

    def end_stretch(
        self, failures: Sequence[FailedWrite], tally: Tally, confirmed: Collection[Statement] | None
    ) -> None:
        """`confirmed` has the statements that the barrier put on record. It is None if the stretch broke off."""
        self.session.cancel_after_lock_seconds = None
        self._broken_stretch = self._stretch_code if confirmed is None else None
        _note_on_record(confirmed or ())
        self.session.connection.check_durable()
        self._account_for(failures, [tally])

    async def _last_backend_lives(self) -> bool:
        """A crash ends every backend. So while that one lives, its commits that were not yet on disk still stand."""
        [reply] = await self.run_own([Command(_FIND_BACKEND, [b"%d" % self.session.backend], wants_reply=True)])
        return bool(reply.rows)

    def _when_held_long(self) -> list[Command]:
        limit = locks.HELD_LONG_SHARE * self.session.connection.deadlock_seconds
        return [locks.STOP_WAITING] if self._yields and time.monotonic() - self._began_at > limit else []

    def _tidying(self) -> list[Command]:
        """What a failure left behind goes in the same round trip as the next BEGIN, so that a pooler cannot step in."""
        commands = [] if self.session.is_idle else [_ROLLBACK]
        if self._broken_stretch and self._broken_stretch.leaves_state:
            commands += [_BEGIN, *self.session.reset_commands, Command(b"commit")]
        return commands

    def _records(self, parts: Sequence[Part], failures: Sequence[FailedWrite]) -> Iterator[Command]:
        if self.batch.destinations:
            yield self.ledger.check_catalog(self.batch.destinations.values())
        yield self.ledger.claim(parts)
        if failures:
            yield from self.ledger.keep_failed(self.binder, map(self._describer.row, failures))
            yield self.ledger.keep_results(self._describer.results(failures))

    def _account_for(self, failures: Sequence[FailedWrite], tallies: Iterable[Tally]) -> None:
        outcome = self.outcome
        outcome.results += self._describer.results(failures)
        for part, failure in failures:
            outcome.failed[failure.sqlstate] += part.rows
        for tally in tallies:
            outcome.unmatched += tally.unmatched
            outcome.forms += tally.forms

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


def _note_on_record(statements: Iterable[Statement]) -> None:
    for statement in statements:
        statement.table.uses_on_record.update(statement.uses)
