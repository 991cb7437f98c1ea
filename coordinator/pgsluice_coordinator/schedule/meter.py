"""Counts a channel's rows for `status`. No decision depends on it."""

import math
from collections import deque

RATE_SECONDS = 5


class Meter:
    def __init__(self) -> None:
        self._rate = self._rate_at = 0.0
        self._arrivals = deque[list[int]](maxlen=RATE_SECONDS + 1)
        """Each of the last few whole seconds that had any, and its rows."""

    def count(self, rows: int, now: float) -> None:
        self._rate, self._rate_at = self.rate(now) + rows / RATE_SECONDS, now

    def count_arrivals(self, rows: int, now: float) -> None:
        if not self._arrivals or self._arrivals[-1][0] != int(now):
            self._arrivals.append([int(now), 0])
        self._arrivals[-1][1] += rows

    def rate(self, now: float) -> float:
        """Rows a second, lately."""
        return self._rate * math.exp(min(0.0, self._rate_at - now) / RATE_SECONDS)

    def arrival_rate(self, now: float) -> float:
        """A burst is forgotten outright, so that its backlog is soon seen to be shrinking."""
        since = int(now - RATE_SECONDS)
        return sum(rows for second, rows in self._arrivals if second >= since) / (now - since)
