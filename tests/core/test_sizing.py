"""A batch grows until it takes its time. A known scan goes whole."""

import random

import pytest

from pgsluice_coordinator.schedule.sizing import ANY_WORK, GROWTH, PLAIN_WORK, TARGET_SECONDS, Costs
from pgsluice_writer.batch import LockUse

WIDTH, WHOLE = 3, 21_845


def sizes(seconds_for, costs=None, scanning=(), guess=ANY_WORK):
    """Those of twelve batches in a row."""
    costs, found = costs or Costs(), []
    for _ in range(12):
        found.append(rows := costs.size("t", WIDTH, guess).rows)
        costs.learn({"t": rows}, seconds_for(rows), scanning)
    return found


@pytest.mark.parametrize("guess", [ANY_WORK, PLAIN_WORK])
def test_quick_rows_grow_to_the_limit_of_width(guess):
    assert sizes(lambda rows: rows * 1e-6, guess=guess)[:5] == [min(WHOLE, guess.rows * GROWTH**n) for n in range(5)]


@pytest.mark.parametrize("row_seconds", [1e-4, 2e-3, 0.1])
def test_slow_rows_settle_at_the_target_through_noise(row_seconds):
    noise = random.Random(1)
    settled = sizes(lambda rows: rows * row_seconds * noise.uniform(0.8, 1.2))[4:]
    assert all(0.7 < rows * row_seconds / TARGET_SECONDS < 1.3 for rows in settled)


def test_a_scan_goes_whole_and_by_itself_until_it_is_one_no_longer():
    assert set(sizes(lambda rows: 3.0, costs := Costs(), scanning={"t"})[1:]) == {WHOLE}
    assert costs.most_batches("t") == 1
    assert sizes(lambda rows: rows * 1e-3, costs)[-1] < 600 and costs.most_batches("t") > 1


def test_a_scan_is_not_charged_to_the_other_work_in_its_batch():
    (costs := Costs()).learn({"t": 1000, "scan": 10}, 5.0, {"scan"})
    assert costs.size("t", WIDTH).rows == 1000 * GROWTH


def test_a_tables_batches_keep_within_their_share_of_the_servers_locks():
    sizes(lambda rows: 0.0, costs := Costs())
    costs.learn_locks({"t": 1000}, LockUse(0.25, grows_with_rows=True))
    assert (costs.size("t", WIDTH)[:2], costs.most_batches("t")) == ((500, "locks"), 1)


def test_the_fixed_cost_of_a_tiny_batch_does_not_shrink_the_next():
    costs = Costs()
    assert sizes(lambda rows: 0.002 + rows * 1e-6, costs)[-1] == WHOLE
    costs.learn({"t": 1}, 0.002)
    assert costs.size("t", WIDTH).rows == WHOLE
