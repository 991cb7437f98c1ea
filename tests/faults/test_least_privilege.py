"""The roles and the Redis users of docs/deployment.md are enough, and allow no more than it says."""

import psycopg
import pytest
import redis

from faults import topologies
from faults.documented import documented
from pgsluice import QueueUnavailable, WriteFailed

PAYROLL = "create table payroll (n int)"


def write_in_every_way(stack, producer):
    producer.insert_many("orders", ({"total": 0} for _ in range(100)))
    producer.upsert("orders", {"id": 1, "total": 1})
    producer.increment("orders", {"total": 2}, where={"id": 1}, idempotency_key="once")
    producer.delete("orders", where={"id": 2})
    with producer.transaction() as tx:
        tx.update("orders", {"total": 4}, where={"id": tx.insert("orders", {"total": 0})["id"]})
    producer.execute("update orders set total = total + %s where id = %s", [0, 1])
    refusals = {
        "23514": producer.insert("orders", {"total": -1}),
        "42501": producer.insert("payroll", {"n": 1}),
    }
    stack.serve(ready=False)
    producer.flush(timeout=30, check=False)
    assert stack.sql("select count(*), sum(total) from orders") == [(100, 7)]
    for sqlstate, receipt in refusals.items():
        with pytest.raises(WriteFailed, match=sqlstate):
            receipt.wait(timeout=5)


def test_the_roles_for_the_postgres_queue_with_tables_created_by_hand():
    with topologies.own_postgres() as server, documented(server, "postgres", PAYROLL) as site:
        write_in_every_way(site.stack, site.producer())
        with psycopg.connect(site.database_producer_url, autocommit=True) as connection:
            for query in ("table pgsluice.queue", "table pgsluice.failed", "table orders"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    connection.execute(query)


def test_the_redis_users():
    with topologies.own_postgres() as server, documented(server, "redis", PAYROLL) as site:
        stack, admin = site.stack, site.stack.redis.client
        write_in_every_way(stack, site.producer())
        assert stack.status()["failed"] == 2
        stack.cli("queue", "show", "orders")
        assert admin.acl_log() == []
        assert "Traceback" not in stack.cli("doctor", check=False).stderr
        assert [denial["object"] for denial in admin.acl_log()] == ["config|get"]

        with pytest.raises(QueueUnavailable, match="refused this user"):
            site.producer(name="neighbour").insert("orders", {"total": 1})
        for user, command in [
            ("producer", "xrange {pgsluice}:stream:row:orders - +"),
            ("producer", "del {pgsluice}:queue"),
            ("service", "hgetall other"),
            ("service", "flushall"),
            ("backup", "del {pgsluice}:queue"),
        ]:
            client = redis.Redis.from_url(site.redis_url(f"pgsluice_{user}"))
            with client, pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command.split())


@pytest.mark.long
def test_the_benchmarks_own_user_can_run_fit():
    with topologies.own_postgres() as server, documented(server) as site:
        servers = "--database-url", site.stack.database_url, "--queue-url", site.redis_url("pgsluice_bench")
        site.stack.cli("fit", *servers, "--writes-per-second", "50", "--seconds", "1")
        assert {denial["object"] for denial in site.stack.redis.client.acl_log()} <= {"config|get"}
        assert site.stack.redis.client.keys("*bench*") == []
