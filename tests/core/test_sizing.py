"""The batch size, when a batch's time varies far more than the scheduler's simulation lets it."""

import random
import statistics
from functools import partial

import pytest

from pgsluice_coordinator.schedule.scheduler import OVERDUE_SECONDS
from pgsluice_coordinator.schedule.sizing import PLAIN_SEARCH, RETRIAL_COMMITS, Costs

SEEDS = range(200)


def next_rows(costs):
    return costs.size("work", 2, PLAIN_SEARCH).rows


def run_batch(costs, seconds_for):
    """Returns how many rows it committed."""
    rows = next_rows(costs)
    seconds = seconds_for(rows)
    if rows > 1 and seconds > OVERDUE_SECONDS * costs.patience("work"):
        costs.shrink({"work": rows})
        return 0
    costs.learn({"work": rows}, seconds, 0.002)
    return rows


def batches_for_5000_rows(seconds_for):
    """For each seed. `seconds_for` takes the rows, and a source of chance."""
    counts = []
    for seed in SEEDS:
        costs, done, batches = Costs(), 0, 0
        seeded = partial(seconds_for, chance=random.Random(seed))
        while done < 5000 and batches < 100:
            done += run_batch(costs, seeded)
            batches += 1
        counts.append(batches)
    return counts


@pytest.mark.parametrize("scan_seconds", [0.3, 0.45, 0.55, 1, 2])
def test_a_scan_whose_time_varies_is_still_spread_thin(scan_seconds):
    assert max(batches_for_5000_rows(lambda rows, chance: scan_seconds * chance.uniform(1, 2))) <= 9
    wilder = batches_for_5000_rows(lambda rows, chance: scan_seconds * chance.uniform(1, 3))
    assert statistics.median(wilder) <= 5 and max(wilder) < 40


def test_a_scan_that_is_quicker_for_a_few_rows_is_still_spread_thin():
    """A few rows may go singly, and each then scans only its own partition."""
    counts = batches_for_5000_rows(lambda rows, chance: 2.3 if rows <= 32 else chance.uniform(3.3, 4.2))
    assert statistics.median(counts) <= 6 and max(counts) <= 8


def test_a_fixed_part_that_a_trial_made_seem_short_is_checked_before_batches_run_side_by_side():
    """Side by side they would each take far longer, which would pass for the time of their rows."""
    costs, limits = Costs(), []
    for _ in range(4):
        limits.append(costs.size("work", 2, PLAIN_SEARCH).limit)
        run_batch(costs, lambda rows: 0.23 if rows <= 32 else 0.41)
    assert set(limits) == {"growth"} and costs.most_batches("work") == 1


def test_batches_with_a_short_fixed_part_run_side_by_side_even_if_something_else_keeps_them_small():
    costs, limits = Costs(), []
    for _ in range(50):
        size = costs.size("work", 2, PLAIN_SEARCH)
        rows = min(size.rows, 2000)
        costs.learn({"work": rows}, 0.1 + rows * 1e-4, 0.002)
        limits.append(size.limit)
    assert set(limits[4:]) == {"time"} and costs.most_batches("work") > 1


@pytest.mark.parametrize("row_seconds", [2e-4, 2e-3, 0.01])
def test_slow_rows_whose_time_varies_do_not_pass_for_a_scan(row_seconds):
    for seed in SEEDS:
        costs, chance = Costs(), random.Random(seed)

        def seconds_for(rows, chance=chance):
            return rows * row_seconds * chance.uniform(1, 1.5)

        sizes = [run_batch(costs, seconds_for) for _ in range(50)]
        assert 0.1 < min(sizes[3:]) * row_seconds <= max(sizes[3:]) * row_seconds < 0.6


def test_a_trial_that_is_refused_is_made_again_with_fewer_rows():
    costs, times = Costs(), iter([4, 6, 4])
    assert [run_batch(costs, lambda rows: next(times)) for _ in range(3)] == [256, 0, 4]
    assert next_rows(costs) > 256


def test_an_unlucky_trial_is_not_believed_for_long():
    costs = Costs()
    for _ in range(2):
        run_batch(costs, lambda rows: 0.3)
    assert costs.most_batches("work") == 1
    for _ in range(RETRIAL_COMMITS + 2):
        run_batch(costs, lambda rows: rows * 1e-3)
    assert costs.most_batches("work") > 1 and 400 < next_rows(costs) < 600


def test_slow_transactions_that_no_trial_can_split_still_run_side_by_side():
    costs = Costs()
    for _ in range(2):
        costs.learn({"work": 10_000}, 0.4, 0.002)
    assert costs.size("work", 2, PLAIN_SEARCH).limit == "time"


@pytest.mark.parametrize("rows", [2, 3, 40])
def test_one_slow_transaction_does_not_keep_later_ones_from_sharing_a_batch(rows):
    costs = Costs()
    for seconds in (0.3, 0.001, 0.001, 0.001, 0.001):
        costs.learn({"work": rows}, seconds, 0.002)
    assert next_rows(costs) >= 8 * rows
