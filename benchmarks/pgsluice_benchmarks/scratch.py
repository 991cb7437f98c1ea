"""A place for one run: a schema for its tables, and an installation of its own."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pgsluice import Producer
from pgsluice_benchmarks.errors import WrongResult
from pgsluice_benchmarks.servers import Connection, Queue, Servers

PREFIX = "pgsluice_bench_"

# Of 16 MB each. The load suite's busiest run fills fewer.
WAL_FILES = 4


@dataclass(frozen=True)
class Address:
    """All that another process needs to write to a scratch installation."""

    database_url: str
    queue_url: str
    name: str
    schema: str
    is_throwaway: bool = False
    """Its Redis is private, and stops syncing while a backlog is queued."""

    def producer(self) -> Producer:
        url = f"{self.queue_url}?durability=unchecked" if self.is_throwaway else self.queue_url
        return Producer(url, name=self.name)


@dataclass(frozen=True)
class Scratch:
    servers: Servers
    queue: Queue
    address: Address
    connection: Connection

    @property
    def schema(self) -> str:
        """Made here, from letters and digits, so it is safe in SQL unquoted."""
        return self.address.schema

    def row(self, query: str) -> tuple[Any, ...]:
        [row] = self.connection.execute(query)
        return row

    def age_wal(self) -> None:
        """Leave WAL files for the next checkpoint to recycle, as any server that has run for a while has.

        Otherwise a commit now and then has to create one, which stalls every other commit for tens of milliseconds.
        """
        for _ in range(WAL_FILES if self.servers.private else 0):
            self.connection.execute(
                "set local role none; select pg_logical_emit_message(false, '', ''), pg_switch_wal()"
            )

    def settle(self) -> None:
        """Start a timed run with no pages left to write from the set-up."""
        if self.servers.private:
            self.connection.execute("set local role none; checkpoint")

    def expect(self, what: str, query: str, expected: tuple[int, ...]) -> None:
        found = tuple(int(value or 0) for value in self.row(query))
        if found != expected:
            raise WrongResult(f"wrong result for {what}: expected {expected}, found {found}")

    def expect_failed(self, count: int) -> None:
        self.expect("failed writes", f"select count(*) from {self.address.name}.failed", (count,))


@contextmanager
def scratch_space(servers: Servers, queue: Queue = "postgres") -> Iterator[Scratch]:
    """Everything that the block creates carries one random name, and only that is removed."""
    name = PREFIX + secrets.token_hex(6)
    is_throwaway = servers.private and queue == "redis"
    address = Address(servers.database_url, servers.queue_url(queue), name, f"{name}_data", is_throwaway)
    with ExitStack() as stack:
        stack.callback(_drop_schemas, servers, address)
        if queue == "redis":
            stack.callback(_delete_keys, servers, name)
        # psycopg's own block would try to roll back a statement that Ctrl-C had cut short.
        connection = stack.enter_context(closing(servers.connect()))
        connection.execute(f"create schema {address.schema}")
        yield Scratch(servers, queue, address, connection)


@contextmanager
def subject_to_policies(servers: Servers) -> Iterator[Servers]:
    """The same servers, as a role that has all the user's grants but is not exempt from row-level security."""
    role = PREFIX + secrets.token_hex(6)
    with servers.connect() as connection:
        query = "select from pg_roles where rolname = current_user and (rolsuper or rolbypassrls)"
        if is_exempt := connection.execute(query).rowcount:
            connection.execute(f"create role {role} in role current_user")
    if not is_exempt:
        yield servers
        return
    try:
        separator = "&" if "?" in servers.database_url else "?"
        yield replace(servers, database_url=f"{servers.database_url}{separator}options=-crole%3D{role}")
    finally:
        with servers.connect() as connection:
            connection.execute(f"drop role {role}")


def _drop_schemas(servers: Servers, address: Address) -> None:
    # A new connection, since Ctrl-C may have left the run's own in the middle of a statement.
    with servers.connect() as connection:
        # One transaction for a thousand tables could run the server out of locks.
        tables = connection.execute("select tablename from pg_tables where schemaname = %s", [address.schema])
        for (table,) in tables.fetchall():
            connection.execute(f"drop table {address.schema}.{table} cascade")
        connection.execute(f"drop schema if exists {address.schema}, {address.name} cascade")


def _delete_keys(servers: Servers, name: str) -> None:
    with servers.connect_to_redis() as client:
        for key in client.scan_iter(match=f"*{name}*", count=1000):
            client.delete(key)
