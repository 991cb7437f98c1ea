"""While a Cluster moves our slot, Redis stops a script at the first absent key, and undoes nothing."""

from importlib.resources import files

import pytest
import redis
from redis.crc import key_slot

from faults import topologies
from pgsluice import QueueUnavailable, WriteFailed
from pgsluice.queues.redis.connection import Script
from support import Stack, eventually

SLOT = key_slot(b"{pgsluice}:")
PACKAGES = ("pgsluice.queues.redis", "pgsluice_coordinator.queues.redis")


def test_no_script_starts_while_the_slot_moves_and_a_failed_write_stays_failed(postgres):
    with (
        Stack(postgres, "create table t (n int check (n > 0))") as stack,
        topologies.cluster(SLOT) as (owner, heir, third, _),
        stack.connect() as gate,
    ):
        url = stack.env["PGSLUICE_QUEUE_URL"] = f"redis://127.0.0.1:{owner.port},127.0.0.1:{third.port}"
        db, impatient = stack.producer(url), stack.producer(url, timeout=0)
        impatient.insert("t", {"n": 1})
        stack.serve(ready=False)
        impatient.flush(30)
        gate.execute("lock t")
        bad, good = db.insert("t", {"n": -1}), db.insert("t", {"n": 2})
        eventually(lambda: stack.sql("select 1 from pg_locks where not granted"), "the batch has begun")
        heir.client.execute_command("cluster", "setslot", SLOT, "importing", topologies.node_id(owner))
        owner.client.execute_command("cluster", "setslot", SLOT, "migrating", topologies.node_id(heir))
        gate.rollback()
        with pytest.raises(QueueUnavailable, match="moving to another node"):
            impatient.insert("t", {"n": 3})
        for script in scripts():
            with pytest.raises(redis.exceptions.TryAgainError):
                owner.client.eval(script.source, 1, "{pgsluice}:queue")
        owner.client.migrate("127.0.0.1", heir.port, owner.client.keys(), 0, 5000)
        for node in (heir, third):
            node.client.execute_command("cluster", "setslot", SLOT, "node", topologies.node_id(heir))
        good.wait(30)
        with pytest.raises(WriteFailed):
            bad.wait(30)
        assert stack.sql("select n from t order by n") == [(1,), (2,)]
        assert stack.sql("table pgsluice.losses") == []


def test_an_acknowledgement_that_dies_halfway_leaves_a_failed_write_failed(stack):
    stack.sql("create table t (n int check (n > 0))")
    admin, bad = stack.redis.client, stack.producer().insert("t", {"n": -1})
    admin.execute_command("acl", "setuser", "default", "-zadd")
    stack.serve(ready=False)
    eventually(admin.acl_log, "the script is stopped")
    admin.execute_command("acl", "setuser", "default", "+zadd")
    with pytest.raises(WriteFailed):
        bad.wait(30)


def scripts():
    for package in PACKAGES:
        for file in files(package).iterdir():
            if file.name.endswith(".lua") and file.read_text().startswith("#!lua"):
                yield Script(package, file.name)
