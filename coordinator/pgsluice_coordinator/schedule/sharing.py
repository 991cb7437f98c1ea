"""Which destinations may share a commit.

Each batch is still one destination's, and is cut as if it went alone. Sharing only puts several in one transaction. So
whatever delays one of them delays all, and holds all of their locks. A destination therefore shares only while it is
known to be quick, has had no trouble lately, and has nothing to wait for.
"""

from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.sizing import ANY_WORK, Costs
from pgsluice_coordinator.schedule.standing import State

# Each table takes a lock, and one for each of its indexes, from a supply that all of the server's sessions share.
MAX_CHANNELS = 100
# A commit takes no more destinations once it is expected to last this long.
MAX_SECONDS = 0.1


def would_share(channel: Channel, costs: Costs, now: float) -> bool:
    """Whether it is flowing, and all that it has queued is quick enough to ride with other destinations' writes."""
    is_known_quick = channel.first_guess != ANY_WORK or costs.is_known(channel.work)
    if not (channel.may_share and is_known_quick) or costs.scans(channel.work):
        return False
    size = costs.size(channel.work, channel.width, channel.first_guess)
    is_flowing, depth = channel.standing.at(now) == State.FLOWING, channel.depth
    return is_flowing and depth < size.rows and depth * size.row_seconds <= MAX_SECONDS


class Sharing:
    """It remembers its answers, and so serves for one commit."""

    def __init__(self, backlog: Backlog, costs: Costs, now: float) -> None:
        self._backlog, self._costs, self._now = backlog, costs, now
        self._known: dict[Channel, bool] = {}

    def admits(self, channel: Channel) -> bool:
        """Its batch would take along the older writes that it must follow, or wait for them, so those count too."""
        return self._is_free(channel) and all(map(self._is_free, self._backlog.needed_by([channel])))

    def _is_free(self, channel: Channel) -> bool:
        if channel not in self._known:
            is_busy = channel.paused or any(stream.flying or stream.stale for stream in channel.streams.values())
            is_busy = is_busy or self._backlog.meets_locks(channel, self._now)
            self._known[channel] = not is_busy and would_share(channel, self._costs, self._now)
        return self._known[channel]
