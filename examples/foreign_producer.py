"""A producer with no pgsluice in it: MessagePack, a Redis client, and the append script.

Usage: python foreign_producer.py REDIS_URL PATH_TO/keys.lua PATH_TO/append.lua
"""

import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis
from msgspec.msgpack import Ext, encode

url, keys_file, append_file = sys.argv[1:]
flags, code = Path(append_file).read_text().split("\n", 1)
append = redis.Redis.from_url(url).register_script("\n".join([flags, Path(keys_file).read_text(), code]))


class Producer:
    def __init__(self):
        self._one_send_at_a_time = threading.Lock()
        self._start_afresh()

    def insert(self, table, columns, rows):
        shape = {"operation": "insert", "table": [None, table], "columns": columns}
        body = encode([2, {}, [[shape, rows]]])  # The format, the options, and one run of rows.
        with self._one_send_at_a_time:
            token = secrets.token_hex(8).encode()
            message = [f"row:{table}", self._accepted + 1, len(rows), len(columns), body]
            try:
                # Repeating this very call is safe, since the script knows a resend by its token.
                reply = append(["{pgsluice}:queue"], [self._id, self._accepted, 0, 1 << 30, *message, token, 0])
                if reply != token:
                    raise RuntimeError(f"the queue did not accept it: {reply[1:]}")
            except BaseException:
                self._start_afresh()  # The send may have been accepted, and its numbers must never be used again.
                raise
            self._accepted += len(rows)

    def _start_afresh(self):
        self._id, self._accepted = f"example-{secrets.token_hex(8)}", 0


db = Producer()
db.insert("readings", ["id", "value", "at"], [[1, Ext(1, b"9.50"), "2031-01-02 03:04:05+00"], [2, None, None]])
with ThreadPoolExecutor(8) as threads:
    list(threads.map(lambda key: db.insert("readings", ["id"], [[key]]), range(3, 201)))
