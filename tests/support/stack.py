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

import psycopg
import redis

from pgsluice_ops.servers import PrivateRedis
from support.waiting import eventually

COMMAND = [sys.executable, "-m", "pgsluice_ops"]
QUEUES = ("redis", "postgres")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def new_database(postgres):
    """Create an empty database, and return its name."""
    name = f"test_{secrets.token_hex(6)}"
    _execute(postgres.url, f"create database {name}")
    return name


def _execute(url, query, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None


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
            self.database = new_database(postgres)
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
            if queue == "postgres":
                self.drain()  # Creates the queue's tables.
            self._cleanup = self._cleanup.pop_all()

    def sql(self, query, parameters=None):
        """Run and commit `query`. Returns its rows, if it has any to return."""
        return _execute(self.database_url, query, parameters)

    def connect(self, **options):
        return psycopg.connect(self.database_url, **options)

    def value(self, query, parameters=None):
        [(value,)] = self.sql(query, parameters)
        return value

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
        if check:
            assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def cli(self, *args, **options):
        return self.run(*COMMAND, *args, **options)

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    def drain(self, **options):
        return self.cli("serve", "--until-empty", **options)

    def serve(self, *args, ready=True, env=None, **popen_options):
        """Start the service, and return its process. `ready=False` saves the wait for `status`."""
        service = subprocess.Popen(
            [*COMMAND, "serve", *args], env=self.env | (env or {}), cwd=self.folder, **popen_options
        )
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
