"""Each procedure of the runbook, docs/backup.md and docs/deployment.md, as written, with their roles and under load."""

import itertools
import re
from pathlib import Path

import pytest
import redis

from faults import manual, topologies
from faults.counting import logged
from faults.documented import documented
from pgsluice import QueueFull
from support import QUEUES, QUEUES_BY_LENGTH, eventually, new_database, require_program
from support.code import trigger
from support.pages import read_page


@pytest.fixture
def server():
    with topologies.own_postgres() as server:
        yield server


def assert_all_there_once(site, accepted):
    eventually(lambda: len(logged(site.stack)) >= len(accepted), "the load's writes have committed")
    assert logged(site.stack) in (accepted, [*accepted, len(accepted)])  # Its last call may have been in doubt.


def test_no_block_of_these_pages_is_left_unrun():
    source = "".join(Path(__file__).with_name(name).read_text() for name in (Path(__file__).name, "documented.py"))
    run = {manual.block(*found) for found in re.findall(r'"(\w+\.md)", "([^"]+)"[,)]', source) if ".md" not in found[1]}
    run |= {manual.block("deployment.md", example) for example in ("appendfsync always", "PGSLUICE_DATABASE_URL=")}
    for page in ("runbook.md", "backup.md", "deployment.md"):
        assert [step.code for step in read_page(manual.DOCS / page).steps if step.code not in run] == []


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.long
def test_the_runbook_from_top_to_bottom(server, queue):
    refusing = "if new.total = 13 then raise 'no' using errcode = 'XX001'; end if; return new"
    with documented(server, queue, trigger("before insert", "orders", refusing)) as site:
        with site.under_load() as accepted:
            follow_the_runbook(site, server)
        assert_all_there_once(site, accepted)


def follow_the_runbook(site, server):
    stack, db = site.stack, site.producer()
    site.start()
    site.run("runbook.md", "pgsluice doctor")
    site.run("runbook.md", "emergency-flush")
    site.run("runbook.md", "config rollback")
    assert stack.status()["preset"] == "emergency-flush"

    db.insert("orders", {"id": 1, "total": 13})
    behind = db.insert("orders", {"id": 2, "total": 2})
    eventually(lambda: any(each["held"] for each in stack.status()["queues"]), "orders is held")
    assert '"total": 13' in site.run("runbook.md", "--first", input="y\n").stdout
    behind.wait(20)
    stack.sql("drop trigger f on orders")

    db.insert("orders", {"id": 3, "note": "early"})
    db.update("orders", {"total": 3}, where={"id": 3})
    db.flush(20, check=False)
    site.run("runbook.md", "failed list --since")
    stack.sql("alter table orders add note text")
    site.run("runbook.md", "--dry-run")

    db.update("orders", {"total": 4}, where={"id": 2})
    site.run("runbook.md", "rename total")
    db.increment("orders", {"total": 1}, where={"id": 2}).wait(20)
    site.run("runbook.md", "--remove", input="y\n")
    assert stack.sql("select * from orders order by id") == [(2, 5, None), (3, 3, "early")]

    server.crash()
    server.start()
    if stack.redis:
        site.restart_redis()
        with redis.Redis(port=stack.redis.port) as anyone, pytest.raises(redis.AuthenticationError):
            anyone.ping()
    db.insert("orders", {"id": 4}).wait(30)


@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_a_full_queue_is_given_more_room(server, queue):
    with documented(server, queue, "alter table orders add note text") as site:
        stack, db = site.stack, site.producer(timeout=0.2)
        (stack.folder / "small.toml").write_text("queue_bytes = 2_000_000")
        stack.cli("config", "import", "small.toml")
        stack.cli("pause", "orders")
        site.start()
        with site.under_load() as accepted:
            with pytest.raises(QueueFull):
                for _ in range(10_000):
                    db.insert("orders", {"note": "x" * 50_000})
            (editor := stack.folder / "editor").write_text(
                "#!/bin/sh\nsed -i.old 's/= 2000000/= 8_000_000_000/' \"$1\""
            )
            editor.chmod(0o755)
            site.run("runbook.md", "config export")
            site.producer().insert("orders", {"note": "x" * 50_000})
        assert_all_there_once(site, accepted)


def restore_redis(site):
    server = site.stack.redis
    usual = server.options
    server.crash()
    site.run("backup.md", "appendonlydir")
    server.options += ("--appendonly", "no")
    site.restart_redis()
    site.run("backup.md", "config set appendonly")
    server.options = usual
    site.restart_redis()


def restore_database(site):
    site.use_database(new_database(site.stack.postgres))
    site.run("backup.md", "pg_restore")


def test_doctor_has_no_warning_for_the_documented_deployment():
    with topologies.own_postgres(fsync="on") as server, documented(server) as site:
        site.start()
        eventually(lambda: site.stack.cli("doctor", "--strict", check=False).returncode == 0, "doctor is content")
        assert "may not read `appendfsync`" in " ".join(site.stack.cli("doctor", "--strict").stdout.split())


@pytest.mark.long
def test_a_service_that_runs_between_the_two_restores_costs_writes_that_are_reported(server):
    require_program("redis-cli")
    with documented(server) as site:
        site.stack.drain()
        site.producer().insert_many("log", [{"n": 0}] * 200)
        site.run("backup.md", "--rdb")
        site.stack.drain()
        restore_redis(site)
        site.stack.drain()
        restore_database(site)
        assert logged(site.stack) == [] and site.stack.sql("select server from pgsluice.losses") == [("database",)]


def test_both_servers_are_restored_from_copies_that_overlap(server):
    require_program("redis-cli")
    with documented(server) as site:
        with site.under_load() as accepted:
            site.start()
            before_the_copy = list(accepted)
            site.run("backup.md", "--rdb")
        site.stop()
        restore_redis(site)
        restore_database(site)
        found = logged(site.stack)
        assert found == list(range(len(found))) and len(found) >= len(before_the_copy)


@pytest.mark.long
def test_redis_alone_is_restored_and_the_loss_is_acknowledged(server):
    require_program("redis-cli")
    with documented(server) as site:
        with site.under_load() as accepted:
            site.start()
            site.run("backup.md", "--rdb")
        assert_all_there_once(site, accepted)
        committed = logged(site.stack)
        site.stop()
        restore_redis(site)
        site.start()
        eventually(lambda: site.stack.status()["room"]["losses"], "the loss is reported")
        site.run("runbook.md", "losses acknowledge")
        assert site.stack.status()["room"]["losses"] == 0 and logged(site.stack) == committed


@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_the_database_alone_is_restored_with_its_failed_writes(server, queue):
    with documented(server, queue) as site:
        db = site.producer()
        db.insert("orders", {"id": 1, "totl": 1})
        site.stack.drain()
        db.insert("nowhere", {"id": 1})
        db.increment("orders", {"total": 1}, where={"id": 1})
        site.stack.drain()
        with site.under_load() as accepted:
            before_the_copy = list(accepted)
            manual.run(site.stack, manual.block("backup.md", "--rdb").splitlines()[1])
        restore_database(site)
        found = logged(site.stack)
        assert found == list(range(len(found))) and len(found) >= len(accepted if site.stack.redis else before_the_copy)
        retry = "failed", "retry", "1", "--yes", "--rename", "totl=total"
        assert "1 kept back" in site.stack.cli(*retry, check=False).stdout  # The restored table is a new one.
        site.stack.cli(*retry, "--overwrite")
        assert site.stack.sql("table orders") == [(1, 2)]


@pytest.mark.long
def test_moving_to_the_postgres_queue_and_back_keeps_every_write_in_order(server):
    with documented(
        server, ddl="alter table log add position serial; grant usage on log_position_seq to public"
    ) as site:
        stack, numbers = site.stack, itertools.count()
        on_redis = stack.env["PGSLUICE_QUEUE_URL"], site.redis_url("pgsluice_producer")
        in_database = stack.env["PGSLUICE_DATABASE_URL"], site.database_producer_url
        for (old, old_producers), (new, new_producers) in itertools.pairwise([on_redis, in_database, on_redis]):
            site.start()
            for url in (old_producers, new_producers):
                with stack.producer(url) as db:
                    for n in itertools.islice(numbers, 50):
                        db.insert("log", {"n": n})
                    db.insert("orders", {"total": 1}, idempotency_key="only the first")
            site.stop()
            site.run("backup.md", "OLD_QUEUE_URL", OLD_QUEUE_URL=old)
            stack.env["PGSLUICE_QUEUE_URL"] = new
        stack.drain()
        assert stack.sql("select n from log order by position") == [(n,) for n in range(200)]
        assert stack.value("select count(*) from orders") == 1
