"""Which destinations may share a commit.

Each batch is still one destination's, and is cut as if it went alone. Sharing only puts several in one transaction. So
whatever delays one of them delays all, and holds all of their locks. A destination therefore shares only while it is
known to be quick, has had no trouble lately, and has nothing to wait for. If a shared commit meets trouble even so,
the destination that met it goes alone for a while. If that is not known, they all do.

A lock gets one more chance. Say that the application locks a teller and then its branch. A commit that has the branch,
and waits for the teller, has to give up. So later commits write that table first, as the application does.
"""

import math
from collections.abc import Collection

from pgsluice_coordinator.schedule.backlog import Backlog, Channel
from pgsluice_coordinator.schedule.sizing import Costs
from pgsluice_writer.batch import Part
from pgsluice_writer.order.effects import must_follow

# Each table takes a lock, and one for each of its indexes, from a supply that all of the server's sessions share.
MAX_CHANNELS = 100
# A commit takes no more destinations once it is expected to last this long.
MAX_SECONDS = 0.1
# The table that goes first is locked for longest. So its place lapses after this, at the price of one more missed lock.
ORDER_SECONDS = 300.0


def is_small(channel: Channel, costs: Costs) -> bool:
    """Whether all that it has queued is quick enough to ride with other destinations' writes."""
    if not channel.may_share:
        return False
    size = costs.size(channel.work, channel.width, channel.first_guess)
    return (depth := channel.depth) < size.rows and size.fixed_seconds + depth * size.row_seconds <= MAX_SECONDS


def in_lock_order(parts: list[Part], channels: Collection[Channel], now: float) -> list[Part]:
    """The channel whose lock was missed most lately comes first, unless it has to follow another of them."""
    contended = [channel for channel in channels if now - channel.pace.contended_at < ORDER_SECONDS]
    places = {
        channel.name.channel: -channel.pace.contended_at
        for channel in contended
        if not any(other is not channel and must_follow(other.effects, channel.effects) for other in channels)
    }
    return sorted(parts, key=lambda part: places.get(part.message.channel, math.inf)) if places else parts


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
            is_calm = not is_busy and channel.pace.is_untroubled(self._now)
            self._known[channel] = is_calm and is_small(channel, self._costs)
        return self._known[channel]
