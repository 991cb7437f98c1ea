"""Faults of PostgreSQL. Each lasts for its `with` block."""

from contextlib import closing, contextmanager, suppress

import psycopg

from faults.harness.proxy import Moment
from faults.harness.world import RECOVERY_SECONDS, ROLE
from support import eventually

TABLES = ("log", "counters", "latest", "registers", "orders", "items", "calls")
# Wait for a batch that has written orders and needs items, then ask for orders.
CROSS_LOCKS = """
    do $$ begin
        set local deadlock_timeout = '1h';  -- So that the service is the one to be cancelled.
        lock items in share mode;
        for attempt in 1..2000 loop
            exit when exists (select from pg_locks where relation = 'items'::regclass and not granted);
            perform pg_sleep(0.002);
        end loop;
        lock orders in share mode;
    end $$
"""


@contextmanager
def database_crash(world):
    world.postgres.crash()
    yield
    world.postgres.start()


@contextmanager
def crash_under_using(world):
    """The database crashes at the COMMIT of an application's transaction: once before it, and once before the reply."""
    for moment in (Moment.BEFORE_COMMIT, Moment.BEFORE_REPLY):
        with world.application_link.trap.catch(moment) as connection:
            world.postgres.crash()
            connection.cut()
        world.postgres.start()
    world.await_fresh_commits()  # The next fault of a mix needs a service that is connected.
    yield


@contextmanager
def read_only_database(world):
    def set_read_only(value):
        world.sql(f"alter system set default_transaction_read_only = {value}")
        world.sql("select pg_reload_conf()")

    with _until_logged(world, "in a read-only transaction", lambda: set_read_only("on")):
        yield
    set_read_only("off")


@contextmanager
def no_free_connections(world):
    def evict():
        world.sql(f"alter role {ROLE} connection limit 0")
        world.sql("select pg_terminate_backend(pid) from pg_stat_activity where usename = %s", [ROLE])

    with _until_logged(world, "too many connections", evict):
        yield
    world.sql(f"alter role {ROLE} connection limit -1")


@contextmanager
def long_lock(world):
    with closing(world.connect()) as connection:
        connection.execute(f"begin; lock {world.random.choice(TABLES)} in exclusive mode")
        yield


@contextmanager
def deadlock(world):
    seen = _count_in_log(world, "deadlock detected")

    def has_deadlocked():
        world.sql(CROSS_LOCKS)
        return _count_in_log(world, "deadlock detected") > seen

    eventually(has_deadlocked, "a batch deadlocks", RECOVERY_SECONDS)
    yield


@contextmanager
def altered_table(world):
    _change(world, "alter table log add extra int default 0")
    _change(world, "alter table latest alter number type bigint")
    yield
    _change(world, "alter table log drop extra")
    _change(world, "alter table latest alter number type int")


@contextmanager
def dropped_table(world):
    _change(world, "create table saved (like latest including all)")
    _change(world, "lock latest; insert into saved table latest; drop table latest")
    yield
    _change(world, "alter table saved rename to latest")


def _change(world, statements):
    def is_done():
        with suppress(psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable):
            world.sql(f"set role {ROLE}; set lock_timeout = '1s'; {statements}")
            return True

    eventually(is_done, statements, RECOVERY_SECONDS)


@contextmanager
def _until_logged(world, complaint, cause):
    """The block starts once the server has turned somebody away."""
    seen = _count_in_log(world, complaint)
    cause()
    eventually(lambda: _count_in_log(world, complaint) > seen, f"PostgreSQL logs {complaint!r}")
    yield


def _count_in_log(world, text):
    return world.postgres.log.read_bytes().count(text.encode())
