"""Binds a shape to its table or function, and finds what is wrong with every write of that shape."""

import difflib
from functools import lru_cache

from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.model import Destinations, Table, Verb, key_of
from pgsluice_writer.errors import Failure
from pgsluice_writer.statement.rules import RULES
from pgsluice_writer.statement.statement import Statement


def statement_for(shape: Shape, destinations: Destinations) -> Statement:
    return bind(shape, destinations[key_of(shape)])


@lru_cache(maxsize=8192)
def bind(shape: Shape, table: Table) -> Statement:
    verb: Verb = ("upsert" if shape.create else "update") if shape.operation == "increment" else shape.operation
    if verb == "call":
        return Statement(shape, table, verb, failure=_failure_of_call(shape, table))
    names, count = shape.columns + shape.where, len(shape.columns)
    needs_key = verb == "upsert" or (verb == "update" and not shape.where)
    key = (shape.where or shape.key or table.primary_key) if needs_key else ()
    if failure := _failure_of_names(shape, table) or (_failure_of_key(shape, key) if needs_key else None):
        return Statement(shape, table, verb, failure=failure)
    matched = range(count, len(names)) if shape.where else [at for at, name in enumerate(names) if name in key]
    rule_names = ("Add",) * count if shape.operation == "increment" else shape.rules or ("",) * count
    rules = {at: RULES[rule_names[at]] for at in range(count) if verb != "insert" and at not in matched}
    return Statement(shape, table, verb, tuple(table.columns[name] for name in names), tuple(matched), rules, key)


# Each failure has the SQLSTATE that the server would give.
def _failure_of_call(shape: Shape, function: Table) -> Failure | None:
    if not function.exists:
        return Failure("42883", f'there is no function "{shape.table}"')
    if function.forbidden:
        return Failure("42501", f"{shape.table} belongs to PostgreSQL or to pgsluice, and producers may not call it")
    return None


def _failure_of_names(shape: Shape, table: Table) -> Failure | None:
    name = shape.table
    if not table.exists:
        return Failure("42P01", f'there is no table "{name}"{suggest(table.similar)}')
    if table.forbidden:
        return Failure("42501", f"{name} belongs to PostgreSQL or to pgsluice, and producers may not write it")
    for column in (*shape.columns, *shape.where, *shape.key, *filter(None, [shape.if_newer])):
        if column not in table.columns:
            spellings = {known.lower(): known for known in table.columns}
            close = difflib.get_close_matches(column.lower(), spellings, 1)
            return Failure("42703", f'{name} has no column "{column}"{suggest(spellings[close[0]] if close else None)}')
    return None


def _failure_of_key(shape: Shape, key: tuple[str, ...]) -> Failure | None:
    name = shape.table
    if not key:
        return Failure("42P10", f"{name} has no primary key: pass key=")
    if ruled := [column for column, rule in zip(shape.columns, shape.rules, strict=False) if rule and column in key]:
        return Failure("42601", f'"{ruled[0]}" finds the row of {name}, so it cannot have a rule')
    if shape.operation == "update":
        if missing := [column for column in key if column not in shape.columns]:
            return Failure("42703", f'the row for {name} lacks its key column "{missing[0]}"')
        if set(key).issuperset(shape.columns):
            return Failure("42601", f"the row for {name} has only its key, and nothing to update")
    return None


def suggest(name: str | None) -> str:
    return f' (did you mean "{name}"?)' if name else ""
