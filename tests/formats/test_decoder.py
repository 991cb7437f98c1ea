"""Any program can append to the queue, so no bytes may break the decoder."""

import json
from contextlib import suppress
from functools import partial
from itertools import repeat, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext, encode
from msgspec.structs import astuple

from formats.bodies import format_1, format_2
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name
from pgsluice_coordinator.queues.redis.entries import parts_of
from pgsluice_writer import oids
from pgsluice_writer.batch import Content, Message
from pgsluice_writer.catalog.model import Column, Table, UniqueIndex
from pgsluice_writer.decode.body import ContentReader, open_body, options_of
from pgsluice_writer.decode.runs import units_of
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms.json_values import with_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Describer, FailedWrite
from pgsluice_writer.order.plan import plan
from pgsluice_writer.retry.corrections import Corrections, Edits, corrected

TAGS = st.dictionaries(st.sampled_from(["r", "tags"]), st.sampled_from(["", "x", "\0", "y" * 3000, 0, None]))
TABLE = Table(
    Name("s", "t"),
    families=frozenset("t"),
    columns={"id": Column("id", oids.INT4, 1007), "j": Column("j", oids.JSONB, 3807)},
    unique=(UniqueIndex(("id",), primary=True),),
)
extensions = st.builds(
    Ext, st.integers(0, 11), st.binary(max_size=8) | st.builds(encode, st.tuples(st.integers(-1, 2), st.just("id")))
)
plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
# A map is JSON, so it holds only what JSON can. The last test has one that does not.
maps = st.dictionaries(st.text(max_size=2), plain | st.lists(plain, max_size=2), max_size=2)
anything = st.recursive(plain | st.binary() | extensions | maps, partial(st.lists, max_size=3), max_leaves=5)


def mostly(*usual):
    return st.sampled_from([0] * 15 + [1]).flatmap(lambda odd: anything if odd else st.sampled_from(usual))


def runs_of(shapes):
    rows = st.lists(st.tuples(anything, anything), min_size=1, max_size=2)
    return st.lists(st.tuples(shapes, rows), min_size=1, max_size=2)


# In the order that format 1 has them.
REQUIRED = {
    "operation": mostly("insert", "update", "upsert", "delete", "increment", "call"),
    "table": mostly([None, "t"]),
    "columns": mostly(["id", "j"], ["j"], [], ["j", "j"]),
}
OPTIONAL = {
    "where": mostly([], ["id"]),
    "key": mostly([], ["id"]),
    "ignore_conflict": mostly(False, True),
    "create": mostly(False, True),
    "if_newer": mostly(None, "j"),
}
OPTIONS = {"priority": mostly("normal"), "idempotency_key": mostly(None, "k"), "atomic": mostly(False, True)}
shapes_1 = st.tuples(*REQUIRED.values(), *OPTIONAL.values())
shapes_2 = st.fixed_dictionaries(REQUIRED, optional=OPTIONAL | {"rules": mostly([], ["", "Add"], ["Add"], ["Other"])})
bodies = st.builds(
    encode,
    st.tuples(mostly(1), *OPTIONS.values(), runs_of(shapes_1))
    | st.tuples(mostly(2), st.fixed_dictionaries({}, optional=OPTIONS), runs_of(shapes_2)),
)


@st.composite
def entries(draw):
    packed = bytearray(encode([draw(mostly("p")), draw(mostly(1)), draw(mostly(1, 2)), draw(mostly(2)), draw(bodies)]))
    for at, byte in draw(
        st.just([]) | st.lists(st.tuples(st.integers(0, len(packed) - 1), st.integers(0, 255)), max_size=2)
    ):
        packed[at] = byte
    return bytes(packed)


def read(*packed):
    return parts_of("row:t", [(b"%d-0" % at, [b"m", each]) for at, each in enumerate(packed, 1)])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(entries() | st.binary(), min_size=1, max_size=2))
def test_any_bytes_are_applied_failed_or_held_and_never_crash_the_decoder(packed):
    parts = list(takewhile(lambda part: not part.message.content.needs_upgrade, read(*packed)))
    units = list(units_of(parts, {Name(None, "t"): TABLE}))
    assert sum(unit.part.rows for unit in units) == sum(part.rows for part in parts)
    for unit in units:
        for step in plan(unit.runs).early:
            try:
                list(Binder().commands(step.statement, with_json(step.statement, step.block), repeat(0)))
            except Failed as refused:
                assert refused.failure.sqlstate
        kept = Describer(utf8=True).row(FailedWrite(unit.part, Failure("22000", "refused"), unit.runs))
        assert "\\u0000" not in kept.payload.replace("\\\\", "") and json.loads(kept.payload) is not None
        message = Message("p", 1, 1, kept.body, Content(), kept.channel)
        with suppress(InvalidWrite):  # Nobody has edited it, so it must run as it was sent.
            edits = Edits(kept.destination, kept.payload)
            assert corrected(message, Corrections(), edits, Describer(utf8=True)).body == kept.body


@pytest.mark.parametrize("body_of", [format_1, format_2])
def test_deep_nesting_is_unreadable_and_no_crash(body_of):
    body = body_of("insert", "t", ["j"], [[None]])[:-1] + b"\x91" * 100_000 + b"\xc0"
    [unit] = units_of(read(encode(["p", 1, 1, 1, body])), {Name(None, "t"): TABLE})
    assert unit.failure.sqlstate == "22P03"


def test_a_failed_write_that_cannot_be_encoded_again_does_not_stop_a_retry():
    message = Message("p", 1, 1, format_2("insert", "t", ["j"], [[{"a": b"bytes"}]]), Content(), "row:t")
    with pytest.raises(InvalidWrite):
        corrected(message, Corrections({"j": "k"}), None, Describer(utf8=True))


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.sampled_from(["high", "soon"]),
        "idempotency_key": st.sampled_from(["k", "l", "m" * 20]),
        "atomic": st.booleans(),
        "application": st.sampled_from(["x", "y", "\n"]),
        "settings": st.sampled_from([{"a.b": "1"}, {"a.b": "2"}, {"a.c": "1"}, {"abc": "1"}]),
        "tags": TAGS | st.sampled_from([5, [], {"a": 1.5}]),
    },
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "b"]), OPTIONS, st.sampled_from([1, 2])), min_size=2))
def test_a_body_is_read_the_same_whatever_came_before_it(cases):
    reader = ContentReader("row:t")
    for column, options, rows in cases:
        rows = 1 if options.get("atomic") else rows  # A transaction's content holds its rows.
        body = format_2("insert", "t", [column], [[1]] * rows, options=options)
        shared, own = reader.content_of(body, rows), open_body(body, rows, "row:t")
        assert astuple(shared) == astuple(own)
        message = Message("p", 1, rows, body, shared, "row:t")
        assert not own.shapes or options_of(message).tags == options.get("tags", {})


def test_writes_that_differ_only_in_their_tags_share_a_content():
    reader = ContentReader("row:t")
    bodies = [format_2("insert", "t", ["a"], [[n]], options={"tags": {"request": f"r-{n}"}}) for n in range(100)]
    assert len({reader.content_of(body, 1) for body in bodies}) == 2  # One is for each length of tag.
