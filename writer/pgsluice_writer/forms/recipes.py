"""What one write does to its row, as expressions that the merging loop can evaluate. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import psycopg

from pgsluice.wire.names import quote_identifier
from pgsluice.wire.sql.tokens import placed_tokens_of, tokens_of
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.errors import Failure
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.query import with_additions
from pgsluice_writer.order.row_keys import keys_in
from pgsluice_writer.query.clauses import clauses_of
from pgsluice_writer.query.parse import Parse
from pgsluice_writer.statement.query import ParsedQuery
from pgsluice_writer.statement.rules import ADD, REPLACE
from pgsluice_writer.statement.statement import Statement, remembered


class Recipe(NamedTuple):
    """It is for one signature. Its SQL has $1, $2 and so on, and each mapping is by a column's name."""

    statement: str
    """The write itself."""
    types: list[str]
    alias: str
    proposed: dict[str, str]
    """The row that an upsert proposes."""
    condition: str
    assigned: dict[str, str]


@remembered
def recipe_for(statement: Statement, types: tuple[int, ...]) -> Recipe | None:
    """None if the type of some parameter cannot be told."""
    parse = statement.parse_for(types) if isinstance(statement, ParsedQuery) else None
    if isinstance(parse, Failure):
        return None
    names = [_type_name(oid) if oid else _inferred(statement, parse, at) for at, oid in enumerate(types)]
    if not all(names):
        return None
    return (
        _of_query(statement, parse, names) if isinstance(statement, ParsedQuery) and parse else _own(statement, names)
    )


@remembered
def only_stored(statement: Statement) -> dict[int, Column]:
    """The values that go into a column as they are, and so may have any type that holds them."""
    if isinstance(statement, ParsedQuery):
        positions: Sequence[int] = [*statement.free, *range(statement.shape.parameters, len(statement.columns))]
    else:
        compared = statement.shape.newer_by
        replaced = [
            at for at, rule in statement.rules.items() if rule is REPLACE and statement.columns[at].name not in compared
        ]
        positions = range(len(statement.columns)) if statement.inserts else replaced
    return {at: statement.columns[at] for at in positions}


def key_of_update(statement: Statement) -> dict[str, int]:
    """Those of its key's columns whose values are sure to be of the column's own type, each with its position."""
    positions = statement.key_positions or ()
    return {statement.columns[at].name: at for at in positions if keys_in(statement.columns[at], []) is not None}


def _type_name(oid: int) -> str:
    known = psycopg.postgres.types.get(oid)
    if known is None:
        return ""
    return f"pg_catalog.{quote_identifier(known.name)}{'[]' if oid == known.array_oid else ''}"


def _inferred(statement: Statement, parse: Parse | None, at: int) -> str:
    """The type that the server gives a str or None. What is added to a column need not have the column's."""
    if parse and at not in only_stored(statement):
        return parse.parameters[at].type_sql
    return "" if statement.rules.get(at) is ADD and not statement.inserts else statement.columns[at].type_sql


def _own(statement: Statement, types: list[str]) -> Recipe:
    names = [column.name for column in statement.columns]
    values = {at: f"${at + 1}" for at in range(len(names))}
    proposed = dict(zip(names, values.values(), strict=True)) if statement.inserts else {}
    if statement.inserts:
        values = {at: f"excluded.{quote_identifier(name)}" for at, name in enumerate(names)}
        newer, conditions = [f"excluded.{quote_identifier(name)}" for name in statement.shape.newer_by], []
    else:
        newer = [values[names.index(name)] for name in statement.shape.newer_by]
        others = [at for at in statement.matched if at not in key_of_update(statement).values()]
        conditions = [_equals(f"t.{quote_identifier(names[at])}", values[at]) for at in others]
    condition = " and ".join([*conditions, *sql.conditions_of(statement, values, newer)])
    assigned = {names[at]: result for at, result in sql.results_of(statement, values).items()}
    return Recipe(sql.single(statement).decode(), types, "t", proposed, condition, assigned)


def _equals(column: str, value: str) -> str:
    return f"(case when pg_catalog.num_nulls({value}) = 1 then {column} is null else {column} = {value} end)"


def _of_query(statement: ParsedQuery, parse: Parse, types: list[str]) -> Recipe:
    clauses = clauses_of(with_additions(statement, parse, guards_stamps=False))
    clauses = clauses._replace(returning="")
    values = (
        clauses._replace(source=clauses.source.removeprefix("OVERRIDING SYSTEM VALUE ")).rows
        if clauses.source
        else [[]]
    )
    proposed = dict(zip(map(_first_name, clauses.columns), values[0], strict=True))
    assigned = {_first_name(each): _after_first_name(each) for each in clauses.assignments}
    whole = clauses_of(with_additions(statement, parse, statement.guards_stamps))._replace(returning="")
    return Recipe(str(whole), types, clauses.alias, proposed, clauses.where, assigned)


def _first_name(text: str) -> str:
    return next(tokens_of(text)).name


def _after_first_name(assignment: str) -> str:
    return assignment[next(placed_tokens_of(assignment)).end :].lstrip().removeprefix("=")
