"""How a channel stands after its recent batches: its states, and the one table of how it moves between them.

| State | Its writes |
| --- | --- |
| `FLOWING` | Go when they are due, and may share a commit with other destinations' |
| `APART` | Go when they are due, but by themselves, since they have lately disturbed a commit |
| `BACKING_OFF` | Wait after a setback, twice as long each time |
| `HELD` | Wait until `retries` gives the channel a turn, since the trouble has lasted |
| `TRYING` | Go in one small batch, to see whether the trouble is over |

A locked row is no setback. Its write goes aside, and the channel's next batches take the caution that found it.
"""

import math
from enum import StrEnum

from pgsluice_writer.batch import Caution
from pgsluice_writer.errors import Cause, Setback

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.05, 2.0
# What has happened within this time is expected to happen again.
LATELY_SECONDS = 10.0


class State(StrEnum):
    FLOWING = "flowing"
    APART = "apart"
    BACKING_OFF = "backing off"
    HELD = "held"
    TRYING = "trying"


class Happening(StrEnum):
    COMMIT = "a batch committed"
    DISTURBANCE = "it had a bad write, or trouble in a shared commit"
    SETBACK = "a batch was set back"
    LASTING_SETBACK = "its trouble has lasted"
    TIME_UP = "its time is up"
    MENDED = "its table is whole again"


_AFTER_TROUBLE = {Happening.SETBACK: State.BACKING_OFF, Happening.LASTING_SETBACK: State.HELD}
# An event that is not listed changes nothing.
_NEXT: dict[State, dict[Happening, State]] = {
    State.FLOWING: {**_AFTER_TROUBLE, Happening.DISTURBANCE: State.APART},
    State.APART: {**_AFTER_TROUBLE, Happening.DISTURBANCE: State.APART, Happening.TIME_UP: State.FLOWING},
    State.BACKING_OFF: {**_AFTER_TROUBLE, Happening.TIME_UP: State.TRYING},
    State.HELD: {Happening.TIME_UP: State.TRYING, Happening.MENDED: State.FLOWING},
    State.TRYING: {**_AFTER_TROUBLE, Happening.COMMIT: State.APART, Happening.MENDED: State.FLOWING},
}


class Standing:
    def __init__(self) -> None:
        self.state, self.until = State.FLOWING, math.inf
        """The state ends by itself at that time."""
        self.moved_by: Happening | None = None
        self.setback: Setback | None = None
        """Its last setback, until its writes flow again."""
        self.strikes = 0
        """How many setbacks it has had in a row."""
        self._cautious_until = dict[Caution, float]()

    def at(self, now: float) -> State:
        if now >= self.until:
            self._move(Happening.TIME_UP)
        return self.state

    def must_wait(self, now: float) -> bool:
        return self.at(now) in (State.BACKING_OFF, State.HELD)

    def caution(self, now: float) -> Caution:
        return max((each for each, until in self._cautious_until.items() if now < until), default=Caution.NONE)

    def note_locks(self, met: Caution, now: float) -> None:
        """Looking first costs one statement, and is kept up for long. A transaction each costs far more, and is not."""
        self._cautious_until[Caution.LOOK_FIRST] = now + LATELY_SECONDS
        if met == Caution.SINGLY:
            self._cautious_until[met] = now + MAX_BACKOFF_SECONDS

    def note_commit(self, now: float) -> None:
        self._move(Happening.COMMIT, now + MAX_BACKOFF_SECONDS)

    def note_disturbance(self, now: float, is_to_blame: bool) -> None:
        """If it is not known whose the trouble was, all go apart for just long enough to show that."""
        self._move(Happening.DISTURBANCE, now + (LATELY_SECONDS if is_to_blame else MAX_BACKOFF_SECONDS))

    def note_setback(self, setback: Setback, now: float) -> None:
        backoff = FIRST_BACKOFF_SECONDS * 2 ** min(self.strikes, 16)
        self.setback, self.strikes = setback, self.strikes + 1
        if setback.cause == Cause.HELD or backoff >= MAX_BACKOFF_SECONDS:
            self._move(Happening.LASTING_SETBACK)
        else:
            self._move(Happening.SETBACK, now + backoff)

    def note_turn(self) -> None:
        self._move(Happening.TIME_UP)

    def note_mended(self) -> None:
        self._move(Happening.MENDED)

    def _move(self, event: Happening, until: float = math.inf) -> None:
        if following := _NEXT[self.state].get(event):
            self.state, self.until, self.moved_by = following, until, event
        if self.state in (State.FLOWING, State.APART):
            self.setback, self.strikes = None, 0
