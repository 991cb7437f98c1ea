"""From single readings to the figures that are reported. No I/O."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

IN_ALL = "in all"
"""The unit of a count of events that must never happen. Its figure is the sum, since a median could hide one."""


@dataclass(frozen=True)
class Target:
    """A bound on a figure's ratio to its baseline or, if it has none, on its value."""

    limit: float
    at_most: bool = False

    def met_by(self, value: float) -> bool:
        return value <= self.limit if self.at_most else value >= self.limit


@dataclass(frozen=True)
class Baseline:
    name: str
    value: float


@dataclass(frozen=True)
class Reading:
    """What one repeat measured. Readings of the same `work` make one figure."""

    work: str
    value: float
    unit: str
    baseline: Baseline | None = None
    target: Target | None = None
    end_to_end: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline.value if self.baseline else None


@dataclass(frozen=True)
class Figure:
    """Medians over the repeats, except where the unit is IN_ALL."""

    workload: str
    work: str
    value: float
    unit: str
    baseline: Baseline | None
    ratio: float | None
    end_to_end: float | None
    target: Target | None
    met: bool | None
    readings: tuple[Reading, ...]


def summarise(workload: str, readings: Iterable[Reading]) -> list[Figure]:
    by_work: dict[str, list[Reading]] = {}
    for reading in readings:
        by_work.setdefault(reading.work, []).append(reading)
    return [_figure(workload, repeats) for repeats in by_work.values()]


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so the result is a value that was seen."""
    return sorted(values)[max(0, math.ceil(len(values) * percent / 100) - 1)]


def _figure(workload: str, repeats: list[Reading]) -> Figure:
    first = repeats[0]
    values = [reading.value for reading in repeats]
    value = sum(values) if first.unit == IN_ALL else median(values)
    baselines = [reading.baseline.value for reading in repeats if reading.baseline]
    # Each ratio is taken within its own repeat, so that a host whose speed drifts moves both sides.
    ratio = _median(reading.ratio for reading in repeats)
    return Figure(
        workload=workload,
        work=first.work,
        value=value,
        unit=first.unit,
        baseline=Baseline(first.baseline.name, median(baselines)) if first.baseline else None,
        ratio=ratio,
        end_to_end=_median(reading.end_to_end for reading in repeats),
        target=first.target,
        met=first.target.met_by(value if ratio is None else ratio) if first.target else None,
        readings=tuple(repeats),
    )


def _median(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return median(present) if present else None
