"""What the parts of one service process share, and what outlives each fresh start of the leader's loop."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Leadership
from pgsluice_coordinator.report import Observer
from pgsluice_coordinator.schedule.sizing import Costs
from pgsluice_coordinator.settings import Settings
from pgsluice_coordinator.workers import Worker


@dataclass
class Shared:
    installation: Installation
    observer: Observer
    tags: Iterator[str]
    """The tags for batches. None is reused, so an abandoned session cannot pass for a live one."""
    leadership: Leadership
    costs: Costs = field(default_factory=Costs)
    at_work: dict[str, Worker] = field(default_factory=dict)
    """The workers that have a batch, by its tag."""
    settings_version: int = 0
    settings: Settings = field(default_factory=Settings)
    stopping: bool = False
