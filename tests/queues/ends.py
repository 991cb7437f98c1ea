"""Both ends of one queue, with no service between them: a producer's `Link`, and the leader's `Source`."""

import secrets
import time
from contextlib import asynccontextmanager
from functools import partial

import psycopg
import redis
from psycopg.pq import ExecStatus

from formats.bodies import format_2
from pgsluice.queues import link_factory
from pgsluice.queues.deadline import Deadline
from pgsluice.queues.runtime import Blocking, run_blocking
from pgsluice.wire.message import Envelope
from pgsluice.wire.sends import ACCEPTED, Send, Span
from pgsluice_coordinator.queues import Leadership, Watch
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.schedule.backlog import Read
from pgsluice_writer.batch import Batch, Outcome
from pgsluice_writer.schema import migration_sql

EVERYTHING = 1 << 30


def deadline():
    return Deadline(Blocking(), time.monotonic() + 30)


def opened_link(url, name):
    link = link_factory(url, name)()
    run_blocking(link.open(deadline()))
    return link


def numbers(parts):
    """Each part's producer, and its first and last sequence numbers."""
    return [(part.message.producer, *part.numbers) for part in parts]


class Sender:
    """One producer's link, which numbers its writes as the library does."""

    def __init__(self, name, link):
        self.name, self.link, self.accepted = name, link, 0

    def next_send(self, *channels, rows=1, value=0, **options):
        """One message for each channel."""
        messages = []
        for index, channel in enumerate(channels):
            kind, _, table = channel.partition(":")
            body = format_2("call" if kind == "call" else "insert", table, ["n"], [[value]] * rows, options=options)
            messages.append(Envelope(channel, self.accepted + 1 + index * rows, rows, 1, body))
        return Send(self.name, secrets.token_hex(8), self.accepted, False, messages)

    def attempt(self, send):
        run_blocking(self.link.open(deadline()))
        answer = run_blocking(self.link.append(send, deadline()))
        if answer == ACCEPTED:
            self.accepted = max(self.accepted, send.last)
        return answer

    def append(self, *channels, **options):
        send = self.next_send(*channels, **options)
        assert self.attempt(send) == ACCEPTED
        return send

    def progress(self, first, last=None, channel=None):
        span = Span(self.name, channel, first, last or first, time.time())
        return run_blocking(self.link.progress([span], deadline()))[0]


class Reader:
    """A `Source`, whose methods block."""

    def __init__(self, source, portal):
        self._source, self._portal = source, portal

    def __getattr__(self, name):
        return partial(self._portal.call, getattr(self._source, name))

    def start_waiting(self, patience=0.0):
        return self._portal.start_task_soon(self._source.wait_for_news, Watch(patience, is_awaited=not patience))

    def streams(self, also=()):
        """One survey's streams, by name. Each must appear in it once."""
        states = self.survey(also).streams
        assert len({state.name for state in states}) == len(states)
        return {state.name: state for state in states}

    def read_stream(self, state, after=None, last=None, most_bytes=EVERYTHING):
        after = state.head - 1 if after is None else after
        [chunk] = self.read([Read(state.name, after, last or state.last, most_bytes, state.bytes)])
        return chunk

    def parts(self, also=()):
        """What one survey shows, by stream."""
        return {name: self.read_stream(state).parts for name, state in self.streams(also).items()}


class Queue:
    def __init__(self, installation, portal, cleanup):
        self.installation, self._portal, self._cleanup = installation, portal, cleanup
        self.is_redis = installation.redis is not None
        self._connection = cleanup.enter_context(psycopg.connect(installation.database_url, autocommit=True))
        self._connection.execute(migration_sql(installation.name))
        self.leadership = Leadership("first")
        self.leader = self.attached(self.leadership)

    def sql(self, query):
        cursor = self._connection.execute(query.format(schema=self.installation.name))
        return cursor.fetchall() if cursor.description else None

    def sender(self, name):
        link = opened_link(self.installation.queue_url, self.installation.name)
        self._cleanup.callback(link.close)
        return Sender(name, link)

    def unattached(self, installation=None):
        opening = self._portal.wrap_async_context_manager(_opened(installation or self.installation))
        return Reader(self._cleanup.enter_context(opening), self._portal)

    def attached(self, leadership=None):
        reader = self.unattached()
        reader.attach(leadership)
        return reader

    def successor(self):
        """A leader in another process, after the present one has died."""
        return self.attached(Leadership("next"))

    def commit(self, by_stream, results=()):
        """Commit what a batch leaves in the service's own tables, and return what `acknowledge` takes."""
        parts = sorted((part for parts in by_stream.values() for part in parts), key=lambda p: p.message.position)
        batch, ledger = Batch(f"batch {secrets.token_hex(4)}", parts, by_stream, {}), self.installation.ledger()
        with self._connection.transaction():
            self._connection.execute("select set_config('application_name', %s, true)", [batch.tag])
            for command in [ledger.claim(parts), *([ledger.keep_results(results)] if results else [])]:
                reply = self._connection.pgconn.exec_params(command.sql, command.values)
                assert reply.status != ExecStatus.FATAL_ERROR, reply.error_message
        return Outcome(batch, results=list(results))

    def settle(self, by_stream, results=()):
        return self.leader.acknowledge([self.commit(by_stream, results)])

    def forget(self, producer):
        """Drop what the queue knows of a producer, as a restore or a day of silence does."""
        if self.is_redis:
            with redis.Redis.from_url(self.installation.queue_url) as client:
                client.delete(f"{{{self.installation.name}}}:producer:{producer}")
        else:
            self.sql(f"delete from {{schema}}.producers where id = '{producer}'")

    def lose_everything(self):
        if self.is_redis:
            with redis.Redis.from_url(self.installation.queue_url) as client:
                client.delete(*client.keys(f"{{{self.installation.name}}}:*"))
        else:
            self.sql("truncate {schema}.queue, {schema}.producers; update {schema}.placed set position = 0")
            # A database goes back only by way of another server process.
            self.sql("update {schema}.installation set applied_position = 0, incarnation = 'earlier'")
            self.leadership.high_water.queue = "earlier"


@asynccontextmanager
async def _opened(installation):
    async with installation.connection() as connection, opened_source(installation, connection) as source:
        yield source
