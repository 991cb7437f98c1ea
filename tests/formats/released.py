"""Release 0.1.0, which had format 1: its installations, and its producer's requests. version_1/README.md has more."""

import json
import secrets
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psycopg
import redis
from msgspec.msgpack import decode

from support import Stack

FOLDER = Path(__file__).with_name("version_1")
QUEUE_KEY, QUEUE_BYTES = "{pgsluice}:queue", 2 << 30
APPEND_SQL = """select * from "pgsluice".append(
    %s, %s, %s, %s, %b::text[], %b::bigint[], %b::int[], %b::int[], %b::bytea[])"""
PROGRESS_SQL = 'select * from "pgsluice".progress(%s, %s, %s, %s, %s)'


def text_of(name):
    return (FOLDER / name).read_text()


@contextmanager
def unmigrated(postgres, queue, ddl=""):
    """A stack in which no service has run. `Stack(queue="postgres")` would create this release's tables."""
    with Stack(postgres, ddl) as stack:
        if queue == "postgres":
            stack.queue, stack.redis = queue, None
            stack.queue_url = stack.env["PGSLUICE_QUEUE_URL"] = stack.database_url
        yield stack


def restore(stack, fixture):
    """Put back a stored installation, and return all that the fixture holds."""
    stored = json.loads(text_of(fixture))
    stack.sql(text_of("schema.sql") + stored["sql"])
    for key, dump in stored["redis"].items():
        stack.redis.client.restore(key, 0, bytes.fromhex(dump))
    return stored


class Receipt(NamedTuple):
    channel: str | None
    first: int
    last: int
    transaction_id: int | None = None


class ReleasedProducer:
    """Makes the requests of the released library: its Lua scripts, or its SQL, with the same arguments."""

    def __init__(self, url):
        self.name, self.accepted, self._last_send = f"released-{secrets.token_hex(4)}", 0, None
        self._is_redis = url.startswith("redis")
        self._server = (
            redis.Redis.from_url(url, protocol=2) if self._is_redis else psycopg.connect(url, autocommit=True)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.close()

    def append(self, channel, body, rows=1):
        receipt = Receipt(channel, self.accepted + 1, self.accepted + rows)
        self._last_send = self.accepted, (channel, receipt.first, rows, 1, body)
        self.repeat_last_send()
        self.accepted += rows
        return receipt

    def repeat_last_send(self):
        previous, message = self._last_send
        if self._is_redis:
            full = self._run("append.lua", self.name, previous, 0, QUEUE_BYTES, *message)
        else:
            full, *_ = self._append_by_sql(self._server, previous, message)
        assert full is None

    def append_in_transaction(self, connection, channel, body, weigh=True):
        """The library has the queue weighed about once a second."""
        self.accepted += 1
        message = channel, self.accepted, 1, 1, body
        full, _, savepoint_id, top_id = self._append_by_sql(connection, None, message, weigh)
        assert full is None and int(top_id) <= int(savepoint_id)
        return Receipt(channel, self.accepted, self.accepted, int(savepoint_id))

    def outcome(self, receipt):
        """Returns "pending", "committed", "aborted" or a SQLSTATE, from the answer that the library reads."""
        if self._is_redis:
            sent, pending, forgotten, packed = self._run("progress.lua", self.name, receipt[0] or "", *receipt[1:3])
            status, verdict = None, decode(packed) if packed else [None] * 4
        else:
            answer = self._server.execute(PROGRESS_SQL, [self.name, *receipt]).fetchone()
            sent, pending, forgotten, status, *verdict = answer
        _, _, sqlstate, _ = verdict
        assert forgotten == 0 and (receipt.transaction_id or sent >= receipt.last)
        return "pending" if pending else sqlstate or status or "committed"

    def _append_by_sql(self, connection, previous, message, weigh=True):
        return connection.execute(APPEND_SQL, [self.name, previous, False, weigh, *([v] for v in message)]).fetchone()

    def _run(self, script, *arguments):
        flags, _, code = text_of(script).partition("\n")
        return self._server.eval("\n".join([flags, text_of("keys.lua"), code]), 1, QUEUE_KEY, *arguments)
