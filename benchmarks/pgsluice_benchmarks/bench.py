"""What every workload is given, and the loop that repeats them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pgsluice_benchmarks.errors import BadInput, BenchError, Skipped
from pgsluice_benchmarks.figures import Reading, summarise
from pgsluice_benchmarks.producer_processes import ProducerProcesses
from pgsluice_benchmarks.report import Report, Sample
from pgsluice_benchmarks.servers import Queue, Servers

# Enough for a median to ignore one disturbed run.
DEFAULT_REPEATS = 3


class Progress(Protocol):
    def start(self, name: str, steps: int) -> None: ...

    def doing(self, stage: str) -> None: ...

    def advance(self) -> None: ...


@dataclass(frozen=True)
class Bench:
    servers: Servers
    queues: tuple[Queue, ...]
    processes: ProducerProcesses
    progress: Progress
    scale: float = 1
    peers: Path | None = None
    trace: list[Sample] = field(default_factory=list)

    @property
    def queue(self) -> Queue:
        """For a suite that runs on one queue at a time."""
        return self.queues[0]

    def scaled(self, size: int, at_least: int = 20) -> int:
        return max(at_least, round(size * self.scale))

    def scaled_seconds(self, seconds: float) -> float:
        # A shorter run would be over before a pool had grown.
        return max(0.5, seconds * self.scale)


@dataclass(frozen=True)
class Case:
    """A workload as `--only` names it."""

    name: str
    run: Callable[[Bench], Iterable[Reading]]
    repeats: int = DEFAULT_REPEATS


def choose(cases: Sequence[Case], only: Sequence[str]) -> list[Case]:
    names = [case.name for case in cases]
    for name in only:
        if name not in names:
            raise BadInput(f"this suite has no workload {name!r}: choose from {', '.join(names)}")
    return [case for case in cases if not only or case.name in only]


def run_cases(bench: Bench, cases: Sequence[Case], repeat: int | None, report: Report) -> None:
    """A workload that goes wrong in any repeat gives no figure at all, and the others go on."""
    for case in cases:
        repeats = repeat or case.repeats
        bench.progress.start(case.name, repeats)
        readings: list[Reading] = []
        try:
            for _ in range(repeats):
                readings += case.run(bench)
                bench.progress.advance()
        except Skipped as reason:
            report.skipped[case.name] = str(reason)
        except BenchError as error:
            report.errors[case.name] = str(error)
        else:
            report.figures += summarise(case.name, readings)
    report.trace = bench.trace
