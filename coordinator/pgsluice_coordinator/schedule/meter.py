"""Counts rows for `status`. No decision depends on it."""

from collections import deque

RATE_SECONDS = 5


class Meter:
    def __init__(self) -> None:
        self._seconds = deque[list[int]](maxlen=RATE_SECONDS + 1)
        """Each of the last few whole seconds that had any, and its rows."""

    def count(self, rows: int, now: float) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0])
        self._seconds[-1][1] += rows

    def rate(self, now: float) -> float:
        """Rows a second, lately. A burst is forgotten outright, so that its backlog is soon seen to be shrinking."""
        since = int(now - RATE_SECONDS)
        return sum(rows for second, rows in self._seconds if second >= since) / (now - since)
