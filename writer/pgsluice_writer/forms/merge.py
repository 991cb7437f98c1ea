"""The merging form: the writes of hot rows, as arrays of text for the loop in `merge_sql`."""

from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

from pgsluice_writer import oids
from pgsluice_writer.array_text import array_literal
from pgsluice_writer.block import Block
from pgsluice_writer.errors import Failed
from pgsluice_writer.forms.command import MANY_WRITES, Command
from pgsluice_writer.forms.merge_sql import SETTING, merge_sql
from pgsluice_writer.forms.missing import without_nans
from pgsluice_writer.forms.recipes import Recipe, only_stored, recipe_for
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.forms.returned import Binary
from pgsluice_writer.statement.query import Query
from pgsluice_writer.statement.statement import Statement, remembered

# Each is a branch of the loop, which the server compiles anew for every batch.
MAX_SIGNATURES = 16

_OF_ONE_TYPE = {NoneType, bool, float, str, bytes, Decimal, UUID, date, timedelta}
_COUNT_MISSED = Command(f"select current_setting('{SETTING}missed')".encode(), wants_reply=True, is_kept=True)


def merge_commands(binder: Binder, statement: Statement, block: Block) -> list[Command] | None:
    """The last replies with how many writes found no row. None if the loop cannot be given these values."""
    binder = binder.suited_to(statement)
    columns = list(without_nans(statement, block).columns())
    classes = [set(map(type, values)) for values in columns]
    if any(Binary in each for each in classes):
        return None
    try:
        types = [_types(binder, statement, at, values, classes[at]) for at, values in enumerate(columns)]
        arrays = list(map(_as_texts, [binder] * len(columns), columns, classes))
    except (Failed, ValueError):
        return None
    signatures, numbers = _signatures(types, len(block))
    recipes = [recipe_for(statement, each) for each in signatures[: MAX_SIGNATURES + 1]]
    if len(signatures) > MAX_SIGNATURES or None in recipes:
        return None
    # The loop's assignments would convert between any two types, so each signature is also planned as it stands.
    planning = [
        _planning(statement, recipe, signature, [values[numbers.index(at)] for values in columns], binder)
        for at, (recipe, signature) in enumerate(zip(filter(None, recipes), signatures, strict=True))
    ]
    passing = Command(
        _passing_sql(statement), [*arrays, array_literal(numbers, {int})], write=MANY_WRITES, is_kept=True
    )
    loop = Command(_loop_sql(statement, tuple(signatures)), write=MANY_WRITES, table=statement.shape.table, replan=True)
    return [*planning, passing, loop, _COUNT_MISSED]


def _types(binder: Binder, statement: Statement, at: int, values: Sequence[Any], classes: set[type]) -> int | list[int]:
    """One type for all of the values, or one for each."""
    is_stored = at in only_stored(statement)
    present = [each for each in values if each is not None] if is_stored and NoneType in classes else values
    kinds = classes - {NoneType} if is_stored else classes
    if kinds == {int}:
        least, most = min(present), max(present)
        is_wide = is_stored or (statement.columns[at].type in oids.INTEGERS and not isinstance(statement, Query))
        if is_wide and -oids.INTEGERS[oids.INT8] <= least and most < oids.INTEGERS[oids.INT8]:
            return oids.INT8
        samples = [least, most, min(max(least, 0), most)]
    else:
        samples = list(present[:1] if len(kinds) == 1 and kinds <= _OF_ONE_TYPE else present) or [None]
    if len(found := set(binder.types_of(samples))) == 1:
        return found.pop()
    if not (each_type := binder.types_of(values)):
        raise ValueError("a value cannot be sent")
    return list(each_type)


def _signatures(types: list[int | list[int]], count: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """The different ones, and the number among them of each write's."""
    if all(isinstance(each, int) for each in types):
        return [tuple(each for each in types if isinstance(each, int))], [0] * count
    rows = list(zip(*([each] * count if isinstance(each, int) else each for each in types), strict=True))
    numbers = {signature: at for at, signature in enumerate(sorted(set(rows)))}
    return list(numbers), list(map(numbers.__getitem__, rows))


def _as_texts(binder: Binder, values: Sequence[Any], classes: set[type]) -> bytes:
    if list in classes:
        return array_literal([each if each is None else binder.text_of(each) for each in values], {str})
    return array_literal(values, classes - {NoneType})


def _planning(statement: Statement, recipe: Recipe, types: Sequence[int], row: list[Any], binder: Binder) -> Command:
    texts = [None if each is None else binder.text_of(each).encode() for each in row]
    sql = f"explain {recipe.statement}".encode()
    return Command(sql, texts, types, write=MANY_WRITES, replan=True, table=statement.shape.table)


@remembered
def _passing_sql(statement: Statement) -> bytes:
    names = [*range(len(statement.columns)), "signatures"]
    calls = (f"set_config('{SETTING}{name}', ${at}, true) is null" for at, name in enumerate(names, 1))
    return f"select {', '.join(calls)}".encode()


@remembered
def _loop_sql(statement: Statement, signatures: tuple[tuple[int, ...], ...]) -> bytes:
    return merge_sql(statement, list(filter(None, (recipe_for(statement, each) for each in signatures))))
