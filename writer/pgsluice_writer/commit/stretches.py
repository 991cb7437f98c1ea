"""How many writes `isolate` tries at once, and in which form. No I/O.

Only the reference form says which write failed, and it usually costs little. So a short stretch runs in that form, and
only a long one in the fast forms. But where a write has to scan its table, the reference form scans it once for each
write, and a fast form once for them all. There a stretch is short only if it has very few writes.
"""

FIRST_WRITES = 32
MIN_WRITES_AFTER_FAILURE = 8
# A short stretch has as many writes as the reference form runs in this time, within these bounds.
SHORT_SECONDS, MIN_SHORT_WRITES, MAX_SHORT_WRITES = 0.05, 4, 256


class Stretches:
    def __init__(self, may_scan: bool) -> None:
        self.next_writes = FIRST_WRITES
        self._may_scan = may_scan
        self._short_writes = MIN_SHORT_WRITES if may_scan else MAX_SHORT_WRITES

    def is_short(self, writes: int) -> bool:
        return writes <= self._short_writes

    def note_reference_time(self, writes: int, seconds: float) -> None:
        if self._may_scan:
            in_time = int(writes * SHORT_SECONDS / max(seconds, 1e-6))
            self._short_writes = min(MAX_SHORT_WRITES, max(MIN_SHORT_WRITES, in_time))

    def note_success(self, writes: int) -> None:
        self.next_writes = max(self.next_writes, 2 * writes)

    def note_failure_among(self, writes: int) -> None:
        """A long stretch has failed."""
        self.next_writes = max(self._short_writes, writes // 4)

    def note_failure_after(self, good_writes: int) -> None:
        """A short stretch has failed. The next tends to twice the usual gap between failures."""
        expected = max(MIN_WRITES_AFTER_FAILURE, self.next_writes // 2 + good_writes)
        self.next_writes = min(self._short_writes, expected)
