"""How batches in flight wait for each other: to learn what each may touch, and to commit in order."""

import math
import time
from collections.abc import Sequence

import anyio

from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.statement.effects import Touched

# A call that is overtaken shares its tables with the row write as any two sessions would, and could undo its work.
# Most calls are over well within this time. Row writes must not queue behind those that are not.
LONG_CALL_SECONDS = 1.0


class Turn:
    """A batch's place among the uncommitted batches that it must follow, or that must follow it."""

    def __init__(self, aside: Aside) -> None:
        self.aside = aside
        """Once the earlier batches have committed, it has all that they set aside."""
        self._after: list[Turn] = []
        self._untrusted: list[Turn] = []
        self._giving_way: list[tuple[Turn, float]] = []
        self._started, self._touched = time.monotonic(), Touched.everything()
        self._announced, self._ended = anyio.Event(), anyio.Event()
        self._committed = False

    def follow(self, other: "Turn", is_trusted: bool) -> None:
        """It commits after the other, and does not commit unless that does."""
        self._after.append(other)
        if not is_trusted:
            self._untrusted.append(other)

    def keep_apart_from(self, other: "Turn", is_call: bool) -> None:
        """It overtakes the other, but their code uses the same table, so the two should not run at once."""
        self._giving_way.append((other, other._started + LONG_CALL_SECONDS if is_call else math.inf))

    @property
    def clock_read_at(self) -> float:
        """The last moment at which an earlier batch is known to have read the server's clock."""
        return max((turn._touched.began_at for turn in self._after), default=-math.inf)

    async def earlier(self) -> Sequence[Touched]:
        """What the uncommitted batches before it may touch."""
        for turn in self._after:
            await turn._announced.wait()
        still_open = [turn for turn in self._after if not turn._committed]
        return [Touched.everything() if turn in self._untrusted else turn._touched for turn in still_open]

    async def give_way(self) -> None:
        for turn, until in self._giving_way:
            with anyio.move_on_after(until - time.monotonic()):
                await turn._ended.wait()

    def announce(self, touched: Touched) -> None:
        """Tell later batches what this one may touch, and so let them draw and begin. Only the first call counts."""
        if not self._announced.is_set():
            self._touched = touched
            self._announced.set()

    def withdraw(self) -> None:
        """Say that it may touch anything after all, and may draw again. Later batches then start nothing early."""
        if not self._touched.is_everything:
            self._touched.is_withdrawn, self._touched = True, Touched.everything()
        self._announced.set()

    async def wait(self, seconds: float = math.inf) -> bool:
        """Wait until all earlier batches have committed. Raises Setback if one has not. False if the time runs out."""
        deadline = time.monotonic() + seconds
        for turn in self._after:
            with anyio.move_on_after(deadline - time.monotonic()):
                await turn._ended.wait()
            if not turn._ended.is_set():
                return False
            if not turn._committed:
                raise Setback(Cause.PREDECESSOR, "an earlier batch did not commit")
        return True

    async def wait_for_whole(self) -> None:
        """For a batch that cannot say what it will touch, or when it will draw."""
        self.withdraw()
        await self.give_way()
        await self.wait()

    def end(self, outcome: Outcome) -> None:
        """Later batches go on from here before the leader's loop has run, and must find what this one set aside."""
        for write in outcome.set_aside:
            self.aside.add(write, outcome.batch.destinations, time.monotonic())
        self._committed, self._after, self._untrusted, self._giving_way = outcome.setback is None, [], [], []
        if self._committed:
            began_at = time.monotonic() if self._touched.is_everything else self._touched.began_at
            self._touched = Touched(began_at=began_at)
        self._announced.set()
        self._ended.set()
