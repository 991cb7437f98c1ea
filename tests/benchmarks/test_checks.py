"""Each baseline writes what pgsluice would, and each workload's check notices when the result is wrong."""

import pytest

from pgsluice_benchmarks import baselines
from pgsluice_benchmarks.errors import WrongResult
from pgsluice_benchmarks.scratch import scratch_space
from pgsluice_benchmarks.servers import Servers
from pgsluice_benchmarks.workloads.counters import Counters
from pgsluice_benchmarks.workloads.orders import Orders
from pgsluice_benchmarks.workloads.readings import Readings
from support import COMMAND

INSERTS = Readings("insert", "many", 200)
BAD_INSERTS = Readings("insert", "buffered", 200, bad_share=0.05)
# Ten writes a key, so that their order matters.
UPSERTS = Readings("upsert", "buffered", 200, table_rows=20)
UPDATES = Readings("update", "buffered", 200, table_rows=20)
AN_OLDER_WRITE_WINS = "update readings set (n, value, label, at) = (1, 0.25, 'reading 1', to_timestamp(1)) where id = 7"


@pytest.mark.parametrize(
    ("workload", "direct", "damage"),
    [
        (INSERTS, baselines.binary_copy, "delete from readings where id = 7"),
        (INSERTS, baselines.single_inserts, "update readings set label = null where id = 7"),
        (BAD_INSERTS, baselines.single_inserts, "insert into readings (id, n, value) values (999, 9, 0)"),
        (UPSERTS, baselines.unnest_upserts, AN_OLDER_WRITE_WINS),
        (UPSERTS, baselines.single_upserts, "update readings set at = at + '1 microsecond' where id = 7"),
        (UPDATES, baselines.unnest_updates, AN_OLDER_WRITE_WINS),
        (Orders(20), baselines.single_orders, "update orders set status = 'new' where id = 7"),
        (Orders(20), baselines.single_orders, "delete from items where id = 7"),
        (Counters("buffered", 200), baselines.single_increments, "update counters set hits = hits + id % 2"),
    ],
)
def test_the_check_passes_the_baseline_and_fails_a_damaged_table(postgres, workload, direct, damage):
    with scratch_space(Servers(postgres.url, None, tuple(COMMAND), private=False)) as scratch:
        workload.create(scratch)
        direct(scratch.connection, scratch.schema, workload.writes())()
        assert workload.check(scratch) == (10 if workload is BAD_INSERTS else 0)
        scratch.connection.execute(f"set search_path = {scratch.schema}; {damage}")
        with pytest.raises(WrongResult):
            workload.check(scratch)


def test_producers_share_the_writes_and_each_key_stays_with_one():
    shares = [list(UPSERTS.writes(part, 3)) for part in range(3)]
    assert sorted((row for share in shares for row in share), key=lambda row: row["n"]) == list(UPSERTS.writes())
    assert sum(len({row["id"] for row in share}) for share in shares) == 20
