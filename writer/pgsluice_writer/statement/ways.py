"""How a statement's writes run, in words for an operator."""

from collections.abc import Hashable

import msgspec

from pgsluice_writer.catalog.closure import Packing
from pgsluice_writer.query.text import blanked
from pgsluice_writer.statement.effects import Reason, must_follow
from pgsluice_writer.statement.merging import why_unmerged
from pgsluice_writer.statement.statement import Statement, remembered

MAX_LABEL_LENGTH = 300
PACKINGS = {
    Packing.SET_STATEMENT: "one statement for many writes",
    Packing.STATEMENT_EACH: "a statement for each write",
    Packing.TRANSACTION_EACH: "a transaction for each write",
}


class Way(msgspec.Struct, frozen=True):
    operation: str
    """It has no write's values in it."""
    runs_as: str
    because: str | None
    """Why it cannot be packed more closely."""
    quicker_if: str | None
    in_order_because: str | None
    merges_repeats: bool
    unmerged_because: str | None
    follows: tuple[tuple[tuple[int, ...], str], ...] | None
    """The other tables whose older writes it waits for, and why. None stands for all."""


@remembered
def way_of(statement: Statement, default_is_strict: bool) -> Way:
    packing, because, remedy = statement.need
    if packing < Packing.TRANSACTION_EACH and statement.needs_own_transaction(default_is_strict):
        packing, because = Packing.TRANSACTION_EACH, "the database's isolation level is strict, and it runs code"
    unmerged = because if packing == Packing.TRANSACTION_EACH else why_unmerged(statement)
    return Way(
        _label(statement)[:MAX_LABEL_LENGTH],
        PACKINGS[packing],
        because or None,
        remedy or None,
        _why_in_order(statement, packing),
        not unmerged,
        unmerged if statement.sets_columns else None,
        _follows(statement),
    )


def _label(statement: Statement) -> str:
    shape = statement.sent_shape or statement.shape
    if shape.query:
        return " ".join(blanked(shape.query).split())
    key = [statement.columns[at].name for at in statement.matched]
    rules = shape.rules or ("",) * len(shape.columns)
    columns = [f"{rule}({name})" if rule else name for name, rule in zip(shape.columns, rules, strict=True)]
    options = [name for name in ("ignore_conflict", "if_newer", "skip_unchanged", "returning") if getattr(shape, name)]
    parts = {"by": key, "with": options, "of": [each for each in columns if each and (shape.where or each not in key)]}
    return " ".join([shape.operation, *(f"{word} {', '.join(names)}" for word, names in parts.items() if names)])


def _why_in_order(statement: Statement, packing: Packing) -> str | None:
    if packing == Packing.TRANSACTION_EACH:
        return "each has a transaction of its own"
    effects = statement.effects if statement.supplied else statement.with_ids_and_times.effects
    if (reason := must_follow(effects, effects)) == Reason.SAME_UNIQUE_VALUE:
        return f"they may want the same value in the unique index {', '.join(statement.contended_indexes)}"
    return reason


def _follows(statement: Statement) -> tuple[tuple[tuple[int, ...], str], ...] | None:
    effects = statement.effects
    groups: list[tuple[frozenset[Hashable], str]] = [
        (effects.needs_keys, "which its rows refer to"),
        (effects.cascades_to, "whose rows refer to those that it may remove"),
        (effects.code_reads | effects.code_writes, "which its code uses"),
    ]
    others = (
        (sorted(each for each in tables - effects.tables if isinstance(each, int)), why) for tables, why in groups
    )
    return None if effects.unbounded else tuple((tuple(tables), why) for tables, why in others if tables)
