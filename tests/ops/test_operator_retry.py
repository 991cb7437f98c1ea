"""A retry applies what is safe, keeps back what would undo something later, and loses nothing."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from ops.retrying import ORDERS, REPAIR, WAYS, orders, reasons, retry
from pgsluice import Add, Greatest
from pgsluice_writer.commit.session import Session
from support import QUEUES, eventually
from support.code import function, trigger


@WAYS
@pytest.mark.parametrize("queue", QUEUES)
def test_what_changed_or_went_since_is_kept_back_whoever_did_it(operate, queue, code):
    op = operate(ORDERS + code + "insert into orders select generate_series(1, 6), 0, 'new'", queue=queue)
    db = op.stack.producer()
    db.update("orders", {"status": "seen"}, where={"id": 1})  # It is earlier, though in the same transaction.
    db.update_many("orders", [{"id": n, "total": -1} for n in range(1, 6)])
    db.upsert("orders", {"id": 6, "total": -1})
    db.upsert("orders", {"id": 7, "total": -1})
    db.update_many("orders", [{"id": 2, "status": "paid"}])
    op.drain()
    op.sql("update orders set total = total where id = 3; delete from orders where id in (4, 6);" + REPAIR)
    assert "3 would be applied, 4 would be kept back, 0 would fail again" in retry(op, "--dry-run")
    assert reasons(op) == [None] * 7
    retry(op, code=1)
    assert orders(op) == [(1, -1, "seen"), (2, 0, "paid"), (3, 0, "new"), (5, -1, "new"), (7, -1, None)]
    assert reasons(op) == ["SL101", "SL101", "SL102", "SL102"]
    retry(op, "--overwrite")
    assert [row[:2] for row in orders(op)] == [(n, -1) for n in (1, 2, 3, 5, 6, 7)]


def test_a_transaction_that_began_earlier_and_wrote_later_counts_as_later(operate):
    op = operate(ORDERS + "insert into orders values (1, 0, 'a'), (2, 0, 'b')")
    with op.stack.connect() as application:
        application.execute("select txid_current()")
        db = op.stack.producer()
        db.update("orders", {"total": -1}, where={"id": 1})
        db.update("orders", {"total": -1}, where={"status": "b"})
        op.drain()
        application.execute("update orders set total = 5")
    op.sql(REPAIR)
    retry(op, code=1)
    assert reasons(op) == ["SL101", "SL101"]


def test_a_change_that_commits_while_the_retry_waits_for_the_row_is_seen(operate):
    op = operate(ORDERS + "insert into orders values (1, 0)")
    op.stack.producer().update("orders", {"total": -1}, where={"id": 1})
    op.drain()
    op.sql(REPAIR)
    with op.stack.connect() as application, ThreadPoolExecutor(1) as pool:
        application.execute("update orders set total = 5")
        retrying = pool.submit(op.stack.cli, "failed", "retry", "--all", check=False)
        eventually(lambda: op.sql("select 1 from pg_locks where not granted"), "the retry waits")
        application.commit()
        assert retrying.result().returncode == 1
    assert (orders(op), reasons(op)) == ([(1, 5, None)], ["SL101"])


def test_failures_on_one_row_go_in_order_even_in_separate_commands(operate):
    op = operate(ORDERS + "insert into orders values (1, 0), (2, 0)")
    db = op.stack.producer()
    for key in (1, 2):
        db.update("orders", {"totl": 1}, where={"id": key})
        db.delete("orders", where={"id": key, "totl": 1})
        db.upsert("orders", {"id": key, "totl": Add(3)})
    op.drain()
    for failed_id in (1, 2, 3, 6):
        op("failed", "retry", failed_id, "--yes", "--rename", "totl=total")
    retry(op, "--rename", "totl=total", code=1)
    assert (orders(op), reasons(op)) == ([(1, 3, None), (2, 3, None)], ["SL101", "SL102"])


def test_names_and_values_can_be_put_right(operate):
    op = operate("create table t (id int primary key, price numeric, at timestamp, doc jsonb); set timezone = 'UTC'")
    db, at = op.stack.producer(), datetime(2030, 1, 1, 12, tzinfo=UTC)
    db.insert("tt", {"id": 1})
    db.insert("t", {"id": 2, "price": "free", "gone": 1})
    db.insert("t", {"id": 3, "price": "dear", "at": at})
    db.upsert("t", {"id": 3, "prize": Add(Decimal("0.50"))})
    db.insert("ttt", {"id": 4})
    with db.transaction() as tx:
        tx.insert("t", {"id": tx.insert("t", {"id": 5, "price": 6})["price"], "doc": "{"})
    op.drain()
    assert "none of these" in op.refusal("failed", "retry", "--all", "--table", "u=t")
    op("failed", "retry", "--destination", "tt", "--table", "tt=t", "--yes")
    op(
        "failed",
        "retry",
        op.value("select id from pgsluice.failed where sequence = 2"),
        "--set",
        "price=0",
        "--drop",
        "gone",
        "--yes",
    )
    op.sql("""update pgsluice.failed set payload = jsonb_set(payload, '{values,price}', '9.50') where sequence = 3;
              update pgsluice.failed set payload = replace(payload::text, 'prize', 'price')::jsonb where sequence = 4;
              update pgsluice.failed set destination = 't' where sequence = 5;
              update pgsluice.failed set payload = jsonb_set(payload, '{1,values,doc}', '{"a": 1}')
              where sequence = 6""")
    retry(op)
    assert op.sql("select id, price::text, at, doc from t order by id") == [
        (1, None, None, None),
        (2, "0", None, None),
        (3, "10.00", at.replace(tzinfo=None), None),
        (4, None, None, None),
        (5, "6", None, None),
        (6, None, None, {"a": 1}),
    ]


@pytest.mark.parametrize("payload", ["[]", '{"value": {"id": 1}}', '{"values": {"": 1}}', '{"where": {"id": 1}}'])
def test_an_edit_that_cannot_be_used_says_so_and_loses_nothing(operate, payload):
    op = operate(ORDERS)
    op.stack.producer().insert("orders", {"id": "x"})
    op.drain()
    op.sql("update pgsluice.failed set payload = %s", [payload])
    retry(op, code=1)
    assert (orders(op), reasons(op)) == ([], ["22P03"])


def test_a_write_that_fails_again_keeps_its_first_account(operate):
    op = operate(ORDERS)
    op.stack.producer(application="shop").insert("orders", {"id": 1, "totl": -1})
    op.drain()
    first = "select id, failed_at, accepted_at, producer, application, sqlstate, message from pgsluice.failed"
    before = op.sql(first)
    assert "1 would fail again" in retry(op, "--rename", "totl=total", "--dry-run")
    retry(op, "--rename", "totl=total", code=1)
    assert (op.sql(first), reasons(op)) == (before, ["23514"])
    assert "when retried" in op("failed", "list", "--each", "--application", "shop").stdout
    assert op.json("failed", "list", "--application", "other") == []


def test_a_used_idempotency_key_still_counts(operate):
    op = operate("create table t (n int)")
    db = op.stack.producer()
    for key, row in [("a", {"m": 1}), ("a", {"n": 2}), ("b", {"m": 3}), ("b", {"m": 4})]:
        db.insert("t", row, idempotency_key=key)
    op.drain()
    assert "2 dropped for a used idempotency key" in retry(op, "--rename", "m=n")
    assert op.sql("select n from t order by 1") == [(2,), (3,)]


def test_a_call_is_asked_about_and_is_not_rehearsed(operate):
    op = operate("create table t (n int)")
    op.stack.producer().call("note", [1])
    op.drain()
    op.sql(function("note(n int)", "insert into t values (n)"))
    assert "1 cannot be checked" in retry(op, "--dry-run")
    assert "cannot be checked" in op("failed", "retry", "--all", input="n\n", code=1).stderr
    op("failed", "retry", "--all", input="y\n")
    assert op.sql("table t") == [(1,)]


def test_an_administrator_retries_with_the_services_rights_and_the_writes_settings(operate):
    op = operate(ORDERS + "create table secret (n int)")
    role, url = op.stack.service_role()
    op.sql(f"""grant all on orders to {role};
               alter table orders enable row level security; insert into orders values (1, 0, 'a');
               create policy own on orders using (status = current_setting('app.tenant', true))""")
    db = op.stack.producer().with_settings({"app.tenant": "a"})
    db.insert("secret", {"n": 1})
    db.upsert("orders", {"id": 1, "total": -1, "status": "a"})
    op.stack.cli("serve", "--until-empty", "--database-url", url)
    op.sql(REPAIR)
    retry(op, "--overwrite", code=1)
    assert (op.sql("table secret"), orders(op), reasons(op)) == ([], [(1, -1, "a")], ["42501"])


def test_a_view_has_no_versions_so_its_updates_are_kept_back(operate):
    op = operate(ORDERS + "create view v as table orders; insert into orders values (1, 0)")
    op.stack.producer().update("v", {"total": -1}, where={"id": 1})
    op.drain()
    op.sql(REPAIR)
    retry(op, code=1)
    assert reasons(op) == ["SL104"]
    retry(op, "--overwrite")
    assert orders(op) == [(1, -1, None)]


def test_a_retry_that_is_killed_and_repeated_applies_each_write_once(operate):
    op = operate("create table t (n int)")
    op.stack.producer().insert_many("t", [{"m": n} for n in range(3000)])
    op.drain()
    op.sql(trigger("before insert", "t", "if new.n = 1000 then perform pg_advisory_xact_lock(7); end if; return new"))
    with op.stack.connect() as holder, ThreadPoolExecutor(1) as pool:
        holder.execute("select pg_advisory_xact_lock(7)")
        retrying = pool.submit(op.stack.cli, "failed", "retry", "--all", "--yes", "--rename", "m=n", check=False)
        eventually(
            lambda: op.sql("select pg_terminate_backend(pid) from pg_locks where not granted"), "it is under way"
        )
        assert "Stopped after at least" in retrying.result().stderr
    retry(op, "--rename", "m=n")
    assert op.sql("select count(*), count(distinct n) from t") == [(3000, 3000)]


def test_counters_are_recovered_and_nothing_else_is_overwritten(operate):
    op = operate(ORDERS + "insert into orders values (1, 0, 'new'), (2, 0, 'new'), (3, 0, 'new')")
    db = op.stack.producer()
    db.increment("orders", {"totl": 5}, where={"id": 1})
    db.update("orders", {"totl": Add(1), "status": "stale"}, where={"id": 1})
    db.upsert("orders", {"id": 2, "totl": Greatest(9)})
    db.increment("orders", {"totl": 5}, where={"id": 3}, create=True)
    with db.transaction() as tx:
        tx.increment("orders", {"totl": 100}, where={"id": 2})
        tx.update("orders", {"status": "stale"}, where={"id": 2})
    db.increment("orders", {"total": 1}, where={"id": 2}, create=True)
    op.drain()
    op.sql("update orders set total = total + 1, status = 'cancelled'; delete from orders where id = 3")
    advice = op("failed", "retry", "--all", "--yes", "--rename", "totl=total", code=1).stderr
    assert "--counters applies the 2 " in advice and "--overwrite" not in advice
    assert "2 would be applied" in retry(op, "--rename", "totl=total", "--counters", "--dry-run")
    retry(op, "--rename", "totl=total", "--counters", code=1)
    assert (orders(op), reasons(op)) == ([(1, 6, "cancelled"), (2, 9, "cancelled")], ["SL101", "SL102", "SL101"])


def test_an_overwrite_says_what_it_will_take_and_keeps_that(operate):
    op = operate(
        ORDERS
        + "insert into orders select n, 0, case when n > 4 then 'paid' else 'new' end from generate_series(1, 6) n"
    )
    db = op.stack.producer()
    for key in (1, 1, 2, 3):
        db.update("orders", {"total": -1}, where={"id": key})
    db.update("orders", {"total": -2}, where={"status": "paid"})
    op.drain()
    op.sql("update orders set total = 7 where id < 3; update orders set status = 'paid' where id > 4;" + REPAIR)
    retry(op, code=1)
    assert op.json("failed", "show", 1)[0]["present_rows"] == [{"id": 1, "total": 7, "status": "new"}]
    assert 'row now        {"id": 1, "total": 7' in op("failed", "show", 1).stdout
    assert "4 rows of public.orders" in op("failed", "retry", "--all", "--overwrite", input="y\n").stderr
    held = [(each["failed_id"], each["held"]["id"], each["held"]["total"]) for each in op.json("failed", "overwritten")]
    assert held == [(1, 1, 7), (2, 1, -1), (3, 2, 7), (5, 5, 0), (5, 6, 0)]
    assert '"total": 7' in op("failed", "overwritten").stdout


def test_a_column_that_a_migration_added_can_be_set(operate):
    op = operate(ORDERS + "alter table orders add shop int not null; insert into orders values (9, 0, 'old', 1)")
    db = op.stack.producer()
    db.insert("orders", {"id": 1})
    db.upsert("orders", {"id": 9, "status": "new"})
    db.increment("orders", {"total": 2}, where={"id": 2}, create=True)
    op.drain()
    assert "none of these" in op.refusal("failed", "retry", "--all", "--set", "shp=5")
    retry(op, "--set", "shop=5")
    assert orders(op) == [(1, None, None, 5), (2, 2, None, 5), (9, 0, "new", 1)]


def test_it_asks_before_it_brings_a_row_back_and_not_otherwise(operate):
    op = operate(ORDERS + "insert into orders values (1, 0)")
    db = op.stack.producer()
    db.update("orders", {"total": -1}, where={"id": 1})
    db.increment("orders", {"total": -1}, where={"id": 2}, create=True)
    op.drain()
    op.sql(REPAIR)
    assert "left no trace" in op("failed", "retry", "--all", code=1).stderr
    op("failed", "retry", 1)
    assert orders(op) == [(1, -1, None)]


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_deferred_constraints_and_triggers_meet_each_write_as_its_commit_would(operate, options):
    noting = "insert into trail values (new.id, current_setting('app.actor', true)); return null"
    op = operate(
        ORDERS
        + "create table shops (id int primary key); create table trail (id int, actor text);"
        + "alter table orders add shop int references shops deferrable initially deferred;"
        + trigger("after insert or update", "orders", noting, kind="constraint trigger")
    )
    db = op.stack.producer()
    for key in (1, 2, 3):
        db.with_settings({"app.actor": f"u{key}"}).insert("orders", {"id": key, "shop": key})
    db.with_settings({"app.actor": "later"}).update("orders", {"status": "paid"}, where={"id": 3})
    op.drain()
    op.sql("insert into shops values (1), (3)")
    assert re.search("2 (would be )?applied, 0 .*, 1 (would )?fail", retry(op, *options, code=int(not options)))
    assert op.sql("table trail") == ([] if options else [(1, "u1"), (3, "u3"), (3, "later")])


def test_keeping_writes_back_takes_no_more_round_trips_than_applying_them(operate, monkeypatch):
    op = operate(ORDERS + "insert into orders select generate_series(1, 400), 0")
    op.stack.producer().update_many("orders", [{"id": n, "total": -1} for n in range(1, 401)])
    op.drain()
    op.sql("update orders set total = 1 where id <= 100; delete from orders where id between 101 and 200;" + REPAIR)
    trips, round_trip = [], Session._round_trip
    monkeypatch.setattr(Session, "_round_trip", lambda *given: trips.append(1) or round_trip(*given))
    assert "200 kept back" in op("failed", "retry", "1-200", code=1).stdout
    keeping = len(trips)
    assert "200 applied" in op("failed", "retry", "201-400").stdout
    assert keeping <= len(trips) - keeping


# A random history. Each write stamps its row with its own number, so an older row has a lower one.

HISTORY = "create table t (id int primary key, step int, is_broken bool constraint broken check (not is_broken));"


def send(db, operation, key, step, is_broken):
    values = {"step": step, "is_broken": is_broken}
    if operation == "delete":
        db.delete("t", where={"id": key} | ({"misspelled": key} if is_broken else {}))
    elif operation == "update":
        db.update("t", values, where={"id": key})
    elif operation == "transaction":
        with db.transaction() as tx:
            tx.upsert("t", {"id": key} | values)
    elif operation == "bulk":
        db.upsert_many("t", [{"id": key} | values])
    else:
        getattr(db, operation)("t", {"id": key} | values)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 12))])
def test_no_row_ends_older_than_it_was_and_nothing_is_lost(operate, seed):
    """The log has each write that changed a row. A write that is in neither place must have found no row."""
    chance = random.Random(seed)
    logging = trigger("after insert or update", "t", "insert into log values (new.id, new.step); return null")
    if seed % 3 == 0:
        logging = logging.replace("insert into log", "perform txid_current(); insert into log")
    op = operate(HISTORY + "create table log (id int, step int);" + logging * (seed % 3 < 2), queue=QUEUES[seed % 2])
    db, share, history, deleted_at = op.stack.producer(), chance.uniform(0.05, 0.6), [], {}
    operations = ["insert", "update", "update", "upsert", "bulk", "transaction", "delete"]
    with op.serving():
        for step in range(1, 400):
            operation, key, is_broken = chance.choice(operations), chance.randrange(60), chance.random() < share
            if chance.random() < 0.03:  # The application writes directly too.
                db.flush(check=False)
                if op.sql("update t set step = %s where id = %s returning 1", [step, key]) and chance.random() < 0.5:
                    op.sql("delete from t where id = %s", [key])
                    deleted_at[key] = step
                continue
            send(db, operation, key, step, is_broken)
            history.append((step, operation, key, is_broken))
            if operation == "delete" and not is_broken:
                deleted_at[key] = step
        db.flush(check=False)
        before, failed_before = dict(op.sql("select id, step from t")), op.value("select count(*) from pgsluice.failed")
        had_no_row = op.sql("select sequence from pgsluice.failed where versions is null or versions::text ~ ': 0}'")
        op.sql("alter table t drop constraint broken")
        report = op.stack.cli("failed", "retry", "--all", "--yes", "--rename", "misspelled=id", check=False).stdout
    after = dict(op.sql("select id, step from t"))
    stayed = op.sql("select sequence, retry_sqlstate from pgsluice.failed")
    kept_steps = {history[sequence - 1][0] for sequence, _ in stayed}
    assert f"{failed_before - len(stayed)} applied" in report and all(reason for _, reason in stayed)
    assert 0 < len(stayed) < failed_before
    for key in range(60):
        own = [(step, operation, is_broken) for step, operation, other, is_broken in history if other == key]
        if key in after:
            assert after[key] >= before.get(key, 0), key
            # A row that came and went by hand after the write had failed has left no trace.
            left_no_trace = key in deleted_at and _by_hand(deleted_at[key], history) and key not in before
            may_be_back = left_no_trace and any(history[number - 1][2] == key for (number,) in had_no_row)
            assert after[key] > deleted_at.get(key, 0) or may_be_back, key
        elif key in before:
            assert any(step > before[key] and operation == "delete" for step, operation, _ in own), key
        # The last write that would set the row is applied, unless it is still among the failed writes.
        upserts = [step for step, operation, _ in own if operation in ("upsert", "bulk", "transaction")]
        later = [step for step, operation, _ in own if operation == "delete"] + [deleted_at.get(key, 0)]
        if (last := max(set(upserts) - kept_steps, default=0)) > max(later):
            assert after[key] >= last, key
    if seed % 3 < 2:
        assert op.sql("select 1 from log group by id, step having count(*) > 1") == []


def _by_hand(step, history):
    return all(other != step for other, *_ in history)
