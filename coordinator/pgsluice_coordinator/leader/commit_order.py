"""How batches in flight wait for each other: to learn what each may touch, and to commit in order."""

from collections.abc import Sequence

import anyio

from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.order.effects import Touched


class Turn:
    def __init__(self, after: list["Turn"], beside: list["Turn"]) -> None:
        self._after, self._beside = after, beside
        self._touched = Touched.everything()
        self._announced, self._ended = anyio.Event(), anyio.Event()
        self._committed = False

    async def earlier(self) -> Sequence[Touched]:
        for turn in self._after:
            await turn._announced.wait()
        return [turn._touched for turn in self._after if not turn._committed]

    def announce(self, touched: Touched) -> bool:
        if self._announced.is_set():
            return False
        self._touched = touched
        self._announced.set()
        # The row's lock would hold it up anyway, and taking other locks first could deadlock.
        in_the_way = [turn for turn in self._beside if touched.shares_a_row_with(turn._touched)]
        self._beside = in_the_way
        return bool(in_the_way)

    async def wait(self) -> None:
        for turn in self._beside if self._announced.is_set() else ():
            await turn._ended.wait()
        for turn in self._after:
            await turn._ended.wait()
            if not turn._committed:
                raise Setback(Cause.PREDECESSOR, "an earlier batch did not commit")

    def end(self, committed: bool) -> None:
        self._committed = committed
        self._after, self._beside = [], []
        if committed:
            self._touched = Touched()
        self._announced.set()
        self._ended.set()
