"""A migration that holds many tenants' tables at once costs little while it lasts, and little to undo."""

import pytest

from pgsluice_coordinator.schedule import retries
from pgsluice_writer.errors import Cause
from support import eventually
from support.stack import run_until_empty
from support.twins import Recorder, drain_here, installation_of, serve_here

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


def test_tables_whose_grants_are_lost_spoil_no_shared_commit(stack, monkeypatch):
    monkeypatch.setattr(retries, "TURNS_A_ROUND", 0)
    (role, url), db, recorder = stack.service_role(), stack.producer(), Recorder()
    stack.sql(";".join(f"create table {name} (n int); grant insert on {name} to {role}" for name in TENANTS))
    send_to_all(db, 0)
    run_until_empty(installation_of(stack, url))
    stack.sql(f"revoke insert on {', '.join(TENANTS[:-1])} from {role}")
    send_to_all(db, 1)
    run_until_empty(installation_of(stack, url), recorder)
    assert stack.sql(f"select n from {TENANTS[-1]} order by n") == [(0,), (1,)]
    assert recorder.retries[Cause.HELD] == len(TENANTS) - 1


def test_an_alias_releases_a_table_without_its_turn(any_stack, db, monkeypatch):
    monkeypatch.setattr(retries, "TURNS_A_ROUND", 0)
    with serve_here(any_stack):
        eventually(lambda: len(held_tables(any_stack)) == len(TENANTS), "all are held")
        any_stack.cli("alias", "t7", "--column", "n=m")
        eventually(lambda: any_stack.sql("select m from t7 order by id") == [(0,), (1,), (2,)], "its writes commit")
