"""What became of the writes of one retry. No I/O."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pgsluice.wire.names import StreamName
from pgsluice_writer.errors import Failure
from pgsluice_writer.retry.stored import CHANGED, Stored

Fate = Literal["applied", "repeat", "kept back", "failed", "unchecked"]
"""A repeat's idempotency key has been used meanwhile. Only a rehearsal leaves a write unchecked."""


class Ground(NamedTuple):
    """Why some writes stay in the failed table."""

    fate: Fate
    destination: str
    sqlstate: str


@dataclass
class Account:
    is_rehearsal: bool
    total: int = 0
    fates: Counter[Fate] = field(default_factory=Counter)
    kept_counters: int = 0
    """How many of the writes that were kept back for a changed row only count."""
    followers: set[tuple[int, int]] = field(default_factory=set)
    """The places of those that ran, or in a rehearsal would."""
    failed_followers: int = 0
    grounds: Counter[Ground] = field(default_factory=Counter)
    examples: dict[Ground, tuple[int, str]] = field(default_factory=dict)
    """For each ground, one write's id and message."""

    @property
    def stayed(self) -> int:
        return self.fates["kept back"] + self.fates["failed"] + self.failed_followers

    def add(self, write: Stored, fate: Fate, reason: Failure | None) -> None:
        self.fates[fate] += 1
        if reason:
            ground = Ground(fate, StreamName.parse(write.message.channel).destination, reason.sqlstate)
            self.grounds[ground] += 1
            self.examples.setdefault(ground, (write.id, reason.message))
            changing = (run.statement for run in write.runs if run.statement.changes_rows)
            self.kept_counters += reason.sqlstate == CHANGED and all(each.only_counts for each in changing)
