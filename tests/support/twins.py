"""Runs the same writes through the real service and one at a time, in twin databases, and compares."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import anyio
import psycopg
from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from pgsluice import Producer
from pgsluice_coordinator.history import change_settings
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.report import Observer
from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.service import Service
from pgsluice_writer.schema import create_if_missing
from support.alone import Alone
from support.stack import Stack, run_until_empty


class Recorder(Observer):
    def __init__(self):
        self.batches, self.retries, self.sizes = [], Counter(), []
        self.rows, self._changed = 0, threading.Condition()

    def batch(self, report):
        with self._changed:
            self.batches.append(report)
            self.rows += report.rows
            self._changed.notify_all()

    def wait_for_rows(self, rows, seconds):
        """Returns sooner than `flush`, which polls. Rows that a batch commits before a setback are never counted."""
        with self._changed:
            self._changed.wait_for(lambda: self.rows >= rows, seconds)

    def retry(self, cause):
        self.retries[cause] += 1

    def resize(self, lane, workers, reason):
        self.sizes.append((lane, workers, reason))

    @property
    def forms(self):
        return sum((batch.outcome.forms for batch in self.batches), Counter())


def installation_of(stack, database_url=None):
    database_url = database_url or stack.database_url
    return Installation.of(database_url, stack.queue_url if stack.redis else database_url)


def start_at_full_size(monkeypatch, size_for=sizing.size_for):
    """A table's first batch is then as large as any."""
    monkeypatch.setattr(
        sizing, "size_for", lambda cost, width, guess: size_for(cost, width, sizing.Guess(65_535, 1e-6))
    )


def configure(stack, **settings):
    async def run():
        async with await installation_of(stack).connect() as connection:
            await create_if_missing(connection, "pgsluice")
            await change_settings(connection, "pgsluice", lambda now: replace(now, **settings), "test")

    anyio.run(run)


def drain_here(stack):
    """Drain in this process, which is quicker to start and shows each batch. Returns the Recorder."""
    recorder = Recorder()
    recorder.drained = run_until_empty(installation_of(stack), recorder)
    return recorder


@contextmanager
def serve_here(stack, database_url=None):
    """The service, on a thread of this process. Yields the Recorder."""
    recorder, ready = Recorder(), threading.Event()
    recorder.resize = lambda *change: (recorder.sizes.append(change), ready.set())
    with start_blocking_portal() as portal:
        recorder.portal = portal
        recorder.service = service = portal.call(Service, installation_of(stack, database_url), recorder)
        running = portal.start_task_soon(service.run)
        assert ready.wait(30), running.result(0)
        try:
            yield recorder
        finally:
            portal.call(service.stop)
            running.result(30)


class Twins:
    """Reused from case to case: each gets a new `public` schema on both sides."""

    def __init__(self, postgres, queue, prepare=lambda stack: None):
        with ExitStack() as self._cleanup:
            self.stack = self._cleanup.enter_context(Stack(postgres, queue=queue))
            other = self._cleanup.enter_context(Stack(postgres, queue="redis"))
            self.batched, self.alone = (
                self._cleanup.enter_context(psycopg.connect(side.database_url, autocommit=True, prepare_threshold=None))
                for side in (self.stack, other)
            )
            for connection in (self.batched, self.alone):
                connection.execute("create schema extensions; create extension citext schema extensions")
                connection.execute(f"alter database {connection.info.dbname} set search_path = public, extensions")
                connection.execute("set search_path = public, extensions")
            prepare(self.stack)
            self.recorder = self._cleanup.enter_context(serve_here(self.stack))
            self._cleanup = self._cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def create(self, ddl, *connections):
        for connection in connections or (self.batched, self.alone):
            connection.execute("drop schema public cascade; create schema public;" + ddl)
        self.batched.execute("delete from pgsluice.failed; delete from pgsluice.written")

    @contextmanager
    def service_stopped(self):
        """Blocks the service's event loop, so that what is sent meanwhile is batched. It is quicker than a pause."""
        stopped, released = threading.Event(), threading.Event()
        self.recorder.portal.start_task_soon(lambda: (stopped.set(), released.wait()))
        try:
            assert stopped.wait(30)
            yield
        finally:
            released.set()

    def check(self, ddl, writes):
        """Returns the failures' SQLSTATEs, in order."""
        self.create(ddl)
        reference = Alone(self.alone)
        writes(reference)
        return self.compare(writes, reference.failures)

    def compare(self, writes, failures):
        self.recorder.batches.clear()
        with Producer(self.stack.queue_url) as producer:
            # One send for as many as fit, so that the service finds them all waiting.
            with producer.buffered() as buffer:
                writes(buffer)
            producer.flush(timeout=60, check=False)
        return self.assert_same(failures)

    def assert_same(self, failures):
        batched, alone = contents(self.batched), contents(self.alone)
        assert batched == alone, f"the tables differ:\n{_only_in(batched, alone)}\n{_only_in(alone, batched)}"
        failed = self.batched.execute("select sequence, sqlstate from pgsluice.failed order by 1").fetchall()
        # What psycopg itself refuses has no SQLSTATE to compare.
        found = dict(failed)
        expected = [(n, getattr(error, "sqlstate", None) or found.get(n)) for n, error in sorted(failures.items())]
        assert failed == expected, f"the failures differ:\n{set(failed) - set(expected)}\n{set(expected) - set(failed)}"
        return [sqlstate for _, sqlstate in failed]


def _only_in(one, other):
    return {table: list(Counter(rows) - Counter(other.get(table, ()))) for table, rows in one.items()}


def contents(connection):
    tables = connection.execute(
        """select oid::regclass::text from pg_class where relkind = 'r' and oid >= 16384
           and relnamespace::regnamespace::text not in ('pgsluice', 'extensions')"""
    ).fetchall()
    return {
        table: sorted(text for (text,) in connection.execute(f"select (r.*)::text from only {table} r"))
        for (table,) in tables
    }
