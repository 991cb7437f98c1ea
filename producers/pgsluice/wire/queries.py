"""Gives a statement its shape, and so its channel.

A producer has no database to ask, so it looks for the names in the text. That only routes the write. The service has
PostgreSQL parse it, and refuses one that turns out to reach more than its shape says. A name too many costs nothing but
some ordering.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Mention, Name
from pgsluice.wire.shape import Shape, check_query, check_shape
from pgsluice.wire.sql.table_names import changes_in, sources_in
from pgsluice.wire.sql.tokens import Token, Unreadable, index_of, tokens_of

Function = TypeVar("Function", bound=Callable[..., Any])

VERBS = ("insert", "update", "delete", "merge")
# These often come before a bracket, and name no function that could reach a table.
_SYNTAX = {"all", "and", "any", "array", "as", "between", "by", "case", "cast", "coalesce", "conflict", "distinct"}
_SYNTAX |= {"else", "exists", "extract", "filter", "from", "greatest", "in", "insert", "join", "lateral", "least"}
_SYNTAX |= {"materialized", "not", "now", "nullif", "numeric", "on", "or", "over", "returning", "row", "select", "set"}
_SYNTAX |= {"statement_timestamp", "then", "timestamp", "union", "using", "values", "varchar", "when", "where"}

SHORT_TEXT_LENGTH = 2048


def cached_by_text(function: Function) -> Function:
    """For a function whose first argument is a statement's text. It keeps 48 MB of those at most."""
    for_short, for_long = lru_cache(maxsize=16_384)(function), lru_cache(maxsize=256)(function)

    @wraps(function)
    def cached(text: str | bytes, *others: Any) -> Any:
        return (for_short if len(text) <= SHORT_TEXT_LENGTH else for_long)(text, *others)

    return cast(Function, cached)


def shape_of(
    query: str,
    parameters: int,
    asks_for_rows: bool = True,
    guard: bool = False,
    time_zone: str = "",
    has_literals: bool = False,
) -> Shape:
    """`query` has $1, $2 and so on for its values. Raises InvalidWrite."""
    check_query(query)
    try:
        tokens = list(tokens_of(query))
    except Unreadable:
        raise InvalidWrite(f'{_start_of(query)} has a quote or comment that is not closed, or a name in U&""') from None
    main = tokens[index_of(tokens, VERBS) :]
    if not (tokens and tokens[0].keyword in (*VERBS, "with") and (table := _target_of(main))):
        raise InvalidWrite(f"{_start_of(query)} is not an INSERT, UPDATE, DELETE or MERGE, which is all that is taken")
    returns = asks_for_rows and index_of(main, ("returning",)) < len(main)
    mentions = tuple(sorted({*_tables_in(tokens, main, table), *_calls_in(tokens)}, key=str))
    shape = Shape(
        "execute",
        table,
        guard=guard,
        returning=("*",) * returns,
        query=query,
        parameters=parameters,
        mentions=mentions,
        time_zone=time_zone,
        has_literals=has_literals,
    )
    check_shape(shape)
    return shape


def _start_of(query: str) -> str:
    return f"the statement {' '.join(query.split()[:3])[:60]!r}"


def _target_of(tokens: list[Token]) -> Name | None:
    """The tokens start with a verb. Its table's name has three parts at most."""
    change = next(changes_in(tokens[:8]), None)
    return change.table if change and isinstance(change.table, Name) and change.table.name else None


def _tables_in(tokens: list[Token], main: list[Token], table: Name) -> Iterator[Mention]:
    read = list(sources_in(tokens))
    if main[0].keyword == "delete" and table in read:
        read.remove(table)
    starts = (at for at in range(1, len(tokens)) if tokens[at].keyword in VERBS and tokens[at - 1].keyword == "(")
    written = list(filter(None, (_target_of(tokens[at : at + 8]) for at in starts)))
    yield from (Mention("write", name) for name in written if name != table)
    yield from (Mention("read", name) for name in (*read, *written, *([table] if main[0].keyword == "merge" else ())))


def _calls_in(tokens: list[Token]) -> Iterator[Mention]:
    for at, token in enumerate(tokens[1:-1], 1):
        if not token.name or tokens[at + 1].keyword != "(":
            continue
        is_qualified = at > 2 and tokens[at - 1].keyword == "."
        before = tokens[at - (3 if is_qualified else 1)].keyword
        if before not in ("into", "as") and (is_qualified or token.keyword not in _SYNTAX):
            yield Mention("call", Name(tokens[at - 2].name or None if is_qualified else None, token.name))
