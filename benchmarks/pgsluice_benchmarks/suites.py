"""The suites of `pgsluice bench`, behind one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pgsluice_benchmarks import load, speed, tuning
from pgsluice_benchmarks.bench import DEFAULT_REPEATS, Bench, Case, choose, run_cases
from pgsluice_benchmarks.hardware import describe
from pgsluice_benchmarks.report import Report
from pgsluice_benchmarks.sweep.knee import knee
from pgsluice_benchmarks.sweep.run import sweep

Suite = Literal["speed", "load", "tuning", "sweep"]


@dataclass(frozen=True)
class Plan:
    suite: Suite
    cases: list[Case]
    repeat: int | None = None
    max_workers: int | None = None
    producers: int | None = None


def cases_of(suite: Suite, only: Sequence[str]) -> list[Case]:
    cases = {"speed": speed.CASES, "load": load.CASES, "tuning": tuning.CASES}
    return [] if suite == "sweep" else choose(cases[suite], only)


def run_suite(bench: Bench, plan: Plan) -> Report:
    report = Report(plan.suite, bench.queues, bench.scale, describe(bench.servers))
    if plan.suite == "sweep":
        report.sweep = sweep(bench, plan.repeat or DEFAULT_REPEATS, plan.max_workers, plan.producers)
        report.knee = knee(report.sweep)
    else:
        run_cases(bench, plan.cases, plan.repeat, report)
    return report
