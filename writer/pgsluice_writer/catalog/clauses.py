"""Parts the source of a function into clauses: its statements, with PL/pgSQL's block structure taken off. No I/O."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pgsluice.wire.sql.tokens import Token, index_of, statements_of
from pgsluice_writer.catalog.builtins import CLOCK_FUNCTIONS, CLOCK_KEYWORDS

RECORDS = ("new", "old")
# The keyword that ends each kind of condition.
_CONDITIONS = {"if": "then", "elsif": "then", "elseif": "then", "when": "then", "case": "when"}
_CONDITIONS |= dict.fromkeys(("while", "for", "foreach"), "loop")
_TIME_IN_A_STRING = re.compile(r"\W*(now|today|tomorrow|yesterday)\b[^a-z]*", re.IGNORECASE)


class Clause(NamedTuple):
    kind: Literal["declaration", "condition", "handler", "assignment", "statement"]
    tokens: list[Token]

    @property
    def keywords(self) -> list[str]:
        return [token.keyword for token in self.tokens]

    @property
    def target(self) -> str | None:
        """The column, if the clause assigns to one of NEW."""
        tokens = self.tokens
        is_to_new = self.kind == "assignment" and tokens[0].name == "new" and tokens[1].keyword == "."
        return tokens[2].name if is_to_new else None

    @property
    def reads_clock(self) -> bool:
        for token, following in zip(self.tokens, [*self.keywords[1:], ""], strict=False):
            if token.keyword in CLOCK_KEYWORDS or (following == "(" and token.name in CLOCK_FUNCTIONS):
                return True
            if token.kind == "string" and _TIME_IN_A_STRING.fullmatch(token.text):
                return True
        return False


def clauses_of(source: str, language: str) -> list[Clause]:
    """Raises Unreadable."""
    statements = statements_of(source)
    return _plpgsql_clauses(statements) if language == "plpgsql" else [Clause("statement", each) for each in statements]


def _plpgsql_clauses(statements: list[list[Token]]) -> list[Clause]:
    """Some frameworks' triggers work on a copy of NEW, and return that. The copy is then read as NEW itself."""
    clauses = list(_clauses(statements))
    match clauses:
        case [Clause("declaration", [variable, kind]), Clause("assignment", [copy, _, new]), *rest]:
            uses_new = any(token.name == "new" for clause in rest for token in clause.tokens)
            if (kind.name, copy.name, new.name) == ("record", variable.name, "new") and not uses_new:
                return [Clause(kind, [new if each == copy else each for each in tokens]) for kind, tokens in rest]
    return clauses


def _clauses(statements: list[list[Token]]) -> Iterator[Clause]:
    """Take PL/pgSQL's block structure off the front of each statement."""
    is_declaring = False
    for tokens in statements:
        while tokens:
            head, rest = tokens[0].keyword, tokens[1:]
            if head in ("<<", "#"):  # A label, or an option for the compiler.
                tokens = tokens[3:]
            elif head in ("declare", "begin"):
                is_declaring, tokens = head == "declare", rest
            elif is_declaring:
                yield Clause("declaration", tokens)
                break
            elif head == "end":
                break
            elif head in ("else", "loop", "exception") and not _is_assignment(tokens):
                yield Clause("handler" if head == "exception" else "condition", [])
                tokens = rest
            elif head in _CONDITIONS and (end := index_of(tokens, (_CONDITIONS[head],), 1)) < len(tokens):
                yield Clause("condition", tokens[:end])
                tokens = tokens[end + (head != "case") :]
            else:
                yield Clause("assignment" if _is_assignment(tokens) else "statement", tokens)
                break


def _is_assignment(tokens: list[Token]) -> bool:
    return len(tokens) > 2 and bool(tokens[0].name) and tokens[1].keyword in (":=", "=", ".", "[")
