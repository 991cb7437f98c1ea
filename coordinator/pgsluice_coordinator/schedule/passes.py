"""Notices callers who wait for each write before they send the next, and whom a gathering would only delay.

A gathering was in vain in either of two cases. The next few then get a *pass*, and go at once. More do each time.

1. Nothing joined the writes that were found first. That is how one caller waits.
2. Writes stopped, and began again as soon as the gathering had ended. That is how a crowd waits. Senders who do not
   wait can look the same by chance, so it counts only if it happens several times in a row.
"""

FIRST_PASSES, MAX_PASSES = 4, 64
# A caller who was waiting sends the next write within this time of a gathering's end.
ANSWER_SECONDS, MIN_ANSWERS = 0.015, 3


class Passes:
    def __init__(self) -> None:
        self.left = 0
        self._next = FIRST_PASSES
        """How many there will be if the next gathering is in vain."""
        self._stopped_until: float | None = None
        """When the last gathering ended, if its writes had stopped well before."""
        self._answers = 0
        """How many such gatherings in a row have been followed by a write at once."""

    def use(self) -> None:
        self.left = max(0, self.left - 1)

    def note_in_vain(self) -> None:
        self.left, self._next = self._next, min(MAX_PASSES, 4 * self._next)

    def note_useful(self) -> None:
        self._next, self._answers = FIRST_PASSES, 0

    def note_stopped(self, until: float) -> None:
        self._stopped_until = until

    def note_first_write(self, at: float) -> None:
        """Of a new gathering."""
        stopped_until, self._stopped_until = self._stopped_until, None
        if stopped_until is None:
            return
        if at > stopped_until + ANSWER_SECONDS:
            self.note_useful()
            return
        self._answers += 1
        if self._answers >= MIN_ANSWERS:
            self.note_in_vain()
