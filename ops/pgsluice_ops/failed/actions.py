"""Retries and discards failed writes: each shows what it will do, asks, and is audited."""

from collections.abc import Sequence

from pgsluice.wire.names import check_identifier
from pgsluice_coordinator.history import record_action
from pgsluice_ops.actions.retry import Renames, drafts_of, retry
from pgsluice_ops.errors import CommandError, ExitCode
from pgsluice_ops.failed.listing import Cause, cause_lines, causes
from pgsluice_ops.failed.selection import Selection, among
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.terminal import confirm, say, warn
from pgsluice_ops.text import counted

NO_MATCH = "No failed write matches."
# With their question, these fit one screen.
SHOWN_CAUSES = 6
# A body can be large, so a rehearsal holds only this many at once.
REHEARSAL_WRITES = 256
# An insert meets a conflict instead of overwriting, and an increment adds to whatever is there.
_HARMLESS = {"insert", "increment", "unreadable"}

_HAS_COLUMN = """jsonb_path_exists(payload,
    '$[*] ? (@."values".keyvalue().key == $c || @."where".keyvalue().key == $c)', jsonb_build_object('c', %s::text))"""


def parse_renames(texts: Sequence[str]) -> Renames:
    renames: dict[str, str] = {}
    for text in texts:
        old, _, new = text.partition("=")
        if not (old and new) or old in renames:
            raise CommandError(f"cannot rename by {text!r}: use --rename OLD=NEW, once for each column")
        for name in (old, new):
            check_identifier(name, "the column")
        renames[old] = new
    return renames


async def rehearse_retry(target: Target, selection: Selection, renames: Renames) -> None:
    async with target.reading() as (connection, installed):
        if not (ids := await selection.fixed(target, connection) if installed else []):
            return say(NO_MATCH)
        unreadable = await _rehearse(target, connection, ids, renames)
        risk = _risk(await _show(target, connection, ids))
    say(f"Would queue {counted(len(ids) - len(unreadable), 'write')} again. Nothing was changed.")
    for warning in filter(None, [risk, unreadable and _unreadable(unreadable)]):
        warn(str(warning))
    return None


async def retry_writes(target: Target, selection: Selection, renames: Renames, yes: bool, reason: str | None) -> None:
    async with target.changing() as connection:
        await target.check_queue(connection)
        if not (ids := await selection.fixed(target, connection)):
            return say(NO_MATCH)
        if renames:
            await _rehearse(target, connection, ids, renames)
        found = await _show(target, connection, ids)
        if (risk := _risk(found)) and not yes:
            confirm(f"{risk}. Retry?")
        renaming = "".join(f", renaming {old} to {new}" for old, new in renames.items())
        # Beforehand, since many writes take many transactions, and the command may be interrupted.
        await record_action(connection, target.name, f"failed retry: {_audited(ids, found)}{renaming}", reason)
        queued, unreadable = await retry(target, connection, ids, renames)
    say(f"Queued {counted(queued, 'write')} again. Any that fail again come back under new ids.")
    if unreadable:
        raise CommandError(_unreadable(unreadable), ExitCode.INCOMPLETE)
    return None


async def discard_writes(target: Target, selection: Selection, yes: bool, reason: str | None) -> None:
    async with target.changing() as connection:
        if not (ids := await selection.fixed(target, connection)):
            return say(NO_MATCH)
        found = await _show(target, connection, ids)
        if not yes:
            confirm(f"Delete {counted(len(ids), 'write')} for good?")
        where = among(ids)
        async with connection.transaction():
            sql = f"""with gone as (delete from {{schema}}.failed where {where.sql} returning id)
                      select array(select id from gone order by id)"""
            [(gone,)] = await target.fetch(connection, sql, *where.values)
            if gone:
                await record_action(connection, target.name, f"failed discard: {_audited(gone, found)}", reason)
    return say(f"Discarded {counted(len(gone), 'write')}.")


async def _show(target: Target, connection: Connection, ids: list[int]) -> list[Cause]:
    found = await causes(target, connection, among(ids))
    say(*cause_lines(found, SHOWN_CAUSES))
    return found


async def _rehearse(target: Target, connection: Connection, ids: list[int], renames: Renames) -> list[int]:
    """Raises if a renaming cannot be right. Returns the ids of writes that cannot be read."""
    for old in renames:
        sql = f"select 1 from {{schema}}.failed where {among(ids).sql} and {_HAS_COLUMN} limit 1"
        if not await target.fetch(connection, sql, ids, old):
            raise CommandError(f"none of these writes has a column {old!r}: `pgsluice failed show ID` lists theirs")
    unreadable = []
    for start in range(0, len(ids), REHEARSAL_WRITES):
        where = among(ids[start : start + REHEARSAL_WRITES])
        sql = f"select id, channel, body from {{schema}}.failed where {where.sql}"
        rows = await target.fetch(connection, sql, *where.values)
        unreadable += [each for each, channel, body in rows if not drafts_of(channel, body, "rehearsal", renames)]
    return unreadable


def _risk(found: list[Cause]) -> str | None:
    risky = sorted({operation for cause in found for operation in cause.operations} - _HARMLESS)
    return f"A late {' or '.join(risky)} can overwrite newer data" if risky else None


def _unreadable(ids: list[int]) -> str:
    return (
        f"{counted(len(ids), 'write')} cannot be read, and so cannot be retried: "
        f"see `pgsluice failed show {min(ids)}`, and discard what is of no use"
    )


def _audited(ids: list[int], found: list[Cause]) -> str:
    kinds = list(dict.fromkeys(f"{cause.destination} {cause.sqlstate}" for cause in found))
    named = ", ".join(kinds[:SHOWN_CAUSES] + ["..."] * (len(kinds) > SHOWN_CAUSES))
    span = f"id {ids[0]}" if len(ids) == 1 else f"ids from {ids[0]} to {ids[-1]}"
    return f"{counted(len(ids), 'write')}, {span} ({named})"
