"""Parts a step into statements in which no key repeats, and merges repeats where nothing can notice. No I/O."""

import decimal
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import accumulate, compress
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from pgsluice.wire.message import batch_limit
from pgsluice_writer import oids
from pgsluice_writer.forms.fit import Values, precision_and_scale
from pgsluice_writer.order.row_keys import Row
from pgsluice_writer.statement.statement import Template

# Two equal values of these types are stored alike, unlike 1.0 and 1.00.
_EXACT_KEYS = {int, str, UUID, date, datetime, bytes, bool}
# A few chance repeats cost less as another small statement or two than as a merge.
MAX_UNMERGED_ROUNDS = 3
_EXACT_SUMS = decimal.Context(prec=decimal.MAX_PREC)


class Round(NamedTuple):
    rows: Sequence[Row]
    weights: Sequence[int] | None = None
    """How many writes each row stands for, after a merge."""


def rounds(template: Template, rows: Sequence[Row], names: Sequence[Hashable]) -> Iterator[Round]:
    """Each is cut to the parameter limit from the real width, whatever the messages said or the batch holds."""
    limit = batch_limit(len(template.columns))
    for whole in _distinct(template, rows, names):
        for start in range(0, len(whole.rows), limit):
            yield Round(whole.rows[start : start + limit], whole.weights and whole.weights[start : start + limit])


def _distinct(template: Template, rows: Sequence[Row], names: Sequence[Hashable]) -> list[Round]:
    if template.verb == "insert":
        return [Round(rows)]  # Rows are inserted in order, and a duplicate is skipped or raises.
    if not template.commutes:
        return _cut_at_repeats(rows, names)
    latest = dict(zip(names, rows, strict=True))
    if len(latest) == len(rows):
        return [Round(list(map(latest.__getitem__, _in_order(template, latest))))]
    repeated: dict[Hashable, list[Row]] = {name: [] for name, count in Counter(names).items() if count > 1}
    for name, row in compress(zip(names, rows, strict=True), map(repeated.__contains__, names)):
        repeated[name].append(row)
    sizes = {name: len(group) for name, group in repeated.items()}
    is_hot = max(sizes.values()) > MAX_UNMERGED_ROUNDS or len(latest) < len(rows) * 0.9
    merge = is_hot and template.mergeable and _can_merge(template, list(repeated.values()))
    later: list[list[Row]] = []
    for name, group in repeated.items():
        if merge:
            group = _add_up(template, group) if template.adds else group[-1:]
        latest[name] = group[0]
        later += [[] for _ in range(len(group) - 1 - len(later))]
        for target, row in zip(later, group[1:], strict=False):
            target.append(row)
    order = _in_order(template, latest)
    first = Round(list(map(latest.__getitem__, order)), [sizes.get(name, 1) for name in order] if merge else None)
    return [first, *(Round(rest, [0] * len(rest) if merge else None) for rest in later)]


def _in_order(template: Template, names: Iterable[Any]) -> Iterable[Hashable]:
    """Key order visits the index's pages once each. An upsert that draws on a sequence keeps its own order."""
    return names if template.table.has_triggers or template.draws_defaults else sorted(names)


def _cut_at_repeats(rows: Sequence[Row], names: Sequence[Hashable]) -> list[Round]:
    result, seen, start = [], set[Hashable](), 0
    for at, name in enumerate(names):
        if name in seen:
            result.append(Round(rows[start:at]))
            seen, start = set(), at
        seen.add(name)
    return [*result, Round(rows[start:])]


def _can_merge(template: Template, groups: list[list[Row]]) -> bool:
    rows = [row for group in groups for row in group]
    if not all(_EXACT_KEYS.issuperset(map(type, map(itemgetter(at), rows))) for at in template.matched):
        return False
    if len(set(map(itemgetter(*template.matched), rows))) != len(groups):
        return False  # Different keys share a name.
    columns = [Values(template.columns[at], list(map(itemgetter(at), rows))) for at in template.changed]
    return all(values.cannot_fail and (not template.adds or _adds_exactly(values)) for values in columns)


def _adds_exactly(values: Values) -> bool:
    column = values.column
    if values.has_null or column.type not in (*oids.INTEGERS, oids.NUMERIC):
        return False
    if column.type != oids.NUMERIC:
        return True
    # With no declared scale, the sum's scale depends on every step, which the stops below would not repeat.
    _, scale = precision_and_scale(column) or (0, 0)
    return scale >= 0 and all(type(value) is int or value.as_tuple().exponent >= -scale for value in values.all)


def _add_up(template: Template, group: list[Row]) -> list[Row]:
    """At most three increments: to the highest total on the way, the lowest, and the last.

    A counter that would have overflowed at any step then overflows here too.
    """
    with decimal.localcontext(_EXACT_SUMS):
        amounts = [list(map(itemgetter(at), group)) for at in template.changed]
        if all(min(column) >= 0 or max(column) <= 0 for column in amounts):
            steps = [[sum(column)] for column in amounts]
        else:
            totals = [list(accumulate(column)) for column in amounts]
            steps = [[max(each), min(each) - max(each), each[-1] - min(each)] for each in totals]
    return [(*step, *group[0][len(amounts) :]) for step in zip(*steps, strict=True)]
