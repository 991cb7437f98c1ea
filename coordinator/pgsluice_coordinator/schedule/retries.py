"""When a channel is tried again, once its trouble has lasted.

Each such channel is due every two seconds. But one migration can leave a thousand tenants' tables waiting for hours,
and trying them all that often would take a core from the database, and the workers from healthy tables. So those with
the same kind of trouble take turns, a few in each round. One that commits earns more turns at once, since the others'
trouble has probably ended too. All are then soon back, and a lone recovery costs only a few tries in vain.
"""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.standing import MAX_BACKOFF_SECONDS, State
from pgsluice_writer.errors import Cause

# A try costs a few milliseconds, so a round of these takes a few percent of a core. So many also keep every worker
# busy, and more at once would only lengthen each look for the next channel to serve.
TURNS_A_ROUND = 40
TURNS_FOR_A_COMMIT = 4


@dataclass
class _Line:
    due_at: OrderedDict[Channel, float] = field(default_factory=OrderedDict)
    """The earliest comes first."""
    trying: set[Channel] = field(default_factory=set)
    """Those that have had a turn, and neither committed nor come back."""
    turns_left: int = 0
    round_ends_at: float = -math.inf

    @property
    def next_turn_at(self) -> float:
        due_at = next(iter(self.due_at.values()), math.inf)
        return due_at if self.turns_left else max(due_at, self.round_ends_at)

    def take_turns(self, now: float) -> list[Channel]:
        if now >= self.round_ends_at:
            self.turns_left, self.round_ends_at = TURNS_A_ROUND, now + MAX_BACKOFF_SECONDS
        taken = []
        while self.turns_left and self.next_turn_at <= now:
            channel, _ = self.due_at.popitem(last=False)
            if channel.standing.state == State.HELD:  # Otherwise its trouble was seen to end meanwhile.
                taken.append(channel)
                self.turns_left -= 1
        self.trying = {each for each in self.trying if each.streams and each not in self.due_at}.union(taken)
        return taken


class Retries:
    def __init__(self) -> None:
        self._lines: dict[Cause, _Line] = defaultdict(_Line)

    @property
    def next_turn_at(self) -> float:
        return min((line.next_turn_at for line in self._lines.values()), default=math.inf)

    def add(self, channel: Channel, cause: Cause, now: float) -> None:
        self._lines[cause].due_at.setdefault(channel, now + MAX_BACKOFF_SECONDS)

    def note_commit(self, channel: Channel) -> None:
        for line in self._lines.values():
            if channel in line.trying:
                line.trying.remove(channel)
                if len(line.trying) + line.turns_left < TURNS_A_ROUND:
                    line.turns_left += TURNS_FOR_A_COMMIT

    def take_turns(self, now: float) -> list[Channel]:
        """The channels that are to be tried again now."""
        return [channel for line in self._lines.values() for channel in line.take_turns(now)]
