"""Function calls: their arguments, their order, and what they leave behind."""

from contextlib import nullcontext

import psycopg
import pytest

from pgsluice import WaitTimeout
from pgsluice_coordinator.election import watchdog
from pgsluice_writer.commit import turn
from support import eventually
from support.code import function
from support.twins import configure, drain_here, serve_here

LOG = "create table log (at int generated always as identity, what text);"


def logged(stack):
    return [what for (what,) in stack.sql("select what from log order by at")]


def test_arguments_by_position_and_name(stack):
    stack.sql(
        LOG
        + function("f(n int, ids int[] = null, doc json = null)", "insert into log (what) values (concat(n, ids, doc))")
        + "create procedure p(what text) language sql as 'insert into log (what) values (what)'"
    )
    db = stack.producer()
    db.call("f", [1, [2, 3], [4]])
    db.call("public.f", {"doc": {"a": 1}, "n": 5})
    db.call("p", ["procedure"])
    db.call("f", ["x"])
    db.call("nope")
    drain_here(stack)
    assert logged(stack) == ["1{2,3}[4]", '5{"a":1}', "procedure"]
    assert stack.sql("select sqlstate from pgsluice.failed order by sequence") == [("22P02",), ("42883",)]


def test_a_call_follows_all_earlier_table_writes_and_its_producers_bulk_writes_follow_it(any_stack):
    any_stack.sql(
        LOG + "create table t (n int);" + function("tally()", "insert into log (what) select count(*) from t")
    )
    db = any_stack.producer()
    any_stack.producer().insert_many("t", [{"n": 1}] * 500)
    db.insert("t", {"n": 1})
    db.call("tally")
    db.insert_many("t", [{"n": 1}] * 100)
    db.call("tally")
    drain_here(any_stack)
    assert logged(any_stack) == ["501", "601"]


def test_a_write_follows_its_own_producers_call(any_stack):
    any_stack.sql("create table cart (n int);" + function("empty_cart()", "delete from cart"))
    db = any_stack.producer()
    with serve_here(any_stack):
        for n in range(30):
            db.call("empty_cart")
            db.insert("cart", {"n": n}).wait(20)
            db.flush(20)
            assert any_stack.sql("select n from cart") == [(n,)]


def test_a_paused_table_holds_only_the_calls_that_must_follow_it(any_stack):
    any_stack.sql(LOG + "create table held (n int);" + function("peek()", "perform from held"))
    any_stack.sql(function("note(what text)", "insert into log (what) values (what)"))
    configure(any_stack, paused=("held",))
    writer, stranger, reader = (any_stack.producer() for _ in range(3))
    writer.insert("held", {"n": 1})
    stranger.call("note", ["stranger"])
    peek = reader.call("peek")
    writer.call("note", ["writer"])
    drain_here(any_stack)
    assert logged(any_stack) == ["stranger"]
    with pytest.raises(WaitTimeout):
        peek.wait(0)
    configure(any_stack, paused=())
    drain_here(any_stack)
    assert logged(any_stack) == ["stranger", "writer"]
    peek.wait(5)


def test_a_key_counts_for_one_function_under_any_spelling(stack):
    stack.sql(
        LOG
        + "create schema other;"
        + "".join(function(f"{name}.f()", f"insert into log (what) values ('{name}')") for name in ("public", "other"))
    )
    db = stack.producer()
    for name in ["f", "public.f", "other.f"]:
        db.call(name, idempotency_key="nightly")
    drain_here(stack)
    assert logged(stack) == ["public", "other"]


def test_a_functions_settings_do_not_reach_later_writes(stack):
    stack.sql("create table t (at timestamptz);" + function("f()", "set timezone = 'Asia/Tokyo'"))
    db = stack.producer()
    db.call("f")
    db.insert_many("t", [{"at": "2031-01-01 00:00"}])
    drain_here(stack)
    assert stack.value("select at = '2031-01-01 00:00+00' from t")


def test_blocked_calls_leave_a_bulk_worker_and_all_row_workers_free(any_stack):
    any_stack.sql(LOG + function("block()", "perform pg_advisory_xact_lock(1)"))
    with serve_here(any_stack), psycopg.connect(any_stack.database_url) as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        callers = [any_stack.producer() for _ in range(6)]
        calls = [caller.call("block") for caller in callers]
        callers[0].insert("log", {"what": "row"}).wait(20)
        any_stack.producer().insert_many("log", [{"what": "bulk"}]).wait(20)
        gate.commit()
        for call in calls:
            call.wait(20)
    assert logged(any_stack) == ["row", "bulk"]


def test_a_long_call_that_renames_its_session_is_left_to_finish(stack, monkeypatch):
    monkeypatch.setattr(watchdog, "SILENT_SECONDS", 0.1)
    stack.sql(function("f()", "perform set_config('application_name', 'step 1', true), pg_sleep(2)"))
    receipt = stack.producer().call("f")
    assert not drain_here(stack).retries
    receipt.wait(0)


def test_a_row_write_lets_a_short_call_finish_and_overtakes_a_long_one(stack, monkeypatch):
    body = "perform n from t; perform pg_advisory_xact_lock(1); update t set n = 10 * n"
    stack.sql("create table t (n int); insert into t values (0);" + function("f()", body))
    waiting = "select count(*) from pg_locks where not granted and locktype = 'advisory'"
    with serve_here(stack), stack.connect() as gate:
        for seconds, expected in [(60, 1), (0, 20)]:
            monkeypatch.setattr(turn, "LONG_CALL_SECONDS", seconds)
            gate.execute("select pg_advisory_xact_lock(1)")
            call = stack.producer().call("f")
            eventually(lambda: stack.value(waiting), "the call runs")
            write = stack.producer().increment("t", {"n": 1}, where={"n": 1 - bool(seconds)})
            with pytest.raises(WaitTimeout) if seconds else nullcontext():
                write.wait(0.5 if seconds else 20)
            gate.commit()
            call.wait(20)
            write.wait(20)
            assert stack.value("select n from t") == expected
