"""Ids and times rise in the order accepted, and the tables that have them still get set statements."""

import random

import pytest

from support.code import function, trigger
from support.twins import drain_here

STAMP = trigger("before update", "t", "/* stamp */ new.updated_at := now(); return new")


def is_rising(values):
    return values == sorted(set(values))


def send_statuses(db, count):
    """Two shapes take turns, so that regrouping them would change the order in which the server draws."""
    with db.buffered() as buffer:
        for n in range(count):
            buffer.insert("t", {"n": n, "note": "x"} if n % 3 else {"n": n})


@pytest.mark.parametrize(
    "column",
    [
        "bigserial primary key",
        "int generated always as identity (increment 7)",
        "timestamptz default now()",
        "timestamp default (now() at time zone 'utc')",
        "timestamp(6) default current_timestamp",
        "timestamptz default timezone('utc', now())",
    ],
)
def test_the_service_supplies_common_defaults_in_order(any_stack, column):
    any_stack.sql(f"create table t (made {column}, n int check (n <> 2500), note text)")
    send_statuses(any_stack.producer(), 6000)
    seen = drain_here(any_stack)
    assert is_rising([made for (made,) in any_stack.sql("select made from t order by n")])
    assert any_stack.value("select count(*) from t") == 5999
    assert seen.forms["reference"] < 3000


@pytest.mark.parametrize(
    "ddl",
    [
        "create table t (made timestamptz default clock_timestamp(), n int, note text)",
        "create table t (made numeric default extract(epoch from now()), n int, note text)",
        "create sequence s; create table t (made int default 2 * nextval('s'), n int, note text)",
        "create table low (made serial, n int, note text); create view t as table low",
        function("clock()", "return now()", "timestamptz")
        + "create table t (made timestamptz default clock(), n int, note text)",
        "create sequence s; create table t (made int, n int, note text);"
        + trigger("before insert", "t", "new.made := nextval('s'); return new"),
    ],
)
def test_other_rising_values_keep_their_order_too(stack, ddl):
    stack.sql(ddl)
    send_statuses(stack.producer(), 600)
    drain_here(stack)
    made = [value for (value,) in stack.sql("select made from t order by n")]
    assert len(made) == 600 and made == sorted(made)
    assert "clock_timestamp" in ddl or is_rising(made)


@pytest.mark.parametrize(
    "column",
    [
        "timestamp(3) default current_timestamp",
        "timestamptz(0) default localtimestamp",
        "timestamp default timezone('utc', now())",
        "timestamptz default timezone('utc', now())",
    ],
)
def test_a_supplied_time_is_rounded_and_zoned_as_its_default_would_be(stack, column):
    stack.sql(f"alter database {stack.database} set timezone = 'Asia/Kolkata'; create table t (n int, at {column})")
    stack.sql("insert into t values (0)")
    stack.producer().insert_many("t", ({"n": n} for n in range(1, 1000)))
    assert "reference" not in drain_here(stack).forms
    stack.sql("insert into t values (1000)")
    times = [at for (at,) in stack.sql("select at from t order by n")]
    assert times == sorted(times)


def test_a_supplied_time_is_never_in_the_future_and_a_transaction_shares_one(stack):
    stack.sql("create table t (n int, at timestamptz default now()); create table u (like t including defaults)")
    db, started = stack.producer(), stack.value("select now()")
    with db.buffered() as buffer:
        for n in range(300):
            with buffer.transaction() as tx:
                tx.insert("t", {"n": n})
                tx.insert("u", {"n": n})
    db.insert_many("t", ({"n": -1} for _ in range(30_000)))
    assert "reference" not in drain_here(stack).forms
    assert stack.sql("select count(*), count(distinct at) from t join u using (n, at)") == [(300, 300)]
    times = stack.sql("select count(distinct at), min(at) > %s, max(at) < now() from t", [started])
    assert times == [(30_300, True, True)]


def test_a_stamped_table_merges_its_hot_rows(stack):
    stack.sql("create table t (id serial primary key, n int, updated_at timestamptz default now());" + STAMP)
    stack.sql("insert into t (n, updated_at) select 0, '2000-01-01' from generate_series(1, 10)")
    with stack.producer().buffered() as buffer:
        for key in random.Random(1).choices(range(1, 11), k=5000):
            buffer.increment("t", {"n": 1}, where={"id": key})
    assert drain_here(stack).forms["merged"] > 4900
    assert stack.sql("select sum(n), min(updated_at) > '2001-01-01' from t") == [(5000, True)]


def test_a_history_trigger_sees_a_new_time_for_each_update(stack):
    keep = "insert into history values (old.n, tstzrange(old.since, now())); new.since := now(); return new"
    stack.sql("""create table t (id int primary key, n int, since timestamptz); insert into t values (1, 0, now());
                 create table history (n int, during tstzrange check (not isempty(during)))""")
    stack.sql(trigger("before update", "t", keep))
    stack.producer().update_many("t", [{"id": 1, "n": n} for n in range(1, 201)])
    drain_here(stack)
    assert [n for (n,) in stack.sql("select n from history order by during")] == list(range(200))


def test_a_role_that_may_not_draw_gets_its_ids_from_the_server(stack):
    role = f"{stack.database}_service"
    stack.sql(f"""create table t (made int generated always as identity, n int, note text);
                  create role {role} login; grant insert on t to {role};
                  grant create on database {stack.database} to {role}""")
    stack.database_url, owner_url = f"{stack.database_url}?user={role}", stack.database_url
    send_statuses(stack.producer(), 3000)
    drain_here(stack)
    stack.database_url = owner_url
    assert stack.sql("select count(*) from t where made = n + 1") == [(3000,)]


@pytest.mark.parametrize("setting", ["extra_float_digits = -5", "DateStyle = 'SQL, DMY'"])
def test_a_value_from_an_earlier_write_keeps_its_type_and_digits(stack, setting):
    stack.sql(f"""alter database {stack.database} set {setting};
                  alter database {stack.database} set timezone = 'Asia/Kolkata';
                  create table a (x float8 default pi(), at timestamptz default '2031-02-03 04:05:06.789012+00', n int);
                  create table b (x float8, rounded int, at timestamptz)""")
    with stack.producer().transaction() as tx:
        first = tx.insert("a", {"n": 1})
        tx.insert("b", {"x": first["x"], "rounded": first["x"], "at": first["at"]})
    drain_here(stack)
    assert stack.sql("select rounded from a join b using (x, at)") == [(3,)]
