"""A migration that holds many tenants' tables at once costs little while it lasts, and little to undo."""

import pytest

from pgsluice_coordinator.schedule import retries
from pgsluice_writer.errors import Cause
from support import eventually
from support.twins import drain_here, serve_here

TENANTS = [f"t{number}" for number in range(30)]


def alter_all(stack, change):
    stack.sql(";".join(f"alter table {name} {change}" for name in TENANTS))


def send_to_all(db, n):
    with db.buffered() as buffer:
        for name in TENANTS:
            buffer.insert(name, {"n": n})


@pytest.fixture
def db(any_stack):
    """Each tenant has two writes queued, which name a column that has since been renamed."""
    any_stack.sql(";".join(f"create table {name} (id serial, n int)" for name in [*TENANTS, "healthy"]))
    producer = any_stack.producer()
    send_to_all(producer, 0)
    drain_here(any_stack)
    alter_all(any_stack, "rename n to m")
    send_to_all(producer, 1)
    send_to_all(producer, 2)
    return producer


def held_tables(stack):
    return [queue["destination"] for queue in stack.status()["queues"] if queue["held"]]


def test_tables_that_are_mended_share_commits_again_and_keep_their_order(any_stack, db):
    with serve_here(any_stack) as recorder:
        eventually(lambda: len(held_tables(any_stack)) == len(TENANTS), "all are held")
        db.insert("healthy", {"n": 1}).wait(30)
        alter_all(any_stack, "rename m to n")
        send_to_all(db, 3)
        db.flush(30)
    assert all(any_stack.sql(f"select n from {name} order by id") == [(0,), (1,), (2,), (3,)] for name in TENANTS)
    assert len(recorder.batches) < len(TENANTS)


def test_held_tables_spoil_no_shared_commit(any_stack, db, monkeypatch):
    monkeypatch.setattr(retries, "TURNS_A_ROUND", 0)
    db.insert("healthy", {"n": 1})
    recorder = drain_here(any_stack)
    assert any_stack.sql("select n from healthy") == [(1,)]
    assert recorder.retries[Cause.HELD] == 2 * len(TENANTS)  # Both writes are tried, and then the first alone.


def test_an_alias_releases_a_table_without_its_turn(any_stack, db, monkeypatch):
    monkeypatch.setattr(retries, "TURNS_A_ROUND", 0)
    with serve_here(any_stack):
        eventually(lambda: len(held_tables(any_stack)) == len(TENANTS), "all are held")
        any_stack.cli("alias", "t7", "--column", "n=m")
        eventually(lambda: any_stack.sql("select m from t7 order by id") == [(0,), (1,), (2,)], "its writes commit")
