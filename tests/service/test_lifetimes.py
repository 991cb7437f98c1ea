"""Nothing that the service stores grows without bound, and nothing goes while it is still needed."""

import anyio

from pgsluice.wire.message import RECEIPT_SECONDS
from pgsluice_coordinator.leader.housekeeping import purge
from support.twins import drain_here, installation_of

AGED = {"marks": "moved_at", "idempotency_keys": "claimed_at", "verdicts": "decided_at", "producers": "seen_at"}


def purge_after(stack, days):
    for table, column in AGED.items():
        stack.sql(f"update pgsluice.{table} set {column} = now() - interval '{days} days'")

    async def run():
        async with await installation_of(stack).connect() as connection:
            await purge(installation_of(stack), connection)

    anyio.run(run)
    return [table for table in AGED if stack.value(f"select count(*) from pgsluice.{table}")]


def write_all_kinds(stack):
    stack.sql("create table t (n int check (n > 0))")
    db = stack.producer()
    db.insert_many("t", ({"n": n} for n in range(40_000)))
    db.insert("t", {"n": 1}, idempotency_key="k")
    drain_here(stack)


def test_a_drained_redis_keeps_only_its_totals_and_what_will_expire(stack):
    write_all_kinds(stack)
    redis = stack.redis.client
    lifetimes = {key.decode().split(":")[1]: redis.ttl(key) for key in redis.keys()}  # noqa: SIM118
    assert {name for name, seconds in lifetimes.items() if seconds < 0} <= {
        "queue",
        "bell",
        "committed",
        "verdict_bytes",
    }
    assert RECEIPT_SECONDS - 300 < lifetimes["producer"] <= lifetimes["verdicts"] + 1
    totals = redis.hgetall("{pgsluice}:queue")
    of_the_queue = b"id database server addresses durable_run position witnessed commits asleep"
    assert set(totals) == {*of_the_queue.split(), b"bytes", b"bulk_bytes", b"verdict_bytes"}
    assert totals[b"bytes"] == totals[b"bulk_bytes"] == b"0"


def test_a_producer_with_writes_pending_does_not_expire(stack):
    stack.sql("create table t (n int)")
    db = stack.producer()
    db.insert("t", {"n": 1})
    drain_here(stack)
    db.insert("t", {"n": 2})
    assert list(map(stack.redis.client.ttl, stack.redis.client.keys("*producer*"))) == [-1]


def test_records_go_after_their_lifetimes_and_marks_only_once_redis_has_forgotten(stack):
    write_all_kinds(stack)
    assert purge_after(stack, 1.5) == ["marks", "idempotency_keys", "verdicts"]
    assert purge_after(stack, 8) == ["marks"]
    stack.redis.client.delete(*stack.redis.client.keys("*producer*"))
    assert purge_after(stack, 8) == ["marks"]  # Redis knows by these whether the database has gone back.
    stack.redis.client.hdel("{pgsluice}:queue", "commits")
    assert purge_after(stack, 8) == []
    assert stack.value("select count(*) from pgsluice.first_marks") == 0
    assert stack.value("select count(*) from pgsluice.failed") == 1
