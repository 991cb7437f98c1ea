"""How many writes to try at once, among writes of which some may be bad. No I/O.

The length doubles after each success. After trouble somewhere in a stretch it falls to a quarter, and stays there until
that stretch is behind. After trouble at a known write, it becomes twice the gap that led up to that write.
"""

import math

from pgsluice_writer.errors import Failed, Interrupted, Overdue, Stuck, TooHot

# A try that fails costs more than one that commits, so each takes less than half of what is under suspicion.
NARROWING = 4


class Stretches:
    def __init__(self, length: int) -> None:
        self.length = length
        self._most = math.inf
        self.has_met_failure = False
        self.suspects = 0
        """How many of the next writes are known to hold a bad one."""
        self.slow_suspects = 0
        """The same for a slow write, which costs too much to look for by trying them together again."""

    def note_success(self, writes: int) -> None:
        self._pass(writes)
        if not self.suspects:
            self.length = int(min(max(self.length, 2 * writes), self._most))

    def note_trouble_among(self, writes: int, trouble: Failed | Interrupted) -> None:
        if isinstance(trouble, TooHot):
            self.length = self._most = max(1, int(writes * trouble.share))
        elif isinstance(trouble, Overdue):
            self.slow_suspects = writes
        elif isinstance(trouble, Failed) or (isinstance(trouble, Stuck) and not trouble.is_locked):
            self.length, self.suspects = max(1, writes // NARROWING), writes
            self.has_met_failure |= isinstance(trouble, Failed)

    def note_trouble_after(self, good_writes: int) -> None:
        self._pass(good_writes)
        self.length, self.suspects = max(self.length // 2, 2 * good_writes, 1), 0

    def _pass(self, writes: int) -> None:
        self.suspects, self.slow_suspects = max(0, self.suspects - writes), max(0, self.slow_suspects - writes)
