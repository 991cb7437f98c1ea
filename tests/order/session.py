"""Takes the place of a worker's connection, below the product's own `Transactions`.

`Binder` and `Ledger` make commands that carry the model's objects where the real ones carry SQL. `Session` acts
those out on the model database, along with the product's BEGIN and COMMIT. It pauses before each
write, and on both sides of BEGIN and COMMIT. There another batch can step in, or a reply can be lost.
"""

from datetime import UTC, datetime
from types import SimpleNamespace

from order.catalog import table_with
from order.database import Violation
from order.tasks import Pause
from order.writes import Write
from pgsluice_writer.commit import locks, probe, transaction
from pgsluice_writer.commit.kept import KeptStatements
from pgsluice_writer.commit.supply import TICK
from pgsluice_writer.errors import ALREADY_APPLIED, CATALOG_CHANGED, Failed, Failure
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply

_NOTHING = Command(b"nothing")
_MODES = {"update": "delete", "no key update": "change", "key share": "refer"}
_EPOCH = datetime.fromtimestamp(0, UTC)


class Binder:
    def __init__(self, connection):
        pass

    def commands(self, statement, block, writes, returning=()):
        for row, index in zip(block.rows, writes, strict=False):
            if statement.verb == "call":
                yield Command(b"call", row, write=index)
                continue
            values = {column.name: value for column, value in zip(statement.columns, row, strict=True)}
            supplied = {column.name: values.pop(column.name) for column in statement.supplied}
            if "at" in supplied:
                supplied["at"] = (supplied["at"] - _EPOCH) // TICK
            write = Write(statement.shape.operation, statement.shape.table.name, values.pop("id"), values)
            yield Command(
                b"write", [write, supplied, statement.guards_stamps], write=index, wants_reply=not statement.inserts
            )


class Describer:
    def __init__(self, is_utf8):
        pass

    def row(self, failed):
        return failed

    def results(self, failures):
        return []


class Ledger:
    barrier = keep_retries_out = _NOTHING
    incarnation = name = None

    def __init__(self, claim=b"claim"):
        self._claim = claim

    @property
    def of_aside(self):
        return Ledger(b"claim_aside")

    def locked_among(self, rows, keys, waits):
        places = [(table_with(rows.relation), int(id)) for (id,) in keys]
        return Command(b"locked_among", [places, _MODES[rows.mode], waits], write=MANY_WRITES, wants_reply=True)

    def set_aside(self, writes, unless_locked):
        return Command(b"set_aside", writes)

    def draw_ids(self, sequence, count, largest, is_wanted):
        return Command(b"draw", [count if is_wanted else 0], wants_reply=True)

    def note_recorded(self, statements):
        pass

    def claim(self, parts):
        return Command(self._claim, parts)

    def claim_for_one(self, tag, lock_milliseconds, keeps_retries_out):
        return lambda part: Command(b"open_and_claim", [lock_milliseconds, self.claim([part])])

    def check_catalog(self, tables):
        return Command(b"check_catalog", list(tables))

    def find_keys(self, digests):
        return Command(b"find_keys", digests, wants_reply=True)

    def claim_keys(self, digests):
        return Command(b"claim_keys", sorted(digests))

    def keep_failed(self, binder, failures, ids):
        return [Command(b"keep_failed", list(failures))]

    def check_awaiting(self, tables):
        return _NOTHING

    note_awaiting = keep_followers = check_lost_uses = note_reach = check_awaiting

    def find_watched(self, sought):
        return Command(b"nothing", wants_reply=True)

    def keep_results(self, results):
        return _NOTHING

    def open_for_one(self, tag, lock_milliseconds):
        return _NOTHING

    def hold_receipts(self, parts):
        return []

    def note_use(self, binder, statements):
        return []


class Session:
    connection = SimpleNamespace(
        is_direct=True,
        incarnation="the only server",
        has_strict_default=False,
        has_array_nulls=True,
        backslash_escapes=False,
        deadlock_seconds=1,
        check_durable=lambda: None,
        info=SimpleNamespace(parameter_status=lambda name: "UTF8"),
    )
    reset_commands, blocked_by, trips, trip_seconds, backend = (), "", 0, 0, 0

    def __init__(self, database, queue, catalog):
        self._database, self._queue, self._catalog = database, queue, catalog
        self._open, self.kept = None, KeptStatements()

    @property
    def is_idle(self):
        return self._open is None

    async def run(self, commands, replies, by_name=False):
        for command in commands:
            try:
                rows = await _ACTIONS[b"nothing" if command.sql.startswith(b"lock table") else command.sql](
                    self, *command.values
                )
            except Violation as violation:
                self._open.abort()
                failure = Failure(violation.sqlstate, "a constraint is violated", is_of_parent=violation.is_of_parent)
                raise Failed(failure, command.write) from None
            if command.wants_reply:
                replies.append(Reply(1, [[str(value).encode() for value in row] for row in rows or ()]))

    async def replies(self, commands):
        await self.run(commands, replies := [])
        return replies

    async def run_apart(self, groups):
        errors = []
        for commands in groups:
            try:
                errors.append(await self.run(commands, []))
            except Failed as failed:
                errors.append(failed)
        return errors

    async def rollback(self):
        if self._open:
            self._open.close()
            self._open = None

    async def _begin(self):
        await Pause()
        assert self.is_idle
        self._open = self._database.begin()
        await Pause()

    async def _commit(self):
        await Pause()
        self._open.commit()
        self._open = None
        await Pause()

    async def _commit_and_chain(self):
        await self._commit()
        await self._begin()

    async def _start_afresh(self):
        await self.rollback()
        await self._begin()

    async def _nothing(self, *values):
        pass

    async def _settings(self, tag, lock_milliseconds):
        self._open.is_patient = int(lock_milliseconds or 0) >= locks.PATIENT_SECONDS * 1000
        return [[1, "the only server", self._open.began_at]]

    async def _draw(self, count):
        drawn = [self._database.next_value() for _ in range(count)]
        await Pause()
        return [[drawn]]

    async def _write(self, write, supplied, guards_stamps=False):
        await Pause()
        self._open.guards_stamps = guards_stamps
        await self._open.apply(write, supplied)

    async def _call(self, position):
        self._open.is_call = True
        await self._write(self._queue.message_at(position).writes[0], {})

    async def _claim(self, *parts):
        for part in parts:
            mark, (first, last) = (part.message.producer, part.message.channel), part.numbers
            if not await self._open.move_mark(mark, first, last):
                raise Violation(ALREADY_APPLIED)
            self._open.record(self._database.settled.append, self._queue.message_at(part.message.position))

    async def _open_and_claim(self, lock_milliseconds, claim):
        await self._settings("", lock_milliseconds)
        await _ACTIONS[claim.sql](self, *claim.values)

    async def _claim_aside(self, *parts):
        for part in parts:
            if not await self._open.claim_aside(part.number_of_message):
                raise Violation(ALREADY_APPLIED)
            self._open.record(self._database.settled.append, self._queue.message_at(part.message.position))

    async def _set_aside(self, *writes):
        self._open.record(self._database.aside.update, {each.number: each for each in writes})

    async def _locked_among(self, places, mode, waits):
        await Pause()
        if not self._database.may_look_first:
            return []
        return [[number] for number, place in enumerate(places, 1) if await self._open.is_locked(place, mode, waits)]

    async def _check_catalog(self, *tables):
        if not self._catalog.is_current(tables):
            raise Violation(CATALOG_CHANGED)

    async def _find_keys(self, *digests):
        await Pause()
        return [[digest] for digest in digests if digest in self._database.keys]

    async def _claim_keys(self, *digests):
        for digest in digests:
            await self._open.claim_key(digest)

    async def _keep_failed(self, *failures):
        for part, failure, _ in failures:
            position = part.message.position
            write = self._queue.message_at(position), part.numbers[0] - self._queue.firsts[position]
            self._open.record(self._database.failures.update, {write: failure.sqlstate})


_ACTIONS = {
    b"begin": Session._begin,
    b"commit": Session._commit,
    b"commit and chain": Session._commit_and_chain,
    b"rollback": Session.rollback,
    transaction._BEGIN.sql: Session._begin,
    transaction.IMMEDIATE.sql: Session._nothing,
    transaction._TAKE_ID.sql: Session._nothing,
    probe._START_AFRESH.sql: Session._start_afresh,
    probe._SETTINGS: Session._nothing,
    transaction._SETTINGS: Session._settings,
    b"draw": Session._draw,
    b"nothing": Session._nothing,
    b"write": Session._write,
    b"call": Session._call,
    b"claim": Session._claim,
    b"open_and_claim": Session._open_and_claim,
    b"claim_aside": Session._claim_aside,
    b"set_aside": Session._set_aside,
    b"locked_among": Session._locked_among,
    b"check_catalog": Session._check_catalog,
    b"find_keys": Session._find_keys,
    b"claim_keys": Session._claim_keys,
    b"keep_failed": Session._keep_failed,
}
