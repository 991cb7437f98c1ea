"""Function calls: their arguments, their order, and what they leave behind."""

import psycopg

from pgsluice_coordinator.election import watchdog
from support.twins import drain_here, serve_here

LOG = "create table log (at int generated always as identity, what text);"


def function(signature, body):
    return f"create function {signature} returns void language plpgsql as $$ begin {body}; end $$;"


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
