"""Parts a step into statements in which no row repeats, or has a hot row's writes merged.

One `UPDATE … FROM` applies just one of two writes to a row, and one upsert refuses them. So a step with the rows
a, b, a, c, a runs as three *rounds*: (a, b, c), (a), (a). A hot row would need thousands, so its writes go to the
server's merging loop, if nothing could notice. If something could, they need a *chain* of row versions. Each write
then has to walk the chain that its own transaction has made so far, so a transaction takes only a short one.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from pgsluice.wire.message import batch_limit
from pgsluice_writer.block import Block
from pgsluice_writer.order.plan import Step
from pgsluice_writer.order.row_keys import keys_in
from pgsluice_writer.statement.merging import why_unmerged
from pgsluice_writer.statement.query import ParsedQuery
from pgsluice_writer.statement.statement import Statement

# The server takes a millisecond to compile a merge, which is about what this many of a row's repeats cost.
MIN_REPEATS = 32
# A few chance repeats cost less as another small statement or two than as a merge.
MAX_UNMERGED_ROUNDS, MAX_UNMERGED_SHARE = 3, 0.1
# Walking a chain this long costs a write about what its share of a commit does.
MAX_CHAIN = 64


def hot_writes(step: Step) -> list[int]:
    """The indexes of the writes that are to be merged. Their order among the others does not matter."""
    statement, count = step.statement, len(step.block)
    if count <= MIN_REPEATS or why_unmerged(statement):
        return []
    keys = step.keys or _inputs_of_keys(statement, step.block)
    counts = Counter(keys)
    is_hot = max(counts.values(), default=0) > MAX_UNMERGED_ROUNDS or len(counts) < count * (1 - MAX_UNMERGED_SHARE)
    if not (counts and is_hot) or count - len(counts) < MIN_REPEATS:
        return []
    if not statement.commutes:
        return list(range(count))
    repeated = {key for key, writes in counts.items() if writes > 1}
    return list(compress(range(count), map(repeated.__contains__, keys)))


def without(step: Step, indexes: Sequence[int]) -> Step:
    is_left = [True] * len(step.block)
    for at in indexes:
        is_left[at] = False
    block = step.block.take(list(compress(range(len(is_left)), is_left)))
    return Step(step.statement, block, list(compress(step.keys, is_left)), list(compress(step.runs, is_left)))


def share_for_short_chains(steps: Iterable[Step]) -> float:
    """How much of them one transaction should take."""
    counts = Counter[tuple[Hashable, Hashable]]()
    for step in (each for each in steps if each.statement.sets_columns and each.keys and not hot_writes(each)):
        repeated = {key: count for key, count in Counter(step.keys).items() if count > 1}
        counts.update({(step.statement.effects.keyed_by, key): count for key, count in repeated.items()})
    return min(1.0, MAX_CHAIN / max(counts.values(), default=1))


def inserts_a_key_twice(step: Step) -> bool:
    """Then one of its writes is bound to fail, and COPY would write a thousand rows before it said so."""
    statement = step.statement
    if statement.verb != "insert" or statement.shape.ignore_conflict or len(set(step.keys)) == len(step.keys):
        return False
    key = [statement.columns[at] for at in statement.key_positions or ()]
    return not statement.code.has_triggers and all(keys_in(column, []) is not None for column in key)


def rounds(statement: Statement, block: Block, keys: Sequence[Hashable]) -> Iterator[Block]:
    """Each is cut to the parameter limit from the real width, whatever the messages said or the batch holds."""
    limit = batch_limit(len(statement.columns) - len(statement.supplied))
    for whole in _without_repeats(statement, block, keys):
        yield from (whole.slice(start, start + limit) for start in range(0, len(whole), limit))


def _inputs_of_keys(statement: Statement, block: Block) -> list[Hashable]:
    """For an upsert whose key only the server can tell. Writes with equal inputs are likely to have one row."""
    if statement.verb != "upsert":
        return []
    inputs = statement.lead.outline.key_inputs if isinstance(statement, ParsedQuery) else statement.matched
    return [repr([row[at] for at in inputs]) for row in block.rows]


def _without_repeats(statement: Statement, block: Block, keys: Sequence[Hashable]) -> list[Block]:
    if statement.verb == "insert":
        return [block]  # Rows are inserted in order, and a duplicate is skipped or raises.
    if not statement.commutes:
        return _cut_at_repeats(block, keys)
    # Each row's first write is the one that is left, since it is put in last.
    first_write = dict(zip(reversed(keys), range(len(block) - 1, -1, -1), strict=True))
    first = list(map(first_write.__getitem__, _in_index_order(statement, first_write, keys)))
    later: dict[int, list[int]] = {}
    seen = Counter[Hashable]()
    for at in sorted(set(range(len(block))).difference(first)) if len(first) < len(block) else ():
        seen[keys[at]] += 1
        later.setdefault(seen[keys[at]], []).append(at)
    return list(map(block.take, [first, *later.values()]))


def _in_index_order(statement: Statement, distinct: Iterable[Any], keys: Sequence[Hashable]) -> list[Hashable]:
    """Key order visits the index's pages once each. A trigger or a default may read a clock that moves meanwhile."""
    keeps_order = statement.code.notices_each_write or statement.has_fresh_default
    return list(dict.fromkeys(keys)) if keeps_order else sorted(distinct)


def _cut_at_repeats(block: Block, keys: Sequence[Hashable]) -> list[Block]:
    result, seen, start = [], set[Hashable](), 0
    for at, key in enumerate(keys):
        if key in seen:
            result.append(block.slice(start, at))
            seen, start = set(), at
        seen.add(key)
    return [*result, block.slice(start, len(block))]
