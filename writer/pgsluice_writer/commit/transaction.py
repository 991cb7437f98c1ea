"""Begins and commits the transactions of one batch. Rows, marks, keys and failures commit together."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pgsluice_writer.batch import Outcome, Part
from pgsluice_writer.commit.execute import Execution, Tally
from pgsluice_writer.commit.session import Command, Reply, Session
from pgsluice_writer.connection import INCARNATION
from pgsluice_writer.decode.runs import Tables
from pgsluice_writer.errors import Cause, Fault, Refused, Setback, setback_for
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, Failure
from pgsluice_writer.ledger.records import ALREADY_APPLIED, CATALOG_CHANGED, Ledger
from pgsluice_writer.order.plan import Step
from pgsluice_writer.statement.statement import Template

IMMEDIATE = Command(b"set constraints all immediate")
SAVE, RELEASE, UNDO = (Command(verb + b" attempt") for verb in (b"savepoint", b"release", b"rollback to"))

# All local to the transaction, which is the only kind of setting that PgBouncer keeps apart.
# A commit that is not yet on disk could vanish after its messages have left the queue.
_SETTINGS = f"""
    select pg_backend_pid(), {INCARNATION}, set_config('client_min_messages', 'warning', true),
        set_config('application_name', $1, true), set_config('lock_timeout', $2, true),
        set_config('idle_in_transaction_session_timeout', '60s', true), set_config('jit', $3, true),
        case current_setting('synchronous_commit')
            when 'off' then set_config('synchronous_commit', 'on', true) end""".encode()
# A function or trigger may leave settings behind, which would change the ledger's statements and later writes.
_RESET = [Command(b"reset all"), Command(b"reset role"), Command(b"discard temp")]
_OWN_SETBACKS = {
    CATALOG_CHANGED: (Cause.CATALOG, "a table's definition changed"),
    ALREADY_APPLIED: (Cause.OVERTAKEN, "its writes were already applied"),
    "23505": (Cause.CONFLICT, "another batch took one of its idempotency keys"),
}


@dataclass
class Job:
    parts: list[Part]
    """In the order accepted."""
    tables: Tables
    ledger: Ledger
    tag: str
    """Names its sessions to the server, so that they can be ended if they are orphaned."""
    lock_seconds: float
    patience_seconds: float | None = None
    """How long its writes may run before it is given up, to be tried in smaller batches."""
    incarnation: str | None = None
    """The database server that the leader has checked for losses. Writing to another could cover one up."""


class Transactions:
    def __init__(self, session: Session, job: Job) -> None:
        self.session, self.job = session, job
        self.binder = Binder(session.connection)
        self.outcome = Outcome()
        self._trip_seconds = float("inf")
        self._tallies: list[Tally] = []
        self._checks_first = any(table.opaque for table in job.tables.values())
        """Code that we cannot see into may change the catalog itself, as a partitioning trigger does. Such a batch
        checks the catalog before its writes, and so keeps to the reference form, which assumes least of it."""

    @property
    def settings(self) -> Command:
        job = self.job
        # Compiling a statement that runs once, for half a second, never pays. A function may run for hours.
        jit = b"off" if job.tables else None
        return Command(_SETTINGS, [job.tag.encode(), b"%d" % (job.lock_seconds * 1000), jit])

    async def begin(self, *then: Command) -> None:
        self._tallies = []
        started = time.monotonic()
        check = [self.job.ledger.check_catalog(self.job.tables.values())] if self._checks_first else []
        replies = await self.run_own([Command(b"begin isolation level read committed"), self.settings, *check, *then])
        backend, incarnation, *_ = replies[1].rows[0]
        self.session.backend = int(backend or 0)
        if self.job.incarnation not in (None, (incarnation or b"").decode()):
            raise Setback(Cause.RESTARTED, "the database has restarted or failed over")
        self._trip_seconds = min(self._trip_seconds, time.monotonic() - started)
        self.outcome.fixed_seconds += time.monotonic() - started

    async def execute(
        self,
        steps: Iterable[Step],
        before: Sequence[Command] = (),
        after: Sequence[Command] = (),
        reference_only: bool = False,
    ) -> None:
        """Raises Refused for what may be a write's fault, and Setback for what is not."""
        started, trips = time.monotonic(), self.session.trips
        try:
            execution = Execution(
                self.session, self.binder, None if reference_only or self._checks_first else self.session
            )
            self._tallies.append(await execution.run(steps, before, after))
        except Refused as refused:
            raise setback_for(refused.fault) or refused from None
        finally:
            spent = time.monotonic() - started
            travel = min((self.session.trips - trips) * self._trip_seconds, spent * 0.9)
            self.outcome.work_seconds += spent - travel
            self.outcome.fixed_seconds += travel

    async def attempt_alone(self, steps: Iterable[Step], commands: Sequence[Command] = ()) -> Fault | None:
        """Begin a transaction for one write, with constraints deferred as declared. A fault leaves it empty."""
        await self.begin(SAVE)
        try:
            await self.execute(steps, after=[*commands, IMMEDIATE, *_RESET, self.settings], reference_only=True)
        except Refused as refused:
            await self.run_own([UNDO])
            return refused.fault
        return None

    async def commit(
        self,
        parts: Sequence[Part],
        templates: Collection[Template] = (),
        digests: Collection[str] = (),
        failures: Sequence[Failure] = (),
    ) -> None:
        """`templates` and `digests` are those of the writes that succeeded. With no parts, this is a barrier."""
        job, outcome, started = self.job, self.outcome, time.monotonic()
        describer = Describer(self.session.connection.info.parameter_status("server_encoding") == "UTF8")
        verdicts = describer.verdicts(failures)

        def commands() -> Iterator[Command]:
            if job.tables and not self._checks_first:
                yield job.ledger.check_catalog(job.tables.values())
            if parts:
                yield job.ledger.claim(parts)
            else:
                yield job.ledger.barrier
            if digests:
                yield job.ledger.claim_keys(digests)
            yield from job.ledger.note_use(self.binder, templates)
            if failures:
                yield from job.ledger.keep_failed(self.binder, map(describer.row, failures))
                yield job.ledger.keep_verdicts(verdicts)
            yield Command(b"commit")

        await self.run_own(commands())
        self.session.connection.check_durable()
        for template in templates:
            template.table.uses_on_record.update(template.uses)
        outcome.verdicts += verdicts
        for part, fault in failures:
            outcome.failed[fault.sqlstate] += part.stop - part.start
        for tally in self._tallies:
            outcome.unmatched += tally.unmatched
            outcome.forms += tally.forms
        outcome.fixed_seconds += time.monotonic() - started

    async def taken_keys(self, digests: Collection[str]) -> set[str]:
        if not digests:
            return set()
        [reply] = await self.run_own([self.job.ledger.find_keys(digests)])
        return {(digest or b"").decode() for (digest,) in reply.rows}

    async def run_own(self, commands: Iterable[Command]) -> list[Reply]:
        """For the service's own statements, whose failure is never a write's fault."""
        try:
            return await self.session.run(commands)
        except Refused as refused:
            code = refused.fault.sqlstate
            cause, reason = _OWN_SETBACKS.get(code, (Cause.HELD, f"it cannot be recorded (SQLSTATE {code})"))
            raise setback_for(refused.fault) or Setback(cause, reason) from None
