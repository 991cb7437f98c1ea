"""The ids and times that an insert keeps while it is aside.

Alone, it would have drawn them before it began to wait. Keeping them lets later inserts pass, and still draw later
ones.
"""

import msgspec
from msgspec.structs import replace

from pgsluice.wire.message import join_rows
from pgsluice.wire.values import decode_rows, encode_row
from pgsluice_writer.block import Block
from pgsluice_writer.decode.runs import Run, Unit

_Drawn = list[tuple[tuple[str, ...], bytes]]
"""For each run, the columns that were supplied, and their encoded rows."""


def drawn_by(unit: Unit) -> bytes | None:
    drawn: _Drawn = []
    for run in unit.runs:
        given = len(run.statement.columns) - len(run.statement.supplied)
        rows = join_rows([encode_row(row[given:]) for row in run.block.rows]) if run.statement.supplied else b""
        drawn.append((tuple(each.name for each in run.statement.supplied), bytes(rows)))
    return msgspec.msgpack.encode(drawn) if any(names for names, _ in drawn) else None


def with_drawn(unit: Unit, drawn: bytes | None) -> Unit:
    """The unit is left as it is if its tables' defaults have changed since."""
    if drawn is None or unit.failure:
        return unit
    by_run = msgspec.msgpack.decode(drawn, type=_Drawn)
    runs = [_with_values(run, *values) for run, values in zip(unit.runs, by_run, strict=False)]
    if len(runs) != len(unit.runs) or None in runs:
        return unit
    return replace(unit, runs=list(filter(None, runs)), plain_runs=unit.runs)


def _with_values(run: Run, names: tuple[str, ...], encoded: bytes) -> Run | None:
    if not names:
        return run
    for statement in (run.statement.with_ids_and_times, run.statement.with_times):
        if tuple(each.name for each in statement.supplied) == names:
            rows = [(*row, *values) for row, values in zip(run.block.rows, decode_rows(encoded), strict=True)]
            return replace(run, statement=statement, block=Block(rows))
    return None
