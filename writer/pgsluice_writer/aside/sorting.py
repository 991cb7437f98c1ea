"""Which of one batch's writes run, and which wait."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pgsluice_writer.aside.drawn import drawn_by
from pgsluice_writer.aside.footprints import Footprint, Footprints, footprint_of
from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.batch import AsideWrite, Batch
from pgsluice_writer.decode.body import alone
from pgsluice_writer.decode.runs import Run, Unit
from pgsluice_writer.statement.statement import Statement


class Waiting(NamedTuple):
    write: AsideWrite
    footprint: Footprint


class Sorting:
    def __init__(self, batch: Batch, aside: Aside, statements: Collection[Statement]) -> None:
        self._batch, self._aside, self._statements = batch, aside, statements
        self._own = Footprints()
        # Writes that come from there were chosen so that they need follow none that stay.
        self._before = [self._own] if batch.is_from_aside else [aside.footprints, self._own]
        self._locked_parents: set[Hashable] = set()
        self.waiting: list[Waiting] = []
        """Those that it has set aside, or has left there."""

    @property
    def is_needed(self) -> bool:
        """Whether any of its writes may have to wait for one that is aside. Earlier batches can change the answer."""
        has_keys = any(each.options.idempotency_key is not None for each in self._batch.contents)
        return any(each.may_hold_back(self._statements, has_keys) for each in self._before if each)

    def must_wait(self, unit: Unit) -> bool:
        if unit.is_stuck or not any(self._before):
            return unit.is_stuck
        if is_call(unit):
            message, effects = unit.part.message, unit.runs[0].statement.effects
            return bool(self.waiting or self._aside.holding_call(message.producer, message.position, effects))
        footprint = footprint_of(unit)
        return footprint.wanted in self._locked_parents or any(each.hold_back(footprint) for each in self._before)

    def must_draw_later(self, unit: Unit) -> bool:
        """A write that is aside has yet to draw, and might do so between this one's draw and its commit."""
        return _draws_after(unit.runs, self._before)

    def note_locked_parent(self, unit: Unit) -> None:
        """Other writes with the same parents would each take a lock timeout to find that out."""
        self._locked_parents.add(footprint_of(unit).wanted)

    def split(self, units: Sequence[Unit], locked: Collection[int]) -> tuple[list[Unit], list[Waiting]]:
        """Into those that run and those that wait. `locked` has indexes. Nothing is noted until `note`."""
        running, waiting, fresh = list[Unit](), list[Waiting](), Footprints()
        before = [*filter(None, self._before), fresh]
        for index, unit in enumerate(units):
            is_stuck = unit.is_stuck or index in locked
            if not (is_stuck or waiting or len(before) > 1):
                running.append(unit)
            elif is_stuck or any(each.hold_back(footprint) for footprint in [footprint_of(unit)] for each in before):
                waiting.append(_waiting(unit, before))
                fresh.add(waiting[-1].footprint)
            else:
                running.append(unit)
        return running, waiting

    def refusal_of(self, waiting: Sequence[Waiting]) -> str | None:
        """Why these cannot go aside, and must wait in the queue."""
        if self._batch.is_from_aside:
            return None
        # In the queue, other producers' row writes can overtake it. Here they would all have to follow it.
        if any(write.message.channel.startswith("bulk:") and not footprint.is_narrow for write, footprint in waiting):
            return "a bulk write that concerns more than its own row is waiting for a locked row"
        has_room = self._aside.has_room_for(each.write for each in (*self.waiting, *waiting))
        return None if has_room else "too many writes are aside already, waiting for locked rows"

    def note(self, waiting: Iterable[Waiting]) -> None:
        for each in waiting:
            self.waiting.append(each)
            self._own.add(each.footprint)


def is_call(unit: Unit) -> bool:
    return bool(unit.runs) and unit.runs[0].statement.verb == "call"


def _draws_after(runs: Sequence[Run], before: Sequence[Footprints]) -> bool:
    drawing = (run.statement for run in runs if run.statement.suppliable_ids or run.statement.suppliable_times)
    tables = {family for statement in drawing for family in statement.table.families}
    return bool(tables) and any(each.have_yet_to_draw(tables) for each in before)


def _waiting(unit: Unit, before: Sequence[Footprints]) -> Waiting:
    if unit.plain_runs and _draws_after(unit.plain_runs, before):
        unit = replace(unit, runs=unit.plain_runs)  # Its values must come after those.
    return Waiting(AsideWrite(alone(unit.part), drawn_by(unit)), footprint_of(unit))
