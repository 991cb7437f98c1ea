"""The service notices each change that matters to a table, and loads again only what has changed."""

import threading

import anyio
import pytest

from pgsluice import WaitTimeout
from pgsluice.wire.names import Name
from pgsluice_coordinator.leader import tables
from pgsluice_writer.catalog import graph
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.load import find_changed, load_destinations
from support import Stack, eventually
from support.code import function, trigger
from support.twins import configure, drain_here, installation_of, serve_here

SCHEMA = (
    """create table root (id int primary key); create table plans (id int primary key, root int);
       create table t (id int primary key, code varchar(5) default 'a', plan int references plans);
       create table child (t int references t, n int unique); create table stranger (id int primary key);
       create table log (n int); create schema other;"""
    + function("helper()", "perform from missing; perform from other.absent")
    + trigger("before update", "t", "perform helper(); insert into log values (1); return new")
)
CHANGES = [
    "alter table t add extra int",
    "alter table t alter code type varchar(9)",
    "alter table t alter code set default 'b'",
    "alter table t alter code set not null",
    "alter table t add check (id > 0)",
    "create unique index on t (code)",
    "alter table t enable row level security",
    "alter table t disable trigger f",
    "create trigger g after delete on t for each row execute function f()",
    "create rule r as on delete to t do also notify x",
    "create table heir () inherits (t)",
    "alter table t rename to u",
    "grant select on t to public",
    "alter table stranger add t int references t",
    "alter table plans add foreign key (root) references root",
    "create table grandchild (n int references child (n))",
    "alter table log add check (n > 0)",
    "create or replace function helper() returns void language sql as 'select'",
    "create table missing (n int)",
    "create table other.absent (n int)",
]
NO_CHANGES = [
    "alter table stranger add plan int references plans",
    "create schema tenant; create table tenant.t (plan int references plans); create table tenant.log (n int)",
    "create table other.missing (n int)",
    "analyze t",
]


@pytest.fixture(scope="module")
def installed(postgres):
    with Stack(postgres) as stack:
        drain_here(stack)
        yield stack


@pytest.mark.parametrize("ddl", CHANGES + NO_CHANGES)
def test_a_fingerprint_changes_just_when_something_that_it_rests_on_does(installed, ddl):
    async def is_noticed():
        async with installation_of(installed).connection() as connection:
            described = await load_destinations(connection, "pgsluice", [Name(None, "t")], Declared())
            installed.sql(ddl)
            return bool(await find_changed(connection, "pgsluice", described))

    installed.sql("drop schema if exists public, other, tenant cascade; create schema public;" + SCHEMA)
    assert anyio.run(is_noticed) == (ddl in CHANGES)


def tenant(number):
    return f"""create schema t{number};
        create table t{number}.a (id int primary key, plan int references public.plans on delete cascade);
        create table t{number}.log (n int);
        create function t{number}.f() returns trigger language plpgsql set search_path = t{number}
            as 'begin insert into log values (new.id); return new; end';
        create trigger f before insert on t{number}.a for each row execute function t{number}.f();"""


@pytest.fixture
def loaded(monkeypatch):
    names, load = [], tables.load_destinations

    def noting(connection, schema, keys, *settings):
        names.extend(map(str, keys))
        return load(connection, schema, keys, *settings)

    monkeypatch.setattr(tables, "load_destinations", noting)
    return names


@pytest.mark.parametrize("most_descendants", [2, 500], ids=["a hub", "an ordinary parent"])
def test_a_new_tenant_leaves_the_other_tenants_as_they_are(any_stack, loaded, monkeypatch, most_descendants):
    monkeypatch.setattr(graph, "MAX_DESCENDANTS", most_descendants)
    any_stack.sql(
        "create table plans (id int primary key); insert into plans values (1);" + "".join(map(tenant, range(3)))
    )
    db = any_stack.producer()
    with serve_here(any_stack):
        for newest in range(3, 6):
            any_stack.sql(tenant(newest))
            for number in range(newest + 1):
                db.insert(f"t{number}.a", {"id": newest, "plan": 1})
            db.insert("plans", {"id": newest})
            db.flush(20)
        db.insert("t5.a", {"id": 9, "plan": 1})
        db.delete("plans", where={"id": 1}).wait(20)
    assert sorted(name for name in loaded if name != "plans") == [f"t{number}.a" for number in range(6)]
    assert loaded.count("plans") == (1 if most_descendants == 2 else 3)
    assert any_stack.sql("select n from t5.log order by 1") == [(5,), (9,)] and not any_stack.sql("select 1 from t5.a")


def test_a_functions_own_search_path_is_followed_and_joins_no_other_tenant(stack):
    stack.sql("create table plans (id int primary key);" + tenant(1) + tenant(2))
    configure(stack, paused=("t1.log",))
    db = stack.producer()
    db.insert("t1.log", {"n": 0})
    behind, free = db.insert("t1.a", {"id": 1}), db.insert("t2.a", {"id": 1})
    drain_here(stack)
    free.wait(0)
    with pytest.raises(WaitTimeout):
        behind.wait(0)


def test_a_write_does_not_pass_one_whose_table_has_gained_a_trigger(any_stack):
    """Only the older write's table has changed, so the newer write's own check would find nothing."""
    any_stack.sql("create table a (n int); create table b (n int)")
    db = any_stack.producer()
    with serve_here(any_stack), any_stack.connect() as gate:
        db.insert("a", {"n": 0}), db.insert("b", {"n": 0})
        db.flush(20)
        any_stack.sql(trigger("before insert", "a", "perform pg_advisory_xact_lock(1); update b set n = 1; return new"))
        gate.execute("select pg_advisory_xact_lock(1)")
        db.insert("a", {"n": 1})
        eventually(lambda: any_stack.sql("select 1 from pg_locks where not granted"), "the first write runs")
        newer = db.update("b", {"n": 2}, where={"n": 1})
        with pytest.raises(WaitTimeout):
            newer.wait(0.3)
        gate.commit()
        db.flush(20)
    assert any_stack.sql("table b") == [(2,)]


@pytest.mark.parametrize("since", ["its lookup", "another batch's check"])
def test_a_write_does_not_pass_one_whose_table_has_gained_a_trigger_while_it_waited(any_stack, since):
    any_stack.sql("""create table a (id int primary key); insert into a values (1); create table other (n int);
                     create table b (id int primary key, n int); insert into b values (1, 0)""")
    db = any_stack.producer()
    with serve_here(any_stack), any_stack.connect() as gate:
        db.update("b", {"n": 0}, where={"id": 1}).wait(20)
        gate.execute("select from a for update")
        db.update("a", {"id": 1}, where={"id": 1})
        eventually(lambda: any_stack.sql("select 1 from pg_locks where not granted"), "the first write runs")
        if since == "another batch's check":
            db.insert("other", {"n": 0}).wait(20)
        any_stack.sql(trigger("before update", "a", "update b set n = 1; return new"))
        newer = db.update("b", {"n": 2}, where={"id": 1})
        with pytest.raises(WaitTimeout):
            newer.wait(0.3)
        gate.commit()
        db.flush(20)
    assert any_stack.sql("select n from b") == [(2,)]


def test_older_writes_commit_while_a_table_is_being_looked_up_and_newer_ones_wait(stack, monkeypatch):
    stack.sql("create table known (n int); create table fresh (n int)")
    db, started, may_finish, run = stack.producer(), threading.Event(), threading.Event(), tables.Lookup.run

    async def slowly(*arguments):
        started.set()
        await anyio.to_thread.run_sync(may_finish.wait, 30)
        await run(*arguments)

    with serve_here(stack), stack.connect() as gate:
        db.insert("known", {"n": 0}).wait(20)
        monkeypatch.setattr(tables.Lookup, "run", slowly)
        gate.execute("lock table known")
        older = db.insert("known", {"n": 1})
        eventually(lambda: stack.sql("select 1 from pg_locks where not granted"), "the older write runs")
        db.insert("fresh", {"n": 2})
        assert started.wait(20)
        gate.commit()
        older.wait(20)
        with pytest.raises(WaitTimeout):
            db.insert("known", {"n": 3}).wait(0.3)
        may_finish.set()
        db.flush(20)


def test_looking_a_table_up_reads_no_more_when_there_are_many(stack):
    """Each tenant has a table of the same name, which writes have used."""
    drain_here(stack)
    reads = """select sum(pg_stat_get_tuples_returned(oid))::float8 from pg_class
               where relname ~ '^(pg_class|pg_constraint|written)' and relkind in ('r', 'i')"""
    sessions = "select count(*) from pg_stat_activity where datname = current_database() and leader_pid is null"

    async def look_up(tenants):
        async with installation_of(stack).connection() as connection:
            await load_destinations(connection, "pgsluice", [Name(f"t{n}", "a") for n in range(tenants)], Declared())

    def reads_for_each(known, tenants):
        for n in range(known, tenants):
            stack.sql(f"""create schema t{n}; create table t{n}.a (id int primary key);
                          select pgsluice.note_uses('{{t{n}}}', '{{a}}', '{{insert}}', '{{id}}')""")
        eventually(lambda: stack.value(sessions) == 1, "earlier sessions have reported their counts")
        before = stack.value(reads)
        anyio.run(look_up, tenants)
        eventually(lambda: stack.value(sessions) == 1, "the lookup's session has reported its counts")
        return (stack.value(reads) - before) / tenants

    assert reads_for_each(0, 40) > reads_for_each(40, 160)
