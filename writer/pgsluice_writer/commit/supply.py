"""Supplies the ids and times that an insert's defaults would give, in the order accepted. No I/O.

Left to the server, ids would follow the order of statements, which regrouping changes, and every row of a batch would
get the same `now()`. "The latest status of this parcel" would then be the wrong one. So a shared transaction starts by
drawing its ids. Each write gets the next one, and a time one microsecond after the last, up to the transaction's own.

A value is supplied only where the server could have given the same.

- The tables are locked first, so that no `TRUNCATE … RESTART IDENTITY` can come between an id and its insert.
- The sequence must have far more left than is drawn, since the ids are lost if the transaction rolls back.
- A batch begins only after all earlier batches have, and late enough for its times to follow theirs.
- Nothing is used twice. A batch that tries again draws again, and then so must the later batches.

`Statement.need` and `company` rule out the writes that could compare a supplied time with another.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice.wire.columns import EPOCH_IN_UTC, MICROSECOND, big_endian
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.decode.runs import Run, statements_of
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.vectors import Fixed, Vector, packed

TICK = timedelta(microseconds=1)
# Every zone's midnight falls on a quarter of an hour.
_MINUTES_BETWEEN_MIDNIGHTS = 15


class Demand(NamedTuple):
    ids: Mapping[int, int]
    """How many values it needs, by the OID of each sequence."""
    largest_ids: Mapping[int, int]
    """The most that the columns of each sequence can hold."""
    drawing: Sequence[Statement]
    """The statements that are to be given ids. If there are none, the server draws, and only the room is checked."""
    times: int


@dataclass(frozen=True)
class Supply:
    ids: Mapping[int, list[int]]
    """It is empty if the server is to draw them, one batch at a time."""
    first_time: datetime

    def applied_to(self, runs: Iterable[Run]) -> list[Run]:
        ids = {sequence: iter(values) for sequence, values in self.ids.items()}
        return [self._extended(run, ids, offset) for run, offset in _with_time_offsets(runs)]

    def _extended(self, run: Run, ids: Mapping[int, Iterator[int]], offset: int) -> Run:
        statement = run.statement.with_ids_and_times if self.ids else run.statement.with_times
        if not statement.supplied:
            return run
        if len(run.block) == 1:  # Vectors would cost such a run several times as much.
            own = [
                next(ids[each.sequence]) if each.sequence else self._time(offset, each) for each in statement.supplied
            ]
            return replace(run, statement=statement, block=Block([(*run.block.rows[0], *own)]))
        # Two columns may draw from one sequence, and then take turns as they would alone.
        sequences = [column.sequence for column in statement.supplied if column.sequence]
        drawn = {each: list(islice(ids[each], len(run.block) * count)) for each, count in Counter(sequences).items()}
        extra = [
            packed(drawn[each][sequences[:at].count(each) :: sequences.count(each)])
            for at, each in enumerate(sequences)
        ]
        kinds = [column.supplied_time for column in statement.supplied if column.supplied_time]
        times = {kind: self._times(run, offset, kind) for kind in set(kinds)}
        return replace(run, statement=statement, block=run.block.with_columns([*extra, *map(times.__getitem__, kinds)]))

    def _time(self, offset: int, column: Column) -> datetime:
        time = self.first_time.astimezone(UTC) + offset * TICK
        return time.replace(tzinfo=None) if column.supplied_time == "utc" else time

    def _times(self, run: Run, offset: int, kind: str) -> Vector:
        start, rows = (self.first_time - EPOCH_IN_UTC) // MICROSECOND + offset, len(run.block)
        data = big_endian("q", [start] * rows if run.in_transaction else range(start, start + rows))
        return Fixed("timestamp" if kind == "utc" else "timestamptz", data)


def first_time_before(now: datetime, times: int) -> datetime | None:
    """None if it may be on another day than `now`, which a default of `current_date` would show."""
    first = now - max(0, times - 1) * TICK
    return first if first.minute // _MINUTES_BETWEEN_MIDNIGHTS == now.minute // _MINUTES_BETWEEN_MIDNIGHTS else None


def demand_of(runs: Sequence[Run], draws_ids: bool) -> Demand:
    ids, statements = Counter[int](), statements_of(runs)
    drawing = [statement for statement in statements if statement.suppliable_ids]
    for run in runs if drawing else ():
        for column in run.statement.suppliable_ids:
            ids[column.sequence] += len(run.block)
    limits = [(oids.INTEGERS[each.type] - 1, each.sequence) for one in drawing for each in one.suppliable_ids]
    largest = {sequence: limit for limit, sequence in sorted(limits, reverse=True)}
    times = sum(map(_ticks, runs)) if any(statement.suppliable_times for statement in statements) else 0
    return Demand(ids, largest, drawing if draws_ids else [], times)


def _with_time_offsets(runs: Iterable[Run]) -> Iterator[tuple[Run, int]]:
    offset = following = 0
    for run in runs:
        if not run.continues:
            offset, following = following, following + _ticks(run)
        yield run, offset


def _ticks(run: Run) -> int:
    """The writes of one `transaction()` share a time."""
    if run.in_transaction:
        return 0 if run.continues else 1
    return len(run.block)
