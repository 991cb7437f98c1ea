"""Every kind of table, and any legal name."""

import pytest

from pgsluice_writer.commit import execute, together
from support.twins import drain_here

COLUMNS = "(id int primary key, n int default 7)"
KINDS = {
    "unlogged": f"create unlogged table t {COLUMNS}",
    "partitioned, with a gap": f"""create table t {COLUMNS} partition by range (id);
        create table t1 partition of t for values from (0) to (150);
            create table t2 partition of t for values from (160) to (999)""",
    "a trigger on one partition": f"""create table t {COLUMNS} partition by range (id); create table log (n bigint);
        create table t1 partition of t default;
        create function f() returns trigger language plpgsql as
            'begin insert into log select count(*) from t; return null; end';
        create trigger f after insert or update on t1 for each row execute function f()""",
    "inherited": f"create table t {COLUMNS}; create table heir () inherits (t); insert into heir values (3, 3), (3, 4)",
    "view with a check": f"create table b {COLUMNS}; create view t as select * from b where n < 250 with check option",
    "view with a trigger": f"""create table b {COLUMNS}; create view t as select * from b;
        create function f() returns trigger language plpgsql as
            'begin insert into b values (-new.id, 0); return new; end';
        create trigger f instead of insert on t for each row execute function f()""",
    "rule": f"""create table t {COLUMNS}; create table log (n bigint);
        create rule r as on insert to t do also insert into log select count(*) from t""",
    "statement trigger": f"""create table t {COLUMNS}; create table log (n int);
        create function f() returns trigger language plpgsql as 'begin insert into log values (1); return null; end';
        create trigger f before insert or update or delete on t execute function f()""",
    "trigger that skips rows": f"""create table t {COLUMNS};
        create function f() returns trigger language plpgsql as
            'begin return case when new.n % 2 = 0 then new end; end';
        create trigger f before insert or update on t for each row execute function f()""",
    "trigger that needs its own transaction": f"""create table t {COLUMNS};
        create function f() returns trigger language plpgsql as
            'begin if new.id < 4 then create temp table once (n int) on commit drop; end if; return new; end';
        create trigger f before update on t for each row execute function f()""",
    "default that reads the table": """create table t (id int primary key, n int, rank int);
        create function f() returns int language sql stable as 'select count(*) from t';
        alter table t alter rank set default f()""",
    "always identity": "create table t (id int generated always as identity primary key, n int)",
    "generated": "create table t (id int primary key, n int, half int generated always as (100 / (n - 5)) stored)",
    "exclusion": "create table t (id int primary key, n int, exclude using gist (int4range(n, n + 2) with &&))",
    "materialized view": "create materialized view t as select 1 id, 1 n",
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table(twins, kind):
    def writes(db):
        db.insert_many("t", [{"id": n, "n": n} for n in range(260)])
        db.update_many("t", [{"id": n % 9, "n": n} for n in range(20)], key="id")
        db.upsert_many("t", [{"id": n * 30, "n": n} for n in range(12)], key="id")
        db.delete_many("t", [{"id": n} for n in range(5, 15)])
        db.insert("t", {"id": 900})

    twins.check(KINDS[kind], writes)


def test_a_partition_and_its_parent_are_one_table(twins):
    def writes(db):
        for n in range(20):
            db.upsert("t" if n % 2 else "t1", {"id": 1, "n": n})

    assert twins.check(KINDS["partitioned, with a gap"], writes) == []


@pytest.mark.parametrize(
    "name", ["a.b", 'q"', "%s%%", "$1", "a,b@c:{d}", "é😀", " ", "t", "u", "x" * 63, "a\nb", "hit"]
)
def test_any_legal_name(twins, name):
    quoted = '"' + name.replace('"', '""') + '"'
    table = ("public", name)

    def writes(db):
        db.insert_many(table, [{"id": n, name: n} for n in range(210)])
        db.update_many(table, [{"id": n, name: -n} for n in range(9)])
        db.upsert_many(table, [{"id": n, name: 1000} for n in range(5, 15)], if_newer=name)
        db.delete_many(table, [{name: n} for n in range(20, 30)])
        with db.transaction() as tx:
            tx.insert(table, {"id": 500, name: tx.insert(table, {"id": 501, name: 3})[name]})

    assert twins.check(f"create table {quoted} (id int primary key, {quoted} int)", writes) == []


@pytest.mark.parametrize("on_conflict", [None, "ignore"])
def test_rows_keyed_by_the_time_do_not_collide_in_a_batch(stack, on_conflict):
    stack.sql("create table t (sensor int, at timestamptz default now(), primary key (sensor, at))")
    stack.producer().insert_many("t", [{"sensor": 1}] * 20, on_conflict)
    stack.drain()
    assert stack.sql("select (select count(*) from t), count(*) from pgsluice.failed") == [(20, 0)]


def test_a_trigger_added_while_running_sees_each_write(twins):
    rows = [{"id": 1, "n": n} for n in range(10)]
    twins.check(f"create table t {COLUMNS}", lambda db: db.upsert_many("t", rows))
    twins.batched.execute("""create table log (n int);
        create function f() returns trigger language plpgsql as
            'begin insert into log values (new.n); return null; end';
        create trigger f after update on t for each row execute function f()""")
    twins.stack.producer().upsert_many("t", rows).wait(30)
    assert twins.batched.execute("select array_agg(n) from log").fetchall() == [(list(range(10)),)]


def test_row_level_security_applies_to_bulk_inserts(stack):
    role = f"writer_{stack.database}"
    stack.sql(f"""create role {role} login; grant create on database {stack.database} to {role};
                  create table t (id int, tenant text); grant insert on t to {role};
                  alter table t enable row level security; create policy mine on t with check (tenant = 'us')""")
    stack.env["PGSLUICE_DATABASE_URL"] += ("&" if "?" in stack.database_url else "?") + f"user={role}"
    stack.producer().insert_many("t", ({"id": n, "tenant": "them" if n == 900 else "us"} for n in range(1000)))
    stack.drain()
    assert stack.sql("select tenant, count(*) from t group by 1") == [("us", 999)]
    assert stack.sql("select sqlstate, payload -> 'values' ->> 'id' from pgsluice.failed") == [("42501", "900")]


def test_a_row_that_moves_into_a_partition_meets_its_unique_index(twins):
    ddl = """create table t (id int, part int, code int) partition by list (part); create index on t (id);
             create table t0 partition of t for values in (0); create table t1 partition of t for values in (1);
             create unique index on t1 (code); insert into t select n, 0, n / 2 from generate_series(0, 99) n"""
    moves = [{"id": n, "part": 1} for n in reversed(range(100))]
    assert twins.check(ddl, lambda db: db.update_many("t", moves, key="id")) == ["23505"] * 50


def test_copy_checks_the_domain_of_a_column_that_is_left_out(twins):
    ddl = "create domain needed as text not null; create table t (n int, label needed)"
    assert twins.check(ddl, lambda db: db.insert_many("t", [{"n": n} for n in range(300)])) == ["23502"] * 300


def test_array_columns_get_set_statements(stack):
    stack.sql("create table t (id int primary key, tags text[], sizes int[])")
    db = stack.producer()
    db.insert_many("t", [{"id": n, "tags": ["a", 'b"', None], "sizes": []} for n in range(100)])
    db.update_many("t", [{"id": n, "sizes": [n, None]} for n in range(100)])
    db.upsert_many("t", [{"id": n, "tags": [str(n), "NULL"]} for n in range(50)])
    assert "reference" not in drain_here(stack).forms
    assert stack.sql("select tags, sizes from t where id in (49, 50) order by id") == [
        (["49", "NULL"], [49, None]),
        (["a", 'b"', None], [50, None]),
    ]


@pytest.mark.parametrize(
    ("module", "name"), [(execute, "unnest_command"), (execute, "copy_data"), (execute, "rounds"), (together, "plan")]
)
def test_a_bug_in_a_fast_form_costs_only_speed(twins, monkeypatch, caplog, module, name):
    def writes(db):
        db.insert_many("t", [{"id": n, "n": 0} for n in range(600)])
        db.update_many("t", [{"id": n % 7, "n": n} for n in range(300)])

    monkeypatch.setattr(module, name, lambda *_: {}["a private value"])
    assert twins.check("create table t (id int primary key, n int)", writes) == []
    assert "raised KeyError, which is a bug in pgsluice" in caplog.text
