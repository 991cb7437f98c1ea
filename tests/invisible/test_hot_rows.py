"""Hot rows as real schemas have them: what merges, what must not, and what a batch costs when it cannot."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from pgsluice import Add, Greatest
from pgsluice_writer.order.rounds import MAX_CHAIN
from support.twins import drain_here, serve_here

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
WRITES, ROWS = 600, 3

# Each has a column, and the value of the nth write.
REAL = {
    "a check": ("v int check (v >= 0)", lambda n: Add(-5 if n % 7 == 0 else 1)),
    "a float sum": ("v float8", lambda n: Add(0.1 * n)),
    "a sum that rounds": ("v numeric(9, 2)", lambda n: Add(Decimal("0.005"))),
    "text for an address": ("v inet", lambda n: f"10.0.0.{n % 200}"),
    "an aware time with no zone": ("v timestamp", lambda n: Greatest(NOON + timedelta(seconds=n * 37 % 100))),
    "an unrelated generated column": ("v int, twice int generated always as (2 * k) stored", lambda n: Add(n)),
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("method", ["update", "upsert"])
def test_real_counters_end_as_they_would_alone_and_merge(twins, method, name):
    column, value = REAL[name]

    def writes(db):
        for n in range(WRITES):
            if method == "update":
                db.update("t", {"v": value(n)}, where={"k": n % ROWS})
            else:
                db.upsert("t", {"k": n % ROWS, "v": value(n)})

    ddl = f"create table t (k int primary key, {column}); insert into t select generate_series(0, {ROWS - 1})"
    if not twins.check(ddl, writes):
        assert twins.recorder.forms["merged"] > WRITES * 0.9


def test_where_code_sees_each_write_a_transaction_makes_only_a_short_chain_of_versions(stack):
    stack.sql("""create table t (k int primary key, n int); insert into t values (1, 0); create table log (n int);
        create function log() returns trigger language plpgsql
            as 'begin insert into log values (new.n); return null; end';
        create trigger log after update on t for each row execute function log()""")
    with stack.producer().buffered() as buffer:
        for _ in range(2000):
            buffer.increment("t", {"n": 1}, where={"k": 1})
    drain_here(stack)
    assert stack.value("select array_agg(n) from log") == list(range(1, 2001))
    assert 1 < stack.value("select max(count) from (select count(*) from log group by xmin::text) c") <= MAX_CHAIN


def test_a_few_duplicates_fail_without_a_transaction_for_every_other_insert(stack):
    stack.sql("create table t (k int primary key)")
    with stack.producer().buffered() as buffer:
        for n in range(1000):
            buffer.insert("t", {"k": n - (n % 100 == 50)})
    drain_here(stack)
    assert stack.sql("select sqlstate, count(*) from pgsluice.failed group by 1") == [("23505", 10)]
    [(rows, transactions)] = stack.sql("select count(*), count(distinct xmin::text) from t")
    assert rows == 990 and transactions < 200


def test_a_tenants_hot_row_merges_under_a_policy_that_reads_its_own_row_and_a_setting(stack):
    role, url = stack.service_role()
    stack.sql(f"""create table t (k int primary key, tenant int, n int); insert into t values (1, 1, 0), (2, 2, 0);
        alter table t enable row level security; grant all on t to {role};
        create policy own on t using (tenant = current_setting('app.tenant')::int)""")
    with serve_here(stack, url) as recorder:
        db = stack.producer()
        with db.buffered() as buffer:
            for tenant in (1, 2):
                for n in range(WRITES):
                    buffer.with_settings({"app.tenant": tenant}).increment("t", {"n": tenant}, where={"k": 1 + n % 2})
        db.flush(30)
        recorder.wait_for_rows(2 * WRITES, 10)
    assert stack.sql("select n from t order by k") == [(WRITES // 2,), (WRITES,)]
    assert recorder.forms["merged"] > WRITES
