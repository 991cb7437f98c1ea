"""Finds the names that stand where SQL expects a table, and what each statement does to its target. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pgsluice.wire.names import Name
from pgsluice.wire.sql.tokens import Token, index_of

Event = Literal["insert", "update", "delete"]
EVENTS: tuple[Event, ...] = ("insert", "update", "delete")

_STARTS_A_QUERY = {"select", "values", "with", "perform", "insert", "update", "delete", "merge"}
_ENDS_A_FROM_LIST = {"where", "group", "having", "window", "order", "limit", "offset", "fetch", "for", "into", "when"}
_ENDS_A_FROM_LIST |= {"union", "intersect", "except", "returning", "set", "conflict", *_STARTS_A_QUERY}
# UPDATE also appears in FOR UPDATE, FOR NO KEY UPDATE, DO UPDATE and MERGE's THEN UPDATE.
_BEFORE_OTHER_UPDATES = {"for", "key", "do", "then"}


class Change(NamedTuple):
    """What one statement in some code does to its target. Source has names for things, and a stored tree numbers."""

    table: Name | int
    event: Event
    columns: frozenset[str] | frozenset[int] | None = None
    """Those that it gives values. None if it may give any of them a value, or its default."""


@dataclass
class _Level:
    """The tokens within one pair of brackets."""

    is_a_query: bool
    """Otherwise its FROM is a function's, as in `extract(day from at)`."""
    is_in_from_list: bool = False


def tables_in(tokens: list[Token]) -> Iterator[Name]:
    """Those of FROM, JOIN and USING, less the queries that a WITH defines."""
    defined = _defined_by_with(tokens)
    return (name for name in sources_in(tokens) if name.schema or name.name not in defined)


def sources_in(tokens: list[Token]) -> Iterator[Name]:
    keywords = [token.keyword for token in tokens]
    levels, expects_table = [_Level(is_a_query=True)], False
    for at, word in enumerate(keywords):
        level = levels[-1]
        if expects_table and word in ("only", "lateral"):
            continue
        if expects_table and tokens[at].name and word not in (*_STARTS_A_QUERY, "rows", "table"):
            name, end = _name_at(tokens, at)
            if keywords[end : end + 1] != ["("]:
                yield name
        if word in ("(", "["):
            levels.append(_Level(is_a_query=expects_table, is_in_from_list=expects_table))
            continue
        if word in (")", "]") and len(levels) > 1:
            levels.pop()
        elif word in _ENDS_A_FROM_LIST:
            level.is_a_query, level.is_in_from_list = level.is_a_query or word in _STARTS_A_QUERY, False
        starts_list = word == "from" and level.is_a_query and keywords[at - 1] not in ("distinct", "rows")
        is_second_table = word == "using" and not {"delete", "merge"}.isdisjoint(keywords[:at])
        level.is_in_from_list |= starts_list
        expects_table = starts_list or word in ("join", "table") or (word == "," and level.is_in_from_list)
        expects_table |= is_second_table and keywords[at + 1 : at + 2] != ["("]


def changes_in(tokens: list[Token]) -> Iterator[Change]:
    keywords = [token.keyword for token in tokens]
    # DEFAULT may stand for any value, so the columns that the statement names then say nothing.
    names_values, inserted = "default" not in keywords, None
    for at, (before, word, following) in enumerate(zip(["", *keywords], keywords, keywords[1:], strict=False)):
        if (word, following) == ("insert", "into"):
            inserted, end = _name_at(tokens, at + 2)
            yield Change(inserted, "insert", _inserted_columns(tokens, end) if names_values else None)
        elif (before, word) == ("do", "update") and inserted:
            yield Change(inserted, "update", _set_columns(tokens, at) if names_values else None)
        elif word == "update" and before not in _BEFORE_OTHER_UPDATES:
            yield Change(_name_at(tokens, at + 1)[0], "update", _set_columns(tokens, at) if names_values else None)
        elif (word, following) == ("delete", "from"):
            yield Change(_name_at(tokens, at + 2)[0], "delete")
        elif (word, following) == ("merge", "into"):
            yield from (Change(_name_at(tokens, at + 2)[0], event) for event in EVENTS)


def _name_at(tokens: list[Token], at: int) -> tuple[Name, int]:
    """Also returns the index of the token after it."""
    if _keyword_at(tokens, at) == "only":
        at += 1
    parts = [token.name for token in tokens[at : at + 1]] or [""]
    while _keyword_at(tokens, at + 1) == "." and at + 2 < len(tokens):
        parts.append(tokens[at := at + 2].name)
    return Name(parts[-2] if len(parts) > 1 else None, parts[-1]), at + 1


def _defined_by_with(tokens: list[Token]) -> set[str]:
    """Each is followed by `as (`, `as materialized` or `as not materialized`, perhaps after a list of columns."""
    defined = set()
    for at, token in enumerate(tokens):
        if token.name and _keyword_at(tokens, at - 1) in ("with", "recursive", ","):
            end = index_of(tokens, (")",), at + 2) + 1 if _keyword_at(tokens, at + 1) == "(" else at + 1
            if _keyword_at(tokens, end) == "as" and _keyword_at(tokens, end + 1) in ("(", "materialized", "not"):
                defined.add(token.name)
    return defined


def _inserted_columns(tokens: list[Token], at: int) -> frozenset[str] | None:
    if _keyword_at(tokens, at) == "as":
        at += 2
    if _keyword_at(tokens, at) != "(":
        return None
    listed = tokens[at + 1 : index_of(tokens, (")",), at + 1)]
    is_plain_list = all(token.keyword == "," for token in listed[1::2])
    return frozenset(token.name for token in listed[::2]) if is_plain_list else None


def _set_columns(tokens: list[Token], at: int) -> frozenset[str] | None:
    """The names left of each `=` in the SET list. Any more than that would only cost speed."""
    at, columns = index_of(tokens, ("set",), at), set[str]()
    while _keyword_at(tokens, at) in ("set", ","):
        equals = next((index for index in range(at, len(tokens)) if tokens[index].keyword.startswith("=")), None)
        if equals is None:
            return None
        columns.update(token.name for token in tokens[at + 1 : equals])
        at = index_of(tokens, (",", "where", "returning", ")"), equals)
    return frozenset(columns) or None


def _keyword_at(tokens: list[Token], at: int) -> str:
    return tokens[at].keyword if 0 <= at < len(tokens) else ""
