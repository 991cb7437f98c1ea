"""The text of each statement. Users' names are quoted, and their values are never in it."""

from collections.abc import Sequence

from pgsluice.wire.names import quote_identifier
from pgsluice.wire.returned import MAX_RETURNED_BYTES, MAX_RETURNED_ROWS
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.forms.command import MANY_WRITES, Command
from pgsluice_writer.forms.returned import for_receipt_sql, returning_sql
from pgsluice_writer.statement.statement import Positions, Statement, remembered

# If the planner expects 200 writes or more, it assumes that their keys repeat. A scan then hashes the table's rows
# instead of the writes, which spills to disk and takes three to five times as long. The price of this cap is that an
# index on part of the key is sometimes used for a large batch, where one scan would have been quicker.
MAX_HINTED_ROWS = 199


@remembered
def single(statement: Statement, nulls: Positions = (), returning: tuple[str, ...] = ()) -> bytes:
    """For one write. The `where` values at `nulls` are None, and bind nothing.

    It returns the columns in `returning`, which are for later writes, and then those that its receipt wants.
    """
    bound = [at for at in range(len(statement.columns)) if at not in nulls]
    values = {at: f"${number}" for number, at in enumerate(bound, 1)}
    if statement.inserts:
        sql = _insert(statement, f"values ({', '.join(values.values())})")
    else:
        sql = _update_or_delete(statement, values, None)
    columns = statement.table.columns
    returned = [returning_sql(columns[name]) for name in returning]
    returned += [for_receipt_sql(columns[name]) for name in statement.shape.returning]
    returned += filter(None, [statement.afterwards.format(row="t")])
    if not returned:
        return sql.encode()
    sql += f" returning {', '.join(returned)}"
    # It may write millions of rows, which the service must not have to hold. PostgreSQL refuses most rules in a WITH.
    if not (statement.inserts or statement.finds_one_row or statement.table.has_rules):
        sql = f"with {with_few_rows(sql, len(returning), len(returned))}"
    return sql.encode()


def with_few_rows(sql: str, for_writes: int, count: int) -> str:
    """The last query of a WITH, and a SELECT from it.

    It stops soon after the rows are too many for a receipt, but never at one, which would pass for the only row.
    """
    names = [f"c{at}" for at in range(count)]
    sizes = ["1", *(f"coalesce(pg_catalog.octet_length({name}), 0)" for name in names[for_writes:])]
    before = f"pg_catalog.sum({' + '.join(sizes)}) over (rows between unbounded preceding and 2 preceding)"
    rows = (
        f"select *, {before} as before from pgsluice_written limit {MAX_RETURNED_ROWS + 1 if count > for_writes else 2}"
    )
    return (
        f"pgsluice_written({', '.join(names)}) as ({sql}) "
        f"select {', '.join(names)} from ({rows}) counted where coalesce(before, 0) <= {MAX_RETURNED_BYTES}"
    )


@remembered
def unnest(statement: Statement, report_misses: bool) -> bytes:
    """For many writes, with an array for each column. `report_misses` returns the numbers of those with no row."""
    parameters = [f"${number}" for number in range(1, len(statement.columns) + 1)]
    if statement.inserts:
        return _insert(statement, f"select {', '.join(map(_elements, parameters, statement.columns))}").encode()
    # A subquery hides the arrays' length, and the planner then expects 10 rows. Knowing it, the planner would often
    # scan a whole table for each batch, where it takes a third of the time to look the sorted keys up.
    hidden = [f"(select {parameter})" for parameter in parameters]
    selected = {f"c{at}": _elements(hidden[at], column) for at, column in enumerate(statement.columns)}
    values = {at: f"u.{name}" for at, name in enumerate(selected)}
    numbers = f"pg_catalog.generate_subscripts({hidden[0]}, 1)"
    if report_misses:
        selected["n"] = f"pg_catalog.unnest(array(select {numbers}))"  # Bare, it would be taken for 1,000 rows.
    if not statement.finds_one_row:
        # Here one scan may well beat the lookups, so an unused column tells the planner of more rows.
        selected["hint"] = f"pg_catalog.generate_series(1, least(pg_catalog.cardinality($1), {MAX_HINTED_ROWS}))"
    sql = _update_or_delete(statement, values, f"(select {', '.join(selected.values())}) u({', '.join(selected)})")
    if report_misses:
        sql = f"with hit as ({sql} returning u.n) select {numbers} except select n from hit"
    return sql.encode()


def copy(statement: Statement) -> bytes:
    return f"copy {statement.table.name.sql} ({', '.join(_names(statement))}) from stdin (format binary)".encode()


def lock(statement: Statement) -> Command:
    """It takes the lock that the statement itself will."""
    text = f"lock table only {statement.table.name.sql} in row exclusive mode"
    return Command(text.encode(), write=MANY_WRITES, table=statement.shape.table)


def _elements(parameter: str, column: Column) -> str:
    """`unnest` would flatten an array of arrays, so each of those travels as its text."""
    return f"pg_catalog.unnest({parameter})" + (f"::{column.type_sql}" if column.element_type else "")


def _names(statement: Statement) -> Sequence[str]:
    return [quote_identifier(column.name) for column in statement.columns]


def _insert(statement: Statement, source: str) -> str:
    names, shape = _names(statement), statement.shape
    if any(column.always_identity for column in statement.supplied):
        source = f"overriding system value {source}"
    rows = f"({', '.join(names)}) {source}" if names else "default values"
    sql = f"insert into {statement.table.name.sql} as t {rows}"
    if statement.verb == "insert":
        return f"{sql} on conflict do nothing" if shape.ignore_conflict else sql
    if target := statement.defined_target:
        sql += f" on conflict {statement.table.definitions[target.oid]} do"
    else:
        sql += f" on conflict ({', '.join(map(quote_identifier, statement.conflict_target))}) do"
    if not statement.rules:
        return sql + " nothing"
    proposed = {at: f"excluded.{names[at]}" for at in statement.rules}
    conditions = conditions_of(statement, proposed, [f"excluded.{quote_identifier(name)}" for name in shape.newer_by])
    if statement.guards_stamps:
        conditions.append(stamp_guard())
    sql += f" update set {_assignments(statement, proposed)}"
    return f"{sql} where {' and '.join(conditions)}" if conditions else sql


def _update_or_delete(statement: Statement, values: dict[int, str], source: str | None) -> str:
    names, table = _names(statement), statement.table.name.sql
    where = " and ".join(
        f"t.{names[at]} = {values[at]}" if at in values else f"t.{names[at]} is null" for at in statement.matched
    )
    newer = [values[statement.shape.columns.index(name)] for name in statement.shape.newer_by]
    where = " and ".join([where, *conditions_of(statement, values, newer)])
    if statement.guards_stamps:
        where += " and " + stamp_guard(values[statement.matched[0]] if source else None)
    if statement.verb == "delete":
        return f"delete from {table} as t{f' using {source}' if source else ''} where {where}"
    joined = f" from {source}" if source else ""
    return f"update {table} as t set {_assignments(statement, values)}{joined} where {where}"


def conditions_of(statement: Statement, values: dict[int, str], newer: list[str]) -> list[str]:
    """`newer` has the write's value for each column of `if_newer`."""
    conditions = []
    if older := [f"t.{quote_identifier(name)}" for name in statement.shape.newer_by]:
        conditions.append(f"({older[0]} is null or ({', '.join(older)}) < ({', '.join(newer)}))")
    if statement.shape.skip_unchanged:
        # IS DISTINCT FROM would refuse json, and would drop a change that a type's own `=` ignores, such as of case.
        names, columns, results = _names(statement), statement.columns, results_of(statement, values)
        before = ", ".join(_as_stored(f"t.{names[at]}", columns[at]) for at in results)
        after = ", ".join(_as_stored(result, columns[at]) for at, result in results.items())
        conditions.append(f"pg_catalog.record_image_ne(row({before}), row({after}))")
    condition = statement.condition.format(row="t")
    if condition and conditions:  # It is asked first, so that it sees every row which the write finds.
        return [f"case when {condition} then {' and '.join(conditions)} end"]
    return [condition] if condition else conditions


def _as_stored(value: str, column: Column) -> str:
    # As text, a char(n) loses the padding that only the stored value has.
    return f"({value})::{column.stored_as_sql}{'::text' if column.type == oids.BPCHAR else ''}"


def stamp_guard(joined: str | None = None, row: str = "t") -> str:
    """It divides by zero at a row that a later transaction than ours has written.

    A very old row can look new, since ids wrap around, and the bound makes that rare. Naming a `joined` value, which is
    never NULL, keeps the server from testing rows that the join would not match.
    """
    zero = f"({joined} is null)::int" if joined else "0"
    return f"1 / case when pg_catalog.age({row}.xmin) between -10000000 and -1 then {zero} else 1 end = 1"


def _assignments(statement: Statement, values: dict[int, str]) -> str:
    names = _names(statement)
    if not statement.rules:  # An alias has left out all that it set. Its triggers and its receipt still see the row.
        plain = (each for each in statement.table.columns.values() if not (each.generated or each.always_identity))
        name = quote_identifier(next(plain, statement.columns[0]).name)
        return f"{name} = t.{name}"
    return ", ".join(f"{names[at]} = {result}" for at, result in results_of(statement, values).items())


def results_of(statement: Statement, values: dict[int, str]) -> dict[int, str]:
    """What each column of the SET is given."""
    names = _names(statement)
    return {at: rule.sql(f"t.{names[at]}", values[at], statement.columns[at]) for at, rule in statement.rules.items()}
