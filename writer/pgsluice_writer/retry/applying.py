"""Sends the transactions of one chunk of a retry, many in a round trip, and notes what became of each write.

A *stretch* of transactions goes down one pipeline. The server skips all that follows an error, so the order holds, and
the next stretch starts at the group that met it. A rehearsal runs the same statements under savepoints, and then rolls
the chunk back.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice_writer.batch import Part
from pgsluice_writer.commit.execute import Execution
from pgsluice_writer.commit.savepoints import RELEASE, SAVE, UNDO
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import set_local
from pgsluice_writer.commit.stretches import Stretches
from pgsluice_writer.commit.transaction import COMMIT, IMMEDIATE
from pgsluice_writer.errors import ALREADY_APPLIED, Cause, Failed, Failure, setback_for
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import MAX_TEXT_LENGTH, Describer, FailedWrite
from pgsluice_writer.ledger.records import Ledger
from pgsluice_writer.retry.account import Account, Fate
from pgsluice_writer.retry.groups import group_of, left_behind
from pgsluice_writer.retry.judging import Judge, Mode, reason_not_to_try, reason_to_keep_back
from pgsluice_writer.retry.looking import Looker
from pgsluice_writer.retry.matching import CANNOT_FOLLOW, NOT_KEPT
from pgsluice_writer.retry.stored import GONE, NOT_INSERTED, Stored, code_of

# A row that stays locked for this many tries is left for the next retry.
MAX_TRIES = 3
_NO_PARENT = "23503"
# These are a bad value, a missing one, and a check. Any other error may come from how other rows stand now.
_OF_THE_ROW_ITSELF = ("22", "23502", "23514")


class _Framing(NamedTuple):
    before_group: list[Command]
    after_group: list[Command]
    after_failure: list[Command]


_BEGIN, _ROLLBACK = Command(b"begin"), Command(b"rollback")
# A COMMIT that fails leaves no transaction to chain from.
_REAL = _Framing([], [Command(b"commit and chain")], [_ROLLBACK, _BEGIN])
_REHEARSED = _Framing([SAVE], [RELEASE], [UNDO, RELEASE])
# For a write that does not end its transaction. Its deferred triggers must fire while its own settings are in force.
_AS_IF_COMMITTED = [IMMEDIATE, Command(b"set constraints all deferred")]


class Applier:
    def __init__(self, session: Session, ledger: Ledger, describer: Describer, mode: Mode, account: Account) -> None:
        self._session, self._ledger, self._describer, self._account = session, ledger, describer, account
        self._mode, self._rehearses = mode, account.is_rehearsal
        self._binder, self._judge, self._looker = (
            Binder(session.connection),
            Judge(ledger, mode),
            Looker(session, ledger.name),
        )
        self._framing = _REHEARSED if self._rehearses else _REAL
        self._settled: set[int] = set()
        """The ids of the failed writes whose fate is known."""
        self._stayed: list[tuple[int, Failure]] = []
        self._not_forward: set[Stored] = set()
        self._failing: dict[tuple[Stored, Stored], Failure | None] = {}
        """The followers that fail after each head, with the failure to record. One with None is left out."""
        self._tries = Counter[int]()
        self._written: set[Hashable] = set()
        self._rolled_back: set[Hashable] = set()
        """The families of the tables that a rehearsal has written, in all and in its earlier chunks."""

    async def apply(self, writes: list[Stored]) -> None:
        writes = [each for each in writes if each.id not in self._settled]
        verdicts = {} if self._mode == "overwrite" else await self._looker.verdicts(writes, self._mode)
        for write, sqlstate in verdicts.items():
            self._settle(write, *self._fate_after(write, Failure(sqlstate, "")))
        await self._own([_BEGIN])
        writes, start = [each for each in writes if each not in verdicts], 0
        stretches = Stretches(len(writes))
        while start < len(writes):
            groups = self._groups(writes[start : start + stretches.length])
            await self._drop_repeats(groups)
            if (done := await self._try(groups)) == len(groups):
                stretches.note_success(stretches.length)
            else:
                stretches.note_trouble_after(done)
            while start < len(writes) and writes[start].id in self._settled:
                start += 1
        await self._end()

    async def run(self, commands: Iterable[Command], replies: list[Reply]) -> None:
        """It is the `Runner` of its executions."""
        await self._session.run(commands, replies, by_name=True)

    def _groups(self, writes: list[Stored]) -> list[list[Stored]]:
        """It settles the writes that need no try, and stops where the next groups depend on how these end."""
        groups: list[list[Stored]] = []
        taken, digests = set[Stored](), set[str]()

        def may_join(write: Stored) -> bool:
            if write.is_follower:
                return not write.failure and all(run.statement.table.has_versions for run in write.runs)
            is_spoken_for = write in taken or write in self._not_forward or write.id in self._settled
            return not (is_spoken_for or write.digest in digests or self._known_fate(write))

        for head in (each for each in writes if each not in taken and each.id not in self._settled):
            if known := self._known_fate(head):
                self._settle(head, *known)
            elif head.digest in digests:
                break
            else:
                group = [head] if head.doubt and self._mode != "overwrite" else group_of(head, may_join)
                groups.append(list(self._with_failures(group)))
                taken.update(each for each in group if not each.is_follower)
                digests.update(filter(None, (each.digest for each in group)))
                if any(each.id not in self._settled for each in left_behind(group)):
                    break
        return groups

    def _with_failures(self, group: list[Stored]) -> Iterator[Stored]:
        for each in group:
            if (group[0], each) not in self._failing:
                yield each
            elif failure := self._failing[group[0], each]:
                yield replace_fields(each, failure=failure)

    def _known_fate(self, write: Stored) -> tuple[Fate, Failure | None] | None:
        if write.failure:
            return "failed", write.failure
        if reason := reason_not_to_try(write, self._mode):
            return "kept back", reason
        if self._rehearses and any(run.statement.verb == "call" for run in write.runs):
            return "unchecked", None
        return None

    async def _drop_repeats(self, groups: list[list[Stored]]) -> None:
        """A write whose key has been used is only removed. Its followers then find no row of its making."""
        if keyed := {digest: each for group in groups for each in group if (digest := each.digest)}:
            [reply] = await self._own([self._ledger.find_keys(keyed)])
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
        execution.add_own(_of_write(first, [*self._framing.before_group, *self._judge.opening(group)]))
        for index, each in enumerate(group, first):
            if each.failure:  # A follower that fails becomes a failed write.
                kept = self._describer.row(FailedWrite(Part(each.message, 0, 1), each.failure, each.runs))
                execution.add_own(_of_write(first, self._ledger.keep_failed(self._binder, [kept], {})))
                continue
            if each.digest:
                execution.add_own(_of_write(index, [self._ledger.claim_keys([each.digest])]))
            await self._judge.add(execution, each, index, is_followed=each is not group[-1])
            if self._rehearses or len(group) > 1:
                settings = [name for run in each.runs for name in run.settings]
                reset = [set_local(dict.fromkeys(settings), index)] if settings else []
                execution.add_own(_of_write(index, [*_AS_IF_COMMITTED, *reset]))
        execution.add_own(_of_write(first, [*self._framing.after_group, *self._resets_after(group)]))

    def _resets_after(self, group: list[Stored]) -> list[Command]:
        """They are committed, so that a later write which rolls back does not bring the session's state back."""
        leaves_state = code_of(group).leaves_state and not self._rehearses
        return [*self._session.reset_commands, *_REAL.after_group] if leaves_state else []

    def _note_applied(self, groups: list[list[Stored]]) -> None:
        for write in (each for group in groups for each in left_behind(group)):
            write.doubt = NOT_KEPT
        for write in (each for group in groups for each in group):
            self._written.update(*(run.statement.table.families for run in write.runs))
            if not write.is_follower:
                self._settle(write, "applied" if write.units else "repeat", None)
            elif write.failure:
                self._account.failed_followers += 1
            else:
                self._account.followers.add(write.place)

    def _note_failure(self, write: Stored, group: list[Stored], failed: Failed) -> None:
        head, setback = group[0], setback_for(failed)
        if setback and setback.cause not in (Cause.LOCKED, Cause.CONFLICT) and not setback.may_be_size:
            raise setback
        if setback and self._tries[head.id] < MAX_TRIES:
            self._tries[head.id] += 1
        elif write is head and (others := [each for each in group[1:] if not each.is_follower]):
            self._not_forward.update(others)  # The transaction's own statements may have failed for one of those.
        elif failed.failure.sqlstate == ALREADY_APPLIED:
            self._settled.add(head.id)  # Another operator has retried or discarded it.
            self._account.total -= 1
        elif write is head or setback:
            self._settle(head, *self._fate_after(head, failed.failure))
        elif write.is_follower:
            self._note_failed_follower(head, write, failed.failure)
        else:
            self._not_forward.add(write)

    def _note_failed_follower(self, head: Stored, follower: Stored, failure: Failure) -> None:
        """It becomes a failed write only if it would have failed at its own time too, and has changed no other row."""
        is_of_the_row = failure.sqlstate.startswith(_OF_THE_ROW_ITSELF) and not failure.is_general
        if is_of_the_row and follower.runs[0].statement.finds_one_row:
            self._failing[head, follower] = failure
        elif self._mode == "overwrite":
            self._failing[head, follower] = None
        else:
            self._settle(head, "kept back", CANNOT_FOLLOW)

    def _fate_after(self, write: Stored, failure: Failure) -> tuple[Fate, Failure | None]:
        tables = [run.statement.table for run in write.runs]
        is_related = any(not self._rolled_back.isdisjoint(each.families | each.ancestors) for each in tables)
        if is_related and failure.sqlstate in (GONE, NOT_INSERTED, _NO_PARENT):
            return "unchecked", None  # It may need a row that an earlier chunk has made and rolled back.
        if reason := reason_to_keep_back(write, failure.sqlstate):
            return "kept back", reason
        return "failed", failure

    def _settle(self, write: Stored, fate: Fate, reason: Failure | None) -> None:
        self._settled.add(write.id)
        self._account.add(write, fate, reason)
        if reason:
            self._stayed.append((write.id, reason))

    async def _end(self) -> None:
        stayed, self._stayed, self._not_forward, self._failing = self._stayed, [], set(), {}
        if self._rehearses:
            await self._own([_ROLLBACK])
            self._rolled_back |= self._written
            return
        rows = [(each, why.sqlstate, self._describer.clean(why.message[:MAX_TEXT_LENGTH])) for each, why in stayed]
        await self._own([*([self._ledger.note_retried(rows)] if rows else ()), self._ledger.barrier, COMMIT])
        self._session.connection.check_durable()

    async def _own(self, commands: Iterable[Command]) -> list[Reply]:
        try:
            return await self._session.replies(commands)
        except Failed as failed:
            raise setback_for(failed) or failed from None


def _of_write(index: int, commands: Iterable[Command]) -> Iterator[Command]:
    return (replace(each, write=index) for each in commands)
