"""Splits SQL or PL/pgSQL into tokens and statements, as far as is needed to see what it names. No I/O."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pgsluice.wire.names import MAX_NAME_BYTES

_TOKEN = re.compile(
    r"""(?P<space>\s+|--[^\n\r]*)
    | (?P<comment>/\*)
    | (?P<unknown>[uU]&")
    | (?P<string>[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$)
    | (?P<unclosed>\$(?:[^\W\d]\w*)?\$)
    | (?P<quoted>"(?:[^"]|"")*")
    | (?P<word>(?:[A-Za-z_]|[^\x00-\x7f])(?:[\w$]|[^\x00-\x7f])*)
    | (?P<symbol>\d+|:=|::|(?:(?!--|/\*)[-+*/<>=~!@\#%^&|`?])+|[^'"])
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    kind: Literal["word", "quoted", "string", "symbol"]
    text: str
    """A name is folded and cut as the server would."""

    @property
    def keyword(self) -> str:
        """Its text, unless it is quoted and so cannot be a keyword or an operator."""
        return self.text if self.kind in ("word", "symbol") else ""

    @property
    def name(self) -> str:
        return self.text if self.kind in ("word", "quoted") else ""


class Placed(NamedTuple):
    token: Token
    start: int
    end: int


class Unreadable(Exception):
    """The source uses something whose meaning cannot be seen from here."""


def tokens_of(source: str) -> Iterator[Token]:
    """Comments are dropped. Raises Unreadable."""
    return (each.token for each in placed_tokens_of(source))


def placed_tokens_of(source: str) -> Iterator[Placed]:
    at = 0
    while at < len(source):
        match = _TOKEN.match(source, at)
        if match is None or match["unknown"] or match["unclosed"]:
            raise Unreadable
        at = _end_of_comment(source, match.end()) if match["comment"] else match.end()
        if token := _token_of(match):
            yield Placed(token, match.start(), at)


def statements_of(source: str) -> list[list[Token]]:
    statements: list[list[Token]] = [[]]
    for token in tokens_of(source):
        if token.keyword == ";":
            statements.append([])
        else:
            statements[-1].append(token)
    return [statement for statement in statements if statement]


def index_of(tokens: list[Token], keywords: tuple[str, ...], start: int = 0) -> int:
    """The first of these keywords outside brackets, or the end."""
    depth = 0
    for at in range(start, len(tokens)):
        keyword = tokens[at].keyword
        if depth == 0 and keyword in keywords:
            return at
        depth += (keyword in ("(", "[")) - (keyword in (")", "]"))
    return len(tokens)


def _token_of(match: re.Match[str]) -> Token | None:
    text = match[0]
    if match["quoted"]:
        return Token("quoted", _cut(text[1:-1].replace('""', '"').encode()))
    if match["word"]:
        return Token("word", _cut(text.encode().lower()))  # The server folds only ASCII letters.
    if match["string"]:
        return Token("string", text)
    return Token("symbol", text) if match["symbol"] else None


def _end_of_comment(source: str, at: int) -> int:
    """Block comments nest."""
    depth = 1
    while depth:
        if (mark := _COMMENT_MARK.search(source, at)) is None:
            raise Unreadable
        depth, at = depth + (1 if mark[0] == "/*" else -1), mark.end()
    return at


def _cut(name: bytes) -> str:
    return name[:MAX_NAME_BYTES].decode(errors="ignore")
