"""pandas marks a missing value with NaN in any column, but only a float or a numeric column can mean it."""

import math

from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.statement.statement import Positions, Statement, remembered

_HOLD_NAN = (oids.FLOAT4, oids.FLOAT8, oids.NUMERIC)


def without_nans(statement: Statement, block: Block) -> Block:
    """The same block, if it has no NaN that stands for NULL."""
    for at in _where_nan_is_null(statement):
        values = block.column(at)
        if float in map(type, values) and any(map(_is_nan, values)):
            block = block.converting(at, lambda value: None if _is_nan(value) else value)
    return block


@remembered
def _where_nan_is_null(statement: Statement) -> Positions:
    """NULL in a `where` would find other rows, and NULL in a sum would erase it. There, NaN is left to fail."""
    if statement.shape.query:
        return ()
    stored = range(len(statement.columns) - len(statement.supplied)) if statement.inserts else statement.rules
    erased = {at for at, rule in statement.rules.items() if rule.is_erased_by_null}
    return tuple(at for at in stored if at not in erased and statement.columns[at].type not in _HOLD_NAN)


def _is_nan(value: object) -> bool:
    return type(value) is float and math.isnan(value)
