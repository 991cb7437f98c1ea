"""What psycopg, psycopg2 and asyncpg each make of a statement and its values."""

import re
from datetime import datetime
from decimal import Decimal
from typing import Any

from pgsluice._queued.binding import Bound, with_adapters, with_constants
from pgsluice._send.placeholders import Compiled, template_of
from pgsluice.errors import InvalidWrite
from pgsluice.sqlalchemy.recording import Statement
from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.sql.tokens import Unreadable, placed_tokens_of
from pgsluice.wire.text_forms import range_text

_NUMBER = re.compile(r"\$(\d+)")


def bound(statement: Statement) -> Bound:
    sql, params, connection = statement
    dialect, driver = connection.dialect, connection.connection.driver_connection
    if dialect.name != "postgresql" or dialect.driver not in _BINDERS:
        raise InvalidWrite(f"queued works on psycopg, psycopg2 and asyncpg, and not on {dialect.driver}")
    ready = _BINDERS[dialect.driver](sql, params, driver)
    table = template_of(ready.query, "row", ready.values is not None).layout.shape.table
    if table.schema is None and dialect.default_schema_name != "public":
        raise InvalidWrite(
            f"{table}: this connection looks for it in the schema {dialect.default_schema_name!r}, and the service "
            "may not: give the table its schema, or use schema_translate_map"
        )
    return ready


def _for_psycopg(sql: str, params: Any, driver: Any) -> Bound:
    return with_adapters(sql, params, driver.info.parameter_status("TimeZone"), lambda: driver)


def _for_psycopg2(sql: str, params: Any, driver: Any) -> Bound:
    def quote(value: Any) -> str:
        with driver.cursor() as cursor:
            return str(cursor.mogrify("%s", [value]), "utf-8")

    return with_constants(sql, params, driver.get_parameter_status("TimeZone"), quote)


def _for_asyncpg(sql: str, params: Any, driver: Any) -> Bound:
    text, uses = _with_placeholders(sql)
    values = [_as_asyncpg_sends(params[at], cast) for at, cast in uses]
    return Bound(Compiled(text, driver.get_settings().TimeZone, False), values)


@cached_by_text
def _with_placeholders(sql: str) -> tuple[str, list[tuple[int, str]]]:
    """The text with %s for each $1, $2 and so on. For each, which value it takes, and the text that follows it."""
    try:
        marks = [_NUMBER.match(sql, each.start) for each in placed_tokens_of(sql) if each.token.keyword == "$"]
    except Unreadable:
        raise InvalidWrite("the statement has a quote or a comment that does not end") from None
    gaps, uses, start = [], [], 0
    for mark in filter(None, marks):
        gaps.append(sql[start : mark.start()])
        start = mark.end()
        uses.append((int(mark[1]) - 1, sql[start : start + 32].upper()))
    return "%s".join(gap.replace("%", "%%") for gap in [*gaps, sql[start:]]), uses


def _as_asyncpg_sends(value: Any, cast: str) -> Any:
    """It converts a value to the parameter's type in Python, where psycopg leaves that to the server."""
    if isinstance(value, list | tuple):
        return [_as_asyncpg_sends(each, cast) for each in value]
    if isinstance(value, datetime) and re.match(r"::TIMESTAMP(\(\d\))? WITH TIME", cast):
        return value.astimezone()
    if isinstance(value, float) and cast.startswith(("::NUMERIC", "::DECIMAL")):
        return Decimal(value)
    return range_text(value) if hasattr(type(value), "isempty") else value


_BINDERS = {"psycopg": _for_psycopg, "psycopg2": _for_psycopg2, "asyncpg": _for_asyncpg}
