"""Binds a shape to its table or function, and finds what is wrong with every write of that shape."""

import difflib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from pgsluice.wire.names import Name
from pgsluice.wire.shape import Shape, combined_keys
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import ConflictTarget, Destinations, Table, Verb, key_of, keys_of_shape
from pgsluice_writer.errors import Failure
from pgsluice_writer.statement.query import Bound, unparsed
from pgsluice_writer.statement.renaming import with_columns_renamed
from pgsluice_writer.statement.rules import RULES
from pgsluice_writer.statement.statement import Statement


def statement_for(shape: Shape, destinations: Destinations) -> Statement:
    if shape.operation != "execute":
        return bind(shape, destinations[key_of(shape)])
    if isinstance(parsed := destinations.get(shape), Bound):
        return parsed.statement
    return unparsed(shape, tables_of(shape, destinations))


def tables_of(shape: Shape, destinations: Destinations) -> tuple[Table, ...]:
    return tuple([destinations[key] for key in keys_of_shape(shape)])


@lru_cache(maxsize=8192)
def bind(shape: Shape, table: Table) -> Statement:
    if table.column_aliases.keys().isdisjoint(shape.column_names):
        return _bind(shape, table)
    renamed, kept = with_columns_renamed(shape, table.column_aliases)
    has_lost_values = len(kept) < shape.width
    return replace(_bind(renamed, table, has_lost_values), sent_shape=shape, kept=kept if has_lost_values else None)


def _bind(shape: Shape, table: Table, has_lost_values: bool = False) -> Statement:
    assert shape.operation != "execute"
    verb: Verb = ("upsert" if shape.create else "update") if shape.operation == "increment" else shape.operation
    if verb == "call":
        return Statement(shape, table, verb, failure=_failure_of_call(shape, table))
    names, count = shape.columns + shape.where, len(shape.columns)
    needs_key = verb == "upsert" or (verb == "update" and not shape.where)
    key = (shape.where or shape.key or table.primary_key) if needs_key else ()
    targets = _conflict_targets(shape, table, key) if verb == "upsert" else []
    key = targets[0].built_on if targets and shape.index else key
    defined = targets[0] if targets and targets[0].needs_definition else None
    # An expression such as `doc ->> 'id'` reads only a part of its column, so the upsert must still write the rest.
    kept = tuple(name for name in key if not (defined and table.columns[name].type in oids.JSONS))
    failure = _failure_of_names(shape, table) or _failure_of_targets(shape, table, targets)
    if failure := failure or (_failure_of_key(shape, key, kept, has_lost_values) if needs_key else None):
        return Statement(shape, table, verb, failure=failure)
    matched = range(count, len(names)) if shape.where else [at for at, name in enumerate(names) if name in kept]
    rule_names = ("Add",) * count if shape.operation == "increment" else shape.rules or ("",) * count
    rules = {at: RULES[rule_names[at]] for at in range(count) if verb != "insert" and at not in matched}
    return Statement(
        shape,
        table,
        verb,
        columns=tuple(table.columns[name] for name in names),
        matched=tuple(matched),
        rules={at: rule for at, rule in rules.items() if rule.sets_column},
        conflict_target=key,
        defined_target=defined,
    )


def _conflict_targets(shape: Shape, table: Table, key: tuple[str, ...]) -> list[ConflictTarget]:
    """The indexes that an upsert may mean. A plain index on its key comes before any other."""
    targets = [index.target for index in table.unique if index.target]
    if shape.index:
        return [target for target in targets if target.name == shape.index]
    on_key = [target for target in targets if set(target.built_on) == set(key)]
    return [target for target in on_key if not target.needs_definition][:1] or on_key


# Each failure has the SQLSTATE that the server would give.
def _failure_of_call(shape: Shape, function: Table) -> Failure | None:
    if not function.exists:
        return Failure("42883", f'there is no function "{shape.table}"', is_general=True)
    if function.forbidden:
        return Failure("42501", f"{shape.table} belongs to PostgreSQL or to pgsluice, and producers may not call it")
    return None


def _failure_of_names(shape: Shape, table: Table) -> Failure | None:
    name = shape.table
    if not table.exists:
        return Failure("42P01", f'there is no table "{name}"{suggest(table.similar)}')
    if table.forbidden:
        return Failure("42501", f"{name} belongs to PostgreSQL or to pgsluice, and producers may not write it")
    missing = [column for column in shape.column_names if column not in table.columns]
    return failure_of_column(name, table, missing[0]) if missing else None


def failure_of_column(name: Name, table: Table, missing: str) -> Failure:
    spellings = {known.lower(): known for known in table.columns}
    close = difflib.get_close_matches(missing.lower(), spellings, 1)
    return Failure("42703", f'{name} has no column "{missing}"{suggest(spellings[close[0]] if close else None)}')


def _failure_of_targets(shape: Shape, table: Table, targets: list[ConflictTarget]) -> Failure | None:
    if shape.index and not targets:
        known = _listed(index.target for index in table.unique if index.target) or "none"
        return Failure("42704", f'{shape.table} has no unique index "{shape.index}": it has {known}')
    if len(targets) > 1:
        fix = "choose one with key=Index(name)"
        return Failure("42P10", f"{shape.table} has several unique indexes on that key, {_listed(targets)}: {fix}")
    return None


def _listed(targets: Iterable[ConflictTarget]) -> str:
    return ", ".join(f'"{target.name}"' for target in targets)


def _failure_of_key(shape: Shape, key: tuple[str, ...], kept: tuple[str, ...], has_lost_values: bool) -> Failure | None:
    name = shape.table
    if not key:
        return Failure("42P10", f"{name} has no primary key: pass key=")
    if ruled := combined_keys(shape, kept):
        return Failure("42601", f'"{ruled[0]}" finds the row of {name}, so it cannot have a rule')
    if shape.operation == "update":
        if missing := [column for column in key if column not in shape.columns]:
            return Failure("42703", f'the row for {name} lacks its key column "{missing[0]}"')
        if set(key).issuperset(shape.columns) and not has_lost_values:
            return Failure("42601", f"the row for {name} has only its key, and nothing to update")
    return None


def suggest(name: str | None) -> str:
    return f' (did you mean "{name}"?)' if name else ""
