"""The library's encoding of format 2 does not change by accident: queues and failed tables hold these bytes.

A new field is left out at its default, so it changes none of them. Give it a write of its own here, and add that
write's line to format_2_messages.txt. The failing assertion shows the line.
"""

from pathlib import Path

from msgspec.msgpack import decode
from psycopg.types.json import Jsonb

from formats.make_fixtures import VALUES
from pgsluice import Add, Greatest, Index, Least, Merge, OnInsert
from pgsluice_writer.batch import Message
from pgsluice_writer.decode.body import blocks_of, open_body

# Each has a message's channel, first number, rows, width and body.
LINES = Path(__file__).with_name("format_2_messages.txt").read_text().splitlines()


def write_in_every_way(db):
    db.insert("t", {"id": 1})
    db.insert(("a schema", "odd.name"), {"id": 1}, on_conflict="ignore", priority="high", idempotency_key="k")
    db.update("t", {"n": Add(1), "text": "a"}, where={"id": 1}, priority="low")
    db.upsert("t", {"id": 1, "n": 2}, key="id", if_newer="n")
    db.delete("t", where={"id": None})
    db.increment("t", {"n": 2}, where={"id": 1}, create=True)
    with db.transaction() as tx:
        tx.insert("u", {"n": 1, "t": tx.insert("t", {"id": 1})["id"]})
    db.insert_many("t", [{"value": value} for value in [*VALUES, [1, None], {"a": [1]}, "\ud800"]])
    db.update_many("t", [{"id": 1, "n": 2}], key="id")
    db.call("f", [1, 2])
    db.call("f", {"n": 1})
    rules = {"a": Greatest(1), "b": Least(1), "c": Merge({"k": 1}), "d": OnInsert(Jsonb(1))}
    with db.with_settings({"app.tenant": 7}).with_tags({"try": 1}).transaction() as tx:
        tx.upsert("t", rules, Index("i"), ("a", "b"), skip_unchanged=True, guard=True, returning=["a"])


def test_the_library_writes_the_frozen_bytes(stack):
    write_in_every_way(stack.producer(application=""))
    client, lines = stack.redis.client, {}
    for key in client.scan_iter("{pgsluice}:stream:*"):
        channel = key.decode().removeprefix("{pgsluice}:stream:").partition("@")[0]
        for _, fields in client.xrange(key):
            _, first, rows, width, body = decode(fields[b"m"])
            lines[first] = f"{channel} {first} {rows} {width} {body.hex()}"
    assert [lines[first] for first in sorted(lines)] == LINES


def test_the_service_reads_the_frozen_bytes():
    for channel, first, rows, width, hexadecimal in map(str.split, LINES):
        content = open_body(body := bytes.fromhex(hexadecimal), int(rows), channel)
        assert content.width == int(width)
        assert sum(map(len, blocks_of(Message("p", int(first), int(rows), body, content, channel)))) == int(rows)
