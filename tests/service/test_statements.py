"""`execute`, where it meets the rest of the product. `invisible/test_differential_sql.py` compares its results."""

import asyncio
import json
import logging
from datetime import date
from decimal import Decimal

import psycopg
import pytest
from psycopg import sql
from psycopg.types.numeric import Int8

from pgsluice import AsyncProducer, InvalidWrite, WaitTimeout, WriteFailed
from pgsluice.testing import ImmediateProducer, RecordingProducer, Write
from pgsluice.wire.queries import shape_of
from pgsluice_writer.commit import parsing
from support.twins import drain_here, serve_here
from support.waiting import eventually

SITE = """create table posts (
              id int primary key, code text unique, likes int default 0 check (likes >= 0), at timestamptz);
          insert into posts select g, 'c' || g from generate_series(0, 9) g;
          create table views (id bigserial primary key, post int, n int, at timestamptz default now())"""
LIKE = "update posts set likes = likes + %s where id = %s"
VIEW = "insert into views (post, n) select id, %s from posts where code = %s"


@pytest.fixture
def site(any_stack):
    any_stack.sql(SITE)
    return any_stack


@pytest.mark.parametrize(
    ("query", "params", "words"),
    [
        (LIKE, [1], "2 placeholders, but 1 values"),
        (LIKE, {"a": 1}, "not from a dict"),
        (LIKE, "ab", "not a str"),
        ("update posts set likes = %(n)s", [1], "from a dict"),
        ("update posts set likes = %(n)s", {"m": 1}, "no value for the placeholder 'n'"),
        ("update posts set likes = %(n)s where id = %s", {"n": 1}, "both"),
        ("update posts set likes = likes % 2 where id = %s", [1], "%% for a per cent sign"),
        ("update posts set likes = %s", [object()], "argument 1 is a object"),
        ("update posts set code = 'open", None, "not closed"),
        ("update posts set code = '\0'", None, "NUL"),
        ("update posts set likes = 1 --" + "x" * 70_000, None, "64 KiB"),
        ("select 1", None, "not an INSERT"),
        ("explain analyze delete from posts", None, "not an INSERT"),
        (7, None, "not a int"),
    ],
    ids=range(14),
)
def test_bad_input_raises_at_the_call(query, params, words):
    db = RecordingProducer()
    with pytest.raises(InvalidWrite, match=words):
        db.execute(query, params)
    assert db.writes == []


def test_a_statement_is_routed_by_its_names():
    shape = shape_of(
        """with gone as (delete from "Old".x returning *) -- update nothing
           insert into s.t (a) select lib.f(a), coalesce(g(a), 'from y') from gone join u using (a) returning a""",
        0,
    )
    assert (str(shape.table), shape.returning) == ("s.t", ("*",))
    mentions = {f"{use} {name}" for use, name in shape.mentions}
    assert mentions == {"write Old.x", "read Old.x", "read gone", "read u", "call lib.f", "call g"}


def test_every_way_of_sending_takes_statements(site):
    async def asynchronously():
        async with AsyncProducer(site.queue_url) as db:
            await db.execute(LIKE, [1, 1])
            await db.execute_many(LIKE, [[1, 1]] * 200)

    db = site.producer()
    site.sql("alter table posts add who text")
    drain_here(site)
    db.execute(sql.SQL("update {} set likes = likes + %s where id = %s").format(sql.Identifier("posts")), (1, 1))
    db.background().execute(LIKE.encode(), [1, 1])
    for _ in range(2):
        db.execute(LIKE, [1, 1], idempotency_key="once", priority="high")
    db.with_settings({"app.who": "ann"}).execute("update posts set who = current_setting('app.who') where id = 1")
    asyncio.run(asynchronously())
    if not site.redis:
        with site.connect() as connection:
            db.using(connection).execute(LIKE, [1000, 1])
            connection.rollback()
    db.close()
    drain_here(site)
    assert site.sql("select likes, who from posts where id = 1") == [(204, "ann")]


def test_a_transaction_takes_values_from_a_statement_and_gives_them_to_one(site):
    with serve_here(site), site.producer() as db:
        for code in ("c3", "missing"):
            with db.transaction() as tx:
                post = tx.execute("update posts set likes = 1 where code = %s returning id, at", [code], guard=True)
                view = tx.insert("views", {"post": post["id"], "n": 0})
                values = [post["id"], post["at"], view["id"]]
                tx.execute("update views set n = %s * 2, at = coalesce(%s, at) where id = %s", values)
            assert tx.receipt.wait(20) == ([{"id": 3, "at": None}] if code == "c3" else [])
    assert site.sql("select post, n from views") == [(3, 6)]


def test_parameters_keep_psycopgs_types(site):
    returning = "update posts set likes = 0 where id = 1 returning (%s * %s)::text as product, %s as same"
    with serve_here(site), site.producer() as db:
        for value in (Decimal("1.50"), date(2030, 1, 2), [1, 2], "text"):
            assert db.execute(returning, [Int8(300), 300, value]).wait(20) == [{"product": "90000", "same": value}]
        with pytest.raises(WriteFailed, match="smallint out of range"):
            db.execute(returning, [300, 300, 1]).wait(20)


@pytest.mark.parametrize(
    "query",
    [
        "delete from posts; delete from views",
        "delete from posts; end; drop table views; create function f() returns void begin atomic select 1",
        "with gone as (delete from posts returning id) select * from gone",
        "delete from pgsluice.failed",
        "with gone as (delete from pgsluice.marks) delete from posts",
        "update posts set code = (select max(rolname) from pg_roles)",
        "update posts set code = (select max(table_name) from information_schema.tables)",
        "update posts set likes = nextval('pgsluice.waits')",
        "update posts set likes = nextval('pgsluice.' || 'waits')",
        "update posts set likes = setval('views_id_seq', 9)",
        "update posts set code = id || pgsluice.search_path()::text",
        "update posts set code = id || pg_read_file('PG_VERSION')",
        "update posts set code = id || pg_sleep(0)::text",
        "update posts set code = id || pg_advisory_lock(1)::text",
        "update posts set code = id || pg_notify('a', 'b')::text",
        "update posts set code = id || pg_get_userbyid(10)::text",
        "update posts set code = (id + 10)::regrole::text",
        "update posts set code = id || table_to_xml('views', true, true, '')::text",
    ],
)
def test_only_a_write_to_the_applications_tables_is_run(stack, query):
    stack.sql(SITE)
    before = stack.sql("select * from posts order by id")
    try:
        stack.producer().execute(query)
    except InvalidWrite:
        assert query.endswith("from gone")
        return
    drain_here(stack)
    assert stack.value("select sqlstate from pgsluice.failed") in ("42501", "42601")
    assert stack.sql("select * from posts order by id") == before
    assert stack.value("select nextval('views_id_seq')") == 1


def test_a_statement_that_reaches_more_than_it_names_is_refused(stack):
    stack.sql(SITE + "; create function seen(posts) returns bigint language sql stable as 'select count(*) from views'")
    stack.producer().execute("update posts set likes = posts.seen + 1 where id = 1")
    stack.producer().execute("update posts set likes = seen(posts) + 1 where id = 2")
    drain_here(stack)
    assert "call that function by its name" in stack.value("select message from pgsluice.failed")
    assert stack.sql("select id from posts where likes = 1") == [(2,)]


def test_a_statement_waits_for_a_paused_table_that_it_reads_and_delays_no_other(site):
    site.sql("create table other (n int)")
    with serve_here(site), site.producer() as db:
        site.cli("pause", "posts")
        db.update("posts", {"code": "new"}, where={"id": 1})
        view = db.execute(VIEW, [1, "new"])
        db.insert("other", {"n": 1}).wait(20)
        site.cli("resume", "posts")
        view.wait(20)
    assert site.sql("select post from views") == [(1,)]


def test_times_and_ids_rise_and_cost_no_transaction(site):
    touch = "update posts set at = now(), likes = %s where id = 2 and (at is null or at < current_timestamp)"
    drain_here(site)
    with site.producer().buffered() as buffer:
        for n in range(300):
            buffer.execute(VIEW, [n, "c1"]) if n % 2 else buffer.execute("insert into views (n) values (%s)", [n])
            buffer.execute(touch, [n])
    assert "alone" not in {form for batch in drain_here(site).batches for _, form in batch.outcome.ran}
    assert site.value("select likes from posts where id = 2") == 299
    assert site.sql("select n from views order by id") == [(n,) for n in range(300)]
    assert site.value("select bool_and(rises) from (select at > lag(at) over (order by n) as rises from views) pairs")


@pytest.mark.parametrize("time", ["'now'", "now()", "statement_timestamp()"])
def test_a_statement_sees_one_time_and_each_sees_a_later(stack, time):
    stack.sql("create table t (n int, given timestamptz, made timestamptz default now())")
    with stack.producer().buffered() as buffer:
        for n in range(80):
            buffer.execute(f"insert into t (n, given) values (%s, {time})", [n])
    drain_here(stack)
    assert stack.sql("select count(distinct given), bool_and(given = made) from t") == [(80, True)]


def test_a_stamp_and_a_statement_that_reads_it(stack):
    stack.sql("""create table t (id int primary key, n int, at timestamptz default now()); insert into t values (1, 0);
                 create function stamp() returns trigger language plpgsql as 'begin new.at := now(); return new; end';
                 create trigger stamp before update on t for each row execute function stamp()""")
    with stack.producer().buffered() as buffer:
        for _ in range(50):
            buffer.execute("update t set n = n + 1 where id = %s", [1])
            buffer.execute("update t set n = n + 100 where id = %s and at < now()", [1])
    drain_here(stack)
    assert stack.value("select n from t") == 5050


def test_a_keyed_statement_passes_a_locked_row_even_after_a_restart(site):
    double = "update posts set likes = likes * 2 + %s, at = now() where id = %s"
    db = site.producer()
    with site.connect() as app:
        app.execute("select from posts where id = 1 for update")
        with serve_here(site):
            stuck = [db.execute(double, [n, 1]) for n in (1, 5)]
            db.execute(LIKE, [1, 2]).wait(20)
        with serve_here(site):
            db.execute(LIKE, [1, 2]).wait(20)
            with pytest.raises(WaitTimeout):
                stuck[0].wait(0)
            app.rollback()
            stuck[1].wait(20)
    assert site.sql("select likes from posts where id in (1, 2) order by id") == [(7,), (2,)]


def test_values_in_the_text_are_parsed_only_a_few_times(stack, caplog, monkeypatch):
    parses, parse = [], parsing.parse
    monkeypatch.setattr(parsing, "parse", lambda *arguments: parses.append(1) or parse(*arguments))
    stack.sql(SITE)
    with stack.producer().buffered() as buffer:
        for n in range(600):
            buffer.execute(f"update posts set likes = likes + {n}, code = 'secret {n}' where id = {n % 10} /* {n} */")
        buffer.execute("update posts set likes = likes + 1, code = 'x' || pg_read_file('a') where id = 1 /* 1 */")
    with caplog.at_level(logging.WARNING):
        drain_here(stack)
    assert stack.sql("select sum(likes), (select count(*) from pgsluice.failed) from posts") == [(sum(range(600)), 1)]
    assert len(parses) < 2 * parsing.MAX_PARSES_IN_A_FAMILY
    assert caplog.text.count("pass its values as parameters") == 1
    explained = stack.cli("explain", "posts").stdout
    assert "differ from one write to the next" in explained and "secret" not in explained + caplog.text


def test_a_statement_may_have_more_parameters_than_a_function(stack):
    stack.sql(SITE)
    stack.producer().execute("insert into views (n) values " + ", ".join(["(%s)"] * 400), list(range(400)))
    drain_here(stack)
    assert stack.value("select sum(n) from views") == sum(range(400))


def test_a_redefined_function_is_noticed(stack):
    stack.sql(SITE + "; create function f() returns bigint language sql as 'select 1'")
    with serve_here(stack), stack.producer() as db:
        db.execute("insert into views (n) values (f())").wait(20)
        stack.sql("create or replace function f() returns bigint language sql as 'select txid_current()'")
        with db.buffered() as buffer:
            for _ in range(20):
                buffer.execute("insert into views (n) values (f())")
        db.flush(20)
    assert stack.value("select count(distinct n) from views") == 21


def held_reason(stack, words):
    def reasons():
        return [each["held"] for each in stack.status()["queues"] if words in (each["held"] or "")]

    return eventually(reasons, f"a hold says {words!r}")[0]


@pytest.mark.parametrize(
    ("migration", "release"),
    [
        ("alter table posts rename code to slug", ("alias", "posts", "--column", "code=slug")),
        ("alter table views rename n to total", ("alias", "views", "--column", "n=total")),
        ("alter table posts rename to articles", ("alias", "posts", "--table", "articles")),
    ],
)
def test_a_statement_is_held_for_a_name_that_has_gone_until_it_has_an_alias(stack, migration, release):
    stack.sql(SITE)
    with serve_here(stack), stack.producer() as db:
        db.execute(VIEW + " returning n", [1, "c1"]).wait(20)
        stack.sql(migration)
        receipt = db.execute(VIEW + " returning n", [2, "c2"])
        held_reason(stack, " ".join(release))
        stack.cli(*release)
        assert receipt.wait(20) == [{"n": 2}]


def test_a_statement_is_held_for_a_lost_grant(stack):
    stack.sql(SITE)
    role, url = stack.service_role()
    stack.sql(f"grant all on all tables in schema public to {role}; grant all on views_id_seq to {role}")
    with serve_here(stack, url), stack.producer() as db:
        db.execute(VIEW, [1, "c1"]).wait(20)
        stack.sql(f"revoke select on posts from {role}")
        receipt = db.execute(VIEW, [2, "c2"])
        stack.sql(held_reason(stack, "grant").split("`")[1])
        receipt.wait(20)


def test_the_commands_take_a_statement_for_a_write_to_its_table(site):
    db = site.producer()
    drain_here(site)
    db.with_tags({"request": "r1"}).execute(VIEW, [1, "c1"])
    db.insert("views", {"n": 2})
    assert [(each["destination"], each["depth"]) for each in site.status()["queues"]] == [("views", 2)]
    shown = json.loads(site.cli("queue", "show", "views", "--json").stdout)[0]
    assert (shown["operation"], shown["tags"]) == ("execute", {"request": "r1"})
    assert shown["payload"]["values"] == {"$1": 1, "$2": "c1"}
    site.cli("evict", "views", "--yes")
    site.cli("failed", "retry", "--operation", "execute", "--column", "code", "--yes")
    assert site.sql("select post, n from views") == [(1, 1)]


def test_a_retry_judges_a_statement_where_it_can_and_otherwise_keeps_it_back(stack):
    stack.sql(SITE + "; alter table posts add constraint few check (likes < 5)")
    db = stack.producer()
    db.execute("update posts set likes = %s where id = %s", [7, 1])
    db.execute("update posts set likes = %s where id = %s", [7, 2])
    db.execute(LIKE, [7, 3])
    db.execute("with changed as (update posts set likes = 8 where id = 4) insert into views (n) values (1)")
    db.execute("update posts set liks = 9 where id = %s", [5])
    db.execute("update posts set likes = 1 where id in (2, 3)")
    drain_here(stack)
    stack.sql("alter table posts drop constraint few")
    stack.sql("update pgsluice.failed set payload = replace(payload::text, 'liks', 'likes')::jsonb")
    stack.cli("failed", "retry", "--all", "--counters", "--yes", check=False)
    assert stack.value("select array_agg(likes order by id) from posts where id between 1 and 5") == [7, 1, 8, 0, 9]
    assert stack.value("select count(*) from pgsluice.failed") == 2


def test_statements_follow_a_retried_insert(stack):
    stack.sql(SITE + "; alter table posts add constraint few check (likes < 5)")
    db = stack.producer()
    for post in (20, 21):
        db.execute("insert into posts (id, likes) values (%s, %s)", [post, 7])
    db.execute(LIKE, [10, 20])
    db.execute("delete from posts where id = %s", [21])
    drain_here(stack)
    stack.sql("alter table posts drop constraint few")
    stack.cli("failed", "retry", "--all", "--yes")
    assert stack.sql("select id, likes from posts where id >= 20") == [(20, 17)]


@pytest.mark.parametrize("autocommit", [True, False])
def test_the_testing_producers_take_statements(stack, autocommit):
    stack.sql(SITE)
    with psycopg.connect(stack.database_url, autocommit=autocommit) as connection:
        db = ImmediateProducer(connection)
        assert db.execute(LIKE + " returning likes", [2, 1]).wait() == [{"likes": 2}]
        with pytest.raises(WriteFailed, match="producers may not"):
            db.execute("update posts set code = pg_read_file('a')").wait()
        assert connection.execute("select sum(likes) from posts").fetchone() == (2,)
    assert db.writes[0] == Write("execute", "posts", {0: 2, 1: 1})


@pytest.mark.parametrize("is_together", [False, True], ids=["after it", "with it"])
def test_statements_that_read_the_time_pass_one_that_is_aside_and_keep_their_times_in_order(site, is_together):
    stamp = "update posts set likes = greatest(likes + %s, 0), at = now() where id = %s"
    db = site.producer()
    with site.connect() as app:
        app.execute("select from posts where id = 1 for update")
        stuck = db.execute(stamp, [1, 1]) if is_together else None
        with serve_here(site):
            stuck = stuck or db.execute(stamp, [1, 1])
            if not is_together:
                eventually(lambda: site.value("select count(*) from pgsluice.aside"), "it is aside")
            passing = [db.background().execute(stamp, [1, 2 + n % 5]) for n in range(500)]
            for receipt in passing[-5:]:
                receipt.wait(20)
            app.rollback()
            stuck.wait(20)
    assert site.sql("select id, likes from posts where id in (1, 2) order by at") == [(1, 1), (2, 100)]


def test_a_statement_that_waits_for_its_lock_is_parsed_again_when_its_table_is_described_anew(site):
    db, waiting = site.producer(), "select count(*) from pg_stat_activity where wait_event = 'transactionid'"
    with site.connect() as app, serve_here(site):
        app.execute("select from posts where id = 1 for update")
        stuck = db.execute(LIKE, [1, 1])
        eventually(lambda: site.value(f"{waiting} and query_start < now() - interval '0.3 s'"), "it waits its turn")
        site.sql("grant select on posts to public")
        for _ in range(3):
            db.execute(LIKE, [1, 2]).wait(15)
        app.rollback()
        stuck.wait(20)


def test_a_statements_value_is_put_right_by_its_number_and_never_ignored_by_its_name(stack):
    stack.sql(SITE)
    stack.producer().execute("insert into posts (id, likes) values (%s, %s)", [50, -1])
    drain_here(stack)
    for option in (("--set", "likes=3"), ("--drop", "likes")):
        done = stack.cli("failed", "retry", "--all", "--yes", *option, check=False)
        assert done.returncode == 1 and "--set '$1=VALUE'" in done.stdout + done.stderr
    stack.cli("failed", "retry", "--all", "--yes", "--set", "$2=3")
    assert stack.value("select likes from posts where id = 50") == 3
