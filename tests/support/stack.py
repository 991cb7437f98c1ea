"""One installation of pgsluice on real servers."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import anyio
import msgspec
import psycopg
import pytest
import redis

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.service import Service
from pgsluice_ops.servers import PrivateRedis
from pgsluice_ops.status.look import look
from pgsluice_ops.target import Target
from support.forking import ForkedCommand, run_forked
from support.waiting import eventually

COMMAND = [sys.executable, "-m", "pgsluice_ops"]
QUEUES = ("redis", "postgres")
# For a slow test. `make test` runs it on Redis, and `make test-long` on the PostgreSQL queue.
QUEUES_BY_LENGTH = ("redis", pytest.param("postgres", marks=pytest.mark.long))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def new_database(postgres, template=None):
    """Create a database, and return its name."""
    name = f"db_{secrets.token_hex(6)}"
    _execute(postgres.url, f"create database {name} template {template or 'template1'}")
    return name


def run_until_empty(installation, observer=None):
    """Run the service in this process. Returns whether it drained the queue."""

    async def run():
        await (service := Service(installation, observer, until_empty=True)).run()
        return service.drained

    return anyio.run(run)


def create_queue(database_url):
    """The service creates the tables of the queue inside the database."""
    run_until_empty(Installation.of(database_url, database_url))


def _execute(url, query, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None


def _checked(done):
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


class Stack:
    """A new database, and a Redis of its own unless `queue` is "postgres". Use it in a `with` block.

    `redis` is the server, with a connection to it as `redis.client`. Both servers listen on loopback
    TCP, so that a proxy can stand in front of them. Change `env` to change what commands see.
    """

    def __init__(self, postgres, ddl="", *, queue="redis", redis_options=()):
        assert queue in QUEUES
        self.postgres, self.queue = postgres, queue
        with ExitStack() as self._cleanup:
            self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pgsluice-")))
            template = getattr(postgres, "queue_template", None) if queue == "postgres" else None
            self.database = new_database(postgres, template)
            self._cleanup.callback(self._drop_database)
            self.database_url = postgres.url_for(self.database)
            self.redis = self._start_redis(redis_options) if queue == "redis" else None
            self.queue_url = self.redis.url if self.redis else self.database_url
            self.env = {
                **os.environ,
                "PGSLUICE_DATABASE_URL": self.database_url,
                "PGSLUICE_QUEUE_URL": self.queue_url,
                "PGSLUICE_METRICS_ADDRESS": "off",
            }
            if ddl:
                self.sql(ddl)
            if template:
                self.sql("update pgsluice.installation set id = default")
            elif queue == "postgres":
                create_queue(self.database_url)
            self._cleanup = self._cleanup.pop_all()

    def sql(self, query, parameters=None):
        """Run and commit `query`. Returns its rows, if it has any to return."""
        return _execute(self.database_url, query, parameters)

    def connect(self, **options):
        return psycopg.connect(self.database_url, **options)

    def value(self, query, parameters=None):
        [(value,)] = self.sql(query, parameters)
        return value

    def service_role(self):
        """A new role that owns the service's schema, and has no other grant. Returns its name and its URL."""
        role = f"service_{self.database}"
        self.sql(f"create role {role} login; create schema pgsluice authorization {role}")
        return role, self.postgres.url_for(self.database, role)

    def producer(self, url=None, **options):
        from pgsluice import Producer

        return self._cleanup.enter_context(Producer(url or self.queue_url, **options))

    def run(self, *command, check=True, timeout=120, input=""):
        """Run any program to its end, in this installation's folder and environment."""
        done = subprocess.run(
            command,
            env=self.env,
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        return _checked(done) if check else done

    def cli(self, *args, check=True, timeout=120, input=""):
        if args and args[0] in ("bench", "fit", "demo"):  # These start processes of their own, as a main program does.
            return self.run(*COMMAND, *args, check=check, timeout=timeout, input=input)
        done = run_forked(args, self.env, self.folder, input, timeout)
        return _checked(done) if check else done

    def status(self):
        """What `pgsluice status --json` prints. Tests poll this, and starting Python would be most of their time."""
        names = "PGSLUICE_DATABASE_URL", "PGSLUICE_QUEUE_URL"
        target = Target.named(*map(self.env.get, names), self.env.get("PGSLUICE_NAME", "pgsluice"))
        return json.loads(msgspec.json.encode(anyio.run(look, target)))

    def drain(self, **options):
        return self.cli("serve", "--until-empty", **options)

    def serve(self, *args, ready=True, env=None, **popen_options):
        """Start the service, and return its process. With `ready=False` it may not be serving yet."""
        env = self.env | (env or {})
        if popen_options:
            service = subprocess.Popen([*COMMAND, "serve", *args], env=env, cwd=self.folder, **popen_options)
        else:
            service = ForkedCommand(["serve", *args], env, self.folder)
        self._cleanup.enter_context(service)
        self._cleanup.callback(service.kill)
        if ready:
            eventually(lambda: self._is_serving(service), "the service runs")
        return service

    def close(self):
        self._cleanup.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _is_serving(self, service):
        assert service.poll() is None, f"the service exited with {service.returncode}"
        return self.status()["running"]

    def _start_redis(self, options):
        server = PrivateRedis(self.folder, port=free_port(), options=options).start()
        self._cleanup.callback(server.crash)  # Quicker than a clean stop.
        server.client = self._cleanup.enter_context(redis.Redis.from_url(server.url))
        return server

    def _drop_database(self):
        if self.postgres.process.poll() is None:
            _execute(self.postgres.url, f"drop database {self.database} with (force)")
