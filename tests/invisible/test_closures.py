"""What the service proves about each kind of code, from a real catalog: how it packs writes, and what they reach."""

import anyio
import psycopg
import pytest

from pgsluice.wire.names import Name
from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.closure import Packing
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.load import load_for_tool
from pgsluice_writer.statement.binding import bind
from pgsluice_writer.statement.effects import must_follow
from support import Stack
from support.code import function, trigger

SET, EACH, ALONE = Packing
TABLES = """drop schema public cascade; create schema public;
            create table t (id int primary key, n int, at timestamptz); create table far (id int, n int);"""
COUNT_FAR = "create function count_far(int) returns int language sql stable as 'select count(*)::int from far';"
MID = "create table mid (id int, n int);"
WRITE_MID = trigger("after insert", "t", "insert into mid (id) values (1); return null")


STAMP = trigger("before insert", "t", "new.at := now(); return new", "a")


def before(body):
    return trigger("before insert", "t", f"{body}; return new")


# Each has the packing of an insert into `t`, and whether that insert must follow a write to `far`.
CASES = {
    "no code": ("", SET, False),
    "a stamp": (before("/* stamp */ new.at := now()"), SET, False),
    "a stamp on a copy of the row": (
        """create function f() returns trigger language plpgsql as
               'declare _new record; begin _new := NEW; _new."at" = NOW(); return _new; end';
           create trigger f before insert on t for each row execute function f()""",
        SET,
        False,
    ),
    "a stamp unless the write has one": (
        before("if new is distinct from old and new.at is not distinct from old.at then new.at := now(); end if"),
        SET,
        False,
    ),
    "a stamp beside a trigger that ignores it": (STAMP + before("new.n := new.id"), SET, False),
    "a stamp that another trigger uses": (STAMP + before("new.n := extract(second from new.at)"), ALONE, False),
    "a stamp that a later trigger copies": (
        STAMP + trigger("after insert", "t", "insert into far values (1, extract(second from new.at)); return null"),
        ALONE,
        True,
    ),
    "a rule that notifies": ("create rule r as on insert to t do also notify changes", ALONE, False),
    "the time as text": ("alter table t alter at set default 'now'::text::timestamptz", ALONE, False),
    "a rounded time in a key": ("alter table t add x timestamptz(3) unique default now()", ALONE, False),
    "a time that is rounded more than its column": (
        "alter table t alter at set default now()::timestamptz(0)",
        ALONE,
        False,
    ),
    "a time in another zone": ("alter table t add x timestamp default timezone('CET', now())", ALONE, False),
    "a local time taken for UTC": ("alter table t alter at set default timezone('utc', localtimestamp)", ALONE, False),
    "a comment that names a table": (before("new.n := 1 -- from far\n"), SET, False),
    "a function of the row": (
        function("twice(n int)", "return 2 * n", "int") + before("new.n := twice(1)"),
        SET,
        False,
    ),
    "chance and sleep": (before("new.n := random() * 9; perform pg_sleep(0), gen_random_uuid()"), SET, False),
    "a function that claims to be immutable": (
        COUNT_FAR.replace("stable", "immutable") + before("new.n := count_far(1)"),
        SET,
        False,
    ),
    "a total": (before("update far set n = n + 1"), EACH, True),
    "a chain of functions": (
        COUNT_FAR + function("g()", "return count_far(1)", "int") + before("new.n := g()"),
        EACH,
        True,
    ),
    "a view that calls a function": (
        COUNT_FAR + "create view v as select count_far(1) n;" + before("new.n := (select n from v)"),
        EACH,
        True,
    ),
    "a kind of expression that is not on the list": (
        "create view v as select n from far tablesample system (50);" + before("new.n := (select n from v)"),
        ALONE,
        True,
    ),
    "a materialized view": (
        "create materialized view m as select * from far;" + before("refresh materialized view m"),
        ALONE,
        True,
    ),
    "an operator": (
        COUNT_FAR + "create operator ### (rightarg = int, function = count_far);" + before("new.n := ### 1"),
        EACH,
        True,
    ),
    "a cast": (
        """create type tally as (n int);
           create function to_tally(int) returns tally language sql as 'select count(*)::int from far';
           create cast (int as tally) with function to_tally(int);"""
        + before("new.n := (new.id::tally).n"),
        EACH,
        True,
    ),
    "a domain of a domain": (
        COUNT_FAR + "create domain a as int check (count_far(value) < 9); create domain b as a; alter table t add x b",
        EACH,
        True,
    ),
    "a policy of a table that is read": (
        MID
        + "alter table mid enable row level security; create policy p on mid using (id in (select id from far));"
        + before("perform from mid"),
        EACH,
        True,
    ),
    "a check of a table that is written": (
        COUNT_FAR + MID + "alter table mid add check (count_far(id) < 9);" + WRITE_MID,
        EACH,
        True,
    ),
    "a default behind a view": (
        """create table low (id int, at timestamptz default now()); create view mid as select id from low;"""
        + WRITE_MID,
        ALONE,
        False,
    ),
    "a trigger behind a cascade": (
        "create table mid (id int primary key); create table low (id int references mid on delete cascade);"
        + trigger("after delete", "low", "delete from far; return null", "g")
        + before("delete from mid"),
        EACH,
        True,
    ),
    "a deferred trigger": (trigger("after insert", "t", "return null", kind="constraint trigger"), ALONE, False),
    "a logged time": (before("insert into far values (extract(second from now()))"), ALONE, True),
    "a time in a string": (
        before("new.n := extract(second from 'now'::text::timestamptz); new.id := new.n"),
        ALONE,
        False,
    ),
    "a temporary table": (before("create temp table if not exists seen (n int)"), ALONE, False),
    "an advisory lock": (before("perform pg_try_advisory_xact_lock(1)"), ALONE, False),
    "the transaction's id": (before("new.n := txid_current()"), ALONE, False),
    "a notification": (before("notify changes"), ALONE, False),
    "a setting in a helper": (
        function("g()", "perform set_config('app.actor', 'x', true)") + before("perform g()"),
        ALONE,
        False,
    ),
    "a handler": (before("begin new.n := 1; exception when others then null; end"), ALONE, False),
    "a change to constraints": (before("set constraints all deferred"), ALONE, False),
    "dynamic SQL": (before("execute 'select 1'"), ALONE, True),
    "a built-in that runs a query": (before("perform query_to_xml('select 1', true, true, '')"), ALONE, True),
}


@pytest.fixture(scope="module")
def shared_stack(postgres):
    with Stack(postgres) as stack:
        yield stack


def inserts_into(stack, *names):
    async def load():
        async with await psycopg.AsyncConnection.connect(stack.database_url, autocommit=True) as connection:
            return await load_for_tool(connection, [Name(None, name) for name in names], Declared())

    return [bind(Shape("insert", name, ("id",)), table) for name, table in anyio.run(load).items()]


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_code(shared_stack, case):
    ddl, packing, reaches_far = CASES[case]
    shared_stack.sql(TABLES + ddl)
    t, far = inserts_into(shared_stack, "t", "far")
    assert (t.need.packing, must_follow(far.effects, t.effects) is not None) == (packing, reaches_far), t.need.reason


@pytest.mark.parametrize(
    "ddl",
    [
        trigger("before delete", "t", "assert old.n > 0; return old"),
        trigger("before insert", "t", "new.id := abs(new.id); return new"),
        trigger("before update", "t", "if new = old then return old; end if; return new"),
        """create extension moddatetime; alter table t add born timestamptz unique;
           create trigger m before update on t for each row execute function moddatetime(at)""",
    ],
    ids=["a guard on deletes", "a trigger on inserts", "a trigger that returns the old row", "moddatetime"],
)
def test_updates_keep_their_set_statements_beside_triggers_that_change_no_key(shared_stack, ddl):
    shared_stack.sql(TABLES + ddl)
    [insert] = inserts_into(shared_stack, "t")
    assert bind(Shape("update", insert.shape.table, ("n",), ("id",)), insert.table).need.packing == SET


def test_two_tables_keep_their_order_only_if_either_may_write_what_they_share(shared_stack):
    shared_stack.sql(TABLES + MID + before("perform from far"))
    shared_stack.sql(trigger("before insert", "mid", "perform from far; return new", "g"))
    assert must_follow(*(each.effects for each in inserts_into(shared_stack, "t", "mid"))) is None
    shared_stack.sql(trigger("before insert", "mid", "delete from far; return new", "h"))
    assert must_follow(*(each.effects for each in inserts_into(shared_stack, "t", "mid"))) is not None
