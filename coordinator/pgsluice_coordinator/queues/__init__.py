"""The service's side of each queue. Any method may raise Setback, after which the service starts afresh."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pgsluice.wire.message import Verdict
from pgsluice_coordinator.schedule.backlog import Chunk, Read, StreamState
from pgsluice_writer.batch import Entry, Part


@dataclass
class Survey:
    streams: list[StreamState]
    """Those that have grown since the last survey, and those asked for that still exist."""
    now: float
    """By the clock that stamps messages."""
    more: bool = False
    """There are messages that it does not show yet."""
    losses: int = 0
    """How often the queue has been found to have forgotten writes."""


@dataclass
class Overview:
    """For operators. Taking it changes nothing."""

    streams: list[StreamState]
    now: float
    used_bytes: int
    limit_bytes: int
    losses: int = 0


@dataclass
class Settled:
    """What one batch did, for the queue to drop and for receipts to learn."""

    parts: dict[str, list[Part]]
    """By stream."""
    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)


class Source(Protocol):
    async def overview(self) -> Overview: ...

    async def attach(self, adopt: bool) -> None:
        """Before anything below. Raises InvalidSetting if the queue belongs to another database."""

    async def set_limit(self, queue_bytes: int | None) -> None: ...

    async def survey(self, also: Collection[str] = ()) -> Survey:
        """Whatever is older than a message that it shows, it or an earlier survey shows too."""

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        """Instead of `survey`, for a tool that must not disturb the service: all streams, as they are now."""

    async def read(self, reads: Sequence[Read]) -> list[Chunk]: ...

    async def recall(self, entries: Sequence[Entry]) -> list[tuple[str, Verdict]]:
        """Set `done` on entries that were applied but not acknowledged, and return their verdicts."""

    async def acknowledge(self, batches: Sequence[Settled]) -> list[str]:
        """Returns streams that turned out to hold more than any survey will show."""

    async def wait_for_news(self) -> None:
        """Return when a survey may show something. Runs beside the other methods."""

    async def close(self) -> None: ...
