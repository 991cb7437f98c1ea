"""What the parts of one service process share, and what outlives a term."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.leader.workers import Task
from pgsluice_coordinator.queues import Leadership
from pgsluice_coordinator.report import Observer
from pgsluice_coordinator.schedule.sizing import Costs
from pgsluice_coordinator.settings import Settings


@dataclass
class Shared:
    installation: Installation
    observer: Observer
    tag_prefix: str
    leadership: Leadership
    numbers: Iterator[int] = field(default_factory=lambda: count(1))
    """For batches. Never reused, so that an abandoned session's tag cannot pass for a live one's."""
    costs: Costs = field(default_factory=Costs)
    tasks: dict[int, Task] = field(default_factory=dict)
    """The batches in flight, by number."""
    settings_version: int = 0
    settings: Settings = field(default_factory=Settings)
    stopping: bool = False
