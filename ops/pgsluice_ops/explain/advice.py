"""`pgsluice advise`: the database's own writes, dearest first, and how the service would run each."""

import re
from collections.abc import Iterator
from functools import partial

import msgspec
import psycopg

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import quote_identifier
from pgsluice.wire.queries import shape_of
from pgsluice_ops.errors import CommandError
from pgsluice_ops.explain.ask import names_followed
from pgsluice_ops.explain.operations import Operation, operation_of, reasons_of
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.text import counted, duration
from pgsluice_writer.api.committing import Session, parsed_without_values, server_for_tool
from pgsluice_writer.api.tables import way_of
from pgsluice_writer.errors import Cause, Setback

_SCHEMA = """select nspname from pg_extension join pg_namespace n on n.oid = extnamespace
             where extname = 'pg_stat_statements'"""
_STATEMENTS = """
    select query, sum(calls)::int8, sum(total_exec_time + total_plan_time), sum(wal_bytes)::int8,
        sum(sum(total_exec_time + total_plan_time)) over ()
    from {schema}.pg_stat_statements
    where dbid = (select oid from pg_database where datname = current_database()) and toplevel and query is not null
    group by query order by 3 desc"""
_HOW_TO_GET_IT = (
    "add pg_stat_statements to shared_preload_libraries, restart the server, "
    "run `CREATE EXTENSION pg_stat_statements` in this database, and let the application run for a while"
)
_HIDDEN = "<insufficient privilege>"
# The service's own statements name their table in just this way, and an ORM's that it runs begin with their time zone.
_OF_THE_SERVICE = re.compile(
    r'(insert into|update|delete from) "[^"]+"\."[^"]+" as t |\bpgsluice_(own|source)\b|^/\* (UTC|\w+/[\w/+-]+) \*/ '
)
# The extension turns `interval '1 day'` into `interval $1`, which is no longer SQL.
_TYPED_CONSTANT = re.compile(r"\b(interval|date|time|timestamp|timestamptz|uuid|jsonb?) (\$\d+)", re.IGNORECASE)
_EXTRACTED_FIELD = re.compile(r"\bextract\s*\((\$\d+) from ", re.IGNORECASE)


class Advice(msgspec.Struct):
    query: str
    calls: int
    seconds: float
    share: float
    """Of the time of all the database's statements, reads included."""
    wal_bytes: int
    merges_repeats: bool
    reason: str
    """Why it would not merge, or that it would."""
    how: Operation | None
    """None if it would be refused, or its text cannot be parsed."""


async def advice_for(target: Target, limit: int) -> tuple[list[Advice], bool]:
    """Also returns whether the text of some statements is hidden from this role."""
    async with target.reading() as (connection, _):
        rows, advice = await _statements(connection), list[Advice]()
        for query, calls, milliseconds, wal_bytes, total in rows:
            if len(advice) < limit and (judged := await _judged(target, connection, query)):
                how, reason = judged
                cost = calls, milliseconds / 1000, milliseconds / (total or 1), wal_bytes
                advice.append(Advice(query, *cost, bool(how and how.merges_repeats), reason, how))
    return advice, any(query == _HIDDEN for query, *_ in rows)


def lines_of(advice: list[Advice]) -> Iterator[str]:
    if not advice:
        yield "pg_stat_statements has recorded no writes in this database yet."
    for rank, each in enumerate(advice, 1):
        if rank > 1:
            yield ""
        yield f"{rank}. {' '.join(each.query.split())[:400]}"
        calls = counted(each.calls, "call")
        yield f"  {calls} took {duration(each.seconds)}: {each.share:.0%} of all statements' time."
        yield from (f"  {line}" for line in (reasons_of(each.how) if each.how else [f"Not judged: {each.reason}."]))


async def _statements(connection: Connection) -> list[tuple[str, int, float, int, float]]:
    if not (found := await (await connection.execute(_SCHEMA)).fetchone()):
        raise CommandError(f"this database lacks the extension pg_stat_statements: {_HOW_TO_GET_IT}")
    try:
        cursor = await connection.execute(_STATEMENTS.replace("{schema}", quote_identifier(found[0])).encode())
    except psycopg.errors.ObjectNotInPrerequisiteState:
        raise CommandError(f"the server has not loaded pg_stat_statements: {_HOW_TO_GET_IT}") from None
    except psycopg.errors.UndefinedColumn:
        raise CommandError("pg_stat_statements is too old: run `ALTER EXTENSION pg_stat_statements UPDATE`") from None
    return await cursor.fetchall()


async def _judged(target: Target, connection: Connection, query: str) -> tuple[Operation | None, str] | None:
    """None if it is not the application's write to its own tables."""
    if _OF_THE_SERVICE.search(query):
        return None
    text = _EXTRACTED_FIELD.sub(r"pg_catalog.extract(\1, ", _TYPED_CONSTANT.sub(r"\2::\1", query))
    try:
        shape = shape_of(text, max(map(int, re.findall(r"\$(\d+)", text)), default=0))
    except InvalidWrite as error:
        return (None, str(error)) if re.match(r"\s*(insert|update|delete|merge)\b", query, re.IGNORECASE) else None
    server = server_for_tool(Session(connection), partial(target.tables_as_the_service, connection), target.name)
    try:
        statement = await parsed_without_values(server, shape)
    except Setback as setback:
        if setback.cause == Cause.CONNECTION:
            raise
        return None, f"it could not be parsed just now: {setback.reason}"
    if statement.table.forbidden:
        return None
    if failure := statement.failure:
        if failure.message.startswith("producers may not"):
            return None, failure.message
        return None, f"its text cannot be parsed without the values that it had ({failure.message})"
    way = way_of(statement, connection.has_strict_default)
    unmerged = way.unmerged_because or "only updates and upserts can be merged"
    reason = "repeated writes to one row would be merged" if way.merges_repeats else unmerged
    return operation_of(way, await names_followed(target, connection, [way])), reason
