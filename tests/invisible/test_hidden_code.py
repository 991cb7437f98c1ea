"""Triggers and defaults that can notice more than the row in front of them."""

from datetime import timedelta

import pytest

from support import require_extension
from support.code import trigger
from support.twins import drain_here


def test_a_trigger_may_create_partitions(twins):
    route = """execute format('create table if not exists t_%s () inherits (t)', new.part);
               execute format('insert into t_%s values ($1.*)', new.part) using new; return null"""
    rows = [{"part": n % 3, "n": n} for n in range(50)]
    ddl = "create table t (part int, n int);" + trigger("before insert", "t", route)
    assert twins.check(ddl, lambda db: db.insert_many("t", rows)) == []


@pytest.mark.parametrize("action", ["delete", "update"])
def test_a_trigger_behind_a_cascade_keeps_its_order(twins, action):
    ddl = """create table users (id int primary key); create table posts (id int primary key, n int);
             create table likes (who int references users on delete cascade on update cascade,
                                 post int references posts);
             insert into users select generate_series(1, 40); insert into posts values (1, 40);
             insert into likes select id, 1 from users;"""
    ddl += trigger(f"after {action}", "likes", "update posts set n = n - 1 where id = old.post; return null")

    def writes(db):
        for n in range(1, 41):
            if action == "delete":
                db.delete("users", where={"id": n})
            else:
                db.update("users", {"id": -n}, where={"id": n})
            if n % 15 == 0:
                db.update("posts", {"n": n}, where={"id": 1})

    assert twins.check(ddl, writes) == []


def test_a_currval_default_finds_its_own_parent(twins):
    def writes(db):
        for _ in range(5):
            with db.transaction() as tx:
                tx.insert("o", {"n": 1})
                tx.insert("i", {"n": 1})

    ddl = "create table o (id serial primary key, n int); create table i (o int default currval('o_id_seq'), n int)"
    assert twins.check(ddl, writes) == []


@pytest.mark.parametrize(
    "body",
    [
        "new.seen := coalesce(current_setting('app.actor', true), ''); perform set_config('app.actor', 'x', true)",
        "new.seen := old.seen || (old.xmin::text = txid_current()::text)",
        "perform set_config('search_path', 'nowhere', true)",
    ],
)
def test_one_writes_transaction_state_does_not_reach_the_next(twins, body):
    ddl = "create table t (id int primary key, n int, seen text); insert into t values (1, 0, '');"
    ddl += trigger("before update", "t", body + "; return new")
    assert twins.check(ddl, lambda db: db.update_many("t", [{"id": 1, "n": n} for n in range(5)])) == []


def test_a_deferred_trigger_on_a_table_that_a_trigger_writes(twins):
    ddl = "create table t (n int); create table lines (n int); create table seen (n int);"
    ddl += trigger("after insert", "t", "insert into lines values (1); insert into lines values (2); return null")
    ddl += trigger(
        "after insert", "lines", "insert into seen select count(*) from lines; return null", "g", "constraint trigger"
    )
    assert twins.check(ddl, lambda db: db.insert_many("t", [{"n": 1}] * 2)) == []


def test_rows_that_a_trigger_keys_by_the_time_do_not_collide(stack):
    stack.sql("create table t (n int, at timestamptz, primary key (n, at));")
    stack.sql(trigger("before insert", "t", "new.at = now(); return new"))
    stack.producer().insert_many("t", [{"n": 1}] * 20, on_conflict="ignore")
    drain_here(stack)
    assert stack.value("select count(*) from t") == 20


@pytest.mark.parametrize(
    "columns",
    [
        "id text primary key default 'u_' || gen_random_uuid()",
        "id bigserial, at timestamptz default now(), primary key (id, at)",
        "day date default current_date, unique (email, day)",
    ],
)
def test_common_defaults_in_a_key_still_batch(stack, columns):
    stack.sql(f"create table t (email text unique, {columns})")
    stack.producer().insert_many("t", [{"email": str(n)} for n in range(500)], on_conflict="ignore")
    assert drain_here(stack).forms == {"unnest": 500}


def test_a_partitions_own_not_null_is_not_merged_away(twins):
    ddl = """create table t (id int primary key, n int) partition by range (id); create table t1 partition of t default;
             insert into t values (1, 0); alter table t1 alter n set not null"""
    rows = [{"id": 1, "n": n} for n in [1, None, 2, 3, 4, 5]]
    assert twins.check(ddl, lambda db: db.update_many("t", rows)) == ["23502"]


def test_a_value_that_postgis_refuses_is_a_bad_write_and_no_outage(twins):
    require_extension(twins.stack.database_url, "postgis")
    for connection in (twins.batched, twins.alone):
        connection.execute("create extension if not exists postgis schema extensions")
    ddl = "create table t (g geometry, web geometry generated always as (st_transform(g, 3857)) stored)"
    rows = [{"g": "POINT(1 1)"}, {"g": "SRID=4326;POINT(1 1)"}]
    assert twins.check(ddl, lambda db: db.insert_many("t", rows)) == ["XX000"]


def test_a_key_is_widened_while_copy_is_in_use(twins):
    twins.check("create table t (id int primary key)", lambda db: db.insert_many("t", [{"id": n} for n in range(300)]))
    twins.batched.execute("alter table t alter id type bigint")
    twins.stack.producer().insert_many("t", [{"id": -n} for n in range(1, 301)]).wait(30)
    assert twins.batched.execute("select count(*) from t").fetchall() == [(600,)]


def test_an_interval_can_be_incremented(stack):
    stack.sql("create table t (id int, spent interval); insert into t values (1)")
    stack.producer().increment("t", {"spent": timedelta(hours=1)}, where={"id": 1})
    drain_here(stack)
    assert stack.value("select spent from t") == timedelta(hours=1)
