"""A lane's partial batches go 150 ms after its last ones, or sooner if someone waits or they have enough rows."""

import math

import pytest

from pgsluice_coordinator.schedule.gathering import ENOUGH_ROWS, GATHER_SECONDS, LOOK_SECONDS, Gathering


@pytest.fixture
def gathering():
    """One whose last batches went at 10 s."""
    made = Gathering()
    made.add("a", 1, 10.0)
    made.release(10.0)
    return made


def test_a_write_after_a_silence_goes_at_once(gathering):
    gathering.add("a", 1, 11.0)
    assert gathering.due_at(11.0) <= 11.0 and gathering.release(11.0) == ({"a"}, "quiet")


def test_writes_soon_after_a_batch_wait_for_each_other_and_take_one_look(gathering):
    gathering.add("a", 1, 10.01)
    gathering.add("b", 1, 10.1)
    assert gathering.due_at(10.1) == gathering.next_look_at(10.01) == 10 + GATHER_SECONDS
    assert gathering.release(10 + GATHER_SECONDS) == ({"a", "b"}, "age")


def test_a_waiting_caller_ends_it_and_its_next_write_is_not_gathered(gathering):
    gathering.add("a", 1, 10.01)
    gathering.note_waiting_caller(10.011)
    assert gathering.due_at(10.011) == 10.011 and gathering.release(10.011)[1] == "waited"
    gathering.add("a", 1, 10.015)
    assert gathering.due_at(10.015) == 10.015 and gathering.next_look_at(10.015) == math.inf


def test_one_wait_does_not_end_later_gatherings(gathering):
    gathering.note_waiting_caller(10.0)
    gathering.add("a", 1, 10.05)
    assert gathering.due_at(10.05) == 10 + GATHER_SECONDS


@pytest.mark.parametrize(("tables", "seconds"), [("a", LOOK_SECONDS), ("ab", GATHER_SECONDS)])
def test_it_ends_early_with_enough_rows_for_each_destination(gathering, tables, seconds):
    for table in tables:
        gathering.add(table, ENOUGH_ROWS // len(tables), 10.01)
    assert gathering.due_at(10.01) == 10 + seconds
    gathering.release(10.2)
    assert gathering.next_look_at(10.2) == 10.2 + seconds


def test_an_empty_gathering_ends_the_looking(gathering):
    assert gathering.next_look_at(10 + GATHER_SECONDS) == gathering.due_at(10.2) == math.inf
