"""Completes a step whose writes depend on earlier writes of their transactions, once those have run. No I/O."""

from itertools import compress

from pgsluice_writer.block import Block, Row
from pgsluice_writer.decode.runs import StandIn
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms.returned import as_type
from pgsluice_writer.order.plan import Step


def resolved(step: Step, write: int) -> Step:
    """Leaves out the writes that a guard has stopped, and fills in the values that the others waited for."""
    for run in step.runs:
        if run.returned and run.is_skipped:
            run.returned.changed_row = False  # It may have run in an earlier attempt.
    runs_now = [not run.is_skipped for run in step.runs]
    keeps_types = bool(step.statement.shape.query)
    block = Block([_with_returned_values(row, write, keeps_types) for row in compress(step.block.rows, runs_now)])
    return Step(step.statement, block, list(compress(step.keys, runs_now)), list(compress(step.runs, runs_now)))


def _with_returned_values(row: Row, write: int, keeps_types: bool) -> Row:
    try:
        return tuple([_value_of(value, keeps_types) if type(value) is StandIn else value for value in row])
    except KeyError as missing:
        message = f"{missing} was wanted from an earlier write, which did not leave exactly one row"
        raise Failed(Failure("P0002", message), write) from None


def _value_of(stand_in: StandIn, keeps_type: bool) -> object:
    """A query has been parsed for the type of the column that the value comes from."""
    value = stand_in.source.values[stand_in.column]
    return as_type(value, stand_in.type) if keeps_type and stand_in.type else value
