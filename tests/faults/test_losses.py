"""Each server keeps a high-water mark for the other, so that neither can go back in time unnoticed."""

import json
import shutil
import signal
from datetime import timedelta

import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once, enqueue
from faults.harness.proxy import Proxy
from support import Stack, eventually
from support.twins import drain_here


def losses(stack):
    return json.loads(stack.cli("losses", "list", "--json").stdout)


def recorded(stack):
    return stack.sql("select server, destinations from pgsluice.losses order by id")


def rewind_redis_around(stack, work):
    files, copy = stack.redis.home / "appendonlydir", stack.redis.home / "copy"
    shutil.copytree(files, copy)
    work()
    stack.redis.crash()
    shutil.rmtree(files)
    copy.rename(files)
    stack.redis.start()


def test_redis_comes_back_with_less_and_says_so_until_it_is_acknowledged(stack):
    def queue_writes():
        with stack.producer() as db:
            enqueue(db, range(100))
        eventually(lambda: stack.sql("select backlog from pgsluice.high_water") == [({"log": 100},)], "they are seen")
        service.kill()

    stack.sql(LOG)
    service = stack.serve()
    stack.cli("pause", "log")
    rewind_redis_around(stack, queue_writes)
    # A new append takes the queue's own position past the old mark.
    stack.producer().insert("log", {"n": 100})
    [unrecorded] = eventually(lambda: losses(stack), "the loss shows with no service")
    assert (unrecorded["id"], unrecorded["destinations"]) == (None, {"log": 100})
    stack.cli("resume", "log")
    assert "came back with less" in stack.drain().stderr
    drain_here(stack)
    [loss] = losses(stack)
    assert loss["server"] == "queue" and loss["since"] < loss["until"]
    assert stack.status()["room"]["losses"] == 1 and "'log' (100 rows)" in " ".join(stack.cli("status").stdout.split())
    assert stack.cli("doctor", check=False).returncode == 1
    assert "there is no loss 7" in stack.cli("losses", "acknowledge", "7", check=False).stderr
    stack.cli("losses", "acknowledge", str(loss["id"]), "--reason", "sent again")
    assert stack.status()["room"]["losses"] == 0 and "losses" not in stack.cli("doctor", check=False).stdout
    assert "sent again" in stack.cli("config", "history").stdout


def test_a_loss_that_only_a_producer_saw_is_recorded_once(stack):
    stack.sql(LOG)
    drain_here(stack)
    producers = [stack.producer() for _ in range(3)]
    rewind_redis_around(stack, lambda: [db.insert("log", {"n": -1}) for db in producers])
    for n, db in enumerate(producers):
        db.insert("log", {"n": n})
        drain_here(stack)
    assert recorded(stack) == [("queue", {})]
    assert_each_once(stack, range(3))


def test_an_emptied_redis_is_a_loss_and_a_restarted_or_newly_chosen_one_is_not(stack):
    stack.sql(LOG)
    enqueue(stack.producer(), range(10))
    drain_here(stack)
    stack.redis.crash()
    stack.redis.start()
    first_url = stack.queue_url
    with topologies.redis_node() as other:
        for stack.queue_url in (first_url, other.url, first_url):
            stack.producer().insert("log", {"n": 0})
            drain_here(stack)
    assert recorded(stack) == []
    stack.redis.client.flushall()
    drain_here(stack)
    assert recorded(stack) == [("queue", {})]


@pytest.mark.parametrize(("queue", "service_lives"), [("redis", True), ("redis", False), ("postgres", True)])
def test_the_database_goes_back_to_an_earlier_point(queue, service_lives):
    with topologies.own_postgres() as server, Stack(server, LOG, queue=queue) as stack:
        service = stack.serve()
        with topologies.postgres_copy(server) as earlier:
            with stack.producer() as db:
                db.insert("log", {"n": 0}).wait(30)
            if not service_lives:
                service.terminate()
                service.wait()
                stack.drain()  # A leader that commits nothing must keep the mark.
            server.crash()
            earlier.port = server.port
            earlier.start()
            stack.producer().insert("log", {"n": 1})
            if not service_lives:
                stack.serve(ready=False)
            [(lost_by, destinations)] = eventually(lambda: recorded(stack), "the loss is recorded")
            assert lost_by == "database" and (queue == "postgres" or destinations == {"log": None})
            stack.drain()
            assert len(recorded(stack)) == 1
            assert_each_once(stack, [1])


@pytest.mark.parametrize("witness", ["the old leader", "the standby"])
@pytest.mark.long
def test_either_process_sees_its_own_queue_go_back_however_far_it_then_gets(witness):
    applied = "select applied_position from pgsluice.installation"
    beats = "select min(seen_at) from pgsluice.processes"
    with topologies.own_postgres() as server, Stack(server, LOG, queue="postgres") as stack:
        services = [stack.serve()]
        if witness == "the standby":
            services.append(stack.serve())
            eventually(lambda: stack.value("select count(*) from pgsluice.processes") == 2, "both run")
        with topologies.postgres_copy(server) as earlier:
            with stack.producer() as db:
                db.insert("log", {"n": 0}).wait(30)
            eventually(lambda: stack.value(applied), "the leader publishes its mark")
            published_at = stack.value("select now()")
            eventually(lambda: stack.value(beats) > published_at + timedelta(seconds=0.5), "each has read it")
            for service in services:
                service.send_signal(signal.SIGSTOP)
            server.crash()
            earlier.port = server.port
            earlier.start()
            stack.sql("update pgsluice.lease set holder = null")
            enqueue(stack.producer(), range(1, 5))
            stack.drain()
            assert recorded(stack) == []
            services[-1].send_signal(signal.SIGCONT)
            assert eventually(lambda: recorded(stack), "the loss is recorded")[0][0] == "database"


@pytest.mark.long
def test_a_clone_of_the_database_cannot_drain_the_queue_while_the_real_leader_lives():
    with topologies.own_postgres() as server, Stack(server, LOG) as stack, Proxy("postgres", server.port) as link:
        linked_url = stack.database_url.replace(f":{server.port}/", f":{link.port}/")
        stack.cli("serve", "--until-empty", "--database-url", linked_url)
        stack.serve()
        with topologies.postgres_copy(server) as clone:
            clone.start()
            stack.cli("pause", "log")
            receipt = stack.producer().insert("log", {"n": 0})
            link.target_port = clone.port  # As `localhost` leads elsewhere on another host.
            refusal = stack.cli("serve", "--database-url", linked_url, check=False)
            assert refusal.returncode == 2 and "this one is a clone" in refusal.stderr
        stack.cli("resume", "log")
        receipt.wait(30)
        assert_each_once(stack, [0])
        assert recorded(stack) == []


def test_a_clone_at_a_new_address_needs_adopting_while_no_leader_runs():
    with topologies.own_postgres() as server, Stack(server, LOG) as stack:
        stack.drain()
        stack.producer().insert("log", {"n": 0})
        with topologies.postgres_copy(server) as clone, Proxy("postgres", server.port) as pooler:
            on_clone = "serve", "--until-empty", "--database-url", clone.start().url_for(stack.database)
            assert "--adopt-queue" in stack.cli(*on_clone, check=False).stderr
            same_server = stack.database_url.replace(f":{server.port}/", f":{pooler.port}/")
            stack.cli("serve", "--until-empty", "--database-url", same_server)
            assert_each_once(stack, [0])
            stack.cli(*on_clone, "--adopt-queue")
            assert "--adopt-queue" in stack.drain(check=False).stderr
