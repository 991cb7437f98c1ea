"""Parts a step into statements in which no row repeats, and merges repeats where nothing can notice.

One `UPDATE … FROM` applies just one of two writes to a row, and one upsert refuses them. So a step with the rows
a, b, a, c, a runs as three *rounds*: (a, b, c), (a), (a). A hot row would need thousands, so its writes are merged
if two things hold. The table must have nothing that could see a step which is skipped: that is
`Statement.may_merge`. And each column's rule must say how to fold these very values: that is `Rule.can_fold`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from pgsluice.wire.message import batch_limit
from pgsluice_writer.block import Block, Row
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.statement.values import Values

# Two equal values of these types are stored alike, unlike 1.0 and 1.00.
_EXACT_KEYS = {int, str, UUID, date, datetime, bytes, bool}
# A few chance repeats cost less as another small statement or two than as a merge.
MAX_UNMERGED_ROUNDS, MAX_UNMERGED_SHARE = 3, 0.1


class Round(NamedTuple):
    block: Block
    weights: Sequence[int] | None = None
    """After a merge, how many writes each row stands for."""


def rounds(statement: Statement, block: Block, keys: Sequence[Hashable]) -> Iterator[Round]:
    """Each is cut to the parameter limit from the real width, whatever the messages said or the batch holds."""
    limit = batch_limit(len(statement.columns) - len(statement.supplied))
    for whole, weights in _without_repeats(statement, block, keys):
        for start in range(0, len(whole), limit):
            yield Round(whole.slice(start, start + limit), weights and weights[start : start + limit])


def _without_repeats(statement: Statement, block: Block, keys: Sequence[Hashable]) -> list[Round]:
    if statement.verb == "insert":
        return [Round(block)]  # Rows are inserted in order, and a duplicate is skipped or raises.
    if not statement.commutes:
        return _cut_at_repeats(block, keys)
    # Each row's first write is the one that is left, since it is put in last.
    first_write = dict(zip(reversed(keys), range(len(block) - 1, -1, -1), strict=True))
    order = _in_index_order(statement, first_write, keys)
    first = block.take(list(map(first_write.__getitem__, order)))
    if len(first) == len(block):
        return [Round(first)]
    repeats = _rows_of_repeated_keys(block, keys)
    counts = {key: len(rows) for key, rows in repeats.items()}
    is_hot = max(counts.values()) > MAX_UNMERGED_ROUNDS or len(first) < len(block) * (1 - MAX_UNMERGED_SHARE)
    if not (is_hot and statement.may_merge and _can_fold(statement, list(repeats.values()))):
        return [Round(first), *map(Round, _later_rounds(repeats.values()))]
    writes = {key: _folded(statement, rows) for key, rows in repeats.items()}
    first = Block([writes[key][0] if key in writes else row for key, row in zip(order, first.rows, strict=True)])
    # A row's first statement stands for all of its writes, so that a missing row counts each of them once.
    later = (Round(each, [0] * len(each)) for each in _later_rounds(writes.values()))
    return [Round(first, [counts.get(key, 1) for key in order]), *later]


def _later_rounds(writes_by_row: Iterable[list[Row]]) -> list[Block]:
    """The second write of every row, then the third, and so on."""
    later: dict[int, list[Row]] = {}
    for writes in writes_by_row:
        for number, write in enumerate(writes[1:]):
            later.setdefault(number, []).append(write)
    return [Block(rows) for rows in later.values()]


def _rows_of_repeated_keys(block: Block, keys: Sequence[Hashable]) -> dict[Hashable, list[Row]]:
    repeats: dict[Hashable, list[Row]] = {key: [] for key, count in Counter(keys).items() if count > 1}
    is_repeated = list(map(repeats.__contains__, keys))
    repeated = block if all(is_repeated) else block.take(list(compress(range(len(keys)), is_repeated)))
    for key, row in zip(compress(keys, is_repeated), repeated.rows, strict=True):
        repeats[key].append(row)
    return repeats


def _in_index_order(statement: Statement, distinct: Iterable[Any], keys: Sequence[Hashable]) -> list[Hashable]:
    """Key order visits the index's pages once each. A trigger or a default may read a clock that moves meanwhile."""
    keeps_order = statement.code.notices_each_write or statement.has_fresh_default
    return list(dict.fromkeys(keys)) if keeps_order else sorted(distinct)


def _cut_at_repeats(block: Block, keys: Sequence[Hashable]) -> list[Round]:
    result, seen, start = [], set[Hashable](), 0
    for at, key in enumerate(keys):
        if key in seen:
            result.append(Round(block.slice(start, at)))
            seen, start = set(), at
        seen.add(key)
    return [*result, Round(block.slice(start, len(block)))]


def _can_fold(statement: Statement, groups: list[list[Row]]) -> bool:
    block = Block([row for group in groups for row in group])
    if not all(_EXACT_KEYS.issuperset(map(type, block.column(at))) for at in statement.matched):
        return False
    if len(set(map(itemgetter(*statement.matched), block.rows))) != len(groups):
        return False  # Different values share a row key.
    columns = [(Values(statement.columns[at], block.column(at)), rule) for at, rule in statement.rules.items()]
    # A write that would fail alone must not vanish into a merge.
    if not all(Values(statement.columns[at], block.column(at)).cannot_fail for at in statement.inserted_only):
        return False
    return all(values.cannot_fail and rule.can_fold(values) for values, rule in columns)


def _folded(statement: Statement, rows: list[Row]) -> list[Row]:
    """Fewer writes to the same row, with the same effect. Columns that are only inserted keep the first values."""
    if statement.inserts and statement.code.stamps and len(rows) > 1:
        # The first write may insert the row, and the stamp of an update must still follow that.
        return [rows[0], *_folded_columns(statement, rows[1:])]
    return _folded_columns(statement, rows)


def _folded_columns(statement: Statement, rows: list[Row]) -> list[Row]:
    block = Block(rows)
    folded = {at: rule.fold(block.column(at)) for at, rule in statement.rules.items()}
    count = max(map(len, folded.values()), default=1)
    for at, values in folded.items():
        values += [statement.rules[at].no_change_after(values[-1])] * (count - len(values))
    columns = [folded.get(at) or [value] * count for at, value in enumerate(rows[0])]
    return list(zip(*columns, strict=True))
