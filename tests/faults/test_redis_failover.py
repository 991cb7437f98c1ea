"""Sentinel, Cluster and waiting for replicas, as docs/availability.md describes them."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from redis.crc import key_slot

from faults import topologies
from faults.counting import LOG, assert_each_once, enqueue
from pgsluice import OutcomeUnknown
from support import Stack, eventually, free_port

SLOT = key_slot(b"{pgsluice}:")


@pytest.fixture
def stack(postgres):
    with Stack(postgres, LOG) as stack:
        yield stack


def survives(stack, url, disturb):
    """Writes that are committed, queued and not yet sent when `disturb` runs all arrive once."""
    stack.env["PGSLUICE_QUEUE_URL"] = url
    service, producer = stack.serve(ready=False), stack.producer(url)
    enqueue(producer, range(100))
    producer.flush(timeout=30)
    service.send_signal(signal.SIGSTOP)
    enqueue(producer, range(100, 200))
    disturb()
    service.send_signal(signal.SIGCONT)
    enqueue(producer, range(200, 300))
    producer.flush(timeout=30)
    assert_each_once(stack, range(300))


@pytest.mark.parametrize("death", ["crash", pytest.param("freeze", marks=pytest.mark.long)])
def test_sentinel_failover(stack, death):
    with topologies.redis_replica(stack.redis) as replica, topologies.sentinel(stack.redis) as port:
        sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{port}"  # The first is down.
        url = f"redis+sentinel://{sentinels}/{topologies.SENTINEL_SERVICE}/0?replicas=1"

        def crash():
            stack.redis.crash()
            topologies.wait_for_promotion(replica)
            stack.redis.options = ("--replicaof", "127.0.0.1", str(replica.port))
            stack.redis.start()

        def freeze():
            """It wakes still taking itself for the primary, but no replica confirms what it takes."""
            stack.redis.process.send_signal(signal.SIGSTOP)
            topologies.wait_for_promotion(replica)
            stack.redis.process.send_signal(signal.SIGCONT)

        survives(stack, url, crash if death == "crash" else freeze)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_planned_failover_loses_nothing_by_default(stack, replicas):
    """The old primary still takes writes after the promotion, and then drops them."""
    with ExitStack() as cleanup:
        heirs = [cleanup.enter_context(topologies.redis_replica(stack.redis)) for _ in range(replicas)]
        port = cleanup.enter_context(topologies.sentinel(stack.redis, replicas))
        url = stack.env["PGSLUICE_QUEUE_URL"] = topologies.sentinel_url(port)
        stack.serve()
        stack.cli("pause", "log")
        db, numbers = stack.producer(url), itertools.count()
        db.insert("log", {"n": next(numbers)})
        topologies.ask_for_failover(port)
        while not any(map(topologies.is_primary, heirs)):
            db.insert("log", {"n": next(numbers)})
        for n in itertools.islice(numbers, 50):
            db.insert("log", {"n": n})
        stack.cli("resume", "log")
        db.flush(timeout=60)
        assert_each_once(stack, range(next(numbers)))
        [heir] = filter(topologies.is_primary, heirs)
        [record] = heir.client.keys("{pgsluice}:producer:*")
        assert int(heir.client.hget(record, "sent")) == n + 1
        assert stack.sql("table pgsluice.losses") == []


def test_producers_wait_while_redis_loads_its_data(stack):
    filler = stack.producer()
    for n in range(500):
        filler.insert("log", {"n": n})
    stack.redis.crash()
    stack.redis.options += topologies.SLOW_LOADING
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(stack.producer(timeout=60).insert, "log", {"n": n}) for n in range(500, 505)]
        stack.redis.start()
        assert all(call.result() for call in calls)
    stack.drain()
    assert_each_once(stack, range(505))


def test_cluster_failover(stack):
    with topologies.cluster(SLOT) as (owner, bystander, _, replica):

        def fail_over():
            owner.crash()
            topologies.wait_for_promotion(replica)
            owner.start()

        survives(stack, f"redis://127.0.0.1:{bystander.port}?replicas=1", fail_over)


def wait_for_another_attempt(node):
    def errors():
        return node.client.info("stats")["total_error_replies"]

    before = errors()
    eventually(lambda: errors() > before + 1, "the producer tries again")


@pytest.mark.long
@pytest.mark.parametrize("first_to_move", [b":queue", b":stream:", b":producer:"])
def test_a_slot_moves_key_by_key_under_a_producer(stack, first_to_move):
    """While a slot moves, Redis stops a script halfway, at the first key that is not there."""
    stack.sql("create table other (n int)")
    with topologies.cluster(SLOT) as (owner, heir, third, _), ThreadPoolExecutor(1) as thread:
        url = stack.env["PGSLUICE_QUEUE_URL"] = f"redis://127.0.0.1:{owner.port},127.0.0.1:{third.port}"
        producer = stack.producer(url)

        def write_two_tables():
            with producer.buffered() as buffer:
                buffer.insert("log", {"n": 1})
                buffer.insert("other", {"n": 1})

        producer.insert("log", {"n": 0})
        heir.client.execute_command("cluster", "setslot", SLOT, "importing", topologies.node_id(owner))
        owner.client.execute_command("cluster", "setslot", SLOT, "migrating", topologies.node_id(heir))
        writing = thread.submit(write_two_tables)
        for key in sorted(owner.client.keys(), key=lambda key: first_to_move not in key):
            wait_for_another_attempt(owner)
            owner.client.migrate("127.0.0.1", heir.port, [key], 0, 5000)
        for node in (heir, third):
            node.client.execute_command("cluster", "setslot", SLOT, "node", topologies.node_id(heir))
        writing.result()
        stack.drain(timeout=30)
        producer.flush(timeout=5)
        assert_each_once(stack, [0, 1])
        assert stack.sql("table other") == [(1,)]


def test_a_write_is_not_accepted_until_a_replica_has_it(stack):
    producer = stack.producer(f"{stack.queue_url}?replicas=1", timeout=0)
    with pytest.raises(OutcomeUnknown, match="0 of 1 Redis replicas"):
        producer.insert("log", {"n": 0})
    with topologies.redis_replica(stack.redis) as replica:
        stack.producer(f"{stack.queue_url}?replicas=1").insert("log", {"n": 1})
        stack.redis.crash()
        replica.client.replicaof("no", "one")
        stack.env["PGSLUICE_QUEUE_URL"] = replica.url
        stack.drain()
    assert_each_once(stack, [0, 1])
