"""The text of each statement. Users' names are quoted, and their values are never in it."""

from collections.abc import Sequence
from functools import lru_cache

from pgsluice.wire.names import quote_identifier
from pgsluice_writer import oids
from pgsluice_writer.statement.statement import Positions, Template


@lru_cache(maxsize=8192)
def single(template: Template, nulls: Positions = (), returning: tuple[str, ...] = ()) -> bytes:
    """For one write. The `where` values at `nulls` are None, and bind nothing."""
    bound = [at for at in range(len(template.columns)) if at not in nulls]
    values = {at: f"${number}" for number, at in enumerate(bound, 1)}
    if template.inserts:
        sql = _insert(template, f"values ({', '.join(values.values())})")
    else:
        sql = _update_or_delete(template, values, None)
    if returning:
        sql += " returning " + ", ".join(f"t.{quote_identifier(name)}::text" for name in returning)
    return sql.encode()


@lru_cache(maxsize=8192)
def unnest(template: Template, report_misses: bool) -> bytes:
    """For many writes, with an array a column. `report_misses` returns the numbers of those that found no row."""
    names = [f"c{at}" for at in range(len(template.columns))]
    # A subquery hides the arrays' length. Knowing it, the planner would often scan a whole table for each
    # batch, where it takes a third of the time to look the sorted keys up.
    array = "(select ${})" if template.names_one_row and not template.inserts else "${}"
    arrays = ", ".join(f"pg_catalog.unnest({array.format(at + 1)})" for at in range(len(names)))
    if template.inserts:
        return _insert(template, f"select {arrays}").encode()
    numbers = f"pg_catalog.generate_subscripts({array.format(1)}, 1)"
    source = f"(select {arrays}{f', {numbers}' * report_misses}) u({', '.join(names + ['n'] * report_misses)})"
    sql = _update_or_delete(template, {at: f"u.{name}" for at, name in enumerate(names)}, source)
    if report_misses:
        sql = f"with hit as ({sql} returning u.n) select {numbers} except select n from hit"
    return sql.encode()


def copy(template: Template) -> bytes:
    return f"copy {template.table.name.sql} ({', '.join(_names(template))}) from stdin (format binary)".encode()


def _names(template: Template) -> Sequence[str]:
    return [quote_identifier(column.name) for column in template.columns]


def _insert(template: Template, source: str) -> str:
    names, shape = _names(template), template.shape
    rows = f"({', '.join(names)}) {source}" if names else "default values"
    sql = f"insert into {template.table.name.sql} as t {rows}"
    if template.verb == "insert":
        return sql + " on conflict do nothing" * shape.ignore_conflict
    sql += f" on conflict ({', '.join(map(quote_identifier, template.key))}) do"
    if not template.changed:
        return sql + " nothing"
    sql += " update set " + _assignments(template, {at: f"excluded.{names[at]}" for at in template.changed})
    if shape.if_newer:
        stamp = quote_identifier(shape.if_newer)
        sql += f" where t.{stamp} is null or t.{stamp} < excluded.{stamp}"
    return sql


def _update_or_delete(template: Template, values: dict[int, str], source: str | None) -> str:
    names, table = _names(template), template.table.name.sql
    where = " and ".join(
        f"t.{names[at]} = {values[at]}" if at in values else f"t.{names[at]} is null" for at in template.matched
    )
    if template.verb == "delete":
        return f"delete from {table} as t{f' using {source}' if source else ''} where {where}"
    joined = f" from {source}" if source else ""
    return f"update {table} as t set {_assignments(template, values)}{joined} where {where}"


def _assignments(template: Template, values: dict[int, str]) -> str:
    names = _names(template)
    if template.adds:
        zeros = ["'0'" if column.type in (oids.INTERVAL, oids.MONEY) else "0" for column in template.columns]
        return ", ".join(
            f"{names[at]} = coalesce(t.{names[at]}, {zeros[at]}) + {values[at]}" for at in template.changed
        )
    return ", ".join(f"{names[at]} = {values[at]}" for at in template.changed)
