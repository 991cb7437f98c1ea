"""Faults in which another PostgreSQL server takes the primary's place."""

from contextlib import contextmanager

from faults.harness.history import Server
from faults.harness.world import RECOVERY_SECONDS
from faults.topologies import postgres_copy, promote, synchronous_standby
from support import eventually

WAITING = "from pg_stat_activity where wait_event = 'SyncRep'"


@contextmanager
def lost_standby(world):
    """The synchronous standby goes away, the commits that wait for it are disturbed, and then it is promoted.

    This excuses no loss. A receipt that rested on a commit which only the old primary had turns out false.
    """
    standby = world.cleanup.enter_context(synchronous_standby(world.postgres))
    with world.backlog("database_link"):  # The service then has something to commit, whichever the queue.
        standby.crash()
    blows = [_cancel_waits, _end_waiting_backends, _restart_leader, *([_restart_redis] if world.redis else [])]
    waiting = _next_waiters(world, set())
    for blow in world.random.sample(blows, world.random.randint(1, len(blows)) if world.patient else len(blows)):
        blow(world)
        waiting |= _next_waiters(world, waiting)
    world.linger()
    world.postgres.crash()
    promote(standby.start())
    world.replace_database(standby)
    yield


@contextmanager
def restored_database(world):
    """The database goes back to a copy, which lacks commits that have been confirmed since."""
    with world.losing_writes(Server.DATABASE):
        copy = world.cleanup.enter_context(postgres_copy(world.postgres))
        world.await_fresh_commits()
        world.postgres.crash()
    world.replace_database(copy.start())
    yield


def _cancel_waits(world):
    world.sql(f"select pg_cancel_backend(pid) {WAITING}")


def _end_waiting_backends(world):
    world.sql(f"select pg_terminate_backend(pid) {WAITING}")


def _restart_leader(world):
    leader = eventually(world.leader, "a service leads")
    leader.kill()
    leader.start()


def _restart_redis(world):
    world.redis.crash()
    world.redis.start()


def _next_waiters(world, earlier):
    """Returns once a transaction of the service, other than the `earlier` ones, waits for the standby."""

    def new_waiters():
        ports = [
            each.server_side_port for service in world.services for each in list(service.database_link.connections)
        ]
        return set(world.sql(f"select pid, backend_xid::text {WAITING} and client_port = any(%s)", [ports])) - earlier

    return eventually(new_waiters, "a commit of the service waits for the standby", RECOVERY_SECONDS)
