import sys

from redis.crc import key_slot

from faults.topologies import cluster
from support import Stack

APPLICATION = """
from sharding import record_usage

for account in ["acme", "globex", "initech", "wonka"] * 3:
    record_usage(account, 10)
"""


def test_two_installations_share_a_cluster_and_each_writes_its_own_database(postgres, prepare):
    with cluster(key_slot(b"shard_0")) as nodes, Stack(postgres) as first, Stack(postgres) as second:
        for number, shard in enumerate((first, second)):
            prepare(shard)
            shard.env |= {"PGSLUICE_QUEUE_URL": nodes[0].url, "PGSLUICE_NAME": f"shard_{number}"}

        first.run(sys.executable, "-c", APPLICATION)
        assert sum(node.client.dbsize() > 0 for node in nodes[:3]) == 2
        first.drain()
        second.drain()

        usage = [shard.sql("table usage") for shard in (first, second)]
        assert all(usage)
        assert sorted(usage[0] + usage[1]) == [
            ("acme", 30),
            ("globex", 30),
            ("initech", 30),
            ("wonka", 30),
        ]
