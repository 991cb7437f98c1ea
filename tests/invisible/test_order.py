"""Writes that conflict keep their order, and those that do not still batch."""

from decimal import Decimal

import pytest

from support.twins import drain_here
from support.waiting import eventually

SHOP = """create table orders (id int primary key, state text);
          create table items (order_id int references orders on delete cascade, line int,
              primary key (order_id, line));"""


def test_interleaved_transactions_and_updates_take_few_commits(stack):
    stack.sql(SHOP)
    with stack.producer().buffered() as db:
        for n in range(10_000):
            with db.transaction() as tx:
                tx.insert("orders", {"id": n, "state": "new"})
                for line in range(3):
                    tx.insert("items", {"order_id": n, "line": line})
            db.update("orders", {"state": "paid"}, where={"id": n})
    seen = drain_here(stack)
    assert stack.sql("select state, count(*) from orders join items on order_id = id group by 1") == [("paid", 30_000)]
    assert len(seen.batches) < 60


def test_hot_counters_cost_few_row_updates(stack):
    stack.sql("create table counters (id int primary key, n bigint, money numeric(12, 2))")
    with stack.producer().buffered() as db:
        for n in range(100_000):
            db.increment("counters", {"n": n % 7 - 2, "money": Decimal("0.01")}, where={"id": n % 10}, create=True)
    seen = drain_here(stack)
    assert stack.sql("select sum(n), sum(money) from counters") == [(sum(n % 7 - 2 for n in range(100_000)), 1000)]
    assert seen.forms == {"merged": 100_000}
    versions = "select n_tup_upd from pg_stat_user_tables where relname = 'counters' and n_tup_upd > 0"
    assert eventually(lambda: stack.sql(versions), "the statistics are in")[0][0] <= 20 * len(seen.batches) < 1000


@pytest.mark.parametrize("create", [False, True])
def test_a_merged_counter_overflows_where_it_would_have_alone(twins, create):
    def writes(db):
        for amount in [1, 30_000, -30_000, 1, 1]:
            db.increment("t", {"n": amount}, where={"id": 1}, create=create)

    ddl = "create table t (id int primary key, n int2); insert into t values (1, 10000)"
    assert twins.check(ddl, writes) == ["22003"]


@pytest.mark.parametrize(
    ("column", "dropped"),
    [("text not null", None), ("varchar(2)", "long"), ("text check (x <> 'no')", "no"), ("text", "\0")],
)
def test_an_overwritten_value_still_fails(twins, column, dropped):
    rows = [{"id": 1, "x": value} for value in ["a", "b", dropped, "c", "d"]]
    assert (
        len(twins.check(f"create table t (id int primary key, x {column})", lambda db: db.upsert_many("t", rows))) == 1
    )


def test_an_overwritten_value_too_large_for_an_index_still_fails(twins):
    large = "".join(f"{hash((n, 1)):x}" for n in range(900))
    rows = [{"id": 1, "x": value} for value in ["a", "b", large, "c"]]
    ddl = "create table t (id int primary key, x text); create index on t (x)"
    assert twins.check(ddl, lambda db: db.upsert_many("t", rows)) == ["54000"]


def test_a_parent_cannot_be_deleted_just_because_its_child_is_next(twins):
    ddl = """create table t (id int primary key, up int references t);
             insert into t select n, nullif(n - 1, 0) from generate_series(1, 9) n"""
    assert twins.check(ddl, lambda db: db.delete_many("t", [{"id": n} for n in range(1, 10)])) == ["23503"] * 8


def test_a_trigger_that_reads_its_table_sees_every_earlier_write(stack):
    stack.sql("""create table ledger (id int primary key, balance int);
                 create function run() returns trigger language plpgsql as $$ begin
                     perform pg_sleep(0.001);
                     new.balance := 1 + coalesce((select max(balance) from ledger), 0); return new; end $$;
                 create trigger run before insert on ledger for each row execute function run()""")
    with stack.producer().buffered() as db:
        for n in range(1, 1201):
            db.insert("ledger", {"id": n})
    stack.drain()
    assert stack.value("select count(*) from ledger where balance = id") == 1200


def test_a_trigger_that_rewrites_the_key_keeps_the_order(twins):
    ddl = """create table t (k text primary key, n int);
             create function fold() returns trigger language plpgsql as 'begin new.k := lower(new.k); return new; end';
             create trigger fold before insert on t for each row execute function fold()"""

    def writes(db):
        for n in range(6):
            db.update("t", {"n": -1}, where={"k": f"k{n}"})
            db.insert("t", {"k": f"K{n}", "n": 0})
            db.update("t", {"n": 1}, where={"k": f"k{n}"})

    assert twins.check(ddl, writes) == []


def test_a_transaction_may_rely_on_deferral_but_a_later_message_cannot_rescue_it(twins):
    ddl = """create table t (id int primary key, seat int unique deferrable initially deferred);
             insert into t values (1, 1), (2, 2)"""

    def writes(db):
        with db.transaction() as swap:
            swap.update("t", {"seat": 2}, where={"id": 1})
            swap.update("t", {"seat": 1}, where={"id": 2})
        db.update("t", {"seat": 1}, where={"id": 1})
        db.update("t", {"seat": 5}, where={"id": 2})

    assert twins.check(ddl, writes) == ["23505"]


def test_a_deferrable_index_is_checked_after_each_upsert(twins):
    rows = [{"id": 2, "seat": 1}, {"id": 1, "seat": 9}, {"id": 3, "seat": 3}, {"id": 4, "seat": 4}]
    ddl = "create table t (id int primary key, seat int unique deferrable); insert into t values (1, 1)"
    assert twins.check(ddl, lambda db: db.upsert_many("t", rows)) == ["23505"]


def test_a_deferred_trigger_sees_the_end_of_its_own_transaction(twins):
    ddl = """create table t (n int); create table seen (total int);
             create function note() returns trigger language plpgsql as
                 'begin insert into seen select sum(n) from t; return null; end';
             create constraint trigger note after insert on t initially deferred for each row execute function note()"""

    def writes(db):
        for _ in range(3):
            with db.transaction() as tx:
                tx.insert_many("t", [{"n": 1}, {"n": 10}])

    assert twins.check(ddl, writes) == []


def test_a_child_before_its_parent_fails_within_one_transaction(twins):
    def writes(db):
        db.insert("orders", {"id": 1})
        with db.transaction() as tx:
            tx.insert("items", {"order_id": 2, "line": 1})
            tx.insert("orders", {"id": 2})

    assert twins.check(SHOP, writes) == ["23503"]


def test_generated_values_reach_children_of_every_generation(twins):
    ddl = """create table a (id int primary key, code text generated always as ('c' || id) stored unique, at date);
             create table b (id numeric primary key, code text references a (code), at date)"""

    def writes(db):
        for n in range(300):
            with db.transaction() as tx:
                top = tx.insert("a", {"id": n % 290, "at": "2031-01-02"})
                middle = tx.insert("b", {"id": n, "code": top["code"], "at": top["at"]})
                tx.update("b", {"at": None if n % 2 else top["at"]}, where={"id": middle["id"]})

    assert twins.check(ddl, writes) == ["23505"] * 10


def test_one_generated_id_serves_many_children_and_a_chain_of_one_shape(twins):
    def writes(db):
        with db.transaction() as tx:
            root = link = tx.insert("t", {"id": 0, "up": None})
            tx.insert_many("t", [{"id": n, "up": root["id"]} for n in range(1, 300)])
            for n in range(300, 305):
                link = tx.insert("t", {"id": n, "up": link["id"]})

    assert twins.check("create table t (id int primary key, up int references t)", writes) == []


def test_a_table_that_was_replaced_keeps_its_order_with_its_view(twins):
    ddl = "create table t (id int primary key, n int); create view v as select * from t"
    twins.check(ddl, lambda db: db.insert("t", {"id": 1}))

    def writes(db):
        db.insert("t", {"id": 1, "n": 1})
        db.update("v", {"n": 2}, where={"id": 1})

    assert twins.check(ddl, writes) == []
