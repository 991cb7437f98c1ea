"""How updates and deletes find their rows."""

import pytest

from pgsluice_writer.commit import scans
from support import Stack, eventually
from support.relay import Relay
from support.twins import drain_here, serve_here

PLAIN = "create table t (id int, v int);"
PARTITIONED = """create table t (id int, v int) partition by range (id); create table t0 partition of t default;
    create table t1 partition of t for values from (0) to (1000);"""


@pytest.mark.parametrize(
    ("verb", "ddl"),
    [("update", PLAIN), ("delete", PLAIN), ("update", PARTITIONED), ("update", PLAIN + "create index on t (v, id);")],
    ids=["update", "delete", "partitions", "useless index"],
)
def test_a_table_that_must_be_scanned_is_never_spilled_to_disk(postgres, verb, ddl):
    """Its rows do not fit in `work_mem`, and the writes do. So it is the writes that must be hashed."""
    with Stack(postgres, ddl + "insert into t select generate_series(1, 300000), 0; analyze t") as stack:
        db = stack.producer()
        if verb == "update":
            db.update_many("t", [{"id": n, "v": 1} for n in range(1, 3001)], key="id")
        else:
            db.delete_many("t", [{"id": n} for n in range(1, 3001)])
        drain_here(stack)
        counts = "select tup_updated + tup_deleted >= 3000, temp_files from pg_stat_database where datname = %s"
        eventually(lambda: stack.sql(counts, [stack.database])[0][0], "the statistics are in")
        assert stack.sql(counts, [stack.database]) == [(True, 0)]
        assert stack.value("select count(*) from t where v = 0") == 297_000


def test_merged_increments_look_their_keys_up(stack):
    """Their statement also numbers its rows, which must not make the planner expect many."""
    stack.sql("create table t (id int primary key, v int); insert into t select generate_series(1, 20000); analyze t")
    with stack.producer().buffered() as buffer:
        for n in range(100):
            buffer.increment("t", {"v": 1}, where={"id": 1 + n % 20})
    drain_here(stack)
    counts = "select seq_tup_read from pg_stat_user_tables where relname = 't' and n_tup_upd = 20"
    assert eventually(lambda: stack.sql(counts), "the statistics are in") == [(0,)]


def test_one_scan_replaces_many_lookups_that_would_each_read_much_of_the_table(stack):
    stack.sql("create table t as select n / 500 tenant, n code, 0 v from generate_series(1, 100000) n")
    stack.sql("create index on t (tenant); analyze t")
    rows = [{"tenant": n // 500, "code": n, "v": 1} for n in range(1, 2001)]
    stack.producer().update_many("t", rows, key=("tenant", "code"))
    drain_here(stack)
    counts = "select idx_scan from pg_stat_user_tables where relname = 't' and n_tup_upd = 2000"
    [(lookups,)] = eventually(lambda: stack.sql(counts), "the statistics are in")
    assert lookups < 200


def test_a_bad_write_is_found_without_a_scan_for_each_of_its_neighbours(stack, monkeypatch):
    monkeypatch.setattr(scans, "MIN_SCAN_COST", 10)  # As if the table were so large that a scan took long.
    stack.sql("create table t (id int, v int check (v >= 0)); insert into t select generate_series(1, 5000), 0")
    stack.producer().update_many("t", [{"id": n, "v": -1 if n == 1500 else 1} for n in range(1, 3001)], key="id")
    drain_here(stack)
    assert stack.sql("select id from t where id <= 3000 and v <> 1") == [(1500,)]
    counts = "select seq_scan from pg_stat_user_tables where relname = 't' and n_tup_upd >= 2999"
    assert eventually(lambda: stack.sql(counts), "the statistics are in")[0][0] < 80


def test_bad_writes_that_an_index_finds_quickly_still_cost_few_round_trips(stack):
    stack.sql("create table t (id int, v int check (v >= 0)); insert into t select generate_series(1, 5000), 0")
    stack.sql("create index on t (id)")
    stack.producer().update_many("t", [{"id": n, "v": 1 if n % 20 else -1} for n in range(1, 2001)], key="id")
    with Relay(stack) as relay, serve_here(stack, relay.url) as seen:
        seen.wait_for_rows(2000, 30)
    assert stack.value("select count(*) from pgsluice.failed") == 100 and relay.trips < 600


@pytest.mark.parametrize(("index", "is_scanned"), [("(v)", True), ("(v, id)", True), ("(id)", False)])
def test_the_planner_says_whether_a_statement_scans_and_such_batches_go_whole(stack, index, is_scanned):
    stack.sql(
        f"{PLAIN} insert into t select n, n from generate_series(1, 400000) n; create index on t {index}; analyze t"
    )
    stack.producer().update_many("t", [{"id": n, "v": 0} for n in range(1, 5001)], key="id")
    batches = drain_here(stack).batches
    assert {bool(each.outcome.scanning) for each in batches} == {is_scanned}
    assert (len(batches) == 2) == is_scanned
