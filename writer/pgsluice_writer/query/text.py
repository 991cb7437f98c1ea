"""Compares, renames and cuts the texts of queries, token by token."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

from pgsluice.wire.names import quote_identifier
from pgsluice.wire.queries import VERBS, cached_by_text
from pgsluice.wire.sql.tokens import Placed, Unreadable, index_of, placed_tokens_of

_TIME_AS_TEXT = re.compile(r"\b(now|today|tomorrow|yesterday)\b", re.IGNORECASE)
_CLOCK_FUNCTIONS = ("now", "transaction_timestamp", "statement_timestamp")
_CLOCK_KEYWORDS = {"CURRENT_TIMESTAMP": "timestamptz", "LOCALTIMESTAMP": "timestamp"}
_CLOCK_KEYWORDS |= {"CURRENT_TIME": "timetz", "LOCALTIME": "time"}
# A parameter's `$` is no part of a name, or of a dollar quote's tag.
_PARAMETER = re.compile(r"(?<![\w$\x80-\U0010ffff])\$(\d+)")


@cached_by_text
def skeleton_of(query: str, backslash_escapes: bool = False) -> str:
    """Texts that have the same skeleton reach the same things.

    Where a backslash may hide a quote, our tokens might not be the server's, and so nothing is blanked.
    """
    may_escape = "\\" in query and (backslash_escapes or re.search("(?<![A-Za-z_])[eE]'", query))
    return query if may_escape else blanked(query) or query


def blanked(query: str) -> str:
    """The text without its comments, and with a question mark for each constant."""
    placed = _placed(query)
    pieces, at = [], 0
    for token, start, end in placed:
        gap, text = query[at:start], query[start:end]
        is_number = token.kind == "symbol" and text.isdigit() and query[start - 1 : start] != "$"
        pieces += [
            gap and ("\n" if "\n" in gap else " "),
            "'?'" if token.kind == "string" else "?" if is_number else text,
        ]
        at = end
    return "".join(pieces).strip()


def says_a_time(query: str) -> bool:
    """The server reads a constant such as 'now' when it parses, so no parse of such a text can be used twice."""
    return any(each.token.kind == "string" and _TIME_AS_TEXT.search(each.token.text) for each in _placed(query))


def names_in(query: str) -> set[str]:
    return {each.token.name for each in _placed(query)}


def with_names(query: str, new_names: Mapping[str, str]) -> str:
    """Whatever it spells with one of these names, it then spells with the new one."""
    renamed = ((each, new_names.get(each.token.name)) for each in _placed(query))
    return _spliced(query, ((each.start, each.end, quote_identifier(new)) for each, new in renamed if new))


def with_parameters(query: str, text_for: Callable[[int], str | None]) -> str:
    """`text_for` is given each parameter's position from 0. It goes by no tokens, and so changes strings too."""
    return _PARAMETER.sub(lambda match: text_for(int(match[1]) - 1) or match[0], query)


def with_own_parameters(canonical: str, text_for: Callable[[int], str | None]) -> str:
    """As `with_parameters`, but strings and quoted names are left as they are."""
    placed = _placed(canonical)
    pairs = ((sign, number) for sign, number in pairwise(placed) if sign.token.keyword == "$")
    changes = ((sign.start, number.end, text_for(int(number.token.text) - 1)) for sign, number in pairs)
    return _spliced(canonical, ((start, end, text) for start, end, text in changes if text))


def count_clocks(canonical: str) -> int:
    return len(list(_clocks_in(canonical)))


def with_clock(canonical: str, time: str) -> str:
    """`time` takes the place of `now()` and its relatives."""
    clocks = _clocks_in(canonical)
    return _spliced(canonical, ((start, end, f"(({time})::pg_catalog.{kind})") for start, end, kind in clocks))


def split_with(query: str) -> tuple[str, str]:
    """Its WITH, if it has one, and the rest, without any semicolons and comments at its end."""
    placed = _placed(query)
    while placed and placed[-1].token.keyword == ";":
        placed = placed[:-1]
    if (verb := index_of([each.token for each in placed], VERBS)) == len(placed):
        return "", query
    return query[: placed[verb - 1].end] if verb else "", query[placed[verb].start : placed[-1].end]


def _clocks_in(canonical: str) -> Iterator[tuple[int, int, str]]:
    """Where each starts and ends, and its type."""
    placed = _placed(canonical)
    texts = [canonical[each.start : each.end] for each in placed]
    for at, text in enumerate(texts):
        if text in _CLOCK_FUNCTIONS and texts[at + 1 : at + 3] == ["(", ")"] and texts[at - 1] != ".":
            yield placed[at].start, placed[at + 2].end, "timestamptz"
        elif text in _CLOCK_KEYWORDS:
            last = at + 3 if texts[at + 1 : at + 2] == ["("] else at  # It has a precision.
            yield placed[at].start, placed[last].end, _CLOCK_KEYWORDS[text] + "".join(texts[at + 1 : last + 1])


def _placed(query: str) -> list[Placed]:
    try:
        return list(placed_tokens_of(query))
    except Unreadable:
        return []


def _spliced(text: str, changes: Iterator[tuple[int, int, str]]) -> str:
    pieces, at = [], 0
    for start, end, new in changes:
        pieces += [text[at:start], new]
        at = end
    return "".join([*pieces, text[at:]])
