"""What the source of a function in SQL or PL/pgSQL says that it can do. No I/O.

This is no parser. A function cannot reach a table or another function without naming it, unless it uses EXECUTE.
So it is enough to find its clauses, check how each begins against a short list, and collect their names. A name
that is taken for more than it is costs speed, and never data.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from pgsluice_writer.catalog.builtins import CLOCK_FUNCTIONS, CLOCK_KEYWORDS
from pgsluice_writer.catalog.tokens import Token, Unreadable, index_of, statements_of, tokens_of

# These statements cannot tell one transaction from another. Any other gets a transaction for each write.
_LISTED = {"select", "values", "with", "insert", "update", "delete", "merge", "perform", "("}
_LISTED |= {"return", "raise", "assert", "null", "exit", "continue", "get"}
# These are not listed, but reach only what they name. Any other, such as ALTER, may reach every table.
_BOUNDED = {
    "set",
    "reset",
    "notify",
    "lock",
    "truncate",
    "refresh",
    "analyze",
    "open",
    "fetch",
    "move",
    "close",
    "call",
}
_CHANGES_ROWS = {"insert", "update", "delete", "merge"}
_COMES_BEFORE_A_TABLE = {"from", "join", "using", "table", *_CHANGES_ROWS}
_SYSTEM_COLUMNS = {"xmin", "xmax", "cmin", "cmax", "ctid"}
# The keyword that ends each kind of condition.
_CONDITIONS = {"if": "then", "elsif": "then", "elseif": "then", "when": "then", "case": "when"}
_CONDITIONS |= dict.fromkeys(("while", "for", "foreach"), "loop")
_TIME_IN_A_STRING = re.compile(r"\W*(now|today|tomorrow|yesterday)\b[^a-z]*", re.IGNORECASE)
_RECORDS = ("new", "old")


class Clause(NamedTuple):
    kind: Literal["declaration", "condition", "handler", "assignment", "statement"]
    tokens: list[Token]


@dataclass
class Reading:
    is_unbounded: bool = False
    """It may reach tables that it does not name."""
    unlisted: str | None = None
    """The first construct that is not on the list."""
    leaves_state: bool = False
    catches_errors: bool = False
    changes_rows: bool = False
    words: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=set)
    """Names after a dot. `row.name` can also mean the function `name(row)`."""
    qualified: set[tuple[str, str]] = field(default_factory=set)
    """Each of those with the name before its dot, which may be a schema's."""
    operators: set[str] = field(default_factory=set)
    maybe_read: set[str] = field(default_factory=set)
    maybe_written: set[str] = field(default_factory=set)
    reads_clock: bool = False
    # The rest describes it as a BEFORE row trigger.
    assigned: set[str] | None = field(default_factory=set)
    """The columns of NEW that it may set. None means any."""
    stamps: set[str] = field(default_factory=set)
    """The columns that it sets from the clock. It is empty if the time may flow anywhere else."""
    does_more_than_stamp: bool = False


@lru_cache(maxsize=4096)
def read_source(source: str, language: str) -> Reading:
    """The result is shared, and must not be changed."""
    try:
        statements = statements_of(source)
    except Unreadable:
        return Reading(is_unbounded=True, unlisted="text that cannot be read", assigned=None)
    is_plpgsql = language == "plpgsql"
    clauses = _plpgsql_clauses(statements) if is_plpgsql else [Clause("statement", each) for each in statements]
    reading = Reading()
    for clause in clauses:
        _note_construct(reading, clause)
        _note_names(reading, clause)
    reading.assigned = _assigned_columns(clauses)
    reading.stamps = _stamped_columns(clauses)
    reading.does_more_than_stamp = not all(_only_stamps(clause, reading.stamps) for clause in clauses)
    return reading


def may_see(source: str, columns: frozenset[str]) -> bool:
    """Whether a trigger in PL/pgSQL could let the value of one of its row's columns flow anywhere."""
    try:
        clauses = _plpgsql_clauses(statements_of(source))
    except Unreadable:
        return True
    return any(_is_other_use(clause, at, columns, False) for clause in clauses for at in range(len(clause.tokens)))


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


def _note_construct(reading: Reading, clause: Clause) -> None:
    keywords = [token.keyword for token in clause.tokens]
    unlisted = next((word for word in keywords if word in _SYSTEM_COLUMNS), None)
    if clause.kind == "handler":
        unlisted, reading.catches_errors = "an exception handler", True
    elif "execute" in keywords:
        unlisted, reading.is_unbounded = "EXECUTE", True
    elif clause.kind == "statement" and keywords[0] not in _LISTED:
        unlisted, reading.leaves_state = keywords[0].upper(), reading.leaves_state or keywords[0] != "notify"
        makes_temporary_table = keywords[0] == "create" and not {"temp", "temporary"}.isdisjoint(keywords[1:3])
        reading.is_unbounded |= keywords[0] not in _BOUNDED and not makes_temporary_table
        reading.is_unbounded |= keywords[0] == "truncate" and "cascade" in keywords
    reading.unlisted = reading.unlisted or unlisted


def _note_names(reading: Reading, clause: Clause) -> None:
    tokens, names = clause.tokens, set()
    for at, token in enumerate(tokens):
        is_field = at > 1 and tokens[at - 1].keyword == "."
        if token.kind == "symbol":
            reading.operators.add(token.text)
        elif token.name and is_field:
            reading.fields.add(token.name)
            if qualifier := tokens[at - 2].name:
                reading.qualified.add((qualifier, token.name))
        if token.name and not (is_field and tokens[at - 2].name in _RECORDS):
            names.add(token.name)
        if token.name and [each.keyword for each in tokens[at + 1 : at + 2]] == ["("]:
            reading.calls.add(token.name)
    keywords = {token.keyword for token in tokens}
    is_unlisted = clause.kind == "statement" and tokens[0].keyword not in _LISTED
    changes_rows = not _CHANGES_ROWS.isdisjoint(keywords)
    reading.words |= names
    reading.reads_clock |= _reads_clock(tokens)
    reading.changes_rows |= changes_rows
    if changes_rows or is_unlisted:
        reading.maybe_written |= names
    elif not _COMES_BEFORE_A_TABLE.isdisjoint(keywords):
        reading.maybe_read |= names


def _reads_clock(tokens: list[Token]) -> bool:
    for at, token in enumerate(tokens):
        is_called = [each.keyword for each in tokens[at + 1 : at + 2]] == ["("]
        if token.keyword in CLOCK_KEYWORDS or (is_called and token.name in CLOCK_FUNCTIONS):
            return True
        if token.kind == "string" and _TIME_IN_A_STRING.fullmatch(token.text):
            return True
    return False


def _target(clause: Clause) -> str | None:
    """The column, if the clause assigns to one of NEW."""
    tokens = clause.tokens
    is_to_new = clause.kind == "assignment" and tokens[0].name == "new" and tokens[1].keyword == "."
    return tokens[2].name if is_to_new else None


def _assigned_columns(clauses: list[Clause]) -> set[str] | None:
    assigned = set()
    for clause in clauses:
        keywords, names = [t.keyword for t in clause.tokens], [t.name for t in clause.tokens]
        if column := _target(clause):
            assigned.add(column)
        elif _may_replace_the_row(clause, keywords, names):
            return None
    return assigned


def _may_replace_the_row(clause: Clause, keywords: list[str], names: list[str]) -> bool:
    """Returning OLD only leaves the row as it was, provided that nothing is ever assigned to OLD."""
    if keywords[:1] == ["return"]:
        return keywords[1:] not in (["new"], ["old"], ["null"], [])
    if clause.kind == "assignment":
        # This is the whole record, a column of OLD, or one of NEW behind the function's own name.
        return any(name in _RECORDS for name in names[: 3 if keywords[1] == "." else 1])
    return any(name in _RECORDS for name in names) and _may_assign(clause, keywords)


def _may_assign(clause: Clause, keywords: list[str]) -> bool:
    """Whether the clause is one of the other ways to set a variable."""
    if keywords[0] in ("for", "foreach", "get", "call") or "alias" in keywords:
        return True
    return any(word == "into" and before != "insert" for before, word in zip(["", *keywords], keywords, strict=False))


def _stamped_columns(clauses: list[Clause]) -> set[str]:
    """Only if the time goes nowhere but into those columns may several writes share it."""
    stamps = set()
    for clause in clauses:
        if _reads_clock(clause.tokens):
            if (column := _target(clause)) is None:
                return set()
            stamps.add(column)
    for clause in clauses:
        is_stamp = _target(clause) in stamps and _reads_clock(clause.tokens)
        if any(_is_other_use(clause, at, stamps, is_stamp) for at in range(len(clause.tokens))):
            return set()
    return stamps


def _is_other_use(clause: Clause, at: int, stamps: Collection[str], is_stamp: bool) -> bool:
    """Whether this token lets a stamp's value be seen, or lets anything but the clock flow into a stamp."""
    tokens = clause.tokens
    if tokens[at].name not in _RECORDS or (at == 0 and _target(clause)):
        return False
    before, after = [t.keyword for t in tokens[max(0, at - 2) : at]], [t.text for t in tokens[at + 1 : at + 5]]
    if after[:1] != ["."] or after[1:2] == ["*"]:
        # A whole row may be returned, or compared with the other.
        is_compared = clause.kind == "condition" and "distinct" in [token.keyword for token in tokens]
        return not (is_compared or tokens[0].keyword == "return")
    if after[1] not in stamps:
        return is_stamp
    is_only_tested = after[2:] in (["is", "null"], ["is", "not"]) or (is_stamp and before == ["coalesce", "("])
    is_kept = _target(clause) == after[1] and len(tokens) == 7  # This is `new.created_at := old.created_at`.
    # `new.at is not distinct from old.at` only asks whether the write itself set the column.
    asks_if_set = [t.text for t in tokens[max(0, at - 7) : at]] == [
        "new",
        ".",
        after[1],
        "is",
        "not",
        "distinct",
        "from",
    ]
    return not (is_only_tested or is_kept or asks_if_set)


def _only_stamps(clause: Clause, stamps: set[str]) -> bool:
    """Whether the clause has the same effect if it runs once for several writes to a row."""
    words = {token.text for token in clause.tokens if token.name}
    if clause.kind == "condition":
        return words <= {"if", "elsif", "tg_op", "in", "or"}
    if clause.kind == "assignment":
        return _target(clause) in stamps and not any(token.name in _RECORDS for token in clause.tokens[1:])
    return [token.keyword for token in clause.tokens] == ["return", "new"]


def schemas_in(search_path: str) -> set[str] | None:
    """The schemas that a function's own setting names. None if it may mean others, as `$user` does."""
    try:
        tokens = [token for token in tokens_of(search_path) if token.keyword != ","]
    except Unreadable:
        return None
    if any(token.kind in ("string", "symbol") or token.name == "$user" for token in tokens):
        return None
    return {token.name for token in tokens if token.name}
