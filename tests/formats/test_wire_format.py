"""Format 1 stays readable, another language can write it, and nothing else can break the decoder."""

import json
import sys
from datetime import UTC, datetime
from decimal import Decimal
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext, encode

from pgsluice.wire.names import Name
from pgsluice_coordinator.queues.redis.entries import entries_of
from pgsluice_ops.actions.retry import drafts_of
from pgsluice_writer import oids
from pgsluice_writer.batch import Part
from pgsluice_writer.catalog.model import Column, Reach, Table, UniqueIndex
from pgsluice_writer.decode.body import NewerFormat, open_bodies
from pgsluice_writer.decode.runs import units_of
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, FailedWrite
from pgsluice_writer.order.plan import plan
from support import Stack
from support.twins import contents, drain_here

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


@pytest.mark.parametrize("queue", ["redis", "postgres"])
def test_what_format_1_stored_opens_whole(postgres, queue):
    """The fixtures are an installation stopped in mid-work. They never change: see make_fixtures.py."""
    stored = json.loads((HERE / "version_1" / f"{queue}.json").read_text())
    with Stack(postgres) as stack:
        stack.sql((HERE / "version_1" / "schema.sql").read_text() + stored["sql"])
        for key, dump in stored["redis"].items():
            stack.redis.client.restore(key, 0, bytes.fromhex(dump))
        if queue == "postgres":
            stack.queue_url = stack.env["PGSLUICE_QUEUE_URL"] = stack.database_url
        stack.cli("serve", "--until-empty", "--adopt-queue")
        stack.sql("alter table things add added text")
        stack.cli("failed", "retry", "--all", "--yes")
        drain_here(stack)
        assert stack.status()["lanes"]["row"]["max"] == 5
        with stack.connect() as connection:
            assert contents(connection) == stored["expected"]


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
        (3, None, None),
    ]


TABLE = Table(
    Name("s", "t"),
    Reach(frozenset("t")),
    columns={"id": Column("id", oids.INT4, 1007), "j": Column("j", oids.JSONB, 3807)},
    unique=(UniqueIndex(("id",), primary=True),),
)
extensions = st.builds(
    Ext, st.integers(0, 11), st.binary(max_size=8) | st.builds(encode, st.tuples(st.integers(-1, 2), st.just("id")))
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary() | extensions,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


def mostly(*usual):
    return st.sampled_from([0] * 15 + [1]).flatmap(lambda odd: anything if odd else st.sampled_from(usual))


shapes = st.tuples(
    mostly("insert", "update", "upsert", "delete", "increment", "call"),
    mostly([None, "t"]),
    mostly(["id", "j"], ["j"], [], ["j", "j"]),
    mostly([], ["id"]),
    mostly([], ["id"]),
    mostly(False, True),
    mostly(False, True),
    mostly(None, "j"),
)
runs = st.lists(
    st.tuples(shapes, st.lists(st.tuples(anything, anything), min_size=1, max_size=2)), min_size=1, max_size=2
)
bodies = st.builds(encode, st.tuples(mostly(1), mostly("normal"), mostly(None, "k"), mostly(False, True), runs))


@st.composite
def entries(draw):
    packed = bytearray(encode([draw(mostly("p")), draw(mostly(1)), draw(mostly(1, 2)), draw(mostly(2)), draw(bodies)]))
    for at, byte in draw(
        st.just([]) | st.lists(st.tuples(st.integers(0, len(packed) - 1), st.integers(0, 255)), max_size=2)
    ):
        packed[at] = byte
    return bytes(packed)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(entries() | st.binary(), min_size=1, max_size=2))
def test_any_bytes_are_applied_failed_or_held_and_never_crash_the_decoder(packed):
    read = entries_of("row:t", [(b"%d-0" % at, [b"m", each]) for at, each in enumerate(packed, 1)])
    try:
        open_bodies(read)
    except NewerFormat as newer:
        read = read[: newer.index]
    units = list(units_of([Part(entry, 0, entry.rows) for entry in read], {Name(None, "t"): TABLE}))
    assert sum(unit.part.stop - unit.part.start for unit in units) == sum(entry.rows for entry in read)
    for unit in units:
        for step in plan(unit.runs).early:
            try:
                list(Binder().commands(step.statement, with_json(step.statement.columns, step.rows)))
            except Failed as refused:
                assert refused.fault.sqlstate
        kept = Describer(utf8=True).row(FailedWrite(unit.part, Failure("22000", "refused")))
        assert "\\u0000" not in kept.payload.replace("\\\\", "") and json.loads(kept.payload) is not None
        drafts_of(kept.channel, kept.body, "key", {})


def test_deep_nesting_is_unreadable_and_no_crash():
    body = (
        encode([1, "normal", None, False, [[["insert", [None, "t"], ["j"]], [[None]]]]])[:-1]
        + b"\x91" * 100_000
        + b"\xc0"
    )
    read = entries_of("row:t", [(b"1-0", [b"m", encode(["p", 1, 1, 1, body])])])
    open_bodies(read)
    [unit] = units_of([Part(read[0], 0, 1)], {Name(None, "t"): TABLE})
    assert unit.fault.sqlstate == "22P03"
