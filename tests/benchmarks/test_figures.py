"""From readings to medians, verdicts on targets, and tables."""

import pytest

from pgsluice_benchmarks.figures import IN_ALL, Baseline, Reading, Target, percentile, summarise
from pgsluice_benchmarks.hardware import Hardware
from pgsluice_benchmarks.report import Report, markdown, notes, number, table
from pgsluice_benchmarks.steady import Schedule, Timings, match_sightings

HARDWARE = Hardware("Chip", 24, 64, "Linux", "Python 3", "PostgreSQL 15", None, private_servers=True)


def drain(value, baseline, target=2):
    return Reading("Drain", value, "writes/s", Baseline("COPY", baseline), Target(target), end_to_end=value / 2)


def test_a_ratio_is_taken_within_each_repeat():
    [figure] = summarise("drain", [drain(300, 100), drain(200, 200), drain(900, 450)])
    assert (figure.value, figure.baseline.value, figure.end_to_end) == (300, 200, 150)
    assert figure.ratio == 2  # The ratio of the medians would be 1.5.
    assert figure.met


def test_one_deadlock_in_three_repeats_is_a_miss():
    readings = [Reading("deadlocks", count, IN_ALL, target=Target(0, at_most=True)) for count in (0, 1, 0)]
    [figure] = summarise("neighbour", readings)
    assert (figure.value, figure.met) == (1, False)


def test_a_target_bounds_the_ratio_or_else_the_value():
    p99 = Reading("p99", 120, "ms", target=Target(100, at_most=True))
    figures = summarise("mixed", [drain(1000, 900), p99, Reading("free", 1, "s")])
    assert [figure.met for figure in figures] == [False, False, None]


@pytest.mark.parametrize(("percent", "expected"), [(50, 100), (99, 198), (100, 200), (0, 1)])
def test_percentiles(percent, expected):
    assert percentile(range(200, 0, -1), percent) == expected


@pytest.mark.parametrize(("value", "text"), [(812_345, "812,000"), (99.97, "100"), (12.34, "12.3"), (0.7, "0.7")])
def test_numbers_have_three_digits(value, text):
    assert number(value) == text


def test_the_markdown_table_shows_a_miss_and_the_range():
    report = Report("speed", ("redis",), 0.5, HARDWARE, summarise("drain", [drain(300, 200), drain(340, 200)]))
    assert markdown(table(report)).splitlines() == [
        "| Work | pgsluice | Against | Ratio (range) | Target | End to end |",
        "| --- | --- | --- | --- | --- | --- |",
        "| Drain | 320 writes/s | COPY: 200 | 1.6 (1.5 to 1.7) | 2 or more: MISSED | 160 |",
    ]
    assert "0.5 times the standard size" in notes(report)[0]
    assert "24 cores (Chip)" in notes(report)[-1]


def test_columns_that_nothing_fills_are_left_out():
    report = Report("tuning", ("redis",), 1, HARDWARE, summarise("idle", [Reading("Idle", 0.4, "% of a core")]))
    assert table(report) == [["Work", "pgsluice"], ["Idle", "0.4% of a core"]]


def test_latency_runs_from_when_a_write_was_due():
    schedule = Schedule(writes_per_second=4, seconds=1, producers=2)
    # The second producer stalls, and both of its writes appear at the end.
    writes = match_sightings(schedule, 10, [(10.1, [1, 0]), (10.3, [1, 0]), (10.6, [2, 0]), (12, [2, 2])])
    assert writes == [(10, 10.1), (10.5, 10.6), (10.25, 12), (10.75, 12)]
    timings = Timings(10, writes, commits=3)
    assert timings.p99_ms() == 1750
    assert timings.p99_ms(due_by=10.1) == pytest.approx(100)
