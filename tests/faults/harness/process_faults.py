"""Faults of the service's processes and of the network. Each lasts for its `with` block."""

import signal
from contextlib import ExitStack, contextmanager

from faults.harness.proxy import KEY_MARKER, Moment
from support import eventually


@contextmanager
def kill_before_commit(world):
    with _killed_at(world, Moment.BEFORE_COMMIT):
        yield


@contextmanager
def kill_before_acknowledgement(world):
    with _killed_at(world, Moment.BEFORE_REPLY):
        yield


@contextmanager
def _killed_at(world, moment):
    with world.service_trap.catch(moment) as connection:
        leader = world.service_behind(connection)
        leader.kill()
        connection.cut()
    yield
    leader.start()


@contextmanager
def frozen_leader(world):
    """It freezes with a batch in hand, and wakes after the standby has written that batch."""
    moment = world.random.choice(list(Moment))
    with ExitStack() as frozen:
        with world.service_trap.catch(moment) as connection:
            leader = world.service_behind(connection)
            leader.process.send_signal(signal.SIGSTOP)
            frozen.callback(leader.process.send_signal, signal.SIGCONT)
            frozen.enter_context(leader.database_link.stalled())
        if not world.patient:  # The standby need not wait out the lease of a leader whose session has ended.
            world.sql("select pg_terminate_backend(backend) from pgsluice.lease")
        world.settle()
        yield


@contextmanager
def second_service(world):
    """One more service starts, and takes the place of one of the two."""
    world.services.append(world.spare_service)
    world.spare_service.start()
    yield
    oldest = next(service for service in world.services if service.process.poll() is None)
    world.services.remove(oldest)
    oldest.process.terminate()
    world.spare_service = oldest


@contextmanager
def lost_commit_reply(world):
    with world.service_trap.catch(Moment.BEFORE_REPLY) as connection:
        connection.cut()
    yield


@contextmanager
def late_commit(world):
    """The service loses its connection, and only then does the database get the COMMIT."""
    with world.service_trap.catch(Moment.BEFORE_COMMIT) as connection:
        connection.cut_client()
        world.linger()
    yield


@contextmanager
def lost_append_reply(world):
    """Half the time the resends fail as well, so that an impatient producer cannot learn the outcome."""
    link = world.producer_link
    with link.trap.catch(Moment.BEFORE_REPLY) as connection, link.stalled():
        connection.cut()
        if world.random.random() < 0.5:
            world.linger()
    yield


@contextmanager
def lost_keyed_reply(world):
    """A write with an idempotency key is accepted, and its producer gives up before it hears so."""
    link = world.producer_link
    with link.trap.catch(Moment.BEFORE_REPLY, carrying=KEY_MARKER) as connection, link.stalled():
        connection.cut()
        world.linger()
    yield


@contextmanager
def late_append(world):
    """An append arrives after its producer has given up on it, or sent it again."""
    with world.producer_link.trap.catch(Moment.BEFORE_WRITES) as connection:
        connection.cut_client()
        world.linger()
    yield


@contextmanager
def half_open_producers(world):
    with _half_open(world, [world.producer_link]):
        yield


@contextmanager
def half_open_database(world):
    with _half_open(world, [service.database_link for service in world.services]):
        yield


@contextmanager
def half_open_redis(world):
    with _half_open(world, [service.queue_link for service in world.services]):
        yield


@contextmanager
def _half_open(world, links):
    connections = eventually(lambda: [each for link in links for each in link.silence()], "someone connects")
    yield
    if world.patient:
        world.settle()  # Nothing but the product's own timeouts ends the silence.
    for connection in connections:
        connection.cut()
