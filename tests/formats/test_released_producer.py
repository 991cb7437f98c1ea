"""The service is upgraded first, so a producer of release 0.1.0 must go on working, with the rights that it had."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from formats.bodies import format_1
from formats.released import Receipt, ReleasedProducer, text_of, unmigrated
from pgsluice import WriteFailed
from support import QUEUES, eventually
from support.twins import configure, drain_here, serve_here

DDL = """create table orders (id serial primary key, total int check (total >= 0));
         create function add_order(n int) returns void language sql as 'insert into orders (total) values (n)'"""


@contextmanager
def secured(postgres, queue):
    """Format 1's tables, with the roles and Redis users of its manual. `producer_url` is the producer's."""
    # Roles belong to the whole server, so each test has its own.
    prefix = f"role_{secrets.token_hex(4)}_"
    try:
        with unmigrated(postgres, queue, DDL) as stack:
            stack.sql(text_of("service_role.sql").replace("pgsluice_", prefix))
            stack.database_url = postgres.url_for(stack.database, f"{prefix}service")
            stack.sql(text_of("schema.sql"))
            with psycopg.connect(postgres.url_for(stack.database)) as admin:
                admin.execute(text_of("producer_role.sql").replace("pgsluice_", prefix))
            if stack.redis:
                stack.queue_url, stack.producer_url = _add_redis_users(stack.redis)
            else:
                stack.queue_url = stack.database_url
                stack.producer_url = postgres.url_for(stack.database, f"{prefix}producer")
            yield stack
    finally:
        with psycopg.connect(postgres.url) as connection:
            connection.execute(f"drop role if exists {prefix}service, {prefix}producer")


def _add_redis_users(server):
    for command in text_of("redis_users.txt").split("\n\n"):
        server.client.execute_command(*command.split())
    server.client.execute_command("acl", "setuser", "default", "off")  # Our own connection stays signed in.
    return [f"redis://pgsluice_{user}:PASSWORD@127.0.0.1:{server.port}/0" for user in ("service", "producer")]


def insert(*totals):
    return format_1("insert", "orders", ["total"], [[total] for total in totals])


def add_order(*totals):
    return format_1("call", "add_order", [""], [[total] for total in totals])


def totals(stack):
    return stack.value("select array_agg(total order by id) from orders")


@pytest.mark.parametrize("queue", QUEUES)
def test_appends_and_receipts_work_before_and_after_the_migration(postgres, queue):
    with secured(postgres, queue) as stack, ReleasedProducer(stack.producer_url) as released:
        before = released.append("row:orders", insert(1))
        drain_here(stack)
        assert stack.value("select version from pgsluice.installation") > 1
        released.repeat_last_send()
        assert released.outcome(before) == "committed"

        good, bad = released.append("row:orders", insert(2)), released.append("row:orders", insert(-1))
        bulk = released.append("bulk:orders", insert(3, 4), rows=2)
        behind_bulk = released.append("row:orders", insert(5))
        calls = released.append("call:add_order", add_order(6, -1, 7), rows=3)
        released.repeat_last_send()
        each_call = [Receipt(calls.channel, number, number) for number in range(calls.first, calls.last + 1)]
        everything = Receipt(None, 1, released.accepted)
        receipts = [good, bad, bulk, behind_bulk, *each_call, everything]
        assert set(map(released.outcome, receipts)) == {"pending"}

        with serve_here(stack):
            eventually(lambda: released.outcome(everything) != "pending", "the backlog is settled")
            ok, refused = "committed", "23514"
            assert list(map(released.outcome, receipts)) == [ok, refused, ok, ok, ok, refused, ok, refused]
            live = released.append("row:orders", insert(8))
            eventually(lambda: released.outcome(live) == "committed", "a running service commits the write")

            # The producer is upgraded next, and keeps its role or user.
            upgraded = stack.producer(stack.producer_url)
            upgraded.insert("orders", {"total": 9}).wait(timeout=30)
            with pytest.raises(WriteFailed, match=refused):
                upgraded.insert("orders", {"total": -1}).wait(timeout=30)
        assert totals(stack) == list(range(1, 10))
        assert stack.sql("table pgsluice.losses") == []
        if stack.redis:
            assert [denial for denial in stack.redis.client.acl_log() if denial["context"] == "lua"] == []


def test_appends_in_the_applications_transaction(postgres):
    with secured(postgres, "postgres") as stack, ReleasedProducer(stack.producer_url) as released:
        drain_here(stack)
        with psycopg.connect(stack.producer_url) as connection:
            kept = released.append_in_transaction(connection, "row:orders", insert(1))
            with connection.transaction(force_rollback=True):
                undone = released.append_in_transaction(connection, "row:orders", insert(2))
            assert released.outcome(kept) == "pending"
        drain_here(stack)
        assert (released.outcome(kept), released.outcome(undone), totals(stack)) == ("committed", "aborted", [1])


@pytest.mark.parametrize("queue", QUEUES)
def test_a_row_write_keeps_its_place_behind_its_producers_call(postgres, queue):
    """The released script puts such a write in the shared stream, where today's gives it a stream of its own."""
    with unmigrated(postgres, queue, DDL) as stack, ReleasedProducer(stack.queue_url) as released:
        stack.sql(text_of("schema.sql"))
        released.append("call:add_order", add_order(1))
        released.append("row:orders", format_1("update", "orders", ["total"], [[2, 1]], where=["total"]))
        for paused in [("add_order",), ()]:
            configure(stack, paused=paused)
            drain_here(stack)
        assert totals(stack) == [2]


def test_the_migration_does_not_make_the_application_a_deadlocks_victim(postgres):
    with unmigrated(postgres, "postgres", DDL) as stack, ReleasedProducer(stack.queue_url) as released:
        stack.sql(text_of("schema.sql") + f"alter database {stack.database} set deadlock_timeout = '50ms'")
        # A transaction that has waited for `deadlock_timeout` has made its only check, so the other one is the victim.
        has_waited = "select from pg_locks where waitstart < clock_timestamp() - interval '200ms'"
        with ThreadPoolExecutor(1) as pool:
            with stack.connect() as connection:
                released.append_in_transaction(connection, "row:orders", insert(1), weigh=False)
                upgrade = pool.submit(drain_here, stack)
                with suppress(AssertionError):  # A migration that gives way never waits so long.
                    eventually(lambda: stack.sql(has_waited), "the migration waits", seconds=2)
                released.append_in_transaction(connection, "row:orders", insert(2))
            upgrade.result()
        drain_here(stack)
        assert totals(stack) == [1, 2]
