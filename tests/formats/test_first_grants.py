"""The roles and Redis users that the first release prescribed still serve."""

import secrets
from contextlib import contextmanager

import psycopg
import pytest

from formats.released import text_of, unmigrated
from pgsluice import WriteFailed
from support import QUEUES
from support.twins import drain_here, serve_here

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


@pytest.mark.parametrize("queue", QUEUES)
def test_todays_producer_needs_no_more_than_they_allow(postgres, queue):
    with secured(postgres, queue) as stack:
        drain_here(stack)
        db = stack.producer(stack.producer_url)
        with serve_here(stack):
            db.insert_many("orders", [{"total": 1}])
            db.call("add_order", [2])
            assert db.insert("orders", {"total": 3}, returning=["total"]).wait(timeout=30) == [{"total": 3}]
            with pytest.raises(WriteFailed, match="23514"):
                db.insert("orders", {"total": -1}).wait(timeout=30)
        assert stack.value("select array_agg(total order by id) from orders") == [1, 2, 3]
        if stack.redis:
            assert [denial for denial in stack.redis.client.acl_log() if denial["context"] == "lua"] == []
