"""The service's side of each queue. Any method may raise Setback, after which the service starts afresh."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pgsluice_coordinator.losses import Loss, RowsByDestination
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_writer.batch import Message, News, Outcome, Part


@dataclass
class Survey:
    streams: list[StreamState]
    """Those that have grown since the last survey, and those asked for that still exist."""
    now: float
    """By the clock that stamps messages."""
    more: bool = False
    """There are messages that it does not show yet."""
    losses: int = 0
    """How often producers have found that the queue had forgotten their writes."""
    waits: int = 0
    """It changes whenever a caller starts to wait for a write that may be in a gathering."""
    confirming: bool = False
    """Some receipts still wait for proof that their commit is durable."""


@dataclass
class Overview:
    """For operators. Taking it changes nothing."""

    streams: list[StreamState]
    now: float
    used_bytes: int
    limit_bytes: int
    server_bytes: int | None = None
    server_limit_bytes: int | None = None
    host_bytes: int | None = None
    """For Redis, all the memory that it uses, its maxmemory if it has one, and its host's memory."""


@dataclass
class HighWater:
    """How far a queue is known to have got. If it is ever found short of this, it has lost writes."""

    queue: str = ""
    """The id of the Redis. For the queue inside the database, it is the server's incarnation."""
    witnessed: int = 0
    position: int = 0
    backlog: RowsByDestination = field(default_factory=dict)


@dataclass
class Leadership:
    """What one process knows about its own right to read the queue. It outlasts each fresh start."""

    holder: str
    renewed_at: float = -math.inf
    """When the database last confirmed its lease."""
    incarnations: list[str] = field(default_factory=list)
    """The database servers that it has reached, as leader or standby. The last is the present one."""
    high_water: HighWater = field(default_factory=HighWater)


class Watch(NamedTuple):
    """How closely the leader wants the queue watched."""

    patience: float
    """For so many seconds, only a waiting caller or a write of high priority would be acted on."""
    is_awaited: bool
    """Callers are waiting for their writes."""


class AsideSpan(NamedTuple):
    """A write or transaction that is aside, as its receipt knows it."""

    producer: str
    channel: str
    first: int
    last: int

    @classmethod
    def of(cls, message: Message) -> "AsideSpan":
        return cls(message.producer, message.channel, message.first, message.first + message.rows - 1)


class Source(Protocol):
    async def overview(self) -> Overview: ...

    async def oldest(self, streams: Sequence[str], count: int) -> list[Part]:
        """For operators, as `overview` is: at least the first `count` messages of these streams, in order."""

    async def unrecorded_losses(self) -> list[Loss]:
        """What the next leader will find. It changes nothing."""

    async def attach(self, leadership: Leadership | None = None, adopt: bool = False) -> None:
        """Before anything below. Raises InvalidSetting if the queue belongs to another database.

        A leader records any loss that it finds. An operator's tool passes no leadership, and records nothing.
        """

    async def set_limit(self, queue_bytes: int | None) -> None: ...

    async def survey(self, also: Collection[str] = ()) -> Survey:
        """Whatever is older than a message that it shows, it or an earlier survey shows too."""

    async def peek(self, leader_runs: bool) -> list[StreamState]:
        """Instead of `survey`, for a tool that must not disturb the service: all streams, as they are now."""

    async def read(self, reads: Sequence[Read]) -> list[Chunk]: ...

    async def recall(self, parts: list[Part]) -> tuple[list[Part], list[News]]:
        """The same parts, less the writes that were applied but not acknowledged, and the results of those."""

    async def channels_before(self, calls: Sequence[Message]) -> list[frozenset[str]]:
        """For each call, at least the row channels in whose shared streams its producer has earlier writes."""

    async def acknowledge(self, outcomes: Sequence[Outcome], aside: Sequence[Message] = ()) -> list[str]:
        """Drop what was applied, and tell its receipts. Returns streams that hold more than a survey will show.

        The receipts of the writes in `aside` go on waiting, until an outcome from aside has them.
        """

    async def told_aside(self) -> list[AsideSpan]:
        """The writes whose receipts wait only because the queue was told that they are aside."""

    async def release_aside(self, spans: Sequence[AsideSpan]) -> None:
        """These are no longer aside, though no outcome has said so."""

    async def store_high_water(self) -> None:
        """Put the leader's high-water mark where its successors will find it."""

    async def wait_for_news(self, watch: Watch) -> None:
        """Return when a survey may show something. Runs beside the other methods."""

    async def detach(self) -> None:
        """The leader is stopping of its own accord."""

    async def close(self) -> None: ...
