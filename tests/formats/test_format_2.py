"""Format 2 is strict: what a newer producer may have written is held, and what nobody could have meant fails."""

import sys
from datetime import UTC, datetime
from decimal import Decimal
from importlib.resources import files
from pathlib import Path

import pytest
from msgspec.msgpack import Ext, encode

from faults import planting
from formats.bodies import format_2, shape_2
from formats.released import unmigrated
from pgsluice_writer.decode.body import open_body
from support import QUEUES, eventually
from support.twins import configure, drain_here, serve_here

ROOT = Path(__file__).parents[2]


def insert(table, value=2, **fields):
    return format_2("insert", table, ["n"], [[value]], **fields)


def run(table, **fields):
    return [shape_2("insert", table, ["n"], **fields), [[2]]]


# By the table that each goes to: the body, and what `status` says that it has.
NEWER = {
    "field": (insert("field", shard=3), "the field 'shard'"),
    "option": (insert("option", options={"expires": 5}), "the field 'expires'"),
    "priority": (insert("priority", options={"priority": "urgent"}), "the priority 'urgent'"),
    "operation": (format_2("merge", "operation", ["n"], [[2]]), "the operation 'merge'"),
    "rule": (format_2("upsert", "rule", ["n"], [[2]], rules=["Median"]), "the rule 'Median'"),
    "body_part": (encode([2, {}, [run("body_part")], "more"]), "an extra part"),
    "run_part": (encode([2, {}, [[*run("run_part"), "more"]]]), "an extra part"),
    "later_run": (encode([2, {"atomic": True}, [run("later_run"), run("later_run", shard=3)]]), "the field 'shard'"),
    "version": (encode([3, {}, [run("version")]]), "format 3"),
}
GARBAGE = [
    b"",
    planting.NOT_MESSAGEPACK + b"junk",
    insert("log")[:-1],
    insert("log") + b"\0",
    encode({"version": 2}),
    encode([0, {}, [run("log")]]),
    encode([2, {}, []]),
    encode([2, {}, [run("log"), run("log")]]),
    insert("log", options={"atomic": "yes"}),
    insert("other_table"),
    insert("log", where=["n"]),
    format_2("insert", "log", ["n"], [[1, 2]]),
    format_2("insert", "log", ["n"], [[1], [2]]),
    insert("log", Ext(1, b"not a number")),
]


@pytest.fixture(params=QUEUES)
def installed(request, postgres):
    with unmigrated(postgres, request.param, "create table log (id serial, n int)") as stack:
        configure(stack)
        yield stack


def numbers(stack, table):
    return stack.value(f"select array_agg(n order by id) from {table}")


def test_what_this_release_does_not_know_is_held_with_the_rest_of_its_stream(installed):
    stack, db = installed, installed.producer()
    for table, (body, _) in NEWER.items():
        stack.sql(f"create table {table} (id serial primary key, n int)")
        db.insert(table, {"n": 1})
        planting.plant(stack.sql, stack.redis, table, body)
        db.insert(table, {"n": 3})
    expected = {table: (2, f"its next message has {what}: upgrade the service") for table, (_, what) in NEWER.items()}

    def is_reported():
        return {each["destination"]: (each["depth"], each["held"]) for each in stack.status()["queues"]} == expected

    with serve_here(stack):
        db.insert("log", {"n": 1}).wait(timeout=30)
        eventually(is_reported, "status says why each table is held")
    assert not drain_here(stack).drained
    for table in NEWER:
        assert (numbers(stack, table), planting.count_queued(stack.sql, stack.redis, table)) == ([1], 2), table
    assert stack.sql("table pgsluice.failed") == []


def test_writes_that_must_follow_a_held_message_wait_in_other_streams_too(installed):
    stack, db = installed, installed.producer()
    stack.sql("create table parent (n int primary key); create table child (id serial, n int references parent)")
    planting.plant(stack.sql, stack.redis, "parent", insert("parent", shard=3))
    stack.producer().insert("child", {"n": 2})
    stack.producer().insert_many("parent", [{"n": 2}])
    db.insert("log", {"n": 1})
    assert not drain_here(stack).drained
    assert stack.sql("table parent") == stack.sql("table child") == stack.sql("table pgsluice.failed") == []
    assert numbers(stack, "log") == [1]


def test_garbage_goes_to_the_failed_table_and_its_stream_goes_on(installed):
    stack, db = installed, installed.producer()
    for number, body in enumerate(GARBAGE):
        planting.plant(stack.sql, stack.redis, "log", body)
        db.insert("log", {"n": number})
    assert drain_here(stack).drained
    assert stack.sql("select sqlstate from pgsluice.failed") == [("22P03",)] * len(GARBAGE)
    assert numbers(stack, "log") == list(range(len(GARBAGE)))


def test_a_value_of_an_unknown_extension_type_is_kept_as_failed(stack):
    stack.sql("create table log (n int)")
    planting.plant(stack.sql, stack.redis, "log", insert("log", Ext(99, b"")))
    drain_here(stack)
    assert stack.sql("select sqlstate from pgsluice.failed") == [("22P03",)]


@pytest.mark.parametrize("field", [{"index": "i"}, {"ignore_conflict": True}], ids=lambda field: next(iter(field)))
def test_a_field_that_its_operation_does_not_take_is_not_ignored(field):
    body = format_2("update", "log", ["n"], [[1, 1]], where=["id"], **field)
    assert f"{next(iter(field))!r} on the operation 'update'" in open_body(body, 1, "row:log").needs_upgrade


def test_a_producer_that_does_not_import_pgsluice(stack):
    example = ROOT / "examples" / "foreign_producer.py"
    assert "import pgsluice" not in example.read_text() and "from pgsluice" not in example.read_text()
    stack.sql("create table readings (id int, value numeric, at timestamptz)")
    scripts = [str(files("pgsluice.queues.redis") / name) for name in ("keys.lua", "append.lua")]
    stack.run(sys.executable, example, stack.queue_url, *scripts)
    drain_here(stack)
    assert stack.sql("select * from readings order by id") == [
        (1, Decimal("9.50"), datetime(2031, 1, 2, 3, 4, 5, tzinfo=UTC)),
        (2, None, None),
        *((key, None, None) for key in range(3, 201)),
    ]
