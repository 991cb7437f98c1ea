"""What the source of a function in SQL or PL/pgSQL says that it can do. No I/O.

This is no parser. A function cannot reach a table or another function without naming it, unless it uses EXECUTE.
So it is enough to find its clauses, check how each begins against a short list, and collect their names. A name
that is taken for more than it is costs speed, and never data.
"""

from dataclasses import dataclass, field
from functools import lru_cache

from pgsluice.wire.names import Name
from pgsluice.wire.sql.table_names import Change, changes_in, tables_in
from pgsluice.wire.sql.tokens import Unreadable, tokens_of
from pgsluice_writer.catalog.clauses import RECORDS, Clause, clauses_of

# These statements cannot tell one transaction from another. Any other gets a transaction for each write.
_LISTED = {"select", "values", "with", "insert", "update", "delete", "merge", "perform", "("}
_LISTED |= {"return", "raise", "assert", "null", "exit", "continue", "get"}
# These are not listed, but reach only what they name. Any other, such as ALTER, may reach every table.
_BOUNDED = {"set", "reset", "notify", "lock", "truncate", "refresh", "analyze", "call"}
_BOUNDED |= {"open", "fetch", "move", "close"}
_COMES_BEFORE_A_TABLE = {"from", "join", "using", "table"}
_SYSTEM_COLUMNS = {"xmin", "xmax", "cmin", "cmax", "ctid"}


@dataclass
class Reading:
    is_unbounded: bool = False
    """It may reach tables that it does not name."""
    unlisted: str | None = None
    """The first construct that is not on the list."""
    leaves_state: bool = False
    catches_errors: bool = False
    reads_clock: bool = False
    words: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=set)
    """Names after a dot. `row.name` can also mean the function `name(row)`."""
    qualified: set[tuple[str, str]] = field(default_factory=set)
    """Each of those with the name before its dot, which may be a schema's."""
    operators: set[str] = field(default_factory=set)
    maybe_read: set[str] = field(default_factory=set)
    """Every name in a clause that reads any table."""
    maybe_written: set[str] = field(default_factory=set)
    """Every name in a statement that is not on the list."""
    changes: set[Change] = field(default_factory=set)
    tables: set[Name] = field(default_factory=set)
    """The names that stand in a table's place, and so must be found."""
    temporary_tables: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def read_source(source: str, language: str) -> Reading:
    """The result is shared, and must not be changed."""
    try:
        clauses = clauses_of(source, language)
    except Unreadable:
        return Reading(is_unbounded=True, unlisted="text that cannot be read")
    reading = Reading(reads_clock=any(clause.reads_clock for clause in clauses))
    for clause in clauses:
        _note_construct(reading, clause)
        _note_tables(reading, clause, _note_names(reading, clause))
    return reading


def schemas_in(search_path: str, user: str | None) -> set[str] | None:
    """`user` is the role that `$user` stands for, if that is known. None means that it may be any schema."""
    try:
        tokens = [token for token in tokens_of(search_path) if token.keyword != ","]
    except Unreadable:
        return None
    names = [user if token.name == "$user" else token.name for token in tokens if token.text]
    return set(filter(None, names)) if all(names) else None


def _note_construct(reading: Reading, clause: Clause) -> None:
    keywords = clause.keywords
    unlisted = next((word for word in keywords if word in _SYSTEM_COLUMNS), None)
    if clause.kind == "handler":
        unlisted, reading.catches_errors = "an exception handler", True
    elif "execute" in keywords:
        unlisted, reading.is_unbounded = "EXECUTE", True
    elif _is_unlisted(clause):
        unlisted, reading.leaves_state = keywords[0].upper(), reading.leaves_state or keywords[0] != "notify"
        reading.is_unbounded |= keywords[0] not in _BOUNDED and not _makes_temporary_table(clause)
        reading.is_unbounded |= keywords[0] == "truncate" and "cascade" in keywords
    reading.unlisted = reading.unlisted or unlisted


def _note_names(reading: Reading, clause: Clause) -> set[str]:
    """Returns those of the clause, less the columns of NEW and OLD."""
    tokens, names = clause.tokens, set()
    for at, token in enumerate(tokens):
        is_field = at > 1 and tokens[at - 1].keyword == "."
        if token.kind == "symbol":
            reading.operators.add(token.text)
        elif token.name and is_field:
            reading.fields.add(token.name)
            if qualifier := tokens[at - 2].name:
                reading.qualified.add((qualifier, token.name))
        if token.name and not (is_field and tokens[at - 2].name in RECORDS):
            names.add(token.name)
        if token.name and [each.keyword for each in tokens[at + 1 : at + 2]] == ["("]:
            reading.calls.add(token.name)
    reading.words |= names
    return names


def _note_tables(reading: Reading, clause: Clause, names: set[str]) -> None:
    keywords = clause.keywords
    if _is_unlisted(clause):
        reading.maybe_written |= names | reading.fields
    elif not _COMES_BEFORE_A_TABLE.isdisjoint(keywords):
        reading.maybe_read |= names
    if _makes_temporary_table(clause):
        after_keywords = clause.tokens[keywords.index("exists" if "exists" in keywords[:7] else "table") + 1 :]
        reading.temporary_tables.update(token.name for token in after_keywords[:1])
    elif keywords[:1] not in (["fetch"], ["move"], ["set"]):  # Their FROM names no table.
        reading.tables.update(tables_in(clause.tokens))
    reading.changes.update(changes_in(clause.tokens))


def _is_unlisted(clause: Clause) -> bool:
    return clause.kind == "statement" and clause.keywords[0] not in _LISTED


def _makes_temporary_table(clause: Clause) -> bool:
    keywords = clause.keywords[:4]
    return keywords[:1] == ["create"] and "table" in keywords and not {"temp", "temporary"}.isdisjoint(keywords)
