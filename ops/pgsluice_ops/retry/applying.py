"""Sends the transactions of one chunk of a retry, many in a round trip, and notes what became of each write.

A *stretch* of transactions goes down one pipeline. The server skips all that follows an error, so the order holds, and
the next stretch starts at the group that met it. A rehearsal runs the same statements under savepoints, and then rolls
the chunk back.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice_ops.retry.account import Account, Fate
from pgsluice_ops.retry.groups import group_of
from pgsluice_ops.retry.judging import GONE, KEPT_BACK, NOT_INSERTED, Judge, code_of, doubt_about, runs_of
from pgsluice_ops.retry.stored import Stored
from pgsluice_ops.target import Connection, Target
from pgsluice_writer.batch import Part
from pgsluice_writer.commit.execute import Execution
from pgsluice_writer.commit.savepoints import AS_IF_COMMITTED
from pgsluice_writer.commit.session import Session
from pgsluice_writer.errors import ALREADY_APPLIED, Cause, Failed, Failure, setback_for
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import MAX_TEXT_LENGTH, Describer, FailedWrite

# A row that stays locked for this many tries is left for the next retry.
MAX_TRIES = 3
_NO_PARENT = "23503"

_NOTE = """update {schema}.failed f set retried_at = now(), retry_sqlstate = x.code, retry_message = x.message
           from unnest(%s::int8[], %s::text[], %s::text[]) x(id, code, message) where f.id = x.id"""


class _Framing(NamedTuple):
    before_group: list[Command]
    after_group: list[Command]
    after_failure: list[Command]


_REAL = _Framing([], [Command(b"commit and chain")], [Command(b"rollback and chain")])
_SAVE, _RELEASE, _UNDO = (Command(verb + b" rehearsal") for verb in (b"savepoint", b"release", b"rollback to"))
_REHEARSED = _Framing([_SAVE], [*AS_IF_COMMITTED, _RELEASE], [_UNDO, _RELEASE])


class Applier:
    def __init__(
        self, target: Target, connection: Connection, describer: Describer, overwrites: bool, account: Account
    ) -> None:
        self._target, self._describer, self._overwrites, self._account = target, describer, overwrites, account
        self._session, self._binder, self._judge = (
            Session(connection),
            Binder(connection),
            Judge(target.name, overwrites),
        )
        self._rehearses = account.is_rehearsal
        self._framing = _REHEARSED if self._rehearses else _REAL
        self._settled: set[int | None] = set()
        """The ids of the failed writes whose fate is known."""
        self._stayed: list[tuple[int | None, Failure]] = []
        self._not_forward: set[Stored] = set()
        self._tries = Counter[int | None]()
        self._written: set[Hashable] = set()
        self._rolled_back: set[Hashable] = set()
        """The families of the tables that a rehearsal has written, in all and in its earlier chunks."""

    async def apply(self, writes: list[Stored]) -> None:
        await self._own([Command(b"begin")])
        start, length = 0, len(writes)
        while start < len(writes):
            groups = self._groups(writes[start : start + length])
            await self._drop_repeats(groups)
            done = await self._try(groups)
            length = 2 * length if done == len(groups) else max(1, done)
            while start < len(writes) and writes[start].id in self._settled:
                start += 1
        await self._end()

    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        """It is the `Runner` of its executions."""
        await self._session.run(commands, replies, by_name=True)

    def _groups(self, writes: list[Stored]) -> list[list[Stored]]:
        """It settles the writes that need no try, and stops short of a second use of an idempotency key."""
        groups: list[list[Stored]] = []
        taken, digests = set[Stored](), set[str]()

        def may_join(write: Stored) -> bool:
            is_spoken_for = write in taken or write in self._not_forward or write.id in self._settled
            return write.id is None or not (is_spoken_for or _digest(write) in digests or self._known_fate(write))

        for head in (each for each in writes if each not in taken and each.id not in self._settled):
            if known := self._known_fate(head):
                self._settle(head, *known)
            elif _digest(head) in digests:
                break
            else:
                groups.append(group := group_of(head, may_join))
                taken.update(each for each in group if each.id is not None)
                digests.update(filter(None, map(_digest, group)))
        return groups

    def _known_fate(self, write: Stored) -> tuple[Fate, Failure | None] | None:
        if write.failure:
            return "failed", write.failure
        if not self._overwrites and (doubt := doubt_about(write)):
            return "kept back", doubt
        if self._rehearses and any(run.statement.verb == "call" for run in runs_of(write)):
            return "unchecked", None
        return None

    async def _drop_repeats(self, groups: list[list[Stored]]) -> None:
        """A write whose key has been used is only removed. Its followers then find no row of its making."""
        if keyed := {digest: each for group in groups for each in group if (digest := _digest(each))}:
            [reply] = await self._own([self._target.ledger().find_keys(keyed)])
            for (used,) in reply.rows:
                keyed[(used or b"").decode()].units = []

    async def _try(self, groups: list[list[Stored]]) -> int:
        """Returns how many of them were applied."""
        execution, members = Execution(self, self._binder), list[tuple[int, Stored]]()
        try:
            for number, group in enumerate(groups):
                members += [(number, each) for each in group]
                await self._add(execution, group, len(members) - len(group))
            await execution.finish()
        except Failed as failed:
            done, write = members[failed.write or 0]
            self._note_applied(groups[:done])
            await self._own([*self._framing.after_failure, *self._resets_after(groups[done])])
            self._note_failure(write, groups[done], failed)
            return done
        self._note_applied(groups)
        return len(groups)

    async def _add(self, execution: Execution, group: list[Stored], first: int) -> None:
        """Every command names a write, so that an error shows which groups have committed."""
        ledger = self._target.ledger()
        execution.add_own(_of_write(first, [*self._framing.before_group, *self._judge.opening(group)]))
        for index, each in enumerate(group, first):
            if each.id is None and self._rehearses:
                continue
            if each.failure:  # A follower that fails becomes a failed write.
                kept = self._describer.row(FailedWrite(Part(each.message, 0, 1), each.failure, runs_of(each)))
                execution.add_own(_of_write(first, ledger.keep_failed(self._binder, [kept])))
                continue
            if digest := _digest(each):
                execution.add_own(_of_write(index, [ledger.claim_keys([digest])]))
            await self._judge.add(execution, each, index)
        execution.add_own(_of_write(first, [*self._framing.after_group, *self._resets_after(group)]))

    def _resets_after(self, group: list[Stored]) -> list[Command]:
        """They are committed, so that a later write which rolls back does not bring the session's state back."""
        leaves_state = code_of(group).leaves_state and not self._rehearses
        return [*self._session.reset_commands, *_REAL.after_group] if leaves_state else []

    def _note_applied(self, groups: list[list[Stored]]) -> None:
        for write in (each for group in groups for each in group):
            self._written.update(*(run.statement.table.families for run in runs_of(write)))
            if write.id is not None:
                self._settle(write, "applied" if write.units else "repeat", None)
            elif write.failure:
                self._account.failed_followers += 1
            else:
                self._account.followers += 1

    def _note_failure(self, write: Stored, group: list[Stored], failed: Failed) -> None:
        head, setback = group[0], setback_for(failed)
        if setback and setback.cause not in (Cause.LOCKED, Cause.CONFLICT) and not setback.may_be_size:
            raise setback
        if setback and self._tries[head.id] < MAX_TRIES:
            self._tries[head.id] += 1
        elif write is head and (others := [each for each in group[1:] if each.id is not None]):
            self._not_forward.update(others)  # The transaction's own statements may have failed for one of those.
        elif failed.failure.sqlstate == ALREADY_APPLIED:
            self._settled.add(head.id)  # Another operator has retried or discarded it.
            self._account.total -= 1
        elif write is head or setback:
            self._settle(head, *self._fate_after(head, failed.failure))
        elif write.id is None:
            write.failure = failed.failure
        else:
            self._not_forward.add(write)

    def _fate_after(self, write: Stored, failure: Failure) -> tuple[Fate, Failure | None]:
        tables = [run.statement.table for run in runs_of(write)]
        is_related = any(not self._rolled_back.isdisjoint(each.families | each.ancestors) for each in tables)
        if is_related and failure.sqlstate in (GONE, NOT_INSERTED, _NO_PARENT):
            return "unchecked", None  # It may need a row that an earlier chunk has made and rolled back.
        if reason := KEPT_BACK.get(failure.sqlstate):
            return "kept back", Failure(failure.sqlstate, reason)
        return "failed", failure

    def _settle(self, write: Stored, fate: Fate, reason: Failure | None) -> None:
        self._settled.add(write.id)
        self._account.add(write, fate, reason)
        if reason:
            self._stayed.append((write.id, reason))

    async def _end(self) -> None:
        stayed, self._stayed, self._not_forward = self._stayed, [], set()
        if self._rehearses:
            await self._own([Command(b"rollback")])
            self._rolled_back |= self._written
            return
        await self._own([self._target.ledger().barrier, Command(b"commit")])
        self._session.connection.check_durable()
        rows = [(each, why.sqlstate, self._describer.clean(why.message[:MAX_TEXT_LENGTH])) for each, why in stayed]
        if rows:
            await self._target.fetch(self._session.connection, _NOTE, *map(list, zip(*rows, strict=True)))

    async def _own(self, commands: Iterable[Command]) -> list[Reply]:
        try:
            await self._session.run(commands, replies := list[Reply]())
        except Failed as failed:
            raise setback_for(failed) or failed from None
        return replies


def _digest(write: Stored) -> str | None:
    return write.units[0].digest if write.units else None


def _of_write(index: int, commands: Iterable[Command]) -> Iterator[Command]:
    return (replace(each, write=index) for each in commands)
