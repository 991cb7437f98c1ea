"""Faults of the queue. Each lasts for its `with` block."""

import shutil
from contextlib import contextmanager

from faults import planting
from faults.harness.history import Server
from faults.topologies import redis_replica, wait_for_replica, wait_for_rewrite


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
    replica.options = primary.options  # Or it would be a replica again after a restart.
    world.redis = replica
    for link in (world.producer_link, *(service.queue_link for service in world.services)):
        link.target_port = replica.port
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
