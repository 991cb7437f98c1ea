"""What pgsluice refuses to do, and what it holds instead of failing."""

import pytest

from faults import planting
from faults.counting import LOG, assert_each_once, enqueue, logged
from pgsluice import QueueUnavailable, WaitTimeout
from pgsluice_writer.schema import VERSION
from support import Stack, new_database

INSUFFICIENT_PRIVILEGE, UNREADABLE = "42501", "22P03"
SLOW_REWRITE = ("--rdb-key-save-delay", "2000000")


@pytest.mark.parametrize(
    ("options", "fix", "waiver", "other_waiver"),
    [
        (("--appendonly", "no"), "appendonly yes", "durability", "eviction"),
        (("--appendfsync", "no"), "appendfsync always", "durability", "eviction"),
        (("--maxmemory-policy", "allkeys-lru"), "noeviction", "eviction", "durability"),
    ],
    ids=["forgets", "never syncs", "evicts"],
)
def test_a_redis_that_would_lose_writes_is_refused_but_drained(postgres, options, fix, waiver, other_waiver):
    with Stack(postgres, LOG, redis_options=options) as stack:
        for url in (stack.queue_url, f"{stack.queue_url}?{other_waiver}=unchecked"):
            with pytest.raises(QueueUnavailable, match=f"{fix}.*{waiver}=unchecked"):
                stack.producer(url).insert("log", {"n": 0})
        stack.producer(f"{stack.queue_url}?{waiver}=unchecked").insert("log", {"n": 1})
        assert fix in stack.drain().stderr
        assert_each_once(stack, [1])


def test_a_redis_is_refused_until_its_first_append_only_file_is_written(postgres):
    with Stack(postgres, LOG, redis_options=("--appendonly", "no", *SLOW_REWRITE)) as stack:
        stack.redis.client.set("slow to save", 1)
        stack.redis.client.config_set("appendonly", "yes")
        with pytest.raises(QueueUnavailable, match="first append-only file"):
            stack.producer(timeout=0).insert("log", {"n": 0})
        stack.producer().insert("log", {"n": 1})
        stack.redis.crash()
        stack.redis.options = ()
        stack.redis.start()
        stack.drain()
        assert_each_once(stack, [1])


def test_an_ordinary_rewrite_of_the_append_only_file_refuses_nobody(postgres):
    with Stack(postgres, LOG, redis_options=SLOW_REWRITE) as stack:
        stack.producer().insert("log", {"n": 0})
        stack.redis.client.bgrewriteaof()
        stack.producer(timeout=0).insert("log", {"n": 1})
        assert stack.redis.client.info("persistence")["aof_rewrite_in_progress"]


def test_a_redis_that_hides_its_settings_is_accepted(postgres):
    with Stack(postgres, LOG, redis_options=("--rename-command", "CONFIG", "")) as stack:
        stack.producer().insert("log", {"n": 0})
        stack.drain()
        assert_each_once(stack, [0])


def test_a_service_with_no_queue_url_refuses_an_installation_that_uses_redis(stack):
    stack.drain()
    del stack.env["PGSLUICE_QUEUE_URL"]
    for command in (["serve"], ["serve", "--until-empty"]):
        refusal = stack.cli(*command, check=False)
        assert refusal.returncode == 2 and "set PGSLUICE_QUEUE_URL" in refusal.stderr
    stack.cli("serve", "--until-empty", "--queue-url", stack.database_url)
    stack.drain()  # The installation has now moved to the queue inside the database.


def test_a_queue_is_drained_into_another_database_only_on_request(postgres):
    with Stack(postgres, LOG) as stack:
        stack.drain()
        stack.producer().insert("log", {"n": 0})
        stack.database_url = stack.env["PGSLUICE_DATABASE_URL"] = postgres.url_for(new_database(postgres))
        stack.sql(LOG)
        refusal = stack.drain(check=False)
        assert refusal.returncode != 0
        assert stack.database in refusal.stderr and "--adopt-queue" in refusal.stderr
        assert logged(stack) == []
        stack.cli("serve", "--until-empty", "--adopt-queue")
        assert_each_once(stack, [0])


def test_not_even_a_superuser_service_lets_producers_reach_the_system(postgres):
    with Stack(postgres, "create sequence tickets") as stack:
        stack.cli("serve", "--until-empty", "--name", "neighbour")
        stack.sql(f"alter database {stack.database} set search_path = public, pgsluice, information_schema")
        producer = stack.producer()
        receipts = [
            producer.update("pg_class", {"relname": "renamed"}, where={"relname": "tickets"}),
            producer.update("pg_catalog.pg_class", {"relname": "renamed"}, where={"relname": "tickets"}),
            producer.insert("information_schema.sql_parts", {"feature_id": "x"}),
            producer.insert_many("sql_parts", [{"feature_id": "x"}]),
            producer.update("pgsluice.installation", {"version": 9}, where={"only_row": True}),
            producer.delete("installation", where={"only_row": True}),
            producer.delete("neighbour.lease", where={"only_row": True}),
            producer.call("nextval", ["tickets"]),
            producer.call("pg_catalog.nextval", ["tickets"]),
            producer.call("pgsluice.queue_usage"),
            producer.call("queue_usage"),
            producer.call("neighbour.queue_usage"),
        ]
        with producer.transaction() as tx:
            tx.delete("pgsluice.installation", where={"only_row": True})
        stack.drain()
        failures = stack.sql("select sqlstate from pgsluice.failed")
        assert failures == [(INSUFFICIENT_PRIVILEGE,)] * (len(receipts) + 1)
        assert stack.value("select is_called from tickets") is False
        assert stack.value("select version from pgsluice.installation") == VERSION


def test_writes_to_a_dropped_table_or_without_their_grant_are_held_across_a_restart(postgres):
    with Stack(postgres, f"{LOG}; create table guarded (n int); create table open (n int)") as stack:
        role, stack.env["PGSLUICE_DATABASE_URL"] = stack.service_role()
        stack.sql(f"grant insert on log, guarded, open to {role}")
        producer = stack.producer()

        def write_everywhere(n):
            return [producer.insert(table, {"n": n}) for table in ("log", "guarded", "open")]

        write_everywhere(0)
        stack.drain()
        stack.sql(f"drop table log; revoke insert on guarded from {role}")
        *held, free = write_everywhere(1)
        assert stack.drain(check=False).returncode != 0
        free.wait(timeout=0)
        for receipt in held:
            with pytest.raises(WaitTimeout):
                receipt.wait(timeout=0)
        stack.sql(f"{LOG}; grant insert on log, guarded to {role}")
        stack.drain()
        assert_each_once(stack, [1])
        assert stack.sql("select n from guarded order by n") == [(0,), (1,)]


def test_garbage_fails_and_a_newer_message_holds_its_table(any_stack):
    stack, producer = any_stack, any_stack.producer()
    stack.sql(f"{LOG}; create table future (n int)")
    enqueue(producer, range(10))
    planting.plant(stack.sql, stack.redis, "log", planting.NOT_MESSAGEPACK + b"junk")
    enqueue(producer, range(10, 20))
    producer.insert("future", {"n": 0})
    planting.plant(stack.sql, stack.redis, "future", planting.NEWER_BODY)
    producer.insert("future", {"n": 1})
    done = stack.drain(check=False)
    assert done.returncode != 0 and "upgrade" in done.stderr
    assert logged(stack) == list(range(20))
    assert stack.sql("select destination, sqlstate from pgsluice.failed") == [("log", UNREADABLE)]
    assert stack.sql("table future") == [(0,)]
    assert planting.count_queued(stack.sql, stack.redis, "future") == 2
