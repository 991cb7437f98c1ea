"""Several `serve` processes, as docs/availability.md describes them."""

import signal
from contextlib import closing

import psycopg
import pytest

from faults.counting import LOG, assert_each_once, enqueue
from support import Stack, eventually

PROMISED_TAKEOVER_SECONDS = 15
LEADER = "select pid from pgsluice.processes join pgsluice.lease on id = holder"
BLOCKED = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"


def leader_and_standby(stack, services):
    def have_met():
        assert [service.poll() for service in services] == [None, None]
        is_migrated = stack.value("select to_regclass('pgsluice.processes') is not null")
        return is_migrated and stack.value("select count(*) from pgsluice.processes") == 2

    eventually(have_met, "both services run")
    return sorted(services, key=lambda service: service.pid != stack.value(LEADER))


@pytest.mark.parametrize(
    ("queue", "blow"),
    [
        ("redis", signal.SIGSTOP),
        ("postgres", signal.SIGKILL),
        pytest.param("redis", signal.SIGKILL, marks=pytest.mark.long),
        pytest.param("postgres", signal.SIGSTOP, marks=pytest.mark.long),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_standby_takes_over_from_a_leader_in_mid_batch(postgres, queue, blow):
    with Stack(postgres, LOG, queue=queue) as stack:
        leader, standby = leader_and_standby(stack, [stack.serve(ready=False) for _ in range(2)])
        producer = stack.producer()
        with closing(psycopg.connect(stack.database_url)) as locker:
            locker.execute("lock log in share mode")
            enqueue(producer, range(100))
            eventually(lambda: stack.value(BLOCKED), "a batch has begun")
            leader.send_signal(blow)
        enqueue(producer, range(100, 200))
        producer.flush(timeout=PROMISED_TAKEOVER_SECONDS)
        assert stack.value(LEADER) == standby.pid
        if blow == signal.SIGSTOP:
            leader.send_signal(signal.SIGCONT)
            standby.terminate()
            eventually(lambda: stack.sql(LEADER) == [(leader.pid,)], "the old leader leads again")
        enqueue(producer, range(200, 300))
        producer.flush(timeout=30)
        assert_each_once(stack, range(300))


def test_two_services_create_the_tables_at_once(postgres):
    with Stack(postgres, LOG) as stack:
        with closing(psycopg.connect(stack.database_url)) as locker:
            locker.execute("create schema pgsluice")  # Never committed: it only makes both wait.
            services = [stack.serve(ready=False) for _ in range(2)]
            eventually(lambda: stack.value(BLOCKED) == 2, "both are migrating")
        leader_and_standby(stack, services)
        stack.producer().insert("log", {"n": 0}).wait(timeout=30)
        assert_each_once(stack, [0])
