"""Regroups a batch's writes into few statements, and keeps the order of every two that could notice each other.

Producers interleave their shapes, and a statement for each run would be no quicker than a statement for each write.
So each write joins the *earliest* step of its own statement that does not run before anything it must follow. That
lower bound is the write's *floor*. It comes from three places:

- `must_follow`, which compares whole statements;
- the last step that touches the same row, where both find their rows by the same key;
- its own transaction, whose writes keep their order, and whose stand-ins and guards need their source to have run.

Take these five writes to one table, whose key is `id`:

    1. insert id=1      step A, the first insert
    2. update id=1      step B, the first update. Its floor is A, which has its row
    3. insert id=2      step A. Nothing later has its row
    4. delete id=1      step C. Its floor is B
    5. insert id=1      step D. Its floor is C, and there is no insert step at or after C

They run as four statements: A with writes 1 and 3, and then B, C and D.

Earlier batches may still be open on other workers. A write that meets nothing which they touch goes in an *early*
step, and runs at once. Any other gets the floor LATE, and so does whatever must follow it. Late steps run once the
earlier batches have committed. A step may hold one row several times, in order; `rounds` deals with that.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby
from operator import not_

import msgspec

from pgsluice_writer.block import Block
from pgsluice_writer.decode.runs import Returned, Run
from pgsluice_writer.order.row_keys import row_keys
from pgsluice_writer.statement.effects import Effects, Families, Touched, are_unrelated, must_follow
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.vectors import picked

# Steps are numbered in the order that they run. Those from this number on wait for the batch's turn.
LATE = 1 << 40

Keys = list[Hashable | None]


class Step(msgspec.Struct, eq=False):
    """Writes of one statement, in order, which nothing else has to come between."""

    statement: Statement
    block: Block
    keys: Keys = []
    runs: list[Run] = []
    """The run that each row came from, which has that write's settings, its guard, and a place for what it returns."""
    awaits: bool = False
    """Some of its values, or whether its writes run at all, depend on earlier steps."""

    @property
    def returned(self) -> Returned | None:
        """That of its first row. If that has one, all of them do, with the same columns."""
        return self.runs[0].returned


@dataclass
class Plan:
    early: list[Step]
    late: list[Step]
    touched: Touched


def plan(runs: Iterable[Run], earlier: Sequence[Touched] = ()) -> Plan:
    planner = _Planner(earlier)
    for run in runs:
        planner.add(run)
    return planner.finish()


def unplanned(run: Run) -> Step:
    """The run as a step by itself, for when nothing may be regrouped."""
    return Step(run.statement, run.block, [], [run] * len(run.block), bool(run.awaits))


@dataclass(eq=False, slots=True)
class _Group:
    """Where the writes that have one `Effects` stand."""

    placed_rows: dict[Hashable, int]
    """The last step that touches each row. Groups with the same row key share this."""
    busy_rows: list[Mapping[Hashable, int]]
    """The rows that each earlier batch touches."""
    concerns: Families | None
    floor: int = 0
    """The last step with a write that all of this group's writes must follow."""
    last_step: int = -1
    followers: list["_Group"] = field(default_factory=list)
    """The groups whose later writes must follow this one's."""


class _Planner:
    def __init__(self, earlier: Sequence[Touched]) -> None:
        self._earlier = earlier
        self._steps: dict[int, Step] = {}
        self._next_early, self._next_late = 0, LATE
        self._numbers: dict[Hashable, list[int]] = {}
        """The numbers of each statement's steps, ascending."""
        self._groups: dict[Effects, _Group] = {}
        self._group_of: dict[Statement, _Group] = {}
        self._placed_rows: dict[Hashable, dict[Hashable, int]] = {}
        self._sources: dict[Returned, int] = {}
        self._transaction_step = 0
        """The last step that the present transaction has a write in."""

    def add(self, run: Run) -> None:
        statement = run.statement
        floor = self._transaction_step if run.continues else 0
        for source in run.awaits:
            floor = max(floor, self._sources[source] + 1)
        self._transaction_step = floor
        keys, is_complete = row_keys(statement, run.block) if statement.key_positions else ([], True)
        if is_complete:
            self._place(run, statement, run.block, keys, floor)
            return
        # A row whose key cannot be told may be any row.
        start = 0
        for is_unknown, group in groupby(keys, lambda key: key is None):
            alike = list(group)
            block, start = run.block.slice(start, start + len(alike)), start + len(alike)
            if is_unknown:
                self._place(run, statement.without_row_keys, block, [], floor)
            else:
                self._place(run, statement, block, alike, floor)

    def finish(self) -> Plan:
        steps = sorted(self._steps.items())
        touched = Touched(set(self._groups), self._placed_rows)
        return Plan([step for at, step in steps if at < LATE], [step for at, step in steps if at >= LATE], touched)

    def _place(self, run: Run, statement: Statement, block: Block, keys: Keys, floor: int) -> None:
        group = self._group_of.get(statement) or self._new_group_of(statement)
        floor, placed = max(floor, group.floor), group.placed_rows
        if len(keys) == 1:
            for rows in group.busy_rows:
                floor = max(floor, LATE) if keys[0] in rows else floor
            self._put(run, statement, group, block, keys, max(floor, placed.get(keys[0], -1)))
            return
        busy = set[Hashable]().union(*(rows.keys() & keys for rows in group.busy_rows))
        repeated = placed.keys() & keys if placed else set()
        if not (busy or repeated):
            self._put(run, statement, group, block, keys, floor)
            return
        indexes: Iterable[int] = range(len(keys))
        if statement.commutes:
            # Most rows of a long run meet no other, and can go together without a look at each.
            contended = busy.union(repeated)
            is_contended = list(map(contended.__contains__, keys))
            if free := list(compress(indexes, map(not_, is_contended))):
                self._put(run, statement, group, block.take(free), picked(keys, free), floor)
            indexes = compress(indexes, is_contended)
        by_floor: dict[int, list[int]] = {}
        for index in indexes:
            own_floor = max(floor, placed.get(keys[index], -1), LATE if keys[index] in busy else 0)
            by_floor.setdefault(own_floor, []).append(index)
            if not statement.commutes:
                floor = own_floor
        for own_floor, members in sorted(by_floor.items()):
            self._put(run, statement, group, block.take(members), [keys[index] for index in members], own_floor)

    def _put(self, run: Run, statement: Statement, group: _Group, block: Block, keys: Keys, floor: int) -> None:
        number = self._step_at_or_after(floor, statement, run)
        step = self._steps[number]
        step.block.extend(block)
        step.runs += [run] * len(block)
        if keys:
            step.keys += keys
            for key in keys:
                group.placed_rows[key] = number
        if run.returned:
            self._sources[run.returned] = number
        if run.awaits:
            step.awaits = True
        if number > self._transaction_step:
            self._transaction_step = number
        if number > group.last_step:
            group.last_step = number
            for follower in group.followers:
                follower.floor = max(follower.floor, number)

    def _step_at_or_after(self, floor: int, statement: Statement, run: Run) -> int:
        kind: Hashable = (statement, run.returned.columns) if run.returned else statement
        if run.settings and statement.code.reads_settings:  # One statement can have only one set of them.
            kind = kind, frozenset(run.settings.items())
        numbers = self._numbers.setdefault(kind, [])
        at, is_late = bisect_left(numbers, floor), floor >= LATE
        if at < len(numbers) and (is_late or numbers[at] < LATE):
            return numbers[at]
        if is_late:
            number, self._next_late = self._next_late, self._next_late + 1
        else:
            number, self._next_early = self._next_early, self._next_early + 1
        numbers.insert(at, number)
        self._steps[number] = Step(statement, Block([]))
        return number

    def _new_group_of(self, statement: Statement) -> _Group:
        effects = statement.effects
        if (group := self._groups.get(effects)) is None:
            busy_rows = [batch.rows[effects.keyed_by] for batch in self._earlier if effects.keyed_by in batch.rows]
            group = self._groups[effects] = _Group(
                self._placed_rows.setdefault(effects.keyed_by, {}), busy_rows, effects.concerns
            )
            if any(must_follow(older, effects) for batch in self._earlier for older in batch.effects):
                group.floor = LATE
            for other_effects, other in self._groups.items():
                if are_unrelated(group.concerns, other.concerns):
                    continue  # A shared commit has thousands of such pairs.
                if must_follow(other_effects, effects):
                    group.floor = max(group.floor, other.last_step)
                    other.followers.append(group)
                if other is not group and must_follow(effects, other_effects):
                    group.followers.append(other)
        self._group_of[statement] = group
        return group
