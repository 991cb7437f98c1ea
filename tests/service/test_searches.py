"""How updates and deletes find their rows."""

import pytest

from support import Stack, eventually
from support.twins import drain_here


@pytest.mark.parametrize("verb", ["update", "delete"])
def test_a_table_with_no_index_is_never_spilled_to_disk(postgres, verb):
    """Its rows do not fit in `work_mem`, and the writes do. So it is the writes that must be hashed."""
    with Stack(postgres, "create table t as select generate_series(1, 1000000) id, 0 v; analyze t") as stack:
        db = stack.producer()
        if verb == "update":
            db.update_many("t", [{"id": n, "v": 1} for n in range(1, 3001)], key="id")
        else:
            db.delete_many("t", [{"id": n} for n in range(1, 3001)])
        drain_here(stack)
        counts = "select tup_updated + tup_deleted >= 3000, temp_files from pg_stat_database where datname = %s"
        eventually(lambda: stack.sql(counts, [stack.database])[0][0], "the statistics are in")
        assert stack.sql(counts, [stack.database]) == [(True, 0)]
        assert stack.value("select count(*) from t where v = 0") == 997_000


def test_merged_increments_look_their_keys_up(stack):
    """Their statement also numbers its rows, which must not make the planner expect many."""
    stack.sql("create table t (id int primary key, v int); insert into t select generate_series(1, 20000); analyze t")
    with stack.producer().buffered() as buffer:
        for n in range(100):
            buffer.increment("t", {"v": 1}, where={"id": 1 + n % 20})
    drain_here(stack)
    counts = "select seq_tup_read from pg_stat_user_tables where relname = 't' and n_tup_upd = 20"
    assert eventually(lambda: stack.sql(counts), "the statistics are in") == [(0,)]
