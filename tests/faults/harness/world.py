"""The system under test: private servers, a leader and a standby, producers, and proxies between them."""

import itertools
import shutil
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random

import psycopg

from faults.harness import menus, workload
from faults.harness.blocking import on_event_loops
from faults.harness.client import Client
from faults.harness.history import Loss, LossReport, Outcome, Server, Span
from faults.harness.proxy import Proxy, Trap
from faults.harness.ways import Caller
from faults.topologies import own_postgres
from pgsluice import Producer
from support import Stack, eventually

ROLE = "sluice"
RECOVERY_SECONDS = 90
BACKLOG_SENDS = 12


class Service:
    """A `serve` process, with proxies of its own to the database and to the queue."""

    def __init__(self, world, cleanup):
        self._world = world
        self.database_link = cleanup.enter_context(Proxy("postgres", world.postgres.port, world.service_trap))
        self.queue_link = self.database_link
        if world.redis:
            self.queue_link = cleanup.enter_context(Proxy("redis", world.redis.port))

    def start(self, queue_url=None):
        env = {
            "PGSLUICE_DATABASE_URL": self._world.url_through(self.database_link),
            "PGSLUICE_QUEUE_URL": queue_url or self._world.url_through(self.queue_link),
        }
        log = self._world.log
        self.process = self._world.stack.serve(ready=False, env=env, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class World:
    """In a `patient` world faults last longer, and only the product's own timeouts end a silence."""

    def __init__(self, queue, seed, writes_per_second, log, patient=False):
        self.random, self.log, self.patient = Random(seed), log, patient
        self.losses, self.reports, self.round, self.garbage = [], [], 0, 0
        self.service_trap = Trap()
        with ExitStack() as self.cleanup:
            self.postgres = self.cleanup.enter_context(own_postgres(deadlock_timeout="100ms"))
            self._install(queue)
            *self.services, self.spare_service = (Service(self, self.cleanup) for _ in range(3))
            for service in self._all_services:
                # The queue thereby knows this address, as it would if all services had one URL.
                self.stack.cli("serve", "--until-empty", "--database-url", self.url_through(service.database_link))
            for service in self.services:
                service.start()
            self.producer_link = self.cleanup.enter_context(Proxy(queue, (self.redis or self.postgres).port))
            self.application_link = self.cleanup.enter_context(Proxy("postgres", self.postgres.port))
            # Clients remember a Cluster's addresses for good, so these ports stay ours until the end.
            self.cluster_links = [self.cleanup.enter_context(Proxy("redis", None)) for _ in range(2)]
            self.clients = self._clients(seed, writes_per_second)
            *self.steady_clients, self._interrupted_client = self.clients
            for client in self.steady_clients:
                client.start_sending()
            self.cleanup = self.cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    @property
    def sends(self):
        return list(itertools.chain.from_iterable(client.sends for client in self.clients))

    @property
    def _all_services(self):
        return [*self.services, self.spare_service]

    def connect(self):
        """As the superuser, past the proxies, and able to write while others cannot."""
        options = "-c default_transaction_read_only=off"
        return psycopg.connect(self.stack.database_url, autocommit=True, options=options)

    def sql(self, query, parameters=None):
        with self.connect() as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def url_through(self, link):
        if link.protocol == "redis":
            return f"redis://127.0.0.1:{link.port}/0"
        return f"postgresql://{ROLE}@127.0.0.1:{link.port}/{self.stack.database}"

    def service_behind(self, connection):
        return next(service for service in self.services if service.database_link is connection.proxy)

    def leader(self):
        pids = self.sql("select pid from pgsluice.processes join pgsluice.lease on id = holder")
        return next((service for service in self.services if (service.process.pid,) in pids), None)

    def replace_database(self, server):
        """Point everything at `server`, and wait until writes flow again. The old one must be down."""
        shutil.rmtree(self.postgres.home)
        self.postgres = self.stack.postgres = server
        self.stack.database_url = server.url_for(self.stack.database)
        self._set_direct_urls()
        links = [self.application_link, *(service.database_link for service in self._all_services)]
        for link in links if self.redis else [*links, self.producer_link]:
            link.target_port = server.port
        self.await_fresh_commits()

    def replace_redis(self, server):
        server.options = self.redis.options  # Or it would be a replica again after a restart.
        self.redis = server
        for link in (self.producer_link, *(service.queue_link for service in self._all_services)):
            link.target_port = server.port

    def restart_services(self, queue_url=None):
        for service in self.services:
            service.process.terminate()
        for service in self.services:
            service.process.wait(30)
            service.start(queue_url)

    @contextmanager
    def lingering_with(self, producer):
        """The calls of `linger` go through another producer. That has an order of its own, so each settles first."""
        client = self._interrupted_client
        usual = client.caller
        self.settle()
        client.caller = usual._replace(producer=producer)
        yield
        client.caller = usual
        self.settle()

    def linger(self):
        """Let a fault last. Signals reach only the main thread, so it spends the time on calls that they interrupt."""
        self._interrupted_client.send_for(self.random.uniform(0.1, 4) if self.patient else 0.4)

    def settle(self):
        """Wait for the receipt of every write sent so far, but for those that a loss may have taken."""
        now = time.monotonic()
        since = self.losses[-1].span.end if self.losses else 0

        def is_settled(client):
            client.raise_if_broken()
            return client.calling_since > now and not any(
                since < send.span.start <= now for send in list(client.awaited.values())
            )

        eventually(lambda: all(map(is_settled, self.clients)), "writes are committed", RECOVERY_SECONDS)

    def await_fresh_commits(self):
        """Wait until every producer has sent a new write, and has seen it committed."""
        now = time.monotonic()
        eventually(
            lambda: all(client.has_committed_since(now) for client in self.steady_clients),
            "new writes are committed",
            RECOVERY_SECONDS,
        )

    @contextmanager
    def backlog(self, link_name=None):
        """Let writes pile up in the queue. Stalling the services' `queue_link` leaves them unread, too."""
        link_name = link_name or self.random.choice(["queue_link", "database_link"])
        with ExitStack() as stalls:
            for service in self.services:
                stalls.enter_context(getattr(service, link_name).stalled())
            now = time.monotonic()

            def piled_up():
                sends = (send for client in self.clients for send in client.sends_since(now))
                return sum(send.outcome == Outcome.ACCEPTED for send in sends)

            eventually(lambda: piled_up() > BACKLOG_SENDS, "writes pile up")
            yield

    @contextmanager
    def losing_writes(self, server):
        """Excuse the loss of writes sent during this block. All earlier ones are first seen committed."""
        start = time.monotonic()
        self.settle()
        yield
        self.losses.append(Loss(server, Span(start, time.monotonic()), self.round))

    def end_round(self):
        """Collect and acknowledge the reports of losses, as an operator would. An open one would absorb the next."""
        if self.losses and self.losses[-1].round == self.round:
            self.await_fresh_commits()  # By then the service has heard from each producer that lost a write.
        rows = self.sql("""
            update pgsluice.losses set acknowledged_at = now() where acknowledged_at is null
            returning server, description
        """)
        self.reports += [LossReport(Server(server), description, self.round) for server, description in rows]
        self.round += 1

    def _install(self, queue):
        # The old copy of Redis is taken file by file, which a rewrite of its log would disturb.
        options = ("--auto-aof-rewrite-percentage", "0")
        self.stack = self.cleanup.enter_context(Stack(self.postgres, queue=queue, redis_options=options))
        self.redis = self.stack.redis
        self.sql(f"""
            drop schema if exists pgsluice cascade;
            create role {ROLE} login;
            alter database {self.stack.database} owner to {ROLE};
            set role {ROLE};
            {workload.TABLES}
        """)
        self._set_direct_urls()
        self.stack.drain()

    def _set_direct_urls(self):
        self.stack.env["PGSLUICE_DATABASE_URL"] = self.postgres.url_for(self.stack.database, ROLE)
        if not self.redis:
            self.stack.env["PGSLUICE_QUEUE_URL"] = self.stack.env["PGSLUICE_DATABASE_URL"]

    def _clients(self, seed, writes_per_second):
        """The last one is interrupted by signals, and shares its producer with the first two."""
        url, enter = self.url_through(self.producer_link), self.cleanup.enter_context
        # The timeouts go from shorter than most faults to longer than most, so that calls end in every way.
        shared, single = enter(Producer(url, timeout=0.3)), enter(Producer(url, timeout=5))
        asynchronous = [*enter(on_event_loops(2, url, timeout=2)), *enter(on_event_loops(1, url, timeout=0.3))]
        blocking_menu = menus.ORDINARY if self.redis else menus.ORDINARY + menus.ENLISTED
        roles = [
            *[(producer, blocking_menu) for producer in (shared, shared, single)],
            *[(producer, menus.ORDINARY) for producer in asynchronous],
            (shared, menus.INTERRUPTED),
        ]
        assert len(roles) == workload.CLIENTS
        connect, clients = partial(psycopg.connect, self.url_through(self.application_link)), []
        for number, (producer, menu) in enumerate(roles):
            caller = Caller(producer, Random(f"{seed} {number}"), single if producer is shared else shared, connect)
            # The interrupted client sends only now and then, so it goes faster.
            share = 1 / 2 if menu is menus.INTERRUPTED else 1 / (len(roles) - 1)
            clients.append(enter(Client(number, caller, menu, self.connect, writes_per_second * share)))
        return clients
