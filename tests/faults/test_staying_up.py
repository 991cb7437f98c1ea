"""Ordinary surroundings that must not stop the service: clocks, slow links, and connections closed while idle."""

import time

import pytest

from faults.counting import LOG, assert_each_once
from faults.harness.proxy import Connection, Proxy
from pgsluice.queues.deadline import Deadline
from pgsluice_coordinator import service
from support import eventually
from support.twins import drain_here, serve_here

GATED = """create sequence starts;
           create function gated() returns void language sql as
           $$ select nextval('starts'); select pg_advisory_xact_lock(1); insert into log values (0) $$"""
IDLE_BACKENDS = """select pg_terminate_backend(pid, 5000) from pg_stat_activity
                   where datname = current_database() and state = 'idle' and pid <> pg_backend_pid()"""


def test_a_clock_that_has_stepped_back_does_not_protect_a_dead_leaders_lease(stack):
    stack.sql(LOG)
    leader = stack.serve()
    leader.kill()
    leader.wait()
    stack.sql("""update pgsluice.lease set renewed_at = now() + interval '1 day';
                 update pgsluice.processes set seen_at = now() + interval '1 day'""")
    assert stack.status()["running"] is False
    stack.producer().insert("log", {"n": 0})
    stack.drain(timeout=30)
    assert_each_once(stack, [0])


def test_a_message_that_is_slower_to_read_than_any_timeout_still_arrives(any_stack, monkeypatch):
    def trickle(connection, data):
        time.sleep(len(data) / 2e6)  # The link's speed, in bytes a second.

    any_stack.sql("create table t (pad bytea)")
    any_stack.producer().insert("t", {"pad": bytes(6_000_000)})
    monkeypatch.setattr(Connection, "_on_reply", trickle)
    monkeypatch.setattr(service, "SILENCE_SECONDS", 1.5)
    monkeypatch.setattr(Deadline.__init__, "__defaults__", (float("inf"), 1.5))
    with Proxy(any_stack.queue, (any_stack.redis or any_stack.postgres).port) as link:
        any_stack.queue_url = any_stack.queue_url.replace(f":{link.target_port}/", f":{link.port}/")
        if any_stack.queue == "postgres":
            any_stack.database_url = any_stack.queue_url
        drain_here(any_stack)
        assert any_stack.value("select length(pad) from t") == 6_000_000


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_losing_idle_connections_does_not_restart_a_running_call(any_stack):
    any_stack.sql(f"{LOG}; create table other (n int); {GATED}")
    db = any_stack.producer()
    with serve_here(any_stack), any_stack.connect() as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        call = any_stack.producer().call("gated")
        eventually(lambda: any_stack.value("select is_called from starts"), "the call runs")
        for n in range(3):
            any_stack.sql(IDLE_BACKENDS)
            if any_stack.redis:
                any_stack.redis.client.client_kill_filter(_type="normal")
            any_stack.sql(f"create table fresh_{n} (n int)")  # Looking it up needs the leader's own connection.
            db.insert(f"fresh_{n}", {"n": n}).wait(30)
        gate.rollback()
        call.wait(30)
    assert any_stack.value("select last_value from starts") == 1
    assert_each_once(any_stack, [0])
