"""A locked row delays only the writes that need it, and those keep every promise while they are aside."""

import json
from contextlib import ExitStack

import pytest

from pgsluice import WaitTimeout, WriteFailed
from pgsluice_coordinator.aside import choosing
from pgsluice_coordinator.leader.errands import MAX_WAITING
from pgsluice_writer.aside import writes
from support import QUEUES_BY_LENGTH, eventually
from support.twins import serve_here

TABLES = """
    create extension citext;
    create table users (id int primary key, n int default 0 check (n >= 0), team int default 0, email citext unique);
    insert into users (id, email) select n, 'user' || n from generate_series(1, 30) n;
    create table events (id bigserial primary key, usr int references users, n int, at timestamptz default now());
    create function note(number int) returns void language sql as 'insert into events (n) values (number)';"""
WAITING = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"


@pytest.fixture
def app(any_stack):
    """It holds user 1."""
    any_stack.sql(TABLES)
    with any_stack.connect(application_name="checkout") as connection:
        connection.execute("select from users where id = 1 for update")
        yield connection


def add(db, user, n=1, **options):
    return db.increment("users", {"n": n}, where={"id": user}, **options)


def assert_pending(*receipts):
    for receipt in receipts:
        with pytest.raises(WaitTimeout):
            receipt.wait(0)


def counts(stack):
    return dict(stack.sql("select id, n from users where n <> 0"))


def count_aside(stack):
    return stack.value("select count(*) from pgsluice.aside")


def test_other_rows_pass_and_status_names_the_holder(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        first, second = db.update("users", {"n": 5}, where={"id": 1}), add(db, 1, 2)
        add(db, 2).wait(20)
        assert_pending(first, second)
        with pytest.raises(WaitTimeout):
            db.flush(0.05)
        [queue] = eventually(
            lambda: [q for q in any_stack.status()["queues"] if q["holders"] and q["held"]], "it is seen"
        )
        [holder], pid = queue["holders"], app.info.backend_pid
        assert (queue["depth"], queue["aside"], holder["pid"], holder["application"]) == (2, 2, pid, "checkout")
        assert f"process {pid}" in queue["held"] and holder["end_sql"] in any_stack.cli("status").stdout
        shown = json.loads(any_stack.cli("queue", "show", "users", "--json").stdout)
        assert [each["operation"] for each in shown] == ["update", "increment"]
        app.commit()
        db.flush(20)
    assert counts(any_stack) == {1: 7, 2: 1} and not count_aside(any_stack)
    assert not (any_stack.redis and any_stack.redis.client.keys("*aside*"))


def test_one_row_of_a_bulk_write_goes_aside_and_its_receipt_waits(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        load = db.update_many("users", [{"id": user, "n": user} for user in range(30, 0, -1)])
        db.update_many("users", [{"id": 2, "n": 7}]).wait(20)
        assert_pending(load)
        assert len(counts(any_stack)) == 29
        app.commit()
        load.wait(20)
    assert counts(any_stack) == {user: user for user in range(1, 31)} | {2: 7}


@pytest.mark.parametrize(
    "send",
    [
        pytest.param(lambda db: db.update("users", {"n": 9}, where={"team": 7}), id="a search"),
        pytest.param(lambda db: db.update("users", {"n": 9}, where={"id": " 01"}), id="another spelling"),
        pytest.param(lambda db: db.update("users", {"n": 9}, where={"email": "USER1"}), id="another key"),
        pytest.param(lambda db: db.update("public.users", {"n": 9}, where={"id": 1}), id="another name"),
    ],
)
def test_a_write_that_may_touch_the_row_follows(any_stack, app, send):
    db = any_stack.producer()
    with serve_here(any_stack):
        db.update("users", {"n": 5, "team": 7}, where={"id": 1})
        eventually(lambda: count_aside(any_stack) == 1, "the first is aside")
        later = send(db)
        eventually(lambda: count_aside(any_stack) == 2, "the second is aside")
        app.commit()
        later.wait(20)
    assert counts(any_stack) == {1: 9}


@pytest.mark.parametrize("on_parent", ["select, update", "references"], ids=["it may look first", "it may not"])
def test_children_keep_their_ids_and_times_and_waste_few(stack, on_parent):
    role, url = stack.service_role()
    stack.sql(f"{TABLES} grant insert on events to {role}; grant usage on sequence events_id_seq to {role}")
    stack.sql(f"grant {on_parent} on users to {role}")
    stack.env["PGSLUICE_DATABASE_URL"], db = url, stack.producer()
    with stack.connect() as app:
        app.execute("select from users where id = 1 for update")
        stack.serve()
        with db.buffered() as buffer:
            receipts = [buffer.insert("events", {"usr": 1 + n % 3, "n": n}) for n in range(300)]
        receipts[-1].wait(20)
        assert stack.value("select count(*) from events") == 200
    db.flush(20)
    order = "select array_agg(n order by id), array_agg(n order by at) from events"
    assert stack.sql(order) == [([*range(300)],) * 2]
    assert stack.value("select max(id) from events") <= 4 * 300


def test_an_insert_waits_for_an_uncommitted_duplicate_and_then_fails(any_stack, app):
    db = any_stack.producer()
    app.execute("insert into users (id) values (50)")
    with serve_here(any_stack):
        duplicate = db.insert("users", {"id": 50})
        db.insert("users", {"id": 51}).wait(20)
        assert_pending(duplicate)
        app.commit()
        with pytest.raises(WriteFailed, match="23505"):
            duplicate.wait(20)


def test_a_transaction_goes_aside_whole_and_a_call_waits_for_it(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        with db.transaction() as tx:
            add(tx, 2)
            add(tx, 1)
        call = db.call("note", {"number": 1})
        add(any_stack.producer(), 3).wait(20)
        eventually(
            lambda: any("aside" in (q["held"] or "") for q in any_stack.status()["queues"] if q["kind"] == "call"),
            "it waits",
        )
        assert counts(any_stack) == {3: 1}
        app.commit()
        call.wait(20)
    assert counts(any_stack) == {1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize("any_stack", QUEUES_BY_LENGTH, indirect=True)
def test_outcomes_and_values_reach_their_receipts_across_a_crash(any_stack, app):
    db, service = any_stack.producer(), any_stack.serve()
    good, bad, repeat = (
        add(db, 1, idempotency_key="a", returning=["n"]),
        add(db, 1, -5),
        add(db, 1, idempotency_key="a"),
    )
    add(db, 2).wait(20)
    service.kill()
    any_stack.serve(ready=False)
    add(db, 2).wait(30)
    assert_pending(good, bad, repeat)
    app.commit()
    assert good.wait(20) == [{"n": 1}]
    with pytest.raises(WriteFailed, match="23514"):
        bad.wait(20)
    repeat.wait(20)
    assert counts(any_stack) == {1: 1, 2: 2}


def test_a_new_leader_tells_the_receipt_of_a_write_that_left_unreported(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        stuck = add(db, 1)
        add(db, 2).wait(20)
    any_stack.sql("delete from pgsluice.aside")  # As its commit would have.
    with serve_here(any_stack):
        stuck.wait(20)


def test_a_pause_holds_them_and_evict_takes_them_first(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        first, second = add(db, 1, 1), add(db, 1, 10)
        eventually(lambda: any_stack.value(WAITING) and count_aside(any_stack) == 2, "it waits for the lock")
        assert "pgsluice pause" in any_stack.cli("evict", "users", "--yes", check=False).stderr
        any_stack.cli("pause", "users")
        app.commit()
        add(db, 1, 100)
        any_stack.cli("evict", "users", "--first", "--yes")
        with pytest.raises(WriteFailed, match="SL100"):
            first.wait(20)
        assert_pending(second)
    assert any_stack.drain(check=False).returncode and not counts(any_stack)
    any_stack.cli("resume", "users")
    any_stack.drain()
    assert counts(any_stack) == {1: 110}


def test_a_write_aside_follows_an_alias(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack):
        stuck = db.update("users", {"team": 7}, where={"id": 1})
        db.update("users", {"team": 7}, where={"id": 2}).wait(20)
        any_stack.cli("pause", "users")
        app.execute("alter table users rename team to club")
        app.commit()
        any_stack.cli("resume", "users")
        eventually(lambda: any("team" in (q["held"] or "") for q in any_stack.status()["queues"]), "it is held")
        any_stack.cli("alias", "users", "--column", "team=club")
        stuck.wait(20)
    assert any_stack.value("select count(*) from users where club = 7") == 2


def test_past_the_limit_the_table_waits_and_loses_nothing(any_stack, app, monkeypatch):
    monkeypatch.setattr(writes, "MAX_WRITES", 10)
    db = any_stack.producer()
    with serve_here(any_stack):
        for _ in range(20):
            add(db, 1)
        last = add(db, 2)
        eventually(lambda: any("too many" in (q["held"] or "") for q in any_stack.status()["queues"]), "it is full")
        assert count_aside(any_stack) <= 5
        assert_pending(last)
        app.commit()
        db.flush(30)
    assert counts(any_stack) == {1: 20, 2: 1}


def test_a_locked_table_sets_nothing_aside(any_stack, app):
    db = any_stack.producer()
    app.execute("lock users")
    with serve_here(any_stack):
        add(db, 2)
        eventually(lambda: any("checkout" in (q["held"] or "") for q in any_stack.status()["queues"]), "it is held")
        assert not count_aside(any_stack)
        app.commit()
        db.flush(20)


def test_a_write_keeps_its_place_in_the_locks_queue_on_one_of_a_few_connections(any_stack, app):
    db = any_stack.producer()
    with serve_here(any_stack), ExitStack() as cleanup:
        add(db, 1)
        waits_long = WAITING + " and now() - query_start > '1.5 s'"
        eventually(lambda: any_stack.value(waits_long), "it has waited for longer than any batch does")
        cleanup.enter_context(any_stack.connect()).execute("select from users where id between 2 and 9 for update")
        for user in range(2, 10):
            add(db, user)
        add(db, 10).wait(20)
        eventually(lambda: any_stack.value(waits_long) == MAX_WAITING, "the others take the connections that are left")
        assert any_stack.value(WAITING) == MAX_WAITING


@pytest.mark.parametrize("id_type", ["serial", "int generated always as identity (cache 5)"])
def test_a_write_follows_a_transaction_whose_new_id_it_has_guessed(any_stack, app, id_type):
    any_stack.sql(f"""create table orders (id {id_type} primary key, note text);
                      create table lines (order_id int references orders, line int, n int, primary key (order_id,
                      line)); insert into orders (note) values ('the first')""")
    db = any_stack.producer()
    with serve_here(any_stack):
        with db.transaction() as tx:
            add(tx, 1)
            order = tx.insert("orders", {"note": "x"})
            tx.insert("lines", {"order_id": order["id"], "line": 1, "n": 1})
        eventually(lambda: count_aside(any_stack) == 1, "the transaction is aside")
        with db.buffered() as buffer:
            for guess in range(2, 40):
                buffer.update("lines", {"n": 9}, where={"order_id": guess, "line": 1})
        add(db, 2).wait(20)
        app.commit()
        db.flush(20)
    assert any_stack.sql("select n from lines") == [(9,)]


def test_a_freed_write_is_not_starved_by_more_locked_ones_than_a_sweep_takes(any_stack, app, monkeypatch):
    monkeypatch.setattr(choosing, "MAX_ERRAND", 2)
    monkeypatch.setattr(choosing, "REST_SHARE", 0)
    db = any_stack.producer()
    app.execute("select from users where id < 10 for update")
    with serve_here(any_stack), any_stack.connect() as brief:
        brief.execute("select from users where id = 10 for update")
        receipts = [add(db, user) for user in range(1, 11)]
        eventually(lambda: count_aside(any_stack) == 10, "all are aside")
        brief.commit()
        receipts[-1].wait(20)


def test_evict_leaves_a_childs_write_that_went_aside_before_its_own(stack):
    stack.sql(TABLES + "insert into events (usr) values (2)")
    db = stack.producer()
    with stack.connect() as app, serve_here(stack):
        app.execute("select from events for update; select from users where id = 1 for update")
        db.update("events", {"n": 1}, where={"id": 1})
        add(db, 1)
        add(db, 3).wait(20)
        eventually(lambda: count_aside(stack) == 2, "both are aside")
        stack.cli("pause", "users")
        stack.cli("evict", "users", "--yes")
    assert stack.sql("select destination from pgsluice.failed") == [("users",)]
