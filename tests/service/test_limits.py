"""Each stated limit, just under and just over. The service stays within the Kubernetes manifest's memory."""

import sys

import pyarrow as pa
import pytest

from pgsluice import InvalidWrite, ValuesUnavailable, WriteFailed
from pgsluice._send import encode
from pgsluice.transaction import MAX_STEPS, MAX_TABLES
from pgsluice.wire.counting import MAX_VALUES
from pgsluice.wire.json_text import MAX_NESTING
from pgsluice.wire.message import MAX_MESSAGE_BYTES
from pgsluice.wire.returned import MAX_RETURNED_BYTES
from support import QUEUES
from support.stack import COMMAND, Stack
from support.twins import drain_here

TABLE = "create table t (id int check (id >= 0), body text, numbers int[], doc jsonb)"
NEARLY_ALL_BYTES = MAX_MESSAGE_BYTES - 200
# A child inherits its parent's peak, so the service is the child of a small process.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def peak_mebibytes(stack):
    """Drains the queue."""
    peak = int(stack.run(sys.executable, "-c", MEASURE, *COMMAND, "serve", "--until-empty").stdout)
    print("peak MiB:", peak >> 10)
    return peak >> (20 if sys.platform == "darwin" else 10)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def of_bytes(db, over, last):
    # One such character makes Python hold every other in four bytes too.
    return db.insert("t", {"id": last, "body": "\N{SNAKE}" + "x" * (NEARLY_ALL_BYTES + 300 * over)})


def of_items(db, over, last):
    return db.insert("t", {"id": last, "numbers": list(range(MAX_VALUES - 2 + over))})


def of_frame(db, over, last):
    return db.insert_many("t", pa.table({"id": [last], "numbers": [list(range(MAX_VALUES - 2 + over))]}))


def of_narrow_rows(db, over, last):
    with db.transaction() as tx:
        tx.insert_many("t", ({"id": n} for n in range(MAX_VALUES - 1 + over)))
        tx.insert("t", {"id": last})
    return tx.receipt


def of_wide_rows(db, over, last):
    with db.transaction() as tx:
        tx.insert_many("t", ({"id": n, "body": f"{n:0{110 + 30 * over}}"} for n in range(MAX_VALUES // 2 - 1)))
        tx.insert("t", {"id": last})
    return tx.receipt


def of_steps(db, over, last):
    with db.transaction() as tx:
        for n in range(MAX_STEPS // 2 - 1 + 2 * over):
            tx.insert("t", {"id": n})
            tx.insert("t", {"body": "x"})
        tx.insert("t", {"id": last})
    return tx.receipt


def of_tables(db, over, last):
    with db.transaction() as tx:
        for n in range(MAX_TABLES - 1 + over):
            tx.insert(f"t_{n}", {"id": n})
        tx.insert("t", {"id": last})
    return tx.receipt


LARGE = [of_bytes, of_items, of_frame, of_narrow_rows, of_wide_rows, of_steps]
SMALL = {
    "tables": of_tables,
    "nesting": lambda db, over, last: db.insert("t", {"id": last, "doc": nested(MAX_NESTING + 1 + over)}),
    "name": lambda db, over, last: db.insert("t" * (63 + over), {"id": last}),
    "key": lambda db, over, last: db.insert("t", {"id": last}, idempotency_key="k" * (1024 + over)),
    "settings": lambda db, over, last: db.with_settings({f"a.n{n}": "" for n in range(32 + over)}).insert("t", {}),
    "their size": lambda db, over, last: db.with_settings({"a.b": "x" * (8189 + over)}).insert("t", {}),
    "tags": lambda db, over, last: db.with_tags({"a": "x" * (2047 + over)}).insert("t", {}),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_limit(stack, name):
    stack.sql(f"{TABLE}; create table {'t' * 63} (id int)")
    stack.sql(";".join(f"create table t_{n} (id int)" for n in range(MAX_TABLES if name == "tables" else 1)))
    with pytest.raises(InvalidWrite):
        SMALL[name](stack.producer(), True, 1)
    receipt = SMALL[name](stack.producer(), False, 1)
    drain_here(stack)
    receipt.wait(5)


@pytest.mark.long
@pytest.mark.parametrize("write", LARGE)
def test_a_large_write_is_applied_or_fails_within_the_memory(stack, write):
    stack.sql(TABLE)
    db = stack.producer()
    with pytest.raises(InvalidWrite, match=r"MiB|values|steps"):
        write(db, True, 1)
    good, bad = write(db, False, 1), write(db, False, -1)
    assert peak_mebibytes(stack) < 1024
    good.wait(5)
    with pytest.raises(WriteFailed, match="23514"):
        bad.wait(5)


@pytest.mark.long
@pytest.mark.parametrize("queue", QUEUES)
def test_many_large_writes_take_turns(postgres, queue):
    tables = [f"t_{n}" for n in range(10)]
    with Stack(postgres, ";".join(f"create table {name} (body text)" for name in tables), queue=queue) as stack:
        db = stack.producer()
        for name in tables:
            db.insert(name, {"body": "x" * NEARLY_ALL_BYTES})
        assert peak_mebibytes(stack) < 1024
        db.flush(5)


def test_an_older_producers_write_with_too_many_values_fails_whole_and_can_be_retried(stack, monkeypatch):
    stack.sql(TABLE)
    monkeypatch.setattr(encode, "MAX_VALUES", 10 * MAX_VALUES)
    db = stack.producer()
    huge, later = db.insert("t", {"numbers": [True] * 2 * MAX_VALUES}), db.insert("t", {"id": 1})
    stack.sql("alter table t alter numbers type bool[] using null")
    drain_here(stack)
    later.wait(5)
    with pytest.raises(WriteFailed, match="54000"):
        huge.wait(5)
    stack.cli("failed", "retry", "--all", "--yes")
    assert stack.value("select max(cardinality(numbers)) from t") == 2 * MAX_VALUES


def test_returned_values_just_under_and_over_their_limit(any_stack):
    any_stack.sql("create table t (id int primary key, body text, times date[])")
    db, size = any_stack.producer(), MAX_RETURNED_BYTES
    under = db.insert("t", {"id": 1, "body": "x" * (size - 100)}, returning=["body"])
    over = [
        db.insert("t", {"id": 2, "body": "x" * (size + 100)}, returning=["body"]),
        db.insert("t", {"id": 3, "times": "{" + "2030-01-01," * (size // 8) + "2030-01-01}"}, returning=["times"]),
    ]
    drain_here(any_stack)
    assert under.wait(5) == [{"body": "x" * (size - 100)}]
    for receipt in over:
        with pytest.raises(ValuesUnavailable, match="256 KiB"):
            receipt.wait(5)


@pytest.mark.long
def test_a_short_write_that_returns_gigabytes(stack):
    stack.sql("""create table t (id int primary key, kind int, n int, body text);
        insert into t select g, 0, 0, repeat('x', 200000) from generate_series(0, 3999) g;
        insert into t values (-1, 1, 0, repeat('x', 500000000))""")
    db = stack.producer()
    too_large = [db.update("t", {"n": 1}, where=where, returning=["body"]) for where in ({"kind": 0}, {"id": -1})]
    with db.transaction() as tx:
        for n in range(4000):
            tx.update("t", {"n": 2}, where={"id": n}, returning=["body"])
    with db.buffered() as buffer:
        each = [buffer.update("t", {"n": 3}, where={"id": n}, returning=["body"]) for n in range(1000)]
    assert peak_mebibytes(stack) < 300
    assert stack.sql("select n, count(*) from t group by 1 order by 1") == [(1, 1), (2, 3000), (3, 1000)]
    assert each[-1].wait(5) == [{"body": "x" * 200_000}]
    for receipt in [*too_large, tx.receipt]:
        with pytest.raises(ValuesUnavailable, match="256 KiB"):
            receipt.wait(5)


def test_a_flood_of_failures_does_not_fill_redis(postgres):
    with Stack(postgres, TABLE, redis_options=("--maxmemory", "12mb")) as stack:
        stack.serve()
        innocent = stack.producer().insert("t", {"id": -1})
        for _ in range(4):
            with stack.producer() as db:
                db.insert_many("t", ({"id": f"not the number {n}"} for n in range(4000)))
                db.flush(60, check=False)
        client = stack.redis.client
        assert sum(client.memory_usage(key, 0) for key in client.keys("*:verdicts:*")) < 1 << 20
        with pytest.raises(WriteFailed):
            innocent.wait(5)
