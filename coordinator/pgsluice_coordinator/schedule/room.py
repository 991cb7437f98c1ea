"""How much more one batch can take, as writes of several kinds are added to it."""

import math
from collections import Counter

from pgsluice.wire.message import MAX_BOUND_VALUES
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES, TARGET_SECONDS, Costs, Guess, Size
from pgsluice_writer.batch import Content, Part


class Room:
    def __init__(self, costs: Costs, most_rows: float = math.inf) -> None:
        self._costs = costs
        self._sizes: dict[tuple[str, int], Size] = {}
        self._values_left = MAX_BOUND_VALUES
        self.rows_left, self.bytes_left = most_rows, MAX_BATCH_BYTES
        self.rows_by_work = Counter[str]()
        self.expected_seconds = 0.0

    def rows_for(self, content: Content, guess: Guess) -> tuple[int, str]:
        """How many more such rows fit, and what limits them."""
        work, width = content.work, content.width or 1
        if (size := self._sizes.get((work, width))) is None:
            size = self._sizes[work, width] = self._costs.size(work, width, guess)
        rows, limit = size.rows - self.rows_by_work[work], str(size.limit)
        if (by_time := int((TARGET_SECONDS - self.expected_seconds) / size.row_seconds + 1e-6)) < rows:
            rows, limit = by_time, "growth" if limit == "growth" else "time"
        if (by_width := self._values_left // width) < rows:
            rows, limit = by_width, "width"
        return (int(self.rows_left), "retry") if self.rows_left < rows else (max(0, rows), limit)

    def fill(self, content: Content, parts: list[Part]) -> None:
        """`parts` are all of one kind of work, for which `rows_for` has been asked."""
        rows = size_in_bytes = 0
        for part in parts:
            rows += part.stop - part.start
            size_in_bytes += part.message.size
        size = self._sizes[content.work, content.width or 1]
        self.rows_by_work[content.work] += rows
        self.expected_seconds += rows * size.row_seconds
        self._values_left -= rows * (content.width or 1)
        self.rows_left, self.bytes_left = self.rows_left - rows, self.bytes_left - size_in_bytes
