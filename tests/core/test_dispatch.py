"""Each of the scheduler's smaller rules, under a load that shows what it is for."""

from pgsluice_coordinator.schedule import cut, reads, sharing
from pgsluice_coordinator.schedule.sizing import ANY_WORK, Costs
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer.batch import Caution, Outcome
from pgsluice_writer.errors import Cause, Setback
from support.simulation import TICK, Database, Simulation, at_random, endless, steady

ONE_WORKER = Settings(row=Bounds(1, 1))
QUICK = 1e-5


def most_at_once(simulation, seconds, load=lambda now: None):
    counts = []
    simulation.run(seconds, lambda now: (counts.append(len(simulation.scheduler.flights)), load(now)))
    return max(counts)


def test_writes_of_low_priority_gather_for_longer():
    batches = {}
    for priority in ("normal", "low"):
        simulation = Simulation(Database(QUICK))
        trace = simulation.run(10, steady(simulation, "row:t", lambda now: 100, priority=priority))
        batches[priority] = len(trace.batches)
        assert trace.waits["row:t"] < 0.35
    assert batches["low"] < 0.75 * batches["normal"]


def test_priority_decides_who_gets_a_scarce_worker():
    simulation = Simulation(Database(), ONE_WORKER)
    for priority in ("low", "normal", "high"):
        simulation.send(f"row:{priority}", 5000, priority)
    served = [name for name, *_ in simulation.run(10).batches]
    assert list(dict.fromkeys(served)) == ["high", "normal", "low"]


def test_a_write_of_high_priority_takes_no_company():
    simulation = Simulation(Database(QUICK))
    simulation.run(1, at_random(simulation, 500, tables=10))
    simulation.send("row:t0", 1)
    simulation.send("row:urgent", 1, "high")
    assert ("urgent", 1) in [(name, rows) for name, rows, *_ in simulation.run(1).batches]


def test_a_small_backlog_of_quick_rows_is_one_batch():
    simulation = Simulation(Database(QUICK))
    simulation.send("row:t", 1000)
    assert [rows for _, rows, *_ in simulation.run(1).batches] == [1000]


def test_a_backlog_that_a_few_full_batches_drain_does_not_grow_the_pool():
    simulation = Simulation(Database(QUICK))
    simulation.send("row:t", 20_000)
    trace = simulation.run(2)
    assert trace.depth[-1] == 0 and max(trace.workers) == 1


def test_a_backlog_that_is_still_being_read_sends_no_partial_batch():
    simulation = Simulation(Database(QUICK), Settings(row=Bounds(1, 1), wait_for_partial_batches=False))
    simulation.send("row:t", 10)
    simulation.prepare()
    scheduler, free = simulation.scheduler, {"row": 1, "bulk": 0}
    assert not scheduler.dispatch(free, set(scheduler.backlog.channels.values()), 0.0).flights
    assert scheduler.dispatch(free, set(), 0.0).flights


def test_a_partial_batch_is_not_split_by_a_table_that_is_being_looked_up():
    simulation = Simulation(Database(QUICK))
    simulation.send("row:t", 1)
    simulation.prepare()
    for table in ("new", "t"):
        simulation.send(f"row:{table}", 1)
    assert not simulation.scheduler.dispatch({"row": 1, "bulk": 0}, set(), 0.0).flights
    assert [rows for _, rows, *_ in simulation.run(1).batches] == [3]


def test_during_an_outage_a_table_tries_one_small_batch_at_a_time():
    simulation = Simulation(database := Database())
    simulation.run(3, load := endless(simulation))
    database.trouble = lambda flight, now: Setback(Cause.READ_ONLY, "")
    simulation.run(2, load)
    simulation.trace.setbacks.clear()
    assert most_at_once(simulation, 6, load) == 1
    assert {rows for _, rows in simulation.trace.setbacks} == {ANY_WORK.rows}


def test_a_table_that_meets_locks_runs_one_batch_at_a_time():
    simulation = Simulation(Database())
    load = endless(simulation)
    assert most_at_once(simulation, 3, load) > 1
    simulation.scheduler.backlog.channels["row:t"].standing.note_locks(Caution.LOOK_FIRST, simulation.now)
    simulation.run(2, load)
    assert most_at_once(simulation, 3, load) == 1


def test_a_table_that_has_gained_slow_code_starts_small_again():
    simulation = Simulation(database := Database(QUICK), ONE_WORKER)
    simulation.run(2, load := endless(simulation))
    changed = iter([Setback(Cause.CATALOG, "")])
    database.trouble = lambda flight, now: next(changed, None)
    while not simulation.trace.setbacks:
        simulation.run(TICK, load)
    assert not simulation.scheduler.costs.is_known("row:t")


def test_a_busy_table_lets_the_pool_shrink_when_the_server_is_short_of_connections():
    simulation = Simulation(Database(noise=0.9))
    simulation.run(4, load := endless(simulation))
    simulation.scheduler.scalers["row"].refused(4, simulation.now)
    simulation.run(2, load)
    assert most_at_once(simulation, 2, load) == 3
    assert most_at_once(simulation, 3, load) == 8


def test_a_busy_table_does_not_take_the_worker_that_a_shrinking_pool_keeps_for_small_ones():
    simulation = Simulation(Database())
    simulation.run(3, endless(simulation))
    scheduler, now = simulation.scheduler, simulation.now
    scheduler.scalers["row"].refused(4, now)
    scheduler.settle(oldest := scheduler.flights[0], Outcome(oldest.batch, work_seconds=0.5), now)
    assert scheduler.scale("row", now).workers == len(scheduler.flights) + 1 > 4
    assert not scheduler.dispatch({"row": 1, "bulk": 0}, set(), now).flights


def test_calls_leave_a_worker_for_bulk_writes():
    simulation = Simulation(Database(QUICK, slow_tables={f"f{number}": 60 for number in range(6)}))
    for number in range(6):
        simulation.send(f"call:f{number}@p{number}", 1)
    simulation.run(1)
    simulation.send("bulk:t@q", 10)
    assert [name for name, *_ in simulation.run(1).batches] == ["t"]


def test_a_function_that_was_never_timed_gets_one_call():
    assert Costs().size("call f", 1).rows == 1


def test_a_backlog_behind_a_paused_table_does_not_grow_the_pool():
    simulation = Simulation(Database())
    simulation.send("row:t,u", 2000)
    simulation.run(20)
    simulation.send("row:t", 1)
    simulation.scheduler.backlog.channels["row:t"].paused = True
    simulation.send("row:t,u", 50_000)
    assert simulation.run(20).workers[-1] <= 2


def test_tables_that_share_a_commit_count_as_one_worker():
    simulation = Simulation(Database(QUICK, link_seconds=0.02))
    assert max(simulation.run(5, at_random(simulation, 500, tables=40)).workers) <= 2


def test_a_steady_load_does_not_keep_opening_and_closing_a_connection():
    simulation = Simulation(Database())

    def bursts(now):
        if round(now / TICK) % round(8 / TICK) == 0:
            simulation.send("row:t", 400)
        if round(now / TICK) % round(0.5 / TICK) == 0:
            simulation.send("row:t", 100)
            simulation.send("row:u", 400)

    assert simulation.run(80, bursts).turns(16) == 0


def test_a_commit_takes_a_bounded_number_of_tables():
    simulation = Simulation(Database(QUICK))
    for number in range(300):
        simulation.send(f"row:t{number}", 1)
    sizes = [rows for _, rows, *_ in simulation.run(1).batches]
    assert sum(sizes) == 300 and max(sizes) == 100 == sharing.MAX_CHANNELS


def test_demand_is_counted_only_until_it_is_past_all_bounds():
    simulation = Simulation(Database())
    for number in range(1000):
        simulation.send(f"row:t{number}", 100)
    simulation.prepare()
    assert simulation.scheduler.scale("row", 0.0).workers == 8 and simulation.scheduler.demand["row"] < 20


def test_one_dispatch_looks_at_only_so_many_blocked_streams(monkeypatch):
    walked, run = [], cut._Walk.run
    monkeypatch.setattr(cut._Walk, "run", lambda walk, streams: (walked.extend(streams), run(walk, streams)))
    simulation = Simulation(Database())
    simulation.send("row:paused", 1)
    simulation.scheduler.backlog.channels["row:paused"].paused = True
    for number in range(300):
        simulation.send(f"row:paused,t{number}", 1)
    simulation.run(TICK)
    assert 0 < len(walked) < 10_000  # Each of them against all the others would be 90,000.


def test_hundreds_of_blocked_callers_do_not_starve_a_free_one():
    simulation = Simulation(Database())
    for number in range(300):
        simulation.send(f"bulk:paused@p{number}", 1)
        simulation.send(f"call:f@p{number}", 1)
    simulation.send("call:f@free", 1)
    simulation.scheduler.backlog.channels["bulk:paused"].paused = True
    assert [name for name, *_ in simulation.run(5).batches] == ["f"]


def test_large_messages_take_turns():
    simulation = Simulation(Database())
    for number in range(3):
        simulation.send(f"row:t{number}", 2_000_000, per_message=2_000_000)
    assert most_at_once(simulation, 2) == 1


def test_streams_that_a_batch_needs_are_read_within_the_bound_on_memory(monkeypatch):
    monkeypatch.setattr(reads, "WINDOW_BYTES", 1 << 20)
    simulation = Simulation(Database())
    for number in range(40):
        simulation.send(f"row:t{number}", 20_000, per_message=5000)
    streams = list(simulation.scheduler.backlog.streams.values())
    for stream in streams:
        simulation.prepare(needed={stream})
        assert sum(each.window.bytes for each in streams) <= 3 * reads.WINDOW_BYTES
