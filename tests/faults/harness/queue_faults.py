"""Faults of the queue. Each lasts for its `with` block."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from faults import planting
from faults.harness.history import Server
from faults.topologies import (
    SLOW_LOADING,
    ask_for_failover,
    is_primary,
    redis_replica,
    sentinel,
    sentinel_url,
    wait_for_replica,
    wait_for_rewrite,
)
from pgsluice import Producer

PATIENT_PRODUCERS = 4


@contextmanager
def redis_crash(world):
    world.redis.crash()
    yield
    world.redis.start()


@contextmanager
def full_redis(world):
    world.redis.client.config_set("maxmemory", 1)
    yield
    world.redis.client.config_set("maxmemory", 0)


@contextmanager
def flushed_redis(world):
    with world.losing_writes(Server.QUEUE), world.backlog():
        world.redis.client.flushall()
    yield


@contextmanager
def restored_redis(world):
    """Redis goes back to a copy, which holds writes that have been committed since."""
    redis = world.redis
    files, copy = redis.home / "appendonlydir", redis.home / "copy"
    redis.client.bgrewriteaof()
    wait_for_rewrite(redis)
    with world.losing_writes(Server.QUEUE):
        with world.backlog():
            shutil.copytree(files, copy)
        world.settle()
        with world.backlog():
            redis.crash()
    shutil.rmtree(files)
    copy.rename(files)
    redis.start()
    yield


@contextmanager
def redis_failover(world):
    """A replica takes over, though it stopped following a moment before the primary died."""
    primary = world.redis
    replica = world.cleanup.enter_context(redis_replica(primary, "--auto-aof-rewrite-percentage", "0"))
    with world.losing_writes(Server.QUEUE):
        with world.backlog():
            wait_for_replica(primary, replica)
            replica.client.replicaof("no", "one")
        world.settle()
        with world.backlog():
            primary.crash()
    world.replace_redis(replica)
    yield


@contextmanager
def planned_redis_failover(world):
    """Sentinel is told to fail over, which must lose nothing. Those who have no Sentinel URL are kept away."""
    primary = world.redis
    replica = world.cleanup.enter_context(redis_replica(primary, "--auto-aof-rewrite-percentage", "0"))
    with sentinel(primary) as port, Producer(url := sentinel_url(port), timeout=5) as producer:
        world.restart_services(url)
        with world.lingering_with(producer):
            world.producer_link.hang_up()
            wait_for_replica(primary, replica)
            ask_for_failover(port)
            while not is_primary(replica):
                world.linger()
            world.linger()
            world.replace_redis(replica)
        primary.crash()
        world.restart_services()
    world.await_fresh_commits()
    yield


@contextmanager
def slow_redis_restart(world):
    """Producers that connect while Redis loads its data must wait for it."""
    redis, usual = world.redis, world.redis.options
    world.sql("create table if not exists patient (n int); grant all on patient to public; delete from patient")
    redis.client.bgrewriteaof()
    wait_for_rewrite(redis)
    world.await_fresh_commits()
    redis.crash()
    with ThreadPoolExecutor(PATIENT_PRODUCERS) as pool:
        calls = [pool.submit(_write_patiently, redis.url, n) for n in range(PATIENT_PRODUCERS)]
        redis.options += SLOW_LOADING
        redis.start()
        redis.options = usual
        for call in calls:
            call.result()
    assert world.sql("select n from patient order by n") == [(n,) for n in range(PATIENT_PRODUCERS)]
    yield


def _write_patiently(url, n):
    with Producer(url, timeout=60) as producer:
        producer.insert("patient", {"n": n}).wait(60)


@contextmanager
def erased_redis_entries(world):
    """Each stream is trimmed, loses one entry, or is deleted."""
    client = world.redis.client
    with world.losing_writes(Server.QUEUE), world.backlog():
        for stream in sorted(client.keys("{pgsluice}:stream:*")):
            entries = [entry_id for entry_id, _ in client.xrange(stream)] or ["0-1"]
            erasures = ("xtrim", stream, "maxlen", len(entries) // 2), ("del", stream)
            client.execute_command(*world.random.choice([*erasures, ("xdel", stream, world.random.choice(entries))]))
    yield


@contextmanager
def garbage(world):
    junk = planting.NOT_MESSAGEPACK + world.random.randbytes(40)
    planting.plant(world.sql, world.redis, "log", junk)
    world.garbage += 1
    if world.redis:
        planting.plant_stray(world.redis, "log", junk)
        world.garbage += 1
    yield


@contextmanager
def newer_message(world):
    """It must stay queued. Then we take it, as a newer service would."""
    planting.plant(world.sql, world.redis, "future", planting.NEWER_BODY)
    yield
    assert planting.count_queued(world.sql, world.redis, "future") == 1
    planting.remove_queued(world.sql, world.redis, "future")
