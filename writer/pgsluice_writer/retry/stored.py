"""A failed write or a follower, as a retry holds it. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pgsluice_writer.batch import Message
from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.decode.runs import Run, Unit
from pgsluice_writer.errors import Failure

CHANGED, GONE, NOT_INSERTED, IN_DOUBT = "SL101", "SL102", "SL103", "SL104"


@dataclass(eq=False)
class Stored:
    message: Message
    place: tuple[int, int]
    """In the order of commits. A failed write has its id and 0. A follower has the last such id, and its own."""
    units: list[Unit] = field(default_factory=list)
    failure: Failure | None = None
    """Set once it is known to fail."""
    horizon: int = 0
    versions: dict[str, int] = field(default_factory=dict)
    creates_in: list[int] = field(default_factory=list)
    """These three are the failed table's."""
    traits: dict[int, bool] = field(default_factory=dict)
    """Each says whether it is in doubt."""
    followers: list["Stored"] = field(default_factory=list)
    kin: list[list["Stored"]] = field(default_factory=list)
    """If it has followers, the failed writes of this retry that have each of its traits."""
    doubt: Failure | None = None
    """Why the rows that it would create may not be as they would have been."""

    @property
    def id(self) -> int:
        return self.place[0]

    @property
    def is_follower(self) -> bool:
        return self.place[1] > 0

    @property
    def runs(self) -> list[Run]:
        return [run for unit in self.units for run in unit.runs]

    @property
    def digest(self) -> str | None:
        return self.units[0].digest if self.units else None


def code_of(writes: Iterable[Stored]) -> Closure:
    return Closure.union(run.statement.code for each in writes for run in each.runs)
