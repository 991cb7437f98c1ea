"""How batches in flight wait for each other: to learn what each may touch, and to commit in order."""

import math
import time
from collections.abc import Mapping, Sequence

import anyio

from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_writer.api.messages import Aside
from pgsluice_writer.api.tables import Touched
from pgsluice_writer.batch import Outcome
from pgsluice_writer.errors import Cause, Setback

# A call that is overtaken shares its tables with the row write as any two sessions would, and could undo its work.
# Most calls are over well within this time. Row writes must not queue behind those that are not.
LONG_CALL_SECONDS = 1.0


class CommitOrder:
    def __init__(self, aside: Aside) -> None:
        self._aside = aside
        self._turns: dict[Flight, FlightTurn] = {}

    def turn_for(self, flight: Flight) -> "FlightTurn":
        self._turns[flight] = FlightTurn(flight, self._turns, self._aside)
        return self._turns[flight]

    def forget(self, flight: Flight) -> None:
        del self._turns[flight]


class FlightTurn:
    """A `pgsluice_writer.commit.turn.Turn`, which says what each method is for. `Flight` explains the lists."""

    def __init__(self, flight: Flight, turns: Mapping[Flight, "FlightTurn"], aside: Aside) -> None:
        self.aside, self._tables = aside, flight.batch.destinations
        self._after = [turns[other] for other in flight.after]
        self._untrusted = [turns[other] for other in flight.after if other.outdated]
        self._apart_from = [turns[other] for other in flight.apart_from]
        self._beside = [turns[other] for other in flight.beside]
        self._calls = [turns[other] for other in flight.calls]
        self._started = flight.started
        self._touched = Touched.everything()
        self._announced, self._ended = anyio.Event(), anyio.Event()
        self._committed = False

    @property
    def clock_read_at(self) -> float:
        return max((turn._touched.began_at for turn in self._after), default=-math.inf)

    async def earlier(self) -> Sequence[Touched]:
        for turn in self._after:
            await turn._announced.wait()
        still_open = [turn for turn in self._after if not turn._committed]
        return [Touched.everything() if turn in self._untrusted else turn._touched for turn in still_open]

    async def give_way(self, touched: Touched) -> None:
        for turn in self._calls:
            with anyio.move_on_after(turn._started + LONG_CALL_SECONDS - time.monotonic()):
                await turn._ended.wait()
        for turn in self._apart_from:
            await turn._ended.wait()
        for turn in self._beside:
            # The row's lock would hold us up anyway, and taking other locks first could deadlock.
            if touched.shares_a_row_with(turn._touched):
                await turn._ended.wait()

    def announce(self, touched: Touched) -> None:
        if not self._announced.is_set():
            self._touched = touched
            self._announced.set()

    def withdraw(self) -> None:
        if not self._touched.is_everything:
            self._touched.is_withdrawn, self._touched = True, Touched.everything()
        self._announced.set()

    async def wait(self, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        for turn in self._after:
            with anyio.move_on_after(deadline - time.monotonic()):
                await turn._ended.wait()
            if not turn._ended.is_set():
                return False
            if not turn._committed:
                raise Setback(Cause.PREDECESSOR, "an earlier batch did not commit")
        return True

    def end(self, result: Outcome | Setback) -> None:
        """Later batches go on from here before the leader's loop has run, and must find what this one set aside."""
        for write in result.set_aside if isinstance(result, Outcome) else ():
            self.aside.add(write, self._tables, time.monotonic())
        self._committed = committed = isinstance(result, Outcome) and result.setback is None
        self._after, self._untrusted, self._apart_from, self._beside, self._calls = [], [], [], [], []
        if committed:
            self._touched = Touched(
                began_at=time.monotonic() if self._touched.is_everything else self._touched.began_at
            )
        self._announced.set()
        self._ended.set()


class FreeTurn:
    """That of a batch which follows none, and which none follows."""

    clock_read_at = -math.inf

    def __init__(self, aside: Aside) -> None:
        self.aside = aside

    async def earlier(self) -> Sequence[Touched]:
        return []

    async def give_way(self, touched: Touched) -> None:
        pass

    def announce(self, touched: Touched) -> None:
        pass

    def withdraw(self) -> None:
        pass

    async def wait(self, seconds: float = math.inf) -> bool:
        return True
