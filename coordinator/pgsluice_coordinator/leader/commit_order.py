"""How batches in flight wait for each other: to learn what each may touch, and to commit in order."""

from collections.abc import Sequence

import anyio

from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.order.effects import Touched


class CommitOrder:
    def __init__(self) -> None:
        self._turns: dict[Flight, Turn] = {}

    def turn_for(self, flight: Flight) -> "Turn":
        groups = flight.after, flight.apart_from, flight.beside
        after, apart_from, beside = ([self._turns[other] for other in group] for group in groups)
        untrusted = [self._turns[other] for other in flight.after if other.outdated]
        self._turns[flight] = Turn(after, untrusted, apart_from, beside)
        return self._turns[flight]

    def forget(self, flight: Flight) -> None:
        del self._turns[flight]


class Turn:
    """`pgsluice_writer.commit.attempt.Turn` says what each method is for, and `Flight` what each list means."""

    def __init__(self, after: list["Turn"], untrusted: list["Turn"], apart_from: list["Turn"], beside: list["Turn"]):
        self._after, self._untrusted, self._apart_from, self._beside = after, untrusted, apart_from, beside
        self._touched = Touched.everything()
        self._announced, self._ended = anyio.Event(), anyio.Event()
        self._committed = self._began_again = False

    async def earlier(self) -> Sequence[Touched]:
        for turn in self._after:
            await turn._announced.wait()
        still_open = [turn for turn in self._after if not turn._committed]
        return [Touched.everything() if turn in self._untrusted else turn._touched for turn in still_open]

    async def give_way(self, touched: Touched, stamps: bool) -> None:
        for turn in self._apart_from:
            await turn._ended.wait()
        for turn in self._beside:
            if stamps:
                # The bulk batch may have begun earlier, and would then stamp a shared row with an older time.
                await turn._announced.wait()
                is_in_the_way = touched.may_share_a_row_with(turn._touched)
            else:
                # The row's lock would hold us up anyway, and taking other locks first could deadlock.
                is_in_the_way = touched.shares_a_row_with(turn._touched)
            if is_in_the_way:
                await turn._ended.wait()

    def announce(self, touched: Touched) -> None:
        if not self._announced.is_set():
            self._touched = touched
            self._announced.set()

    async def wait(self) -> None:
        for turn in self._after:
            await turn._ended.wait()
            if not turn._committed:
                raise Setback(Cause.PREDECESSOR, "an earlier batch did not commit")

    def begin_again(self) -> None:
        self._began_again = self._announced.is_set()

    @property
    def earlier_began_again(self) -> bool:
        return any(turn._began_again for turn in self._after)

    def end(self, committed: bool) -> None:
        self._committed = committed
        self._after, self._untrusted, self._apart_from, self._beside = [], [], [], []
        if committed:
            self._touched = Touched()
        self._announced.set()
        self._ended.set()
