"""The pool and the batch size, under loads and databases that would take hours to try for real."""

import math
import statistics

import pytest

from pgsluice.wire.names import Name
from pgsluice_coordinator.schedule import cut, reads
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.errors import Cause, Setback
from support.simulation import TICK, Database, Simulation, at_random, endless, steady

SEEDS = [1, pytest.param(2, marks=pytest.mark.long)]
WIDE = Settings(row=Bounds(1, 32))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_burst_takes_the_pool_up_at_once_and_down_slowly(seed):
    simulation = Simulation(Database(), seed=seed)
    simulation.run(1)
    simulation.send("row:t", 25_000)
    trace = simulation.run(30)
    assert trace.workers[int(3 / TICK)] == 8
    assert trace.sizes(3) == [8, 7, 6, 5, 4, 3, 2, 1]
    assert trace.workers[trace.depth.index(0, int(2 / TICK))] == 8


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_is_absorbed_without_oscillation_or_overshoot(seed):
    simulation = Simulation(Database(), WIDE, seed)
    trace = simulation.run(120, steady(simulation, "row:t", lambda now: 200 if now < 10 else 4000))
    assert max(trace.sizes(0, 10)) <= 2
    assert 4 <= min(trace.sizes(20)) <= max(trace.sizes()) <= 8  # The load is four workers' worth.
    assert trace.turns(20) <= 2
    assert trace.waits["row:t"] < 2


@pytest.mark.parametrize("seed", SEEDS)
def test_the_pool_follows_a_daily_wave(seed):
    simulation = Simulation(Database(), WIDE, seed)
    trace = simulation.run(400, steady(simulation, "row:t", lambda now: 3100 - 3000 * math.cos(now * math.tau / 200)))
    assert trace.workers[int(100 / TICK)] >= 6 and trace.workers[int(205 / TICK)] <= 2
    assert max(trace.workers) <= 12
    assert trace.turns() <= 16
    assert trace.waits["row:t"] < 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("connections", "fewest", "most"), [(4, 4, 6), (24, 24, 32)])
def test_workers_that_add_nothing_are_given_back(seed, connections, fewest, most):
    simulation = Simulation(Database(connections=connections), WIDE, seed)
    trace = simulation.run(300, endless(simulation))
    settled = trace.workers[int(60 / TICK) :]
    assert fewest <= statistics.mode(settled) <= most
    assert settled.count(statistics.mode(settled)) > 0.9 * len(settled)
    assert sum(rows for _, rows, _, _ in trace.batches) > 0.85 * 300 * connections * 1000


@pytest.mark.parametrize("row_seconds", [1e-6, 1e-3, 0.03])
def test_no_batch_passes_the_width_limit_or_holds_its_locks_for_long(row_seconds):
    simulation = Simulation(Database(row_seconds=row_seconds))
    batches = simulation.run(10, endless(simulation)).batches
    assert max(seconds for _, _, seconds, _ in batches) < 1.1
    assert max(rows for _, rows, _, _ in batches) <= 21_845
    assert {limit for *_, limit in batches} >= {"width" if row_seconds < 1e-5 else "time"}


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_starves_behind_large_or_urgent_tables(seed):
    simulation = Simulation(Database(connections=4), seed=seed)
    for number in range(12):
        simulation.send(f"row:large{number}", 100_000, "high")
    trace = simulation.run(40, steady(simulation, "row:small", lambda now: 2, priority="low"))
    assert trace.waits["row:small"] < 5  # A round of all the tables takes some 2 s.
    assert {name for name, *_ in trace.batches[-40:]} == {"small", *(f"large{number}" for number in range(12))}


def test_a_small_table_finds_a_worker_free_beside_a_backlog():
    simulation = Simulation(Database())
    simulation.send("row:small", 1)
    simulation.run(0.1)
    simulation.send("row:large", 500_000)
    assert simulation.run(30, steady(simulation, "row:small", lambda now: 5)).waits["row:small"] < 0.1


def test_a_small_bulk_load_keeps_its_place_behind_another_producers_large_one():
    simulation = Simulation(Database())
    simulation.send("bulk:t@job", 20_000)
    simulation.send("bulk:t@web", 5)
    streams = simulation.scheduler.backlog.streams
    while "bulk:t@job" in streams:
        assert "bulk:t@web" in streams and simulation.now < 30
        simulation.run(TICK)
    simulation.run(1)
    assert not streams


def test_a_small_bulk_load_that_a_row_write_waits_for_passes_another_producers_large_one():
    simulation = Simulation(Database())
    simulation.send("bulk:t@job", 1_000_000)
    simulation.run(5)
    simulation.send("bulk:t@web", 5)
    simulation.send("row:t@web", 1)
    simulation.run(1.5)
    assert list(simulation.scheduler.backlog.streams) == ["bulk:t@job"]


@pytest.mark.parametrize("may_be_size", [False, True])
def test_batches_are_back_at_full_size_soon_after_an_outage(may_be_size):
    def trouble(flight, now):
        return Setback(Cause.RESOURCES, "", may_be_size=may_be_size) if 2 < now < 5 or 8 < now < 11 else None

    simulation = Simulation(Database(row_seconds=1e-5, trouble=trouble))
    simulation.run(16, endless(simulation))
    assert {rows for _, rows, _, _ in simulation.run(1, endless(simulation)).batches[-5:]} & {21_845}


def test_a_size_that_is_always_refused_is_seldom_tried_again():
    def trouble(flight, now):
        return Setback(Cause.RESOURCES, "", may_be_size=True) if flight.rows > 3000 else None

    simulation = Simulation(Database(row_seconds=1e-5, trouble=trouble), Settings(row=Bounds(1, 1)))
    trace = simulation.run(60, endless(simulation))
    assert len(trace.setbacks) < 20 and statistics.mean(rows for _, rows, _, _ in trace.batches) > 1000


def test_one_slow_batch_says_little_about_size():
    simulation = Simulation(database := Database(row_seconds=1e-5), Settings(row=Bounds(1, 1)))
    simulation.run(2, endless(simulation))
    database.statement_seconds = 6
    simulation.run(0.5, endless(simulation))
    database.statement_seconds = 0
    assert simulation.run(6 + 5, endless(simulation)).batches[-1][1] == 21_845


def test_steady_single_writes_share_commits():
    simulation = Simulation(Database(row_seconds=1e-5))
    trace = simulation.run(5, steady(simulation, "row:t", lambda now: 2000, per_message=1))
    assert statistics.mean(rows for _, rows, _, _ in trace.batches) >= 20
    assert trace.waits["row:t"] <= 0.1


@pytest.mark.parametrize("rate", [100, 500])
def test_quiet_tables_share_few_commits_and_none_waits_long(rate):
    simulation = Simulation(Database(row_seconds=1e-5))
    simulation.run(3, load := at_random(simulation, rate, tables=40))
    before = len(simulation.trace.batches)
    trace = simulation.run(10, load)
    assert len(trace.batches) - before < 100
    assert max(trace.waits.values()) <= 0.2 and trace.workers[-1] <= 2


def test_a_write_of_high_priority_does_not_wait_for_a_gathering():
    simulation = Simulation(Database(row_seconds=1e-5))
    crowd, urgent = (
        at_random(simulation, 500, tables=40),
        steady(simulation, "row:urgent", lambda now: 7, priority="high"),
    )
    assert simulation.run(5, lambda now: (crowd(now), urgent(now))).waits["row:urgent"] <= TICK * 1.01


def test_a_caller_who_waits_for_each_write_is_not_kept_waiting():
    simulation = Simulation(Database(row_seconds=1e-5))

    def load(now):
        if not simulation.scheduler.backlog.streams:
            simulation.send("row:t", 1)
            simulation.wait()

    assert len(simulation.run(10, load).batches) > 0.9 * 10 / (2 * TICK)


def locked(table):
    return Setback(Cause.LOCKED, "", Name(None, table))


def tables_of(flight):
    return list(dict.fromkeys(part.message.channel.removeprefix("row:") for part in flight.batch.parts))


def test_a_locked_table_leaves_the_shared_commits():
    simulation = Simulation(
        Database(row_seconds=1e-5, trouble=lambda flight, now: locked("t2") if "t2" in tables_of(flight) else None)
    )
    waits = simulation.run(5, at_random(simulation, 300, tables=3)).waits
    assert waits.keys() == {"row:t0", "row:t1"} and max(waits.values()) < 0.25


def test_a_table_that_turns_slow_leaves_the_shared_commits():
    simulation = Simulation(Database(row_seconds=1e-5))
    simulation.run(3, load := at_random(simulation, 200, tables=10))
    simulation.database.slow_tables = {"t0": 0.3}
    simulation.run(10, load)
    simulation.trace.waits.clear()
    waits = simulation.run(10, load).waits
    assert max(seconds for channel, seconds in waits.items() if channel != "row:t0") <= 0.2


def test_the_window_does_not_grow_with_the_backlog():
    simulation = Simulation(Database(row_seconds=1e-5))
    for number in range(20):
        simulation.send(f"row:t{number}", 500_000, per_message=5000)
    assert simulation.run(5).window_bytes <= reads.WINDOW_BYTES + 2 * reads.ROUND_BYTES


def test_a_stream_of_hurried_bulk_loads_does_not_starve_a_large_one():
    simulation = Simulation(Database(row_seconds=0.003), Settings(bulk=Bounds(1, 1)))
    simulation.send("bulk:t@job", 2000)

    def load(now):
        simulation.send(f"bulk:t@web{round(now / TICK) % 10}", 3)
        simulation.send(f"row:t@web{round(now / TICK) % 10}", 1)

    simulation.run(30, load)
    assert "bulk:t@job" not in simulation.scheduler.backlog.streams


@pytest.mark.parametrize("blocked", ["row:paused,t{}", "bulk:paused@p{}"])
def test_looking_at_what_is_blocked_does_not_crowd_out_the_rest(blocked, monkeypatch):
    looked_at, run = [], cut._Walk.run

    def counting_run(walk, streams):
        looked_at.extend(streams)
        return run(walk, streams)

    monkeypatch.setattr(cut._Walk, "run", counting_run)
    simulation = Simulation(Database())
    simulation.send("row:paused", 1)
    simulation.scheduler.backlog.channels["row:paused"].paused = True
    for number in range(200):
        simulation.send(blocked.format(number), 40)
    trace = simulation.run(4, steady(simulation, "row:free", lambda now: 10))
    assert {name for name, *_ in trace.batches} == {"free"} and trace.waits["row:free"] < 0.5
    assert len(looked_at) < 250_000  # Every round looking at all of them would be eight million.


def test_tables_that_can_only_wait_for_a_lookup_are_not_weighed_at_each_dispatch(monkeypatch):
    """With thousands of tables there are hundreds of dispatches before the last is looked up."""
    simulation, weighed = Simulation(Database()), []
    scheduler = simulation.scheduler
    for number in range(100):
        simulation.send(f"row:t{number}", 1)
    for channel in list(scheduler.backlog.channels.values())[1:]:
        scheduler.backlog.describe(channel, {name: Table(name) for name in channel.name.names})
    size = scheduler.size
    monkeypatch.setattr(scheduler, "size", lambda channel: weighed.append(channel) or size(channel))
    assert not scheduler.dispatch({"row": 8, "bulk": 4}, set(), 1.0).flights and not weighed
    assert simulation.run(1).depth[-1] == 0
