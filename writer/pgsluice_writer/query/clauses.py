"""Cuts the canonical text of an INSERT, UPDATE or DELETE into its clauses, and puts them together again.

The server prints every keyword in capitals, quotes any name that has some, and brackets every expression. So a keyword
outside all brackets can only begin a clause:

    UPDATE posts p SET likes = (p.likes + $1), seen = now() WHERE (p.id = $2) RETURNING p.likes
"""

from collections.abc import Iterator
from typing import NamedTuple

from pgsluice.wire.sql.tokens import placed_tokens_of
from pgsluice_writer.query.text import split_with


class Clauses(NamedTuple):
    ctes: str
    head: str
    """Its verb and its table."""
    alias: str
    """What its expressions call that table."""
    columns: tuple[str, ...] = ()
    source: str = ""
    conflict: str = ""
    """These three are an insert's. The last runs from ON CONFLICT up to any SET."""
    assignments: tuple[str, ...] = ()
    joined: str = ""
    """Its FROM or USING."""
    where: str = ""
    returning: str = ""

    def __str__(self) -> str:
        parts = [self.ctes, self.head, self.columns and f"({', '.join(self.columns)})", self.source, self.conflict]
        parts += [self.assignments and f"SET {', '.join(self.assignments)}", self.joined]
        parts += [self.where and f"WHERE {self.where}", self.returning and f"RETURNING {self.returning}"]
        return " ".join(str(part) for part in parts if part)

    @property
    def rows(self) -> list[list[str]]:
        """The expressions of each row of its VALUES."""
        if self.source == "DEFAULT VALUES":
            return [[]]
        return [items_of(row[1:-1]) for row in items_of(self.source.removeprefix("VALUES"))]


def clauses_of(canonical: str) -> Clauses:
    ctes, rest = split_with(canonical)
    rest, returning = _cut(rest, "RETURNING")
    if not rest.startswith("INSERT"):
        rest, where = _cut(rest, "WHERE")
        joins = "FROM" if rest.startswith("UPDATE") else "USING"
        rest, joined = _cut(rest, joins)
        head, assignments = _cut(rest, "SET")
        joined = joined and f"{joins} {joined}"
        return Clauses(ctes, head, _alias(head), (), "", "", tuple(items_of(assignments)), joined, where, returning)
    rest, conflict = _cut(rest, "CONFLICT")
    conflict, assignments = _cut(conflict, "SET")
    assignments, where = _cut(assignments, "WHERE")
    head, columns, source = _insert_parts(rest.removesuffix("ON").strip() if conflict else rest)
    conflict = conflict and f"ON CONFLICT {conflict}"
    return Clauses(
        ctes, head, _alias(head), columns, source, conflict, tuple(items_of(assignments)), "", where, returning
    )


def items_of(listed: str) -> list[str]:
    """Cuts at the commas that are outside all brackets."""
    commas = [start for text, start, _ in _outer_tokens(listed) if text == ","]
    spans = zip([-1, *commas], [*commas, len(listed)], strict=True)
    return [item for start, end in spans if (item := listed[start + 1 : end].strip())]


def _insert_parts(text: str) -> tuple[str, tuple[str, ...], str]:
    starts = (each for each in _outer_tokens(text) if each[0] in ("(", "DEFAULT", "OVERRIDING", "SELECT", "WITH"))
    first, start, _ = next(starts)
    if first != "(":
        return text[:start].strip(), (), text[start:]
    end = next(end for token, _, end in _outer_tokens(text) if token == ")")
    return text[:start].strip(), tuple(items_of(text[start + 1 : end - 1])), text[end:].strip()


def _alias(head: str) -> str:
    return list(_outer_tokens(head))[-1][0]


def _cut(text: str, keyword: str) -> tuple[str, str]:
    for token, start, end in _outer_tokens(text):
        if token == keyword:
            return text[:start].strip(), text[end:].strip()
    return text, ""


def _outer_tokens(text: str) -> Iterator[tuple[str, int, int]]:
    """Each as it is spelled, with where it starts and ends. The outermost brackets are among them."""
    depth = 0
    for token, start, end in placed_tokens_of(text):
        depth -= token.keyword in (")", "]")
        if depth == 0:
            yield text[start:end], start, end
        depth += token.keyword in ("(", "[")
