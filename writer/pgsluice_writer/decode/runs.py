"""Turns a batch's parts into runs of rows, bound to their tables. No I/O."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from pgsluice.wire.message import Shape
from pgsluice.wire.names import Name
from pgsluice.wire.values import Reference
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.decode.body import UNREADABLE, rows_of, single_rows
from pgsluice_writer.errors import Fault, Refused
from pgsluice_writer.order.plan import Awaited, Returned, Run
from pgsluice_writer.statement.statement import bind

Tables = Mapping[Name, Table]


class Unit(msgspec.Struct):
    """What succeeds or fails as one: a write, or a transaction."""

    part: Part
    runs: list[Run]
    """Empty if it is unreadable."""
    digest: str | None = None
    fault: Fault | None = None


def runs_of(parts: Iterable[Part], tables: Tables) -> list[Run]:
    """Raises Refused if any part is unreadable."""
    runs: list[Run] = []
    singles: list[Entry] = []
    open_shape = None

    def add_singles() -> None:
        if singles:
            runs[-1].rows += single_rows(singles)
            singles.clear()

    for part in parts:
        entry = part.entry
        if entry.whole:
            add_singles()
            runs += _transaction(entry, tables)
            open_shape = None
            continue
        if (shape := entry.runs[0][0]) is not open_shape:
            add_singles()
            runs.append(Run(bind(shape, tables[shape.table]), []))
            open_shape = shape
        if entry.rows == 1:
            singles.append(entry)
        else:
            add_singles()
            runs[-1].rows += rows_of(entry)[0][part.start : part.stop]
    add_singles()
    return runs


def units_of(parts: Iterable[Part], tables: Tables) -> Iterator[Unit]:
    for part in parts:
        entry, digest = part.entry, digest_of(part.entry, tables)
        try:
            runs = runs_of([part], tables)
        except Refused as refused:
            yield Unit(part, [], fault=refused.fault)
            continue
        fault = next((run.template.refusal for run in runs if run.template.refusal), None)
        if entry.rows == 1 or entry.whole:
            yield Unit(part, runs, digest, fault)
        else:
            for at, row in enumerate(runs[0].rows, part.start):
                yield Unit(Part(entry, at, at + 1), [Run(runs[0].template, [row])], None, fault)


def digest_of(entry: Entry, tables: Tables) -> str | None:
    if entry.key is None:
        return None
    operation = "transaction" if entry.atomic else entry.runs[0][0].operation
    return key_digest(entry.key, operation, {tables[shape.table].name for shape, _ in entry.runs})


def key_digest(key: str, operation: str, destination: set[Name]) -> str:
    """An idempotency key counts within one operation on one destination, however that was spelled."""
    scoped = msgspec.msgpack.encode([operation, sorted(name.sql for name in destination), key])
    return hashlib.blake2b(scoped, digest_size=16).hexdigest()


def _transaction(entry: Entry, tables: Tables) -> list[Run]:
    runs = [
        Run(bind(shape, tables[shape.table]), rows, continues=True)
        for (shape, _), rows in zip(entry.runs, rows_of(entry), strict=True)
    ]
    if references := {value for run in runs for row in run.rows for value in row if type(value) is Reference}:
        runs = _with_references(runs, {reference.write for reference in references})
    runs[0].continues = False
    return runs


def _with_references(runs: list[Run], referenced: set[int]) -> list[Run]:
    """A write that is referred to becomes a run by itself."""
    result: list[Run] = []
    sources: dict[int, Run] = {}
    for number, (template, row) in enumerate((run.template, row) for run in runs for row in run.rows):
        values = tuple([_awaited(value, sources) if type(value) is Reference else value for value in row])
        if not result or result[-1].template is not template or not referenced.isdisjoint((number, number - 1)):
            result.append(Run(template, [], continues=True, awaits=set()))
        result[-1].rows.append(values)
        result[-1].awaits |= {value.source for value in values if type(value) is Awaited}
        if number in referenced:
            sources[number] = result[-1]
    return result


def _awaited(reference: Reference, sources: dict[int, Run]) -> Awaited:
    if (run := sources.get(reference.write)) is None:
        raise Refused(Fault(UNREADABLE, "a value refers to a write that does not come before it"))
    run.returned = run.returned or Returned()
    if reference.column not in run.returned.columns:
        column = bind(Shape("insert", run.template.shape.table, (reference.column,)), run.template.table)
        if fault := run.template.refusal or column.refusal:
            raise Refused(fault)
        run.returned.columns += (reference.column,)
    return Awaited(run.returned, reference.column)
