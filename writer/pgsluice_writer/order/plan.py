"""Regroups a batch's writes into few statements, keeping the order of every two that conflict. No I/O."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from itertools import compress, groupby, repeat
from operator import not_

import msgspec

from pgsluice_writer.order.effects import Footprint, Touched, conflicts
from pgsluice_writer.order.row_keys import Row, name_rows
from pgsluice_writer.statement.statement import Template

# Statements are numbered in the order that they run. Those from here on wait for the batch's turn.
LATE = 1 << 40


class Returned:
    """The columns that later writes want from one write's row, and their values once it has run."""

    __slots__ = ("columns", "values")

    def __init__(self) -> None:
        self.columns: tuple[str, ...] = ()
        self.values: dict[str, object] = {}


class Awaited(msgspec.Struct, eq=False):
    """Stands in a row for a value that an earlier write returns."""

    source: Returned
    column: str


class Run(msgspec.Struct):
    """Consecutive writes of one shape."""

    template: Template
    rows: list[Row]
    continues: bool = False
    """It is in one transaction with the run before it, and must not start earlier."""
    returned: Returned | None = None
    """Only on a run of one row."""
    awaits: AbstractSet[Returned] = frozenset()


@dataclass(eq=False)
class Step:
    """Writes of one shape, in order, which nothing else has to come between."""

    template: Template
    rows: list[Row] = field(default_factory=list)
    names: list[Hashable | None] = field(default_factory=list)
    returned: list[Returned] = field(default_factory=list)
    """One for each row, or none."""
    awaits: bool = False


@dataclass
class Plan:
    early: list[Step]
    """Conflict with no earlier uncommitted batch."""
    late: list[Step]
    touched: Touched


def plan(runs: Iterable[Run], busy: Sequence[Touched] = ()) -> Plan:
    planner = _Planner(busy)
    for run in runs:
        planner.add(run)
    return planner.finish()


def in_order(runs: Iterable[Run]) -> list[Step]:
    """No regrouping at all, for the reference form."""
    return [Step(run.template, run.rows, [], [run.returned] if run.returned else [], bool(run.awaits)) for run in runs]


class _Planner:
    """Puts each write in the earliest step of its shape that does not run before anything it conflicts with."""

    def __init__(self, busy: Sequence[Touched]) -> None:
        self._busy = busy
        self._steps: dict[int, Step] = {}
        self._next = {False: 0, True: LATE}
        self._numbers: dict[Hashable, list[int]] = {}
        """Each shape's steps, ascending."""
        self._slots: dict[Template, _Slot] = {}
        self._by_footprint: dict[Footprint, _Slot] = {}
        self._rows: dict[Hashable, dict[Hashable, int]] = {}
        """For each naming, the last step that touches each row."""
        self._sources: dict[Returned, int] = {}
        self._previous = 0

    def add(self, run: Run) -> None:
        template = run.template
        floor = self._previous if run.continues else 0
        for source in run.awaits:
            floor = max(floor, self._sources[source] + 1)
        self._previous = floor
        names = name_rows(template, run.rows) if template.naming else []
        if None not in names:
            self._place(run, template, run.rows, names, floor)
            return
        for nameless, group in groupby(zip(run.rows, names, strict=True), lambda pair: pair[1] is None):
            rows, group_names = map(list, zip(*group, strict=True))
            if nameless:
                self._place(run, template.without_names, rows, [], floor)
            else:
                self._place(run, template, rows, group_names, floor)

    def _place(self, run: Run, template: Template, rows: list[Row], names: list[Hashable | None], floor: int) -> None:
        slot = self._slots.get(template) or self._slot(template)
        floor = max(floor, slot.floor)
        if not names:
            self._put(run, template, slot, rows, names, floor)
            return
        placed, taken = slot.rows, set[Hashable]()
        for others in slot.busy_rows:
            taken |= others.intersection(names)
        if not taken and (not placed or placed.keys().isdisjoint(names)):
            self._put(run, template, slot, rows, names, floor)
            return
        if template.commutes and len(rows) > 1:
            # Most rows of a long run meet no other, and can go together.
            meets = list(map(taken.union(placed.keys() & names).__contains__, names))
            if not all(meets):
                free = list(map(not_, meets))
                self._put(run, template, slot, list(compress(rows, free)), list(compress(names, free)), floor)
                rows, names = list(compress(rows, meets)), list(compress(names, meets))
        groups: dict[int, list[int]] = {}
        for at, name in enumerate(names):
            row_floor = max(floor, placed.get(name, 0), LATE if name in taken else 0)
            floor = floor if template.commutes else row_floor
            groups.setdefault(row_floor, []).append(at)
        for group_floor, members in sorted(groups.items()):
            self._put(run, template, slot, [rows[at] for at in members], [names[at] for at in members], group_floor)

    def _put(
        self, run: Run, template: Template, slot: "_Slot", rows: list[Row], names: list[Hashable | None], floor: int
    ) -> None:
        number = self._number(template, run.returned, floor)
        step = self._steps[number]
        step.rows += rows
        if names:
            step.names += names
            slot.rows.update(zip(names, repeat(number)))
        if run.returned:
            step.returned.append(run.returned)
            self._sources[run.returned] = number
        if run.awaits:
            step.awaits = True
        if number > self._previous:
            self._previous = number
        if number > slot.last:
            slot.last = number
            for follower in slot.followers:
                follower.floor = max(follower.floor, number)

    def _number(self, template: Template, returned: Returned | None, floor: int) -> int:
        numbers = self._numbers.setdefault((template, returned.columns) if returned else template, [])
        at, late = bisect_left(numbers, floor), floor >= LATE
        if at == len(numbers) or (numbers[at] >= LATE and not late):
            numbers.insert(at, self._next[late])
            self._steps[self._next[late]] = Step(template)
            self._next[late] += 1
        return numbers[at]

    def _slot(self, template: Template) -> "_Slot":
        footprint = template.footprint
        if (slot := self._by_footprint.get(footprint)) is None:
            busy_rows = [batch.rows[footprint.naming] for batch in self._busy if footprint.naming in batch.rows]
            slot = self._by_footprint[footprint] = _Slot(self._rows.setdefault(footprint.naming, {}), busy_rows)
            if any(conflicts(older, footprint) for batch in self._busy for older in batch.footprints):
                slot.floor = LATE
            for other_footprint, other in self._by_footprint.items():
                if conflicts(other_footprint, footprint):
                    slot.floor = max(slot.floor, other.last)
                    other.followers.append(slot)
                if other is not slot and conflicts(footprint, other_footprint):
                    slot.followers.append(other)
        self._slots[template] = slot
        return slot

    def finish(self) -> Plan:
        steps = sorted(self._steps.items())
        touched = Touched(set(self._by_footprint), {naming: set(rows) for naming, rows in self._rows.items()})
        return Plan([step for at, step in steps if at < LATE], [step for at, step in steps if at >= LATE], touched)


@dataclass(eq=False, slots=True)
class _Slot:
    """Where the writes of one footprint stand."""

    rows: dict[Hashable, int]
    busy_rows: list[set[Hashable]]
    floor: int = 0
    """The last step with a write that all of its writes must follow."""
    last: int = -1
    followers: list["_Slot"] = field(default_factory=list)
