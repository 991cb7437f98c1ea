"""A short pass of the fault harness on each queue, and proof that it can fail."""

import sys
from random import Random

import pytest

from faults.harness import process_faults, schedule
from faults.harness.run import run
from faults.harness.world import World
from support import QUEUES

SEED = 1
WRITES_PER_SECOND = 1000
FORGET_MARKS = """
    create function forget() returns trigger language plpgsql as
        'begin delete from pgsluice.marks where producer = new.producer and channel = new.channel; return null; end';
    create trigger forget after insert on pgsluice.marks for each row execute function forget();
    delete from pgsluice.marks;
"""


@pytest.mark.parametrize("queue", QUEUES)
def test_every_fault_loses_and_repeats_nothing(queue):
    with World(queue, SEED, WRITES_PER_SECOND, sys.stderr) as world:
        report = run(world, schedule.every_fault_once(queue, Random(SEED)))
    print(report)
    assert report.verdict.violations == []
    assert report.faults.keys() == {fault.__name__ for group in schedule.groups(queue) for fault in group}
    assert report.writes["accepted"] > 1000


def test_the_harness_fails_with_the_marks_switched_off():
    with World("redis", SEED, WRITES_PER_SECOND, sys.stderr) as world:
        world.sql(FORGET_MARKS)
        report = run(world, [[process_faults.lost_commit_reply]] * 2)
    assert "duplicated" in report.verdict.broken_rules
