"""asyncpg converts each value to its parameter's type in Python, where psycopg leaves that to the server."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

from sqlalchemy.util.concurrency import await_only

from pgsluice._queued.binding import Bound
from pgsluice._send.placeholders import Compiled
from pgsluice.errors import InvalidWrite
from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.sql.tokens import Unreadable, placed_tokens_of
from pgsluice.wire.text_forms import range_text

_NUMBER = re.compile(r"\$(\d+)")
_SAME_FOR_ANY_TYPE = frozenset({type(None), bool, int, str, bytes})
_ELEMENTS = {"tstzrange": "timestamptz", "tstzmultirange": "timestamptz", "numrange": "numeric"}


def with_asyncpg_values(sql: str, params: Sequence[Any], driver: Any) -> Bound:
    if not _SAME_FOR_ANY_TYPE.issuperset(map(type, params)):
        if not (types := _types_of_parameters(sql)):
            types[:] = [each.name for each in await_only(driver.prepare(sql, name="")).get_parameters()]
        params = [_converted(kind.strip("_[]"), value) for kind, value in zip(types, params, strict=True)]
    query = Compiled(_with_placeholders(sql), driver.get_settings().TimeZone, False)
    return Bound(query, {str(number): value for number, value in enumerate(params, 1)})


@cached_by_text
def _types_of_parameters(sql: str) -> list[str]:
    """The server is asked once for each text, and the list filled in."""
    return []


@cached_by_text
def _with_placeholders(sql: str) -> str:
    """Each $1 becomes %(1)s."""
    try:
        marks = [_NUMBER.match(sql, each.start) for each in placed_tokens_of(sql) if each.token.keyword == "$"]
    except Unreadable:
        raise InvalidWrite("the statement has a quote or a comment that does not end") from None
    pieces, start = [], 0
    for mark in filter(None, marks):
        pieces += [sql[start : mark.start()].replace("%", "%%"), f"%({mark[1]})s"]
        start = mark.end()
    return "".join(pieces) + sql[start:].replace("%", "%%")


def _converted(kind: str, value: Any) -> Any:
    """`kind` is the name of its type, or of an array's items."""
    if isinstance(value, list | tuple):
        items = [_converted(kind, each) for each in value]
        return f"{{{','.join(items)}}}" if kind.endswith("multirange") else items
    if hasattr(type(value), "isempty"):
        return range_text(value, partial(_converted, _ELEMENTS.get(kind, "")))
    if isinstance(value, date) and kind == "timestamptz":
        return (value if isinstance(value, datetime) else datetime.combine(value, time())).astimezone()
    if isinstance(value, datetime) and kind == "date":
        return value.date()
    if isinstance(value, float | Decimal) and kind in ("numeric", "int2", "int4", "int8"):
        return Decimal(value) if kind == "numeric" else int(value)
    return value.as_string().replace(" ", "") if type(value).__name__ == "BitString" else value
