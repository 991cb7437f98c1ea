"""A batch's place among the uncommitted batches that it must follow, or that must follow it."""

import math
from collections.abc import Sequence
from typing import Protocol

from pgsluice_writer.aside.writes import Aside
from pgsluice_writer.statement.effects import Touched


class Turn(Protocol):
    aside: Aside
    """Once the earlier batches have committed, it has all that they set aside."""

    @property
    def clock_read_at(self) -> float:
        """The last moment at which an earlier batch is known to have read the server's clock."""

    async def earlier(self) -> Sequence[Touched]:
        """What the uncommitted batches before it may touch."""

    async def give_way(self, touched: Touched) -> None:
        """Wait for any bulk batch or short call that it may overtake, but should not run beside."""

    def announce(self, touched: Touched) -> None:
        """Tell later batches what this one may touch, and so let them draw and begin. Only the first call counts."""

    def withdraw(self) -> None:
        """Say that it may touch anything after all, and may draw again. Later batches then start nothing early."""

    async def wait(self, seconds: float = math.inf) -> bool:
        """Wait until all earlier batches have committed. Raises Setback if one has not. False if the time runs out."""


async def wait_for_whole_turn(turn: Turn) -> None:
    """For a batch that cannot say what it will touch, or when it will draw."""
    turn.withdraw()
    await turn.give_way(Touched.everything())
    await turn.wait()
