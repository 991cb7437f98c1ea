"""Many tables in lasting trouble take turns to be tried again, and are all back soon after it ends."""

import pytest

from pgsluice_coordinator.schedule.retries import TURNS_A_ROUND, TURNS_FOR_A_COMMIT
from pgsluice_coordinator.schedule.standing import State
from pgsluice_writer.errors import Cause, Setback
from support.simulation import Database, Simulation

TABLES = 200


def in_trouble(causes):
    """A simulation in which each table has a write, and has long had the trouble that `causes` gives for its name."""

    def trouble(flight, now):
        cause = next(filter(None, (causes.get(channel.name.destination) for channel in flight.channels)), None)
        return cause and Setback(cause, "")

    simulation = Simulation(Database(row_seconds=1e-5, trouble=trouble))
    for name in causes:
        simulation.send(f"row:{name}", 1)
    channels = simulation.scheduler.backlog.channels.values()
    while (
        not any(each.standing.state == State.HELD for each in channels)
        or min(each.standing.strikes for each in channels) < 2
    ):
        assert simulation.now < 60
        simulation.run(1)
    simulation.run(10)
    return simulation


def tenants(cause):
    return {f"t{number}": cause for number in range(TABLES)}


@pytest.mark.parametrize("cause", [Cause.HELD, Cause.READ_ONLY])
def test_tries_are_few_while_the_trouble_lasts_and_all_are_back_soon_after(cause):
    simulation = in_trouble(causes := tenants(cause))
    before = len(simulation.trace.setbacks)
    assert 80 <= len(simulation.run(5).setbacks) - before <= 120
    causes.clear()
    channels, trying = simulation.scheduler.backlog.channels.values(), []
    simulation.run(3, lambda now: trying.append(sum(channel.standing.state != State.HELD for channel in channels)))
    assert not channels
    assert max(trying) <= 2 * TURNS_A_ROUND + TURNS_FOR_A_COMMIT


def test_each_table_gets_its_turn():
    simulation = in_trouble(causes := tenants(Cause.HELD))
    del causes["t7"], causes["t199"]
    assert {name for name, *_ in simulation.run(11).batches} == {"t7", "t199"}


def test_a_table_with_other_trouble_does_not_queue_behind_them():
    simulation = in_trouble(causes := {**tenants(Cause.HELD), "hot": Cause.LOCKED})
    for _ in range(3):
        del causes["hot"]
        assert simulation.run(2.2).depth[-1] == TABLES
        causes["hot"] = Cause.LOCKED
        simulation.send("row:hot", 1)
        simulation.run(7)


def test_a_healthy_table_goes_ahead_of_the_first_tries_of_held_ones():
    simulation = Simulation(Database(row_seconds=0.1))
    for number in range(TABLES):
        simulation.send(f"row:t{number}", 1)
    simulation.run(1)
    for channel in simulation.scheduler.backlog.channels.values():
        channel.has_held_shape = True
    simulation.send("row:healthy", 1)
    assert "row:healthy" in simulation.run(0.5).waits
