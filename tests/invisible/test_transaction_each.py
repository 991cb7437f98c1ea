"""Code that is not proved harmless gets a transaction for each write, and finds each as it would alone."""

import pytest

from pgsluice import WriteFailed
from pgsluice_writer.commit import locks
from pgsluice_writer.errors import Cause
from support import eventually
from support.code import function, trigger
from support.twins import configure, drain_here, serve_here

T = "create table t (n int, seen text); create table log (n int, note text);"
ROWS = [{"n": n} for n in range(40)]


@pytest.mark.parametrize(
    "body",
    [
        "new.seen := current_setting('app.actor', true) = 'x'; new.seen := coalesce(new.seen, 'false'); perform mark()",
        "create temp table seen (n int) on commit drop",
        "create temp table if not exists seen (n int) on commit delete rows; insert into seen values (1);"
        "new.seen := (select count(*) from seen)",
        "perform pg_advisory_xact_lock(new.n);"
        "new.seen := (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())",
        "insert into log values (new.n); new.seen := (select count(*) from log where xmin = pg_current_xact_id()::xid)",
        "set constraints all deferred",
        "begin insert into log values (10 / (new.n % 3)); exception when others then new.seen := 'caught'; end",
    ],
)
def test_what_a_transaction_leaves_behind_ends_with_its_write(twins, body):
    ddl = T + function("mark()", "perform set_config('app.actor', 'x', true)")
    ddl += trigger("before insert", "t", f"{body}; return new")

    def writes(db):
        db.insert_many("t", ROWS)
        twins.alone.execute("discard temp")

    assert twins.check(ddl, writes) == []


def test_what_code_leaves_in_the_session_reaches_no_other_write(any_stack):
    body = """new.seen := concat(current_setting('app.actor', true), to_regclass('pg_temp.kept'));
              create temp table kept (); perform set_config('app.actor', 'x', false), pg_advisory_lock(1);
              assert new.n <> 7; return new"""
    any_stack.sql(T + trigger("before insert", "t", body))
    with serve_here(any_stack):
        db = any_stack.producer()
        db.insert_many("t", ROWS)
        db.flush(30, check=False)
        assert any_stack.sql("select seen, count(*) from t group by 1") == [("", 39)]
        assert any_stack.value("select pg_try_advisory_lock(1)")


def test_a_listener_hears_each_write(stack):
    stack.sql(T + trigger("after insert", "t", "notify changes; return null"))
    with stack.connect(autocommit=True) as listener:
        listener.execute("listen changes")
        stack.producer().insert_many("t", ROWS)
        drain_here(stack)
        assert len(list(listener.notifies(timeout=10, stop_after=40))) == 40


@pytest.mark.parametrize("every", [1, 2, 7, 600])
def test_an_error_at_commit_belongs_to_its_write(twins, every):
    body = f"assert new.n % {every} <> 0; insert into log select new.n, count(*) from t; return null"
    ddl = T + trigger("after insert", "t", body, kind="constraint trigger")
    rows = [{"n": n} for n in range(min(1300, 50 * every))]
    assert set(twins.check(ddl, lambda db: db.insert_many("t", rows))) == {"P0004"}


def test_keys_and_failures_in_one_stretch(any_stack):
    any_stack.sql(T + trigger("before insert", "t", "assert new.n > 0; new.seen := txid_current(); return new"))
    with any_stack.producer().buffered() as buffer:
        receipts = [buffer.insert("t", {"n": n}, idempotency_key=key) for n, key in enumerate("aaabab")]
    drain_here(any_stack)
    assert any_stack.sql("select n from t order by n") == [(1,), (3,)]
    with pytest.raises(WriteFailed):
        receipts[0].wait(5)
    for receipt in receipts[1:]:
        receipt.wait(5)


def test_a_handler_does_not_swallow_the_wait_for_a_lock(stack, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 0.1)
    body = "begin insert into log values (new.n); exception when others then null; end; return null"
    stack.sql(T + trigger("after insert", "t", body))
    with serve_here(stack) as seen, stack.connect() as migration:
        migration.execute("lock table log")
        receipt = stack.producer().insert("t", {"n": 1})
        eventually(lambda: seen.retries[Cause.LOCKED], "the wait is cancelled")
        migration.commit()
        receipt.wait(20)
    assert stack.sql("select n from log") == [(1,)]


def test_code_runs_at_the_databases_own_isolation_level(stack):
    stack.sql(f"alter database {stack.database} set default_transaction_isolation = 'serializable'")
    stack.sql(T + trigger("before insert", "t", "new.seen := current_setting('transaction_isolation'); return new"))
    stack.producer().insert_many("t", ROWS)
    drain_here(stack)
    assert stack.sql("select seen, count(*) from t group by 1") == [("serializable", 40)]


def test_a_table_that_a_trigger_names_may_be_created_later(stack):
    body = "if new.n > 0 then new.seen := (select count(*) from later); end if; return new"
    stack.sql(T + trigger("before insert", "t", body))
    db = stack.producer()
    with serve_here(stack):
        db.insert("t", {"n": 0}).wait(20)
        stack.sql("create table later (n int)")
        with db.buffered() as buffer:
            for n in range(1, 200):
                buffer.insert("later", {"n": n})
                buffer.insert("t", {"n": n})
        db.flush(30)
    assert stack.value("select count(*) from t where seen = n::text") == 199


def test_the_configuration_can_say_what_unreadable_code_reaches(stack):
    stack.sql(T + "create table other (n int);")
    stack.sql(trigger("after insert", "t", "execute 'insert into log values (1)'; return null"))
    configure(stack, paused=("other", "log"))
    db = stack.producer()
    db.insert("other", {"n": 1})
    free = db.insert("t", {"n": 1})
    db.insert("log", {"n": 2})
    db.insert("t", {"n": 2})
    drain_here(stack)
    assert stack.sql("select n from t") == []
    configure(stack, reaches={"f": ("log",)})
    drain_here(stack)
    free.wait(5)
    assert stack.sql("select n from t") == [(1,)]
