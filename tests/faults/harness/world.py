"""The system under test: private servers, a leader and a standby, producers, and proxies between them."""

import itertools
import time
from contextlib import ExitStack, contextmanager
from random import Random

import psycopg

from faults.harness import workload
from faults.harness.blocking import blocking_producer
from faults.harness.client import Client
from faults.harness.history import Span
from faults.harness.proxy import Proxy, Trap
from faults.topologies import own_postgres
from pgsluice import Producer
from support import Stack, eventually

ROLE = "sluice"
# From shorter than most faults to longer than most, so that calls end in every way.
PRODUCER_TIMEOUTS_SECONDS = (0.3, 0.3, 2, 5)
RECOVERY_SECONDS = 90


class Service:
    """A `serve` process, with proxies of its own to the database and to the queue."""

    def __init__(self, world, cleanup):
        self._world = world
        self.database_link = cleanup.enter_context(Proxy("postgres", world.postgres.port, world.service_trap))
        self.queue_link = self.database_link
        if world.redis:
            self.queue_link = cleanup.enter_context(Proxy("redis", world.redis.port))
        self.start()

    def start(self):
        env = {
            "PGSLUICE_DATABASE_URL": self._world.url_through(self.database_link),
            "PGSLUICE_QUEUE_URL": self._world.url_through(self.queue_link),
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
        self.losses, self.garbage = [], 0
        self.service_trap = Trap()
        with ExitStack() as self.cleanup:
            self.postgres = self.cleanup.enter_context(own_postgres(deadlock_timeout="100ms"))
            self._install(queue)
            self.services = [Service(self, self.cleanup) for _ in range(2)]
            link = Proxy(queue, (self.redis or self.postgres).port)
            self.producer_link = self.cleanup.enter_context(link)
            self.clients = [
                self._client(number, Random(f"{seed} {number}"), writes_per_second / workload.PRODUCERS)
                for number in range(workload.PRODUCERS)
            ]
            self.cleanup = self.cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    @property
    def sends(self):
        return list(itertools.chain.from_iterable(client.sends for client in self.clients))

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

    def linger(self):
        """Let a fault last."""
        time.sleep(self.random.uniform(0.1, 4) if self.patient else 0.4)

    def settle(self):
        """Wait for the receipt of every write sent so far, but for those that a loss may have taken."""
        now = time.monotonic()
        since = self.losses[-1].end if self.losses else 0

        def is_settled(client):
            client.raise_if_broken()
            return client.calling_since > now and not any(
                since < send.span.start <= now for send in list(client.awaited.values())
            )

        eventually(lambda: all(map(is_settled, self.clients)), "writes are committed", RECOVERY_SECONDS)

    @contextmanager
    def losing_writes(self):
        """Excuse the loss of writes sent during this block. All earlier ones are first seen committed."""
        start = time.monotonic()
        self.settle()
        yield
        self.losses.append(Span(start, time.monotonic()))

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
        self.stack.env["PGSLUICE_DATABASE_URL"] = self.postgres.url_for(self.stack.database, ROLE)
        if queue == "postgres":
            self.stack.env["PGSLUICE_QUEUE_URL"] = self.stack.env["PGSLUICE_DATABASE_URL"]
        self.stack.drain()

    def _client(self, number, random, writes_per_second):
        make = blocking_producer if number % 2 else Producer
        producer = make(self.url_through(self.producer_link), timeout=PRODUCER_TIMEOUTS_SECONDS[number])
        client = Client(number, self.cleanup.enter_context(producer), self.connect, random, writes_per_second)
        return self.cleanup.enter_context(client)
