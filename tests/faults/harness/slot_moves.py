"""A Redis Cluster moves the queue's hash slot.

The other faults want a single Redis, so the queue's server joins a Cluster only for the length of this one. Each node
announces the port of a proxy, and clients find the slot's owner there by themselves.
"""

import secrets
from contextlib import contextmanager

from redis.crc import key_slot

from faults.topologies import node_id, redis_node
from support import eventually, free_port

SLOT = key_slot(b"{pgsluice}:")
MIGRATE_MILLISECONDS = 10_000


@contextmanager
def redis_slot_move(world):
    """The slot goes to another node and comes back."""
    with _cluster(world) as (home, away):
        for owner, heir in ((home, away), (away, home)):
            world.await_fresh_commits()
            _move_slot(world, owner, heir)
        world.await_fresh_commits()
    world.await_fresh_commits()  # The next fault of a mix needs everyone to have left the Cluster.
    yield


def _move_slot(world, owner, heir):
    # Batches that were read before the move began are committed during it, and must then be acknowledged.
    with world.backlog("database_link"):
        _cluster_command(heir, "setslot", SLOT, "importing", node_id(owner))
        _cluster_command(owner, "setslot", SLOT, "migrating", node_id(heir))
    pause_after = world.random.randrange(len(owner.client.keys()))
    moved = 0
    while keys := sorted(owner.client.keys()):
        if moved == pause_after:
            world.linger()
        owner.client.migrate("127.0.0.1", heir.port, world.random.choice(keys), 0, MIGRATE_MILLISECONDS)
        moved += 1
    for node in (heir, owner):
        _cluster_command(node, "setslot", SLOT, "node", node_id(heir))


@contextmanager
def _cluster(world):
    home, single_options = world.redis, world.redis.options
    buses = free_port(), free_port()
    home_options, away_options = map(_node_options, world.cluster_links, buses)
    with redis_node(*away_options) as away:
        _restart(home, single_options + home_options)  # It claims the slot in which it finds keys.
        for link, node in zip(world.cluster_links, (home, away), strict=True):
            link.target_port = node.port
        for epoch, node in enumerate((home, away), 1):
            _cluster_command(node, "set-config-epoch", epoch)
            _cluster_command(node, "addslots", SLOT + epoch)  # A node that lost its only slot would become a replica.
        _cluster_command(home, "meet", "127.0.0.1", away.port, buses[1])
        eventually(lambda: _is_ready(home) and _is_ready(away), "the cluster forms")
        yield home, away
        for link in world.cluster_links:
            link.target_port = None
        _restart(home, single_options)


def _node_options(link, bus_port):
    return (
        *("--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"),
        *("--cluster-config-file", f"nodes-{secrets.token_hex(4)}.conf", "--cluster-port", str(bus_port)),
        *("--cluster-announce-ip", "127.0.0.1", "--cluster-announce-port", str(link.port)),
        *("--cluster-announce-bus-port", str(bus_port)),
    )


def _restart(node, options):
    node.crash()
    node.options = options
    node.start()


def _is_ready(node):
    info = _cluster_command(node, "info")
    return b"cluster_state:ok" in info and b"cluster_slots_ok:3" in info


def _cluster_command(node, *words):
    return node.client.execute_command("cluster", *words)
