"""Puts messages in the queue that no producer of this release would send. `redis` is None for PostgreSQL's."""

import secrets
from importlib.resources import files

import msgspec

from pgsluice.queues.redis.link import APPEND, DEFAULT_QUEUE_BYTES
from pgsluice.wire.message import VERSION

NEWER_BODY = msgspec.msgpack.encode([VERSION + 1, {"unheard of": True}])
# The one byte that MessagePack never uses, so that random bytes after it cannot pass for a newer message.
NOT_MESSAGEPACK = b"\xc1"
_LUA_LIBRARIES = files("pgsluice.queues.redis") / "keys.lua", files("pgsluice_coordinator.queues.redis") / "streams.lua"


def plant(sql, redis, table, body):
    """Append as a producer in another language would, with a sound envelope."""
    producer, channel = f"planted-{secrets.token_hex(4)}", f"row:{table}"
    if redis:
        arguments = (producer, 0, 0, DEFAULT_QUEUE_BYTES, channel, 1, 1, 1, body, "token", 0)
        assert redis.client.eval(APPEND.source, 1, "{pgsluice}:queue", *arguments) == b"token"
    else:
        append = "select pgsluice.send(%s, 'token', 0, false, false, %s, '{1}', '{1}', '{1}', %s)"
        sql(append, [producer, [channel], [body]])


def plant_stray(redis, table, junk):
    """Write to the stream directly, with no envelope."""
    redis.client.xadd(_stream(table), {"junk": junk})


def count_queued(sql, redis, table):
    if redis:
        return redis.client.xlen(_stream(table))
    return sql("select count(*) from pgsluice.queue where channel = %s", [f"row:{table}"])[0][0]


def remove_queued(sql, redis, table):
    """As a service that had applied them would, so that they do not count as erased."""
    if redis:
        drop = f"drop_stream('row:{table}', load_stream('row:{table}'))"
        redis.client.eval("\n".join([*(each.read_text() for each in _LUA_LIBRARIES), drop]), 1, "{pgsluice}:queue")
    else:
        sql("delete from pgsluice.queue where channel = %s", [f"row:{table}"])


def _stream(table):
    return f"{{pgsluice}}:stream:row:{table}"
