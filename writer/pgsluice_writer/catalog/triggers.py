"""What a BEFORE row trigger does to its own row: which columns it may set, and which it stamps. No I/O.

A *stamp* is a column that a trigger sets from the transaction's time, as in `new.updated_at := now()`. Writes that
share a transaction then share that time. The promises allow this only for a trigger that does nothing else, and only
while no other code can see the stamp.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from pgsluice.wire.sql.tokens import Unreadable
from pgsluice_writer.catalog.clauses import RECORDS, Clause, clauses_of
from pgsluice_writer.catalog.facts import Relation, Routine, Trigger

_SUPPRESS = "suppress_redundant_updates_trigger"
# Well-known triggers in C, each with the OIDs of the types of the columns that it may set.
_COMPILED_TRIGGERS: dict[str, Collection[int]] = {
    "moddatetime": (1114, 1184),
    "tsvector_update_trigger": (3614,),
    "tsvector_update_trigger_column": (3614,),
    _SUPPRESS: (),
}


class Stamping(NamedTuple):
    columns: frozenset[str] = frozenset()
    """There are none unless stamping them is all that the trigger does."""
    may_fire_once: bool = False
    """It has the same effect if it runs once for several writes to a row."""


def assigned_by(trigger: Trigger, routine: Routine, relation: Relation) -> set[str]:
    """The columns that it may set."""
    columns = [attribute.column for attribute in relation.attributes]
    if routine.is_compiled and routine.name in _COMPILED_TRIGGERS:
        columns = [column for column in columns if column.name == trigger.first_argument] or columns
        return {column.name for column in columns if column.type in _COMPILED_TRIGGERS[routine.name]}
    clauses = _clauses(routine.source, routine.language)
    assigned = None if clauses is None else _assigned_columns(clauses)
    return {column.name for column in columns if assigned is None or column.name in assigned}


def stamping_of(trigger: Trigger, routine: Routine, relation: Relation) -> Stamping:
    if routine.is_compiled and routine.name == "moddatetime":
        return Stamping(frozenset(assigned_by(trigger, routine, relation)), may_fire_once=True)
    if (clauses := _clauses(routine.source, routine.language)) is None:
        return Stamping()
    stamps = _stamped_columns(clauses)
    return Stamping(stamps, all(_may_run_once(clause, stamps) for clause in clauses))


def may_see(trigger: Trigger, routine: Routine, stamps: frozenset[str], fires_later: bool) -> bool:
    """Whether this trigger could use the stamps of another. `fires_later` says that it runs after that one."""
    if not trigger.is_before_row or trigger.condition:
        return True
    if routine.is_compiled:
        return routine.name not in _COMPILED_TRIGGERS or (routine.name == _SUPPRESS and fires_later)
    clauses = _clauses(routine.source, routine.language)
    return clauses is None or any(_lets_stamp_show(clause, stamps, fires_later) for clause in clauses)


@lru_cache(maxsize=4096)
def _clauses(source: str, language: str) -> list[Clause] | None:
    try:
        return clauses_of(source, language) if language == "plpgsql" else None
    except Unreadable:
        return None


def _assigned_columns(clauses: list[Clause]) -> set[str] | None:
    """None means any."""
    assigned = set()
    for clause in clauses:
        if column := clause.target:
            assigned.add(column)
        elif _may_replace_the_row(clause):
            return None
    return assigned


def _may_replace_the_row(clause: Clause) -> bool:
    """Returning OLD only leaves the row as it was, provided that nothing is ever assigned to OLD."""
    keywords, names = clause.keywords, [token.name for token in clause.tokens]
    if keywords[:1] == ["return"]:
        return keywords[1:] not in (["new"], ["old"], ["null"], [])
    if clause.kind == "assignment":
        # This is the whole record, a column of OLD, or one of NEW behind the function's own name.
        return any(name in RECORDS for name in names[: 3 if keywords[1] == "." else 1])
    return any(name in RECORDS for name in names) and _may_assign(keywords)


def _may_assign(keywords: list[str]) -> bool:
    """Whether a clause is one of the other ways to set a variable."""
    if keywords[0] in ("for", "foreach", "get", "call") or "alias" in keywords:
        return True
    return any(word == "into" and before != "insert" for before, word in zip(["", *keywords], keywords, strict=False))


def _stamped_columns(clauses: list[Clause]) -> frozenset[str]:
    stamps = frozenset(clause.target for clause in clauses if clause.target and clause.reads_clock)
    has_stamped = False
    for clause in clauses:
        if not _is_part_of_stamping(clause, stamps) or _lets_stamp_show(clause, stamps, has_stamped):
            return frozenset()
        has_stamped |= clause.reads_clock
    return stamps


def _is_part_of_stamping(clause: Clause, stamps: frozenset[str]) -> bool:
    if clause.kind == "assignment":
        return clause.target in stamps or _keeps_old_value(clause)
    return not clause.reads_clock and (clause.kind == "condition" or clause.keywords[:1] in (["return"], ["null"]))


def _keeps_old_value(clause: Clause) -> bool:
    """As in `new.created_at := old.created_at`."""
    return [token.text for token in clause.tokens[4:]] == ["old", ".", clause.target]


def _lets_stamp_show(clause: Clause, stamps: frozenset[str], has_stamped: bool) -> bool:
    """Whether it uses a stamp's value, or lets anything but the clock flow into a stamp."""
    uses = (at for at, token in enumerate(clause.tokens) if token.name in RECORDS and not (at == 0 and clause.target))
    return any(_is_other_use(clause, at, stamps, has_stamped) for at in uses)


def _is_other_use(clause: Clause, at: int, stamps: frozenset[str], has_stamped: bool) -> bool:
    """The token at `at` is NEW or OLD."""
    texts, is_stamp = [token.text for token in clause.tokens], clause.target in stamps and clause.reads_clock
    before, after = texts[:at], texts[at + 1 : at + 5]
    if after[:1] != ["."] or after[1:2] == ["*"]:
        # A whole row may be returned. Until it is stamped, it may also be compared with the other.
        is_compared = clause.kind == "condition" and "distinct" in clause.keywords and not has_stamped
        return not (is_compared or clause.keywords[0] == "return")
    if after[1] not in stamps:
        return is_stamp
    is_tested_for_null = after[2:] == ["is", "null"] or texts[at + 3 : at + 6] == ["is", "not", "null"]
    is_only_a_fallback = is_stamp and before[-2:] == ["coalesce", "("]
    # Before the stamp, this only asks whether the write itself set the column.
    question = ["new", ".", after[1], "is", "not", "distinct", "from", "old", ".", after[1]]
    asks_if_set = not has_stamped and question in (texts[at : at + 10], texts[max(0, at - 7) : at + 3])
    return not (is_tested_for_null or is_only_a_fallback or asks_if_set or _keeps_old_value(clause))


def _may_run_once(clause: Clause, stamps: frozenset[str]) -> bool:
    if clause.kind == "condition":
        return {token.text for token in clause.tokens if token.name} <= {"if", "elsif", "tg_op", "in", "or"}
    if clause.kind == "assignment":
        return clause.target in stamps and not any(token.name in RECORDS for token in clause.tokens[1:])
    return clause.keywords == ["return", "new"]
