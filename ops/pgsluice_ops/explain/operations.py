"""How each kind of write to one table runs, and why. No I/O."""

from collections.abc import Iterator, Mapping
from datetime import datetime

import msgspec

from pgsluice_coordinator.ways import Record
from pgsluice_ops.text import counted, listed, moment
from pgsluice_writer.api.tables import Way
from pgsluice_writer.batch import Form

_FORMS: dict[Form, str] = {
    "merged": "merged",
    "copy": "by COPY",
    "unnest": "many to a statement",
    "reference": "with a statement each",
    "alone": "with a transaction each",
}


class Operation(msgspec.Struct):
    operation: str
    runs_as: str
    because: str | None
    """Why it cannot be packed more closely."""
    quicker_if: str | None
    in_parallel: bool
    in_order_because: str | None
    merges_repeats: bool
    unmerged_because: str | None
    waits_for: list[str]
    """Whose older writes it follows, and why."""
    writes: dict[Form, int] = {}
    """How many were sent in each form, from `since` to `last_at`."""
    since: datetime | None = None
    last_at: datetime | None = None


class Explanation(msgspec.Struct):
    destination: str
    is_from_real_writes: bool
    operations: list[Operation]


def operation_of(way: Way, names: Mapping[int, str], record: Record | None = None) -> Operation:
    if way.follows is None:
        waits_for = ["every table, since some of its code cannot be read: list that code's tables under `reaches`"]
    else:
        waits_for = [f"{listed(sorted({names[each] for each in tables}))}, {why}" for tables, why in way.follows]
    how = way.runs_as, way.because, way.quicker_if, not way.in_order_because, way.in_order_because
    operation = Operation(way.operation, *how, way.merges_repeats, way.unmerged_because, waits_for)
    if record:
        operation.writes = {form: count for form, count in record.writes.items() if count}
        operation.since, operation.last_at = record.since, record.last_at
    return operation


def lines_of(explanation: Explanation) -> Iterator[str]:
    yield explanation.destination
    if not explanation.is_from_real_writes:
        yield "The service has had no writes for it lately. These are examples, and real ones may run otherwise."
    for each in explanation.operations:
        yield from ("", each.operation)
        yield from (f"  {line}" for line in (*_as_seen(each), *reasons_of(each)))


def reasons_of(each: Operation) -> Iterator[str]:
    yield f"Runs as {each.runs_as}" + (f", because {each.because}." if each.because else ".")
    if each.quicker_if:
        yield f"To make it quicker, {each.quicker_if}."
    order = f"Its writes keep their order, because {each.in_order_because}"
    yield f"{'Writes to different rows can run on several workers' if each.in_parallel else order}."
    if each.merges_repeats and each.writes and "merged" not in each.writes:
        yield "None was merged: no batch wrote a row often enough, or its values had too many types."
    elif each.merges_repeats:
        yield "Repeated writes to one row are merged."
    elif each.unmerged_because:
        yield f"Repeated writes to one row are not merged, because {each.unmerged_because}."
    yield from (f"Waits for older writes to {line}." for line in each.waits_for)


def _as_seen(each: Operation) -> Iterator[str]:
    if not (each.since and each.last_at):
        return
    forms = ", ".join(f"{each.writes[form]:,} {words}" for form, words in _FORMS.items() if form in each.writes)
    yield f"{counted(sum(each.writes.values()), 'write')} from {moment(each.since)} to {moment(each.last_at)}: {forms}."
    if "reference" in each.writes and each.runs_as.startswith("one statement"):
        yield "A write gets its own statement in a small batch, for its `returning`, or for a value of an unusual type."
    if "alone" in each.writes and not each.runs_as.startswith("a transaction"):
        yield "A write gets its own transaction near a failed write or a locked row, or if it could see a shared time."
