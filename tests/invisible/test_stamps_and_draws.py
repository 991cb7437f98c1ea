"""Stamps, drawn values and checks where they meet, each in its smallest form."""

import pytest

from pgsluice import WaitTimeout
from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import locks
from pgsluice_writer.errors import Cause
from support import eventually
from support.code import trigger
from support.twins import Twins, configure, serve_here, start_at_full_size

# Whether batches start to set each other back depends on timing, so there are many rounds.
ROUNDS, MOST_RETRIES = 30, 4


def four_workers(stack):
    configure(stack, row=Bounds(4, 4), wait_for_partial_batches=False)


def is_flushed(producer):
    try:
        producer.flush(0, check=False)
    except WaitTimeout:
        return False
    return True


def test_values_that_an_update_trigger_draws_rise_in_the_order_accepted(twins):
    twins.create(
        """create sequence revisions;
           create table notes (id int primary key, n int, revision bigint);
           insert into notes select generate_series(1, 8);
           create function revise() returns trigger language plpgsql as
               $$ begin new.revision := nextval('revisions'); return new; end $$;
           create trigger revise before update on notes for each row execute function revise();"""
    )
    order = [8, 7, 6, 5, 4, 3, 2, 1]
    with twins.stack.producer() as producer:
        producer.update_many("notes", [{"id": key, "n": 1} for key in order]).wait(30)
    assert [key for (key,) in twins.batched.execute("select id from notes order by revision")] == order


def test_a_check_may_compare_a_default_time_with_now(twins):
    twins.create("create table events (id int primary key, at timestamptz default now() check (at >= now()))")
    with twins.stack.producer() as producer:
        producer.insert("events", {"id": 1}).wait(30)


def test_a_trigger_that_stamps_and_writes_elsewhere_gives_each_write_its_own_time(twins):
    twins.create(
        """create table sales (id int primary key, at timestamptz);
           create table totals as select 0 as n;
           create function count_sale() returns trigger language plpgsql as
               $$ begin update totals set n = n + 1; new.at := now(); return new; end $$;
           create trigger count_sale before insert on sales for each row execute function count_sale();"""
    )
    with twins.stack.producer() as producer:
        producer.insert_many("sales", [{"id": 1}, {"id": 2}]).wait(30)
    assert twins.batched.execute("select count(distinct at) from sales").fetchone() == (2,)


def test_two_batches_that_are_set_back_do_not_keep_setting_each_other_back(postgres, monkeypatch):
    """The duplicate makes its batch begin again. The update's stamp is then too old, so it must begin again too."""
    monkeypatch.setattr(sizing, "size_for", lambda cost, width, guess: sizing.Size(1, "time", 1e-6))
    with Twins(postgres, "redis", four_workers) as twins:
        twins.create(
            """create table accounts (id int primary key, n int, updated_at timestamptz);
               create table entries (n int);
               insert into accounts values (1);
               create function stamp() returns trigger language plpgsql as
                   $$ begin new.updated_at := now(); return new; end $$;
               create trigger stamp before insert or update on accounts for each row execute function stamp();"""
        )
        producer = twins.stack.producer()

        def retries():
            return twins.recorder.retries[Cause.PREDECESSOR]

        for _ in range(ROUNDS):
            twins.recorder.retries.clear()
            with twins.service_stopped():
                producer.insert("accounts", {"id": 1})
                producer.update("accounts", {"n": 1}, where={"id": 1})
                with producer.transaction() as transaction:
                    transaction.update("accounts", {"n": 2}, where={"id": 1})
                    transaction.insert("entries", {"n": 2})
            eventually(lambda: is_flushed(producer) or retries() > MOST_RETRIES, "it commits, or keeps retrying")
            assert retries() <= MOST_RETRIES


STAMPED = {
    "timestamptz": "create table t (id int primary key, n int, at timestamptz);",
    "a number": "create table t (id int primary key, n int, at numeric);",
    "partitioned": """create table t (id int primary key, n int, at timestamptz) partition by hash (id);
                      create table t0 partition of t for values with (modulus 1, remainder 0);""",
}


@pytest.mark.parametrize("rows", [2, 20], ids=["a statement each", "one statement"])
@pytest.mark.parametrize("method", ["update_many", "upsert_many"])
@pytest.mark.parametrize("kind", STAMPED)
def test_a_stamp_does_not_run_backwards_when_another_session_writes_the_row_during_a_batch(
    stack, monkeypatch, kind, method, rows
):
    """The batch has begun, and waits for its first row, when the application stamps its last."""
    start_at_full_size(monkeypatch)
    monkeypatch.setattr(locks, "LOCK_SECONDS", 60)
    time = "extract(epoch from now())" if kind == "a number" else "now()"
    stack.sql(f"alter database {stack.database} set deadlock_timeout = '100s'")
    stack.sql(STAMPED[kind] + f"insert into t select generate_series(1, {rows});")
    stack.sql(trigger("before update", "t", f"new.at := {time}; return new"))
    with stack.connect() as gate, serve_here(stack) as seen:
        gate.execute("select 1 from t where id = 1 for update")
        receipt = getattr(stack.producer(), method)("t", [{"id": key + 1, "n": 1} for key in range(rows)])
        eventually(lambda: stack.sql("select 1 from pg_locks where not granted"), "the batch waits")
        theirs = stack.value(f"update t set n = 0 where id = {rows} returning at")
        gate.commit()
        receipt.wait(20)
    assert stack.sql(f"select n, at > %s from t where id = {rows}", [theirs]) == [(1, True)]
    assert seen.forms.total() == rows
