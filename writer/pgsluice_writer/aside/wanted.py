"""The rows that writes will want to lock, as far as their own values say.

Asking about those only saves time: a lock timeout finds the rest.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pgsluice.wire.values import Typed
from pgsluice_writer.aside.tokens import parents_needed
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.order.row_keys import key_in
from pgsluice_writer.statement.statement import Positions, Statement, remembered


class RowLock(NamedTuple):
    relation: int
    columns: tuple[str, ...]
    mode: Literal["update", "no key update", "key share"]


def wanted_by(units: Sequence[Unit]) -> dict[RowLock, dict[tuple[str, ...], list[int]]]:
    """For each key, as text, the indexes of the units that want its row."""
    wanted = defaultdict[RowLock, dict[tuple[str, ...], list[int]]](dict)
    for index, unit in enumerate(units):
        for run in () if unit.is_stuck or unit.failure else unit.runs:
            for rows, positions in _wanted(run.statement):
                columns = [run.statement.columns[at] for at in positions]
                for values in ([row[at] for at in positions] for row in run.block.rows):
                    if None not in map(key_in, columns, values):
                        wanted[rows].setdefault(tuple(map(_text, values)), []).append(index)
    return wanted


def _text(value: object) -> str:
    if isinstance(value, Typed):
        return value.text
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)


@remembered
def _wanted(statement: Statement) -> list[tuple[RowLock, Positions]]:
    return [*_own_row(statement), *_parents(statement)]


def _own_row(statement: Statement) -> Iterator[tuple[RowLock, Positions]]:
    """A policy may need the write's own settings, which the question does not have."""
    if (
        statement.changes_rows
        and statement.key_positions
        and statement.finds_one_row
        and not statement.table.has_policies
    ):
        is_strong = statement.verb == "delete"
        names = tuple(statement.columns[at].name for at in statement.key_positions)
        yield RowLock(statement.table.oid, names, "update" if is_strong else "no key update"), statement.key_positions


def _parents(statement: Statement) -> Iterator[tuple[RowLock, Positions]]:
    places = {column.name: at for at, column in reversed(list(enumerate(statement.columns)))}
    for parent in parents_needed(statement):
        if places.keys() >= set(parent.columns):
            yield RowLock(parent.oid, parent.referenced, "key share"), tuple(places[name] for name in parent.columns)
