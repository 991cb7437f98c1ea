"""A short pass of the fault harness on each queue, and proof that it can fail."""

import itertools
import sys
from contextlib import contextmanager
from random import Random

import pytest

from faults.harness import database_failovers, queue_faults, schedule
from faults.harness.history import Kind, Server
from faults.harness.proxy import MARKER, Moment
from faults.harness.run import run
from faults.harness.world import World
from support import QUEUES

# A signal can land between the creation of one of the library's coroutines and its first step.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited:RuntimeWarning")

SEED = 1
WRITES_PER_SECOND = 700
FORGET_MARKS = """
    create function forget() returns trigger language plpgsql as
        'begin delete from pgsluice.marks where producer = new.producer and channel = new.channel; return null; end';
    create trigger forget after insert on pgsluice.marks for each row execute function forget();
    delete from pgsluice.marks;
"""
FORGET_LOSSES = """
    create function forget() returns trigger language plpgsql as 'begin return null; end';
    create trigger forget before insert on pgsluice.losses
        for each row when (new.description <> 'made up') execute function forget();
"""
DUPLICATES = "select number from log group by producer, number having count(*) > 1"
# A batch may hold only keyed inserts, which rightly run once with no marks, so one lost reply may not be enough.
MOST_LOST_REPLIES = 20


@pytest.mark.long
@pytest.mark.parametrize("queue", QUEUES)
def test_every_fault_loses_and_repeats_nothing(queue):
    with World(queue, SEED, WRITES_PER_SECOND, sys.stderr) as world:
        report = run(world, schedule.every_fault_once(queue, Random(SEED), schedule.LONG_MODE_ONLY))
    print(report)
    assert report.verdict.violations == []
    groups = schedule.groups(queue, schedule.LONG_MODE_ONLY)
    assert report.faults.keys() == {fault.__name__ for group in groups for fault in group}
    assert report.writes["accepted"] > 1000 and report.seen_aside > 10
    for way in ("alone", "buffered", "in_background", "in_bulk"):
        assert any(call.startswith(f"interrupting.{way}") and "unknown" in call for call in report.calls)


@pytest.mark.long
@pytest.mark.parametrize("queue", QUEUES)
def test_a_database_that_goes_back_is_reported(queue):
    with World(queue, SEED, WRITES_PER_SECOND, sys.stderr) as world:
        report = run(world, [[database_failovers.restored_database]] * 2)
    print(report)
    assert report.verdict.violations == []
    assert report.verdict.excused > 0


@pytest.mark.long
def test_a_planned_failover_of_redis_loses_nothing():
    with World("redis", SEED, WRITES_PER_SECOND, sys.stderr) as world:
        report = run(world, [[queue_faults.planned_redis_failover]])
    print(report)
    assert report.verdict.violations == [] and not report.reports


@pytest.mark.long
def test_the_harness_fails_with_the_marks_switched_off():
    @contextmanager
    def lost_reply_to_inserts(world):
        with world.service_trap.catch(Moment.BEFORE_REPLY, carrying=f"{MARKER}{Kind.INSERT}") as connection:
            connection.cut()
        yield

    with World("redis", SEED, WRITES_PER_SECOND, sys.stderr) as world:
        world.sql(FORGET_MARKS)
        rounds = [[lost_reply_to_inserts]] * MOST_LOST_REPLIES
        report = run(world, itertools.takewhile(lambda _: not world.sql(DUPLICATES), rounds))
    assert "duplicated" in report.verdict.broken_rules


@pytest.mark.long
def test_the_harness_fails_on_a_loss_that_is_not_reported_and_on_a_report_of_no_loss():
    @contextmanager
    def flushed_unread(world):
        with world.losing_writes(Server.QUEUE), world.backlog("queue_link"):
            world.redis.client.flushall()
        yield

    @contextmanager
    def made_up_report(world):
        world.sql("insert into pgsluice.losses (server, description, until) values ('queue', 'made up', now())")
        yield

    with World("redis", SEED, WRITES_PER_SECOND, sys.stderr) as world:
        world.sql(FORGET_LOSSES)
        report = run(world, [[flushed_unread], [made_up_report]])
    assert report.verdict.broken_rules == {"unreported loss": 1, "false report of a loss": 1}
