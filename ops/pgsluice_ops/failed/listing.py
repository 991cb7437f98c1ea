"""Reads failed writes: grouped by cause, one a line, or in full."""

import json
from collections.abc import Iterator
from datetime import datetime

import msgspec

from pgsluice_ops.failed.selection import Condition
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.text import counted, moment
from pgsluice_writer.batch import Message, Part
from pgsluice_writer.decode.body import count_rows, open_body
from pgsluice_writer.ledger import failures

# A list is for finding the cause. `failed show` has the whole message.
MAX_MESSAGE_LENGTH = 300

# The messages of these classes name a column or constraint. Others may quote a value, which is no part of the cause.
_CAUSE = """case when left(sqlstate, 2) in ('23', '42', '44') then message
             else regexp_replace(message, '".*"|[0-9]+', '', 'g') end"""
# A command that only reads does not migrate the tables. A name that the failed table lacks is then found here.
_WHERE_FORMAT_1_HAS_NONE = """(values (null, '{}'::jsonb, '{}'::jsonb, null::timestamptz, null, null, 0))
    absent(application, tags, settings, retried_at, retry_sqlstate, retry_message, followers)"""


class Cause(msgspec.Struct):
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
    followers: int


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
    followers: int
    """How many later writes have looked for a row that it would have created."""
    payload: object
    follower_writes: list[object] = []
    """Only `failed show` reads these."""


async def causes(target: Target, connection: Connection, where: Condition) -> list[Cause]:
    """The commonest first."""
    sql = f"""select destination, sqlstate, count(*), min(id), max(id), min(failed_at), max(failed_at),
                  array_agg(distinct operation), min(message),
                  array_remove(array_agg(distinct retry_sqlstate), null), sum(followers)
              from {_matching(where)} group by 1, 2, {_CAUSE} order by 3 desc, 4"""
    return [Cause(*row) for row in await target.fetch(connection, sql, *where.values)]


async def writes(target: Target, connection: Connection, where: Condition, limit: int | None) -> list[FailedWrite]:
    """The latest `limit`, oldest first."""
    sql = f"select * from {_matching(where)} order by id desc limit %s::int8"
    return [FailedWrite(*row) for row in reversed(await target.fetch(connection, sql, *where.values, limit))]


async def add_followers(target: Target, connection: Connection, found: list[FailedWrite]) -> None:
    if not (followed := {write.id: write for write in found if write.followers}):
        return
    sql = (
        "select failed_id, channel, body from {schema}.followers where failed_id = any(%s) order by position, sequence"
    )
    describer = failures.Describer(utf8=True)
    for failed_id, channel, body in await target.fetch(connection, sql, list(followed)):
        rows = count_rows(body)
        message = Message("", 1, rows, body, open_body(body, rows, channel), channel)
        row = describer.describe(Part(message, 0, rows))
        followed[failed_id].follower_writes.append({row.operation: json.loads(row.payload)})


def _matching(where: Condition) -> str:
    return f"""(select write.* from {_WHERE_FORMAT_1_HAS_NONE}, lateral (
                    select {", ".join(FailedWrite.__struct_fields__[:-1])} from {{schema}}.failed
                    where {where.sql}) write) writes"""


def cause_lines(found: list[Cause], limit: int) -> Iterator[str]:
    for cause in found[:limit]:
        ids = f"id {cause.last_id}" if cause.writes == 1 else f"first id {cause.first_id}, last id {cause.last_id}"
        what = f"{counted(cause.writes, 'write')} ({', '.join(cause.operations)})"
        yield f"{cause.destination}: {what}, SQLSTATE {cause.sqlstate}"
        yield f"  {shortened(cause.message)}"
        yield f"  {ids}, at {moment(cause.last_failed_at)}"
        if cause.retry_sqlstates:
            yield f"  when retried: {', '.join(cause.retry_sqlstates)}"
    if rest := found[limit:]:
        yield f"and {counted(len(rest), 'more cause')}, with {counted(sum(each.writes for each in rest), 'write')}"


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
        elif isinstance(value, dict):
            yield from [f"{key:<14} {json.dumps(value, ensure_ascii=False)}"] if value else []
        elif value is not None and (value or key != "followers"):
            yield f"{key:<14} {moment(value) if isinstance(value, datetime) else value}"


def shortened(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE_LENGTH else f"{message[:MAX_MESSAGE_LENGTH]}..."
