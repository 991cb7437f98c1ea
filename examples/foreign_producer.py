"""A producer with no pgsluice in it: MessagePack, a Redis client, and the append script.

Usage: python foreign_producer.py REDIS_URL PATH_TO/keys.lua PATH_TO/append.lua
"""

import secrets
import sys
from pathlib import Path

import redis
from msgspec.msgpack import Ext, encode

url, keys_file, append_file = sys.argv[1:]
flags, code = Path(append_file).read_text().split("\n", 1)
append = redis.Redis.from_url(url).register_script("\n".join([flags, Path(keys_file).read_text(), code]))

producer = f"example-{secrets.token_hex(8)}"
accepted = 0  # The last sequence number that the queue has taken.


def insert(table, columns, rows):
    global accepted
    shape = {"operation": "insert", "table": [None, table], "columns": columns}
    body = encode([2, {}, [[shape, rows]]])  # The format, the options, and one run of rows.
    message = [f"row:{table}", accepted + 1, len(rows), len(columns), body]
    # After a timeout, repeat this very call: the script recognises a resend.
    if full := append(keys=["{pgsluice}:queue"], args=[producer, accepted, 0, 1 << 30, *message]):
        raise RuntimeError(f"no room in {full}")
    accepted += len(rows)


insert("readings", ["id", "value", "at"], [[1, Ext(1, b"9.50"), "2031-01-02 03:04:05+00"], [2, None, None]])
insert("readings", ["id"], [[3]])
