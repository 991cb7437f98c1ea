"""Which of a write's values find its row. It goes by names alone, so it serves a write that cannot be bound too."""

from typing import NamedTuple

from pgsluice_writer.statement.statement import Statement, remembered


class Search(NamedTuple):
    compared: dict[str, int]
    """The place in a row of each column's value."""
    key: tuple[str, ...]
    """The columns of a unique index, if those include one."""


@remembered
def search_of(statement: Statement) -> Search | None:
    """For an insert, this is how its row could be found. None if the write lacks the key."""
    shape, table = statement.shape, statement.table
    if statement.verb == "call" or shape.index or (shape.query and statement.changes_rows and not shape.key):
        return None
    if shape.where:
        compared = {name: at for at, name in enumerate(shape.where, len(shape.columns))}
    elif (key := shape.key or table.primary_key) and set(key) <= set(shape.columns):
        compared = {name: shape.columns.index(name) for name in key}
    else:
        return None
    covered = (index.columns for index in table.unique if index.is_plain and compared.keys() >= set(index.columns))
    return Search(compared, next(covered, ()))
