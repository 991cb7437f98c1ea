"""How many quick batches of one kind of work run at once: three at first, and twice as many while that is faster.

A batch that reaches its width in a fraction of a second keeps a core of the server busy throughout. More such batches
than there are cores only take turns, evict each other's pages, and share more rows. On two cores, eight at once drained
a fifth slower than three. The pool's own trials would find that, but they come down from the maximum over many
seconds, which is longer than most backlogs last. A ramp goes up instead, by a step each second.
"""

import math
from dataclasses import dataclass

# The service prepares one, the server runs one, and one waits for the disk.
FIRST_BATCHES = 3
# Twice as many batches must bring this gain. It is above the noise of so short a measurement.
MIN_GAIN = 1.2
MEASURE_SECONDS, REST_SECONDS = 1.0, 20.0


@dataclass
class Throughput:
    """It is found by Little's law. Counting rows in a window would swing with each convoy of commits."""

    since: float
    rows: float = 0.0
    seconds: float = 0.0
    batches: int = 0

    def add(self, rows: int, company: int, started: float, now: float) -> None:
        """A full batch has committed, which ran as one of `company`."""
        if started >= self.since:
            self.rows += rows * company
            self.seconds += now - started
            self.batches += 1

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


class Ramp:
    def __init__(self) -> None:
        self.batches = FIRST_BATCHES
        self._throughput = Throughput(-math.inf)
        self._rate_before = 0.0
        """While it tries a step up, the rate with half as many batches."""

    def observe(self, rows: int, company: int, started: float, now: float) -> None:
        """A full batch has committed. It is not measured if it ran among so few that half the limit would have done."""
        if 2 * company > self.batches:
            self._throughput.add(rows, min(company, self.batches), started, now)
        if self._throughput.batches < 2 * self.batches or self._throughput.seconds < MEASURE_SECONDS * self.batches:
            return
        if (rate := self._throughput.rate) > MIN_GAIN * self._rate_before:
            self.batches, self._rate_before, self._throughput = 2 * self.batches, rate, Throughput(now)
        else:
            self.batches, self._rate_before, self._throughput = self.batches // 2, 0.0, Throughput(now + REST_SECONDS)
