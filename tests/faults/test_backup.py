"""The procedures of docs/backup.md."""

import itertools
import shutil

import pytest

from faults import manual, planting, topologies
from faults.counting import LOG, assert_each_once, enqueue
from pgsluice import OutcomeUnknown
from support import Stack, new_database, require_program

TRAIL = """
    create table state (id int primary key, n int);
    insert into state values (1, 0);
    create table trail (position serial, n int);
    create function record() returns trigger language plpgsql as
        'begin insert into trail (n) values (new.n); return null; end';
    create trigger record after update on state for each row execute function record();
"""


def copy_commands():
    require_program("redis-cli")
    return manual.block("backup.md", "--rdb").splitlines()


def restore_redis(stack):
    server = stack.redis
    server.crash()
    shutil.rmtree(server.home / "appendonlydir")
    shutil.copy(stack.folder / "queue.rdb", server.home / "dump.rdb")
    server.options = ("--appendonly", "no")
    server.start().client.config_set("appendonly", "yes")
    topologies.wait_for_rewrite(server)
    server.stop()
    server.options = ()
    server.start()


def restore_database(stack):
    stack.database_url = stack.postgres.url_for(new_database(stack.postgres))
    stack.env["PGSLUICE_DATABASE_URL"] = stack.database_url
    if stack.queue == "postgres":
        stack.env["PGSLUICE_QUEUE_URL"] = stack.database_url
    manual.run_block(stack, "backup.md", "pg_restore")


def test_both_servers_are_restored_from_copies_that_overlap(postgres):
    copy_redis, copy_database = copy_commands()
    with Stack(postgres, LOG, redis_options=topologies.PROMPT_SYNC) as stack:
        producer = stack.producer()
        enqueue(producer, range(100))
        manual.run(stack, copy_redis)
        enqueue(producer, range(100, 200))
        stack.drain()
        manual.run(stack, copy_database)
        restore_redis(stack)
        assert planting.count_queued(stack.sql, stack.redis, "log") > 0
        restore_database(stack)
        assert_each_once(stack, range(200))


def test_redis_alone_is_restored(postgres):
    copy_redis, _ = copy_commands()
    with Stack(postgres, LOG, redis_options=topologies.PROMPT_SYNC) as stack:
        producer = stack.producer()
        kept = producer.insert("log", {"n": 0})
        manual.run(stack, copy_redis)
        lost = producer.insert("log", {"n": -1})
        restore_redis(stack)
        producer.insert("log", {"n": 1})
        assert "forgot writes" in stack.drain().stderr
        assert_each_once(stack, [0, 1])
        kept.wait(timeout=5)
        with pytest.raises(OutcomeUnknown):
            lost.wait(timeout=5)


def test_the_database_alone_is_restored(any_stack):
    stack, producer = any_stack, any_stack.producer()
    stack.sql(LOG)
    enqueue(producer, range(100))
    stack.drain()
    enqueue(producer, range(100, 200))
    manual.run(stack, copy_commands()[1])
    restore_database(stack)
    assert_each_once(stack, range(200))


def test_moving_to_the_postgres_queue_and_back_keeps_every_write_in_order(postgres):
    with Stack(postgres, TRAIL) as stack:
        stack.drain()
        numbers = itertools.count()

        def write(url):
            with stack.producer(url) as producer:
                for n in itertools.islice(numbers, 50):
                    producer.update("state", {"n": n}, where={"id": 1})
                producer.insert("trail", {"n": -1}, idempotency_key="only the first")

        for old, new in itertools.pairwise([stack.redis.url, stack.database_url, stack.redis.url]):
            write(old)
            write(new)
            manual.run_block(stack, "backup.md", "OLD_QUEUE_URL", OLD_QUEUE_URL=old)
            stack.env["PGSLUICE_QUEUE_URL"] = new
        stack.drain()
        assert stack.sql("select n from trail where n >= 0 order by position") == [(n,) for n in range(200)]
        assert stack.value("select count(*) from trail where n < 0") == 1
