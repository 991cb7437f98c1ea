"""The roles and the Redis users of docs/security.md are enough, and allow no more than it says."""

import psycopg
import pytest
import redis

from faults import manual
from pgsluice import QueueUnavailable, WriteFailed
from support import Stack

TABLES = "create table orders (id serial primary key, total int check (total >= 0)); create table payroll (n int)"


@pytest.fixture
def secured(postgres):
    """A stack whose service has the documented role. Roles belong to the whole server, so they are dropped."""
    with Stack(postgres, TABLES) as stack:
        stack.sql(manual.block("security.md", "create role pgsluice_service"))
        stack.env["PGSLUICE_DATABASE_URL"] = postgres.url_for(stack.database, "pgsluice_service")
        yield stack
    with psycopg.connect(postgres.url) as connection:
        connection.execute("drop role if exists pgsluice_service, pgsluice_producer")


def write_in_every_way(stack, producer):
    producer.insert_many("orders", ({"total": 0} for _ in range(100)))
    producer.upsert("orders", {"id": 1, "total": 1})
    producer.increment("orders", {"total": 2}, where={"id": 1}, idempotency_key="once")
    producer.delete("orders", where={"id": 2})
    with producer.transaction() as tx:
        tx.update("orders", {"total": 4}, where={"id": tx.insert("orders", {"total": 0})["id"]})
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


def test_the_roles_for_the_postgres_queue_with_tables_created_by_hand(secured):
    secured.env["PGSLUICE_QUEUE_URL"] = secured.env["PGSLUICE_DATABASE_URL"]
    manual.run_block(secured, "security.md", "pgsluice schema")
    secured.sql(manual.block("security.md", "create role pgsluice_producer"))
    url = secured.postgres.url_for(secured.database, "pgsluice_producer")
    write_in_every_way(secured, secured.producer(url))
    with psycopg.connect(url, autocommit=True) as connection:
        for query in ("table pgsluice.queue", "table pgsluice.failed", "table orders"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(query)


def test_the_redis_users(secured):
    admin = secured.redis.client
    for command in manual.block("security.md", "ACL SETUSER").split("\n\n"):
        admin.execute_command(*command.split())
    admin.execute_command("acl", "setuser", "default", "off")  # Our own connection stays signed in.

    def url(user):
        return f"redis://pgsluice_{user}:PASSWORD@127.0.0.1:{secured.redis.port}/1"

    secured.env["PGSLUICE_QUEUE_URL"] = url("service")
    write_in_every_way(secured, secured.producer(url("producer")))
    assert secured.status()["failed"] == 2
    secured.cli("failed", "retry", "--all", "--yes")
    assert admin.acl_log() == []
    assert "Traceback" not in secured.cli("doctor", check=False).stderr
    assert [denial["object"] for denial in admin.acl_log()] == ["config|get"]

    with pytest.raises(QueueUnavailable, match="refused this user"):
        secured.producer(url("producer"), name="neighbour").insert("orders", {"total": 1})
    forbidden = [
        ("producer", "xrange {pgsluice}:stream:row:orders - +"),
        ("producer", "del {pgsluice}:queue"),
        ("service", "hgetall other"),
        ("service", "flushall"),
    ]
    for user, command in forbidden:
        with redis.Redis.from_url(url(user)) as client, pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command(*command.split())
