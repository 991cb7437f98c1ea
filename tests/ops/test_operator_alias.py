"""A migration needs no pause and no eviction."""

import itertools
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgsluice import Add, Merge
from pgsluice.wire.names import Name
from pgsluice_writer.catalog.aliases import Alias, column_aliases, names_of_table
from support import QUEUES, eventually

ORDERS = """create table orders (id int primary key, total int, note text);
            create table items (order_id int references orders);"""


def held(op, destination="orders"):
    reasons = (each["held"] for each in op.json("status")["queues"] if each["destination"] == destination)
    return next(reasons, None) or ""


def suggested_command(op, destination="orders"):
    return eventually(lambda: re.findall("`(.*?)`", held(op, destination)), "status gives a command")[-1]


@pytest.mark.parametrize("queue", QUEUES)
def test_a_column_and_a_table_are_renamed_while_old_and_new_producers_write(operate, queue):
    op = operate(ORDERS + "alter table orders add trail jsonb; insert into orders values (0, 0)", queue=queue)
    spellings = [("orders", "total"), ("purchases", "amount")]
    producers, sent, stop = [op.stack.producer(), op.stack.producer()], [], threading.Event()

    def write():
        for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            db, (table, column) = producers[n % 2], spellings[n % 2]
            with db.transaction() as tx:
                tx.insert("items", {"order_id": tx.insert(table, {"id": n, column: 0})["id"]})
            db.update(table, {column: n}, where={"id": n - 1})
            db.upsert(table, {"id": 0, "trail": Merge([n])})
            sent.append(n)

    def let_writes_commit():
        wanted = len(sent) + 30
        eventually(lambda: op.value("select count(*) from items") >= wanted, "writes go on")

    op("alias", "orders", "--table", "purchases", "--column", "total=amount")
    with op.serving(), ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            for migration in ("alter table orders rename total to amount", "alter table orders rename to purchases"):
                let_writes_commit()
                op.sql(migration)
            let_writes_commit()
        finally:
            stop.set()
        writing.result()
        for db in producers:
            db.flush(30)
    assert op.sql("select id, amount from purchases order by id") == [*((n - 1, n) for n in sent), (sent[-1], 0)]
    assert op.value("select trail from purchases where id = 0") == [{}, *sent]
    assert all(alias["last_needed_at"] for alias in op.json("status")["aliases"])


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize(
    ("migration", "table", "column"),
    [("rename total to amount", "orders", "amount"), ("rename to purchases", "purchases", "total")],
)
def test_after_a_rename_writes_are_held_in_order_until_the_command_that_status_gives(
    operate, queue, migration, table, column
):
    op = operate(ORDERS, queue=queue)
    db = op.stack.producer()
    with op.serving():
        db.insert("orders", {"id": 0, "total": 0}).wait(20)
        op.sql(f"alter table orders {migration}")
        db.insert("orders", {"id": 1, "total": 1})
        db.insert("items", {"order_id": 1})
        db.update(table, {column: 2}, where={"id": 1})
        op(*shlex.split(suggested_command(op))[1:])
        db.flush(20)
    assert op.sql(f"select {column} from {table} join items on order_id = id") == [(2,)]


def test_a_dropped_column_is_left_out_but_never_from_a_where(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    with op.serving():
        db.insert("orders", {"id": 0, "total": 0, "note": "a"}).wait(20)
        op.sql("alter table orders drop note")
        with db.buffered() as buffer:
            buffer.insert_many("orders", [{"note": "b", "id": n, "total": n} for n in range(1, 600)])
            buffer.update_many("orders", [{"id": n, "note": "c"} for n in range(9)])
            buffer.upsert("orders", {"id": 1, "note": "d", "total": Add(5)})
            only_note = buffer.update("orders", {"note": "e"}, where={"id": 1}, returning=["total"])
        op(*shlex.split(suggested_command(op))[1:])
        assert only_note.wait(20) == [{"total": 6}]
        db.delete("orders", where={"id": 1, "note": "never"})
        suggested_command(op)
    assert op.sql("select count(*), sum(total) from orders") == [(600, sum(range(600)) + 5)]


def test_returned_values_stand_ins_and_keys_keep_their_old_names(operate):
    op = operate(ORDERS)
    db = op.stack.producer()
    db.increment("orders", {"total": 1}, where={"id": 1}, create=True, idempotency_key="once")
    op.drain()
    op("alias", "orders", "--table", "purchases", "--column", "id=number")
    op.sql("alter table orders rename id to number; alter table orders rename to purchases")
    db.increment("purchases", {"total": 1}, where={"number": 1}, create=True, idempotency_key="once")
    with db.transaction() as tx:
        tx.insert("items", {"order_id": tx.insert("orders", {"id": 2}, returning=["id"])["id"]})
    op.drain()
    assert (tx.receipt.wait(0), op.sql("table items")) == ([{"id": 2}], [(2,)])
    assert op.value("select total from purchases where number = 1") == 1


@pytest.mark.parametrize("lost", ["execute on function app.used(int)", "usage on schema app"])
@pytest.mark.parametrize("name", ["used", "app.used"])
def test_a_lost_grant_holds_calls_but_any_other_refusal_fails_them(operate, lost, name):
    op = operate("create table t (n int); create schema app")
    role, url = op.stack.service_role()
    body = "begin if n < 0 then raise insufficient_privilege; end if; insert into t values (n); end"
    for signature in ("used(n int)", "used(n int, overload int)", "never(n int)"):
        op.sql(f"""create function app.{signature} returns void language plpgsql as '{body}';
                   revoke execute on function app.{signature} from public""")
    op.sql(f"""alter role {role} set search_path = app, public; grant usage on schema app to {role};
               grant insert on t to {role}; grant execute on function app.used(int), app.used(int, int) to {role}""")
    db = op.stack.producer()
    op.stack.serve("--database-url", url)
    db.call(name, [1]).wait(20)
    op.sql(f"revoke execute on function app.used(int, int) from {role}")
    db.call(name, [-1])
    db.call("never", [2])
    db.flush(20, check=False)
    op.sql(f"grant execute on function app.used(int, int) to {role}; revoke {lost} from {role}")
    receipt = db.call(name, [3])

    def advice():
        return [each["held"] for each in op.json("status")["queues"] if "GRANT" in (each["held"] or "")]

    op.sql(eventually(advice, "the call is held")[0].split("`")[1])
    receipt.wait(20)
    assert op.sql("table t") == [(1,), (3,)]
    assert op.sql("select destination, sqlstate from pgsluice.failed order by id") == [
        (name, "42501"),
        ("never", "42501"),
    ]


@pytest.mark.parametrize("lost", ["usage on sequence t_id_seq", "insert (n) on t", "update (n) on t"])
def test_a_lost_grant_holds_writes_until_the_grant_that_status_gives(operate, lost):
    op = operate("create table t (id serial primary key, n int, never int)")
    role, url = op.stack.service_role()
    op.sql(f"grant select, insert (id, n), update (id, n) on t to {role}; grant usage on t_id_seq to {role}")
    db = op.stack.producer()
    op.stack.serve("--database-url", url)

    def write():
        db.insert("t", {"n": 1})
        db.increment("t", {"n": 1}, where={"id": 1})

    write()
    db.flush(20)  # The bad write would use up the id 1.
    db.insert("t", {"never": 1})
    db.flush(20, check=False)
    op.sql(f"revoke {lost} from {role}")
    write()
    grant = suggested_command(op, "t")
    assert grant in op("doctor", code=1).stdout
    op.sql(grant)
    db.flush(20)
    assert op.sql("select sum(n), (select count(*) from pgsluice.failed) from t") == [(4, 1)]


def test_an_alias_is_checked_audited_exported_and_rolled_back(operate, tmp_path):
    op = operate(ORDERS)
    for arguments, cause in [
        (["ordrs", "--drop", "note"], 'did you mean "orders"'),
        (["orders", "--column", "totl=amount"], 'no column "amount"'),
        (["orders", "--column", "total"], "OLD=NEW"),
        (["orders", "--column", "total=total"], "stands for itself"),
        (["orders", "--remove"], "has no alias"),
        (["orders"], "say what changes"),
    ]:
        assert cause in op.refusal("alias", *arguments)
    op("alias", "public.orders", "--column", "total=amount", "--reason", "tidier")
    op("alias", "public.orders", "--drop", "note", "--table", "purchases")
    declared = op.json("config", "show")["aliases"]
    assert declared == {"public.orders": {"table": "purchases", "columns": {"total": "amount"}, "dropped": ["note"]}}
    assert op.json("config", "history")[0]["reason"] == "tidier"
    op("config", "export", tmp_path / "settings.toml")
    op("config", "rollback", "--yes")
    assert "not needed yet" in op("status").stdout and "purchases" not in op("status").stdout
    op("alias", "public.orders", "--remove")
    assert op.json("status")["aliases"] == []
    op("config", "import", tmp_path / "settings.toml")
    assert op.json("config", "show")["aliases"] == declared


@pytest.mark.parametrize("queue", QUEUES)
def test_evict_takes_dependent_writes_along_or_names_them(operate, queue):
    op = operate(ORDERS + "create table other (n int)", queue=queue)
    db = op.stack.producer()
    op("pause", "orders")
    for n in (1, 2):
        db.insert("orders", {"id": n})
        db.insert("items", {"order_id": n})
    with op.serving():
        db.insert("other", {"n": 1}).wait(20)
        eventually(
            lambda: any(each["behind_pause"] for each in op.json("status")["queues"]), "items wait for the pause"
        )
        assert "2 rows for items will run without" in op("evict", "orders", "--alone", input="n\n", code=1).stderr
        assert "among them 2 rows for items" in op("evict", "orders", "--yes").stdout
        db.update("orders", {"total": 7}, where={"id": 1})
        op("resume", "orders")
        db.flush(20, check=False)
    assert op.sql("select distinct sqlstate from pgsluice.failed") == [("SL100",)]
    op("failed", "retry", "--all", "--yes")
    assert op.sql("select id, total from orders join items on order_id = id order by id") == [(1, 7), (2, None)]


def test_names_follow_chains_in_both_directions_and_stay_in_their_schema():
    aliases = {"a": Alias("b", {"x": "y"}), "b": Alias("c", {"y": "z"}, ("w",)), "s.m": Alias("t.m")}
    assert names_of_table(Name("tenant", "b"), aliases) == [Name("tenant", name) for name in "abc"]
    assert names_of_table(Name("s", "m"), aliases) == [Name("s", "m"), Name("t", "m")]
    assert names_of_table(Name("other", "m"), aliases) == [Name("other", "m")]
    names = names_of_table(Name(None, "c"), aliases)
    assert column_aliases(names, ["y"], aliases) == {"x": "y", "z": "y", "w": None}
    assert column_aliases(names, ["x", "y", "z", "w"], aliases) == {}
    assert names_of_table(Name(None, "a"), {"a": Alias("b"), "b": Alias("a")}) == [Name(None, "a"), Name(None, "b")]


@pytest.mark.parametrize("command", [("config", "rollback"), ("config", "import", "EMPTY"), ("alias", "t", "--remove")])
def test_no_command_removes_a_live_alias_without_asking(operate, command, tmp_path):
    (empty := tmp_path / "empty.toml").write_text('preset = "normal"')
    operator, command = operate("create table t (total int)"), [empty if each == "EMPTY" else each for each in command]
    operator("alias", "t", "--column", "total=amount")
    operator.sql("alter table t rename total to amount")
    assert "total is now amount" in operator(*command, code=1, input="n\n").stderr
    assert "amount" in operator("config", "export").stdout
    operator(*command, "--yes")
    assert "amount" not in operator("config", "export").stdout
