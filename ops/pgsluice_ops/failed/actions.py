"""Retries and discards failed writes: each shows what it will do, asks, and is audited."""

import time
from collections.abc import Sequence
from dataclasses import replace

from pgsluice.wire.names import StreamName, check_identifier, parse_destination
from pgsluice_coordinator.history import record_action
from pgsluice_ops.errors import CommandError, ExitCode
from pgsluice_ops.failed import telling
from pgsluice_ops.failed.listing import Group, group_lines, groups
from pgsluice_ops.failed.retrying import count_overwrites, reading, retry, tidy
from pgsluice_ops.failed.selection import HAS_COLUMN, Selection, among
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.terminal import confirm, say, say_aside
from pgsluice_ops.text import counted, pairs_of
from pgsluice_writer.api.retrying import Account, Corrections, Mode
from pgsluice_writer.api.tables import Key

NO_MATCH = "No failed write matches."
# With their question, these fit one screen.
SHOWN_GROUPS = 5
PROGRESS_SECONDS = 1.0

# The writes that may create a row. An increment does so if it was sent with `create`, and then has `creates_in`.
_CREATES = """operation in ('insert', 'upsert') or creates_in <> '{}'
              or payload @? '$[*].query ? (@ like_regex "insert" flag "i")'
              or (operation = 'transaction' and payload @? '$[*] ? (@.operation == "insert" || @.operation ==
              "upsert")')"""


def corrections_of(
    renames: Sequence[str], drops: Sequence[str], values: Sequence[str], tables: Sequence[str]
) -> Corrections:
    columns: dict[str, str | None] = {**pairs_of(renames, "--rename OLD=NEW"), **dict.fromkeys(drops)}
    new_values = pairs_of(values, "--set COLUMN=VALUE", may_be_empty=True)
    for name in (*columns, *filter(None, columns.values()), *new_values):
        check_identifier(name, "the column")
    names = pairs_of(tables, "--table OLD=NEW").items()
    return Corrections(columns, new_values, {parse_destination(old): parse_destination(new) for old, new in names})


async def retry_writes(
    target: Target,
    selection: Selection,
    corrections: Corrections,
    *,
    mode: Mode,
    dry_run: bool,
    yes: bool,
    reason: str | None,
) -> None:
    async with target.reading() as (_, installed):
        if not installed:
            say(NO_MATCH)
            return
    async with target.changing() as connection:
        if not (ids := await selection.fixed(target, connection)):
            say(NO_MATCH)
            return
        corrections = await _checked(target, connection, ids, corrections)
        found = await _show(target, connection, ids)
        risks = await _risks(target, connection, ids, corrections, mode)
        risks += [telling.UNCHECKED_CALL] if any(group.operations == ["call"] for group in found) else []
        if risks and not (yes or dry_run):
            confirm(f"{'. '.join(risks)}. Retry?")
        elif risks:
            say(*(f"{risk}." for risk in risks))
        if not dry_run:
            # Beforehand, since many writes take many transactions, and the command may be interrupted.
            action = f"failed retry{'' if mode == 'safe' else f' --{mode}'}: {_audited(ids, found)}{corrections}"
            await record_action(connection, target.name, action, reason)
        account = await _retry_with_progress(target, connection, ids, corrections, mode, dry_run)
    say("", *telling.account_lines(account), *["Nothing was changed."] if dry_run else [])
    if account.stayed and not dry_run:
        raise CommandError(telling.advice(account), ExitCode.INCOMPLETE)


async def discard_writes(target: Target, selection: Selection, yes: bool, reason: str | None) -> None:
    async with target.changing() as connection:
        if not (ids := await selection.fixed(target, connection)):
            return say(NO_MATCH)
        found = await _show(target, connection, ids)
        if followers := await _count_followers(target, connection, ids):
            say(f"{counted(followers, 'later write')} may be for their rows: `pgsluice failed show` has them.")
        if not yes:
            confirm(f"Delete {counted(len(ids), 'write')} for good?")
        where = among(ids)
        async with connection.transaction():
            sql = f"""with gone as (delete from {{schema}}.failed where {where.sql} returning id)
                      select array(select id from gone order by id)"""
            [(gone,)] = await target.fetch(connection, sql, *where.values)
            if gone:
                await record_action(connection, target.name, f"failed discard: {_audited(gone, found)}", reason)
        await tidy(target, connection)
    return say(f"Discarded {counted(len(gone), 'write')}.")


async def _show(target: Target, connection: Connection, ids: list[int]) -> list[Group]:
    found = await groups(target, connection, among(ids))
    say(*group_lines(found, SHOWN_GROUPS))
    return found


async def _risks(
    target: Target, connection: Connection, ids: list[int], corrections: Corrections, mode: Mode
) -> list[str]:
    creating = f"select 1 from {{schema}}.failed where {among(ids).sql} and ({_CREATES}) limit 1"
    risks = [telling.NO_TRACE] if await target.fetch(connection, creating, ids) else []
    if mode == "overwrite":
        risks.append(telling.overwriting(*await count_overwrites(target, connection, ids, corrections)))
    return risks


async def _count_followers(target: Target, connection: Connection, ids: list[int]) -> int:
    places: set[tuple[int, int]] = set()
    if await target.fetch(connection, "select 1 from {schema}.followers limit 1"):
        async for writes, _ in reading(target, connection, ids, Corrections()):
            places.update(follower.place for each in writes for follower in each.followers)
    return len(places)


async def _retry_with_progress(
    target: Target, connection: Connection, ids: list[int], corrections: Corrections, mode: Mode, dry_run: bool
) -> Account:
    account, shown_at = Account(dry_run, len(ids)), time.monotonic()

    def show_progress() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= PROGRESS_SECONDS:
            shown_at = time.monotonic()
            say_aside(telling.progress(account))

    try:
        await retry(target, connection, ids, corrections, mode, account, show_progress)
    except BaseException:
        say_aside(f"Stopped after at least {telling.progress(account)}. Repeat the command to go on.")
        raise
    return account


async def _checked(target: Target, connection: Connection, ids: list[int], corrections: Corrections) -> Corrections:
    """One that concerns none of the writes is a slip, unless it sets a column that one of their tables has."""
    where = f"from {{schema}}.failed where {among(ids).sql}"
    lacking = [
        column
        for column in corrections.columns_named
        if not await target.fetch(connection, f"select 1 {where} and {HAS_COLUMN} limit 1", ids, column)
    ]
    channels = await target.fetch(connection, f"select distinct channel {where}", ids)
    names = {name for (channel,) in channels for name in StreamName.parse(channel).names}
    for table in corrections.tables:
        if not any(map(table.may_be, names)):
            raise CommandError(f"none of these writes is to {table}: `pgsluice failed list` shows their tables")
    wanted: set[Key] = {*names, *corrections.tables.values()} if lacking else set()
    tables = (await target.tables_as_the_service(connection, wanted)).values() if wanted else ()
    for column in lacking:
        if column in corrections.columns or not any(column in table.columns for table in tables):
            raise CommandError(f"none of these writes has a column {column!r}: `pgsluice failed show ID` lists theirs")
    return replace(corrections, added={column: corrections.values[column] for column in lacking})


def _audited(ids: list[int], found: list[Group]) -> str:
    kinds = list(dict.fromkeys(f"{group.destination} {group.sqlstate}" for group in found))
    named = ", ".join(kinds[:SHOWN_GROUPS] + ["..."] * (len(kinds) > SHOWN_GROUPS))
    span = f"id {ids[0]}" if len(ids) == 1 else f"ids from {ids[0]} to {ids[-1]}"
    return f"{counted(len(ids), 'write')}, {span} ({named})"
