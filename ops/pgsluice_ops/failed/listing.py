"""Reads failed writes: grouped by cause, one a line, or in full."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from operator import attrgetter

import msgspec

from pgsluice_ops.failed.retrying import reading
from pgsluice_ops.failed.selection import GROUP, Condition
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.text import counted, moment
from pgsluice_writer.api.records import Describer
from pgsluice_writer.api.retrying import Corrections
from pgsluice_writer.batch import Part

# A list is for finding the cause. `failed show` has the whole message.
MAX_MESSAGE_LENGTH = 300


class Group(msgspec.Struct):
    """Writes of one operation to one destination, which failed for one cause."""

    group: str
    destination: str
    sqlstate: str
    writes: int
    first_id: int
    last_id: int
    first_failed_at: datetime
    last_failed_at: datetime
    operations: list[str]
    message: str
    """That of one of them."""
    retry_sqlstates: list[str]
    """How the last retries ended, of those that have had one."""
    filter: str = ""
    """The options that choose just these writes."""


class Overwritten(msgspec.Struct):
    failed_id: int
    destination: str
    overwritten_at: datetime
    held: object


class FailedWrite(msgspec.Struct):
    id: int
    destination: str
    operation: str
    sqlstate: str
    message: str
    detail: str | None
    hint: str | None
    accepted_at: datetime
    failed_at: datetime
    producer: str
    application: str | None
    tags: dict[str, object]
    settings: dict[str, str]
    retried_at: datetime | None
    retry_sqlstate: str | None
    retry_message: str | None
    """How its last retry ended."""
    payload: object
    follower_writes: list[object] = []
    present_rows: list[object] | None = None
    """Only `failed show` reads these two. The rows are those that a write which was kept back would find now."""


async def groups(target: Target, connection: Connection, where: Condition, options: Sequence[str] = ()) -> list[Group]:
    """The commonest first. `options` are the filters that `where` stands for."""
    sql = f"""select {GROUP}, destination, sqlstate, count(*), min(id), max(id), min(failed_at), max(failed_at),
                  array_agg(distinct operation), min(message), array_remove(array_agg(distinct retry_sqlstate), null)
              from {{schema}}.failed where {where.sql} group by 1, 2, 3 order by 4 desc, 5"""
    found = [Group(*row) for row in await target.fetch(connection, sql, *where.values)]
    for each in found:
        each.filter = " ".join([f"--group {each.group}", *options])
    return found


async def writes(target: Target, connection: Connection, where: Condition, limit: int | None) -> list[FailedWrite]:
    """The latest `limit`, oldest first."""
    columns = ", ".join(FailedWrite.__struct_fields__[:-2])
    sql = f"select {columns} from {{schema}}.failed where {where.sql} order by id desc limit %s::int8"
    return [FailedWrite(*row) for row in reversed(await target.fetch(connection, sql, *where.values, limit))]


async def add_details(target: Target, connection: Connection, found: list[FailedWrite]) -> None:
    by_id, describer = {write.id: write for write in found}, Describer(utf8=True)
    async for chunk, looker in reading(target, connection, list(by_id), Corrections()):
        for stored in chunk:
            ordered = sorted(stored.followers, key=attrgetter("place"))
            described = (describer.describe(Part(each.message, 0, 1)) for each in ordered)
            by_id[stored.id].follower_writes = [{each.operation: json.loads(each.payload)} for each in described]
        kept_back = [each for each in chunk if (by_id[each.id].retry_sqlstate or "").startswith("SL1")]
        for stored, rows in (await looker.present_rows(kept_back)).items():
            by_id[stored.id].present_rows = rows


async def overwritten(target: Target, connection: Connection, limit: int | None) -> list[Overwritten]:
    """The latest `limit`, oldest first."""
    sql = """select failed_id, destination, overwritten_at, held::text from {schema}.overwritten
             order by id desc limit %s::int8"""
    rows = reversed(await target.fetch(connection, sql, limit))
    return [Overwritten(failed_id, table, at, json.loads(held, parse_float=str)) for failed_id, table, at, held in rows]


def group_lines(found: list[Group], limit: int, with_filters: bool = False) -> Iterator[str]:
    for group in found[:limit]:
        ids = f"id {group.last_id}" if group.writes == 1 else f"first id {group.first_id}, last id {group.last_id}"
        what = f"{counted(group.writes, 'write')} ({group.operations[0]})"
        yield f"{group.destination}: {what}, SQLSTATE {group.sqlstate}"
        yield f"  {shortened(group.message)}"
        yield f"  {ids}, at {moment(group.last_failed_at)}"
        if group.retry_sqlstates:
            yield f"  when retried: {', '.join(group.retry_sqlstates)}"
        if with_filters:
            yield f"  to choose them: {group.filter}"
    if rest := found[limit:]:
        yield f"and {counted(len(rest), 'more group')}, with {counted(sum(each.writes for each in rest), 'write')}"


def overwritten_line(row: Overwritten) -> str:
    held = json.dumps(row.held, ensure_ascii=False)
    return f"{moment(row.overwritten_at)}  {row.destination}, by id {row.failed_id}: {held}"


def write_line(write: FailedWrite) -> str:
    what = f"{write.operation} {write.destination}"
    retried = f"; when retried, {write.retry_sqlstate}: {shortened(write.retry_message)}" if write.retry_message else ""
    return f"{write.id}  {moment(write.failed_at)}  {write.sqlstate}  {what}: {shortened(write.message)}{retried}"


def write_in_full(write: FailedWrite) -> Iterator[str]:
    for key, value in msgspec.structs.asdict(write).items():
        if key == "payload":
            yield key
            yield from (f"  {line}" for line in json.dumps(value, indent=2, ensure_ascii=False).split("\n"))
        elif key == "follower_writes":
            yield from (f"followed by    {json.dumps(each, ensure_ascii=False)}" for each in value)
        elif key == "present_rows" and value is not None:
            yield from (f"row now        {json.dumps(each, ensure_ascii=False)}" for each in value)
            yield from [] if value else ["row now        there is none"]
        elif isinstance(value, dict):
            yield from [f"{key:<14} {json.dumps(value, ensure_ascii=False)}"] if value else []
        elif value is not None:
            yield f"{key:<14} {moment(value) if isinstance(value, datetime) else value}"


def shortened(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE_LENGTH else f"{message[:MAX_MESSAGE_LENGTH]}..."
