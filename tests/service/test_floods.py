"""A run of failing writes costs few round trips, and still fails exactly the writes that would fail alone."""

import pytest

from pgsluice_coordinator.schedule import sizing
from pgsluice_writer.commit.session import Session, _Exchange
from support.code import function, trigger
from support.twins import drain_here, serve_here, start_at_full_size

BAD = 1500
TABLE = "create table t (id int primary key, n int check (n >= 0));"
KINDS = {
    "plain": "",
    "stamped": "alter table t add at timestamptz;"
    + trigger("before insert or update", "t", "new.at := now(); return new"),
    "a transaction each": trigger("before insert", "t", "perform txid_current(); return new"),
    "unreadable code": trigger("before insert", "t", "execute 'select 1'; return new"),
}


@pytest.fixture
def trips(monkeypatch):
    start_at_full_size(monkeypatch)
    monkeypatch.setattr(sizing, "TARGET_SECONDS", 60)  # On a busy machine, smaller batches would add their own trips.
    made, round_trip = [], Session._round_trip
    monkeypatch.setattr(Session, "_round_trip", lambda *arguments: made.append(1) or round_trip(*arguments))
    return made


@pytest.mark.parametrize("kind", KINDS)
def test_failing_rows_share_round_trips(any_stack, trips, kind):
    any_stack.sql(TABLE + KINDS[kind])
    db = any_stack.producer()
    db.upsert_many("t", [{"id": key, "n": -1} for key in range(BAD)])
    good = db.upsert("t", {"id": 1, "n": 1})
    drain_here(any_stack)
    good.wait(0)
    assert any_stack.sql("select sqlstate, count(*) from pgsluice.failed group by 1") == [("23514", BAD)]
    assert len(trips) < BAD / 10


def test_failing_transactions_and_calls_share_round_trips(stack, trips):
    stack.sql(TABLE + function("f(n int)", "insert into t values (n, -1)"))
    with stack.producer().buffered() as buffer:
        for key in range(BAD):
            with buffer.transaction() as tx:
                parent = tx.insert("t", {"id": key, "n": -1})
                tx.update("t", {"n": 1}, where={"id": parent["id"]})
        for key in range(BAD):
            buffer.call("f", [key])
    drain_here(stack)
    assert stack.value("select count(*) from pgsluice.failed") == 2 * BAD
    assert len(trips) < 2 * BAD / 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_needs_an_earlier_one_is_not_condemned_by_its_probe(stack, kind):
    """Each child is probed after its parent's probe has been rolled back, and fails there."""
    stack.sql(TABLE + "alter table t add parent int references t;" + KINDS[kind])
    rows = []
    for key in range(0, 200, 10):
        rows += [{"id": key + at, "n": -1, "parent": None} for at in range(5)]
        rows += [{"id": key + 5, "n": 1, "parent": None}, {"id": key + 6, "n": 1, "parent": key + 5}]
    stack.producer().insert_many("t", rows)
    drain_here(stack)
    assert stack.value("select count(*) from t") == 40
    assert stack.sql("select sqlstate, count(*) from pgsluice.failed group by 1") == [("23514", 100)]


def test_probes_leave_no_advisory_lock(stack):
    stack.sql(TABLE + trigger("before insert", "t", "perform pg_advisory_lock(new.id); return new"))
    stack.sql("create table locks_seen (n bigint);")
    own_locks = "select count(*) from pg_locks where pid = pg_backend_pid() and locktype = 'advisory'"
    stack.sql(
        function(
            "look()",
            f"insert into locks_seen {own_locks}",
        )
    )
    db = stack.producer()
    db.insert_many("t", [{"id": key, "n": -1} for key in range(30)])
    db.call("look")
    drain_here(stack)
    assert stack.value("table locks_seen") == 0


def test_writes_that_wait_for_the_same_earlier_ones_share_round_trips(stack, trips):
    stack.sql("""create table invoices (id serial primary key, code int unique, version int);
        create table lines (invoice int references invoices, version int)""")
    with stack.producer().buffered() as buffer:
        for version in range(300):
            with buffer.transaction() as tx:
                row = {"code": version % 100, "version": version}
                invoice = tx.upsert("invoices", row, key="code", if_newer="version", guard=True)
                tx.delete("lines", where={"invoice": invoice["id"]})
                tx.insert("lines", {"invoice": invoice["id"], "version": version})
    drain_here(stack)
    assert stack.sql("select version from lines order by 1") == [(version,) for version in range(200, 300)]
    assert len(trips) < 60


def test_statements_are_not_parsed_again_after_each_bad_write(stack, monkeypatch):
    monkeypatch.setattr("pgsluice_writer.commit.kept.EXPIRY_SECONDS", 600)
    parsed, prepare = [], _Exchange._prepare
    monkeypatch.setattr(_Exchange, "_prepare", lambda *given: parsed.append(given[2].sql) or prepare(*given))
    stack.sql(TABLE)
    stack.producer().insert_many("t", [{"id": key, "n": -1 if key % 10 == 0 else 1} for key in range(1000)])
    drain_here(stack)
    assert stack.value("select count(*) from pgsluice.failed") == 100
    assert 0 < sum(b"failed (" in sql for sql in parsed) < 20


def test_code_may_drop_its_sessions_prepared_statements(stack):
    stack.sql(TABLE + function("f(n int)", "execute 'deallocate all'; insert into t values (n, 1)"))
    db = stack.producer()
    with serve_here(stack):
        for key in range(3):
            db.call("f", [key]).wait(30)
    assert stack.value("select count(*) from t") == 3
