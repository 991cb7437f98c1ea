"""Which of a batch's writes may share a transaction. No I/O.

`Statement.need` answers from the catalog. Four more things depend on the write or on the batch, and all concern time.
In a shared transaction `now()` is the same for every write, and the times that the service supplies come just before
it.

| The write | Would show it, because |
| --- | --- |
| Has the text "now" for a time | Each such write must get a later time than the last |
| Is a `transaction()` with both a stamp and a default of `now()` | Its writes must all see one time |
| Is a `transaction()` that reads `statement_timestamp()` | Each of its statements must see a later time |
| Is stamped, and another's code reads its table | That code could compare the stamps |
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from pgsluice.wire.shape import Shape
from pgsluice.wire.values import Typed
from pgsluice_writer.batch import Content
from pgsluice_writer.decode.runs import Run, Unit, statements_of
from pgsluice_writer.statement.statement import Positions, Statement, remembered
from pgsluice_writer.vectors import Fixed

_NOW = re.compile(r"\bnow\b", re.IGNORECASE)


class Company:
    def __init__(self, statements: Mapping[Shape, Statement], default_is_strict: bool) -> None:
        """`statements` are all of the batch's."""
        self._statements, self._default_is_strict = statements, default_is_strict
        self._used_by_code = frozenset().union(*(each.code.reads | each.code.writes for each in statements.values()))
        self._suits_shapes = cache(self._judge)

    def suits_content(self, content: Content) -> bool:
        """As far as can be told without its values."""
        return self._suits_shapes(content.shapes, content.options.atomic)

    def suits_unit(self, unit: Unit) -> bool:
        return not unit.failure and self.suits_content(unit.part.message.content) and self.suits_runs(unit.runs)

    def suits_runs(self, runs: Sequence[Run]) -> bool:
        """For runs whose contents suit."""
        statements = statements_of(runs)
        if any(statement.failure for statement in statements):
            return False
        return not (any(map(_time_positions, statements)) and any(map(says_now, runs)))

    def _judge(self, shapes: tuple[Shape, ...], is_transaction: bool) -> bool:
        statements = {self._statements[shape] for shape in shapes}
        if not statements or any(each.needs_own_transaction(self._default_is_strict) for each in statements):
            return False
        if is_transaction and any(each.reads_statement_clock for each in statements):
            return False
        stamped = [each.table.families for each in statements if each.code.stamps]
        if len(shapes) > 1 and stamped and any(each.suppliable_times for each in statements):
            return False
        return all(map(self._used_by_code.isdisjoint, stamped))


@remembered
def _time_positions(statement: Statement) -> Positions:
    return tuple(at for at, column in enumerate(statement.columns) if column.may_hold_time)


def says_now(run: Run) -> bool:
    block = run.block
    unread = (at for at in _time_positions(run.statement) if not (block.vectors and type(block.vectors[at]) is Fixed))
    return any(_NOW.search(" ".join(_texts(block.column(at)))) for at in unread)


def _texts(values: Sequence[object]) -> Iterable[str]:
    if (classes := set(map(type, values))).isdisjoint((Typed, list)):
        return [value for value in values if type(value) is str] if str in classes else ()
    return (value.text if type(value) is Typed else str(value) for value in values)
