"""A run's results, and their text as a table. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pgsluice_benchmarks.figures import Figure
from pgsluice_benchmarks.hardware import Hardware
from pgsluice_benchmarks.servers import QUEUE_NAMES, Queue
from pgsluice_benchmarks.sweep.knee import Step, caveats

Table = list[list[str]]
"""Rows of cells, the heading first."""


@dataclass(frozen=True)
class Sample:
    seconds: float
    depth: int
    workers: int


@dataclass
class Report:
    suite: str
    queues: tuple[Queue, ...]
    scale: float
    hardware: Hardware
    figures: list[Figure] = field(default_factory=list)
    trace: list[Sample] = field(default_factory=list)
    sweep: list[Step] = field(default_factory=list)
    knee: int | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def table(report: Report) -> Table:
    return _sweep_table(report.sweep) if report.sweep else _figure_table(report.figures)


def notes(report: Report) -> list[str]:
    lines = [f"The knee is at {report.knee} workers.", *caveats(report.sweep)] if report.sweep else []
    if report.scale != 1:
        lines.append(f"This run was {report.scale:g} times the standard size.")
    lines += [f"Skipped {name}: {reason}." for name, reason in report.skipped.items()]
    return [*lines, f"On the {' and the '.join(QUEUE_NAMES[q] for q in report.queues)}. {report.hardware}"]


def markdown(rows: Table) -> str:
    heading, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *body])


def number(value: float) -> str:
    """Three significant digits: runs differ by more than the fourth."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _figure_table(figures: Sequence[Figure]) -> Table:
    if not figures:
        return []
    heading = ["Work", "pgsluice", "Against", "Ratio (range)", "Target", "End to end"]
    columns = zip(heading, *map(_figure_row, figures), strict=True)
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _figure_row(figure: Figure) -> list[str]:
    return [
        figure.work,
        _quantity(figure.value, figure.unit),
        f"{figure.baseline.name}: {number(figure.baseline.value)}" if figure.baseline else "",
        _ratio(figure),
        _target(figure),
        "" if figure.end_to_end is None else number(figure.end_to_end),
    ]


def _quantity(value: float, unit: str) -> str:
    return f"{number(value)}{'' if unit.startswith('%') else ' '}{unit}"


def _ratio(figure: Figure) -> str:
    if figure.ratio is None:
        return ""
    ratios = [reading.ratio for reading in figure.readings if reading.ratio is not None]
    spread = f" ({number(min(ratios))} to {number(max(ratios))})" if len(ratios) > 1 else ""
    return number(figure.ratio) + spread


def _target(figure: Figure) -> str:
    if figure.target is None:
        return ""
    bound = "or less" if figure.target.at_most else "or more"
    return f"{figure.target.limit:g} {bound}: {'met' if figure.met else 'MISSED'}"


def _sweep_table(steps: Sequence[Step]) -> Table:
    heading = [
        "Workers",
        "Updates/s",
        "Per worker",
        "Median latency",
        "p99 latency",
        "Buffer hits",
        "I/O wait",
    ]
    return [heading, *map(_sweep_row, steps)]


def _sweep_row(step: Step) -> list[str]:
    return [
        str(step.workers),
        number(step.rate),
        number(step.rate_per_worker),
        f"{number(step.median_latency_ms)} ms",
        f"{number(step.p99_latency_ms)} ms",
        f"{step.buffer_hit_share:.1%}",
        f"{step.io_wait_share:.0%}",
    ]
