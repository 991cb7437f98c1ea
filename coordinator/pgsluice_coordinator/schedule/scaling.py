"""How many workers a lane has: up with demand at once, down slowly, and no more than add throughput."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pgsluice_coordinator.settings import Bounds

# Bursts come in trains, so the pool believes a calm, a saturation or a lack of connections only once it has lasted.
SETTLE_SECONDS, STEP_DOWN_SECONDS = 5.0, 1.0
# A slow database also grows the queue, so a saturated pool tries another size and keeps the better one.
TRIAL_STEP, MEASURE_SECONDS = 0.75, 2.5
# What a trial has found stands for this long.
FINDING_SECONDS = 90.0
# Shares of the change that perfect scaling would bring. The gap between them keeps noise from oscillating.
KEEP_FEWER_BELOW, KEEP_MORE_ABOVE = 1 / 3, 1 / 2


class Decision(NamedTuple):
    workers: int
    reason: str


@dataclass
class Throughput:
    """It is found by Little's law. Counting rows in a window would swing with each convoy of commits."""

    since: float
    rows: float = 0.0
    seconds: float = 0.0
    batches: int = 0


class Scaler:
    def __init__(self) -> None:
        self.decision = Decision(0, "starting")
        self.cap = 1
        """The most workers that it would allow now."""
        self._bounds: Bounds | None = None
        self._calm_since = self._saturated_at = -math.inf
        self._connections, self._refused_at = 0, -math.inf
        self._restart_trials(0.0)

    def observe(self, rows: int, company: int, started: float, now: float) -> None:
        """A full batch has committed, which ran as one of `company`."""
        if started >= (measure := self._measure).since:
            measure.rows += rows * company
            measure.seconds += now - started
            measure.batches += 1

    def refused(self, connections: int, now: float) -> None:
        """Keep fewer than the server allowed, so that an application or an operator can still get in."""
        self._connections, self._refused_at = max(1, connections - connections // 4), now

    def decide(self, demand: int, busy: int, bounds: Bounds, now: float) -> Decision:
        """`demand` counts the batches that are running or waiting, and `busy` those that are running."""
        # A trial among the few connections that the server allows would keep the pool that small afterwards.
        if bounds != self._bounds or now - self._saturated_at > FINDING_SECONDS or self._lacks_connections(now):
            self._bounds = bounds
            self._restart_trials(now)
        self._run_trials(demand, bounds, now)
        self.cap, why = self._cap(bounds, now)
        workers, wanted = self.decision.workers, min(max(demand, bounds.min), self.cap)
        # A steady load's demand wavers by one, which is no reason to close a connection and open it again.
        if wanted + (wanted > bounds.min) >= workers:
            self._calm_since = now
        if wanted > workers:
            reason = f"{demand} batches to run" if demand > bounds.min else f"the minimum is {bounds.min}"
            self.decision = Decision(wanted, reason + (f"; {why}" if demand > self.cap else ""))
        elif workers > self.cap:
            # While batches end one by one, an idle worker stays for any small table.
            self.decision = Decision(max(self.cap, min(workers, busy + 1, bounds.max)), why)
        elif now - self._calm_since >= SETTLE_SECONDS:
            self._calm_since = now - SETTLE_SECONDS + STEP_DOWN_SECONDS
            self.decision = Decision(workers - 1, "the backlog has drained")
        return self.decision

    def _cap(self, bounds: Bounds, now: float) -> tuple[int, str]:
        caps = [(bounds.max, f"the maximum is {bounds.max}")]
        if self._ceiling is not None:
            caps.append((self._ceiling, self._finding))
        if self._lacks_connections(now):
            caps.append((self._connections, "the database has no free connection"))
        return min(caps, key=lambda cap: cap[0])

    def _lacks_connections(self, now: float) -> bool:
        return now - self._refused_at < SETTLE_SECONDS

    def _restart_trials(self, now: float) -> None:
        self._ceiling: int | None = None
        self._finding = ""
        self._before: tuple[int, float] | None = None
        """During a trial, the size and throughput that it is compared with."""
        self._downward = True
        self._next_trial, self._measure = now + SETTLE_SECONDS, Throughput(now)

    def _run_trials(self, demand: int, bounds: Bounds, now: float) -> None:
        workers, measure = self.cap, self._measure
        if demand < workers or self.decision.workers != workers:
            if demand < self.cap:
                self._measure, self._next_trial = (Throughput(now), max(self._next_trial, now + SETTLE_SECONDS))
                if self._before:
                    self._ceiling, self._before = max(self._before[0], workers), None
            return
        self._saturated_at = now
        if now - measure.since < MEASURE_SECONDS or measure.batches < 2 * workers:
            return
        self._measure, rate = Throughput(now), measure.rows / measure.seconds
        if self._before:
            self._judge(workers, rate, bounds, now)
        elif now >= self._next_trial and not self._try(workers, rate, bounds):
            self._downward = not self._downward
            self._try(workers, rate, bounds)

    def _try(self, workers: int, rate: float, bounds: Bounds) -> bool:
        size = int(workers * TRIAL_STEP) if self._downward else math.ceil(workers / TRIAL_STEP)
        size = min(max(size, bounds.min, 2), bounds.max)  # The second worker is there for small tables.
        if size != workers:
            self._ceiling, self._before = size, (workers, rate)
            self._finding = f"trying {size} workers against {workers}"
        return size != workers

    def _judge(self, workers: int, rate: float, bounds: Bounds, now: float) -> None:
        assert self._before is not None
        (before, rate_before), self._before = self._before, None
        share = (rate / rate_before - 1) / (workers / before - 1) if workers != before else 1.0
        fewer, more = sorted((workers, before))
        helps = share > (KEEP_FEWER_BELOW if self._downward else KEEP_MORE_ABOVE)
        self._ceiling = more if helps else fewer
        self._finding = f"{more} workers were {'faster' if helps else 'no faster'} than {fewer}"
        if self._ceiling != workers or not self._try(workers, rate, bounds):
            self._downward, self._next_trial = not self._downward, now + FINDING_SECONDS
