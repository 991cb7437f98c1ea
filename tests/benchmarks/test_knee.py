"""Which pool sizes the sweep tries, and which it keeps."""

import pytest

from pgsluice_benchmarks.sweep.knee import Step, caveats, knee, median_step, pool_sizes
from pgsluice_benchmarks.sweep.load import CHUNK_WRITES, FULL_BATCH_ROWS, Round


def step(workers, rate, producer_busy_share=0.2):
    return Step(workers, rate, rate / workers, 10, 20, 0.99, 0.01, producer_busy_share)


@pytest.mark.parametrize(
    ("cores", "free_connections", "most", "sizes"),
    [
        (2, 200, None, [1, 2, 4, 8]),
        (24, 200, None, [1, 2, 4, 8, 16, 24, 32, 48]),
        (24, 20, None, [1, 2, 4, 8, 16, 20]),
        (2, 200, 32, [1, 2, 4, 8, 16, 32]),
        (24, 200, 3, [1, 2, 3]),
        (24, -5, None, [1]),
    ],
)
def test_pool_sizes_follow_the_host(cores, free_connections, most, sizes):
    assert pool_sizes(cores, free_connections, most) == sizes


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        pytest.param({1: 100, 2: 170, 4: 175, 8: 160}, 2, id="two cores"),
        pytest.param({1: 50, 2: 99, 4: 195, 8: 380, 16: 700, 24: 930, 32: 950, 48: 900}, 24, id="24 cores"),
        pytest.param({1: 100, 2: 101, 4: 104, 8: 99}, 1, id="flat"),
        pytest.param({1: 100, 2: 190, 4: 185, 8: 400, 16: 410}, 8, id="a dip is not the knee"),
    ],
)
def test_the_knee(rates, expected):
    steps = [step(*pair) for pair in rates.items()]
    assert knee(steps) == expected
    assert caveats(steps) == []


def test_a_knee_that_may_be_too_low_is_flagged():
    rising, starved = caveats([step(1, 100), step(2, 200, producer_busy_share=0.98)])
    assert "--max-workers" in rising
    assert "--producers" in starved


def test_one_disturbed_repeat_is_ignored():
    assert median_step([step(4, 400), step(4, 40), step(4, 440)]) == step(4, 400)


def test_the_producers_keep_a_full_batch_ready_for_every_worker_of_a_large_host():
    plan = Round(1, table_rows=4_000_000, producers=6, workers=48, seconds=8)
    assert plan.window_chunks * CHUNK_WRITES * plan.producers >= 1.5 * 48 * FULL_BATCH_ROWS
