"""Keeps each lane's pool at the size that the scheduler wants, and tells it when the server says no."""

import logging
import math
from collections.abc import Mapping

from pgsluice.wire.names import LANES, Lane
from pgsluice_coordinator.report import LaneReport, Observer
from pgsluice_coordinator.schedule.scheduler import Scheduler
from pgsluice_coordinator.workers import Pool
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

# While each lane has an idle worker, nothing waits for a pool to grow, so the demand need not be added up at every
# step of the leader's loop. Under a steady load that took a fifth of the loop's time.
CALM_RESIZE_SECONDS = 0.4


class Lanes:
    def __init__(self, scheduler: Scheduler, pools: Mapping[Lane, Pool], observer: Observer) -> None:
        self._scheduler, self.pools, self._observer = scheduler, pools, observer
        self.trouble: str | None = None
        """Why a lane has no worker."""
        self._resized_at = -math.inf

    @property
    def idle(self) -> dict[Lane, int]:
        return {lane: pool.idle for lane, pool in self.pools.items()}

    def resize(self, now: float) -> None:
        """Raises Setback."""
        if now - self._resized_at < CALM_RESIZE_SECONDS and all(self.idle.values()):
            return
        self._resized_at = now
        if all(pool.connected for pool in self.pools.values()):
            self.trouble = None
        for lane, other in (LANES, LANES[::-1]):
            pool, before = self.pools[lane], self._scheduler.scalers[lane].decision.workers
            if setback := pool.cannot_connect:
                pool.cannot_connect = None
                self._note_cannot_connect(lane, other, setback, now)
            workers, reason = self._scheduler.scale(lane, now)
            if workers != before:
                log.info("%s lane: %d to %d workers: %s", lane, before, workers, reason)
                self._observer.resize(lane, workers, reason)
            pool.resize(workers)

    def report(self, lane: Lane) -> LaneReport:
        scheduler = self._scheduler
        wanted, reason = scheduler.scalers[lane].decision
        return LaneReport(
            self.pools[lane].connected, wanted, len(scheduler.flying(lane)), scheduler.demand[lane], reason
        )

    def _note_cannot_connect(self, lane: Lane, other: Lane, setback: Setback, now: float) -> None:
        connected, scalers = self.pools[lane].connected, self._scheduler.scalers
        self._observer.retry(setback.cause)
        if setback.cause == Cause.SIGN_IN and not connected:
            raise setback  # The lane cannot work, and waiting will not mend that.
        if setback.cause == Cause.NO_CONNECTIONS:
            scalers[lane].refused(connected, now)
            if not connected:  # The other lane makes room for this one's first.
                scalers[other].refused(self.pools[other].connected - 1, now)
        if not connected and self.trouble != setback.reason:
            self.trouble = setback.reason
            log.warning("%s lane: no worker can connect: %s", lane, setback.reason)
