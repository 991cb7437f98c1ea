"""A rolling update from the last release, whose own code leads and writes throughout."""

import subprocess
import sys

import pytest

from formats.released import unmigrated
from pgsluice_writer.schema import VERSION
from support import QUEUES, QUEUES_BY_LENGTH, eventually

DDL = "create table log (id serial, n int); create table total (id int primary key, n int)"
# It writes until its input is closed, and then prints how many requests it made.
PRODUCER = """
import itertools, select, sys
from pgsluice import Producer, WriteFailed

with Producer() as db:
    for n in itertools.count():
        if select.select([sys.stdin], [], [], 0.005)[0]:
            break
        with db.transaction() as tx:
            tx.insert("log", {"n": n}, returning=["n"])
            tx.increment("total", {"n": 1}, where={"id": 1}, create=True)
        if n % 20 == 0:
            assert tx.receipt.wait(60) == [{"n": n}]
    db.flush(60)
    try:
        db.insert("log", {"n": "bad"}).wait(60)
    except WriteFailed:
        print(n)
"""


def wait_for_more_writes(stack):
    before = stack.value("select count(*) from log")
    eventually(lambda: stack.value("select count(*) from log") > before + 20, "writes go on")


@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_only_a_new_leader_migrates_and_writes_never_stop(postgres, queue, release):
    version = "select version from pgsluice.installation"
    with unmigrated(postgres, queue, DDL) as stack:
        release.cli(stack, "serve", "--until-empty")
        old_leader = stack.serve(ready=False, env=release.env, stderr=subprocess.DEVNULL)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", PRODUCER], env=stack.env | release.env, **pipes) as producer:
            wait_for_more_writes(stack)
            for command in (
                ["bounds", "--max", "3"],
                ["pause", "log"],
                ["failed", "retry", "--all", "--dry-run"],
            ):
                assert "upgrade `pgsluice serve` first" in stack.cli(*command, check=False).stderr
            assert "upgrade `pgsluice serve` first" in stack.cli("status").stdout
            stack.serve(ready=False)
            eventually(lambda: stack.value("select count(*) from pgsluice.processes") == 2, "the new one stands by")
            wait_for_more_writes(stack)
            assert stack.value(version) == VERSION - 1
            old_leader.terminate()
            eventually(lambda: stack.value(version) == VERSION, "the new one migrates")
            wait_for_more_writes(stack)
            sent = int(producer.communicate(timeout=90)[0])
        assert stack.value("select array_agg(n order by id) from log") == list(range(sent))
        assert stack.sql("table total") == [(1, sent)] and stack.sql("table pgsluice.losses") == []
        assert "newer pgsluice" in release.cli(stack, "serve", "--until-empty", check=False).stderr


@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_the_last_releases_failed_writes_and_followers_open_whole(postgres, queue, release):
    writes = """if True:
        from pgsluice import Producer
        with Producer() as db:
            db.insert("log", {"m": 1})
            db.update("total", {"m": 2}, where={"id": 9})
            for key in (1, 2):
                db.insert("total", {"id": key, "m": 0})
            db.increment("total", {"n": 5}, where={"id": 1})
            db.increment("total", {"n": 7}, where={"id": 2})
    """
    with unmigrated(postgres, queue, DDL + "; insert into total values (9, 0)") as stack:
        release.cli(stack, "serve", "--until-empty")
        release.run(stack, "-c", writes)
        release.cli(stack, "serve", "--until-empty")
        stack.drain()
        retry = ("failed", "retry", "--all", "--yes", "--rename", "m=n")
        assert "2 applied, 2 kept back" in stack.cli(*retry, check=False).stdout
        stack.cli(*retry, "--overwrite")
        assert stack.sql("select * from total order by id") == [(1, 5), (2, 7), (9, 2)]
        assert stack.sql("select n from log") == [(1,)] and stack.sql("table pgsluice.followers") == []


@pytest.mark.parametrize("first_write", ["none", "ours", "the last release's"])
def test_the_last_release_holds_a_bundle_whole_until_it_is_upgraded(postgres, release, first_write):
    with unmigrated(postgres, "redis", DDL) as stack:
        db = stack.producer()
        if first_write == "ours":
            db.insert("log", {"n": -1})
        elif first_write != "none":
            release.run(stack, "-c", "import pgsluice; pgsluice.Producer().insert('log', {'n': -1})")
        with db.buffered() as buffer:
            for n in range(3):
                buffer.insert("log", {"n": n})
                buffer.increment("total", {"n": 1}, where={"id": 1}, create=True)
        assert "upgrade the service" in release.cli(stack, "serve", "--until-empty", check=False).stderr
        assert stack.value("select count(*) from log") == (first_write != "none")
        stack.drain()
        assert stack.value("select array_agg(n order by id) from log where n >= 0") == [0, 1, 2]
        assert stack.sql("table total") == [(1, 3)] and stack.sql("table pgsluice.losses") == []


@pytest.mark.long
@pytest.mark.parametrize("queue", QUEUES)
def test_the_last_releases_backlog_keys_and_configuration_open_whole(postgres, queue, release):
    writes = """if True:
        from pgsluice import Add, Producer
        with Producer() as db:
            db.insert("log", {"n": -1}, idempotency_key="once")
            db.insert_many("log", ({"n": n} for n in range(1000)))
            db.background().upsert("total", {"id": 1, "old": Add(1)})
            with db.with_tags({"try": 1}).with_settings({"app.step": 2}).transaction() as tx:
                tx.insert("total", {"id": tx.insert("log", {"n": -2})["id"], "n": 0})
            db.call("add", [10])
    """
    function = "create function add(more int) returns void language sql as 'update total set n = n + more where id = 1'"
    with unmigrated(postgres, queue, f"{DDL}; {function}") as stack:
        release.cli(stack, "serve", "--until-empty")
        release.cli(stack, "alias", "total", "--column", "old=n")
        release.cli(stack, "bounds", "--max", "5")
        release.run(stack, "-c", writes)
        release.cli(stack, "serve", "--until-empty")
        release.run(stack, "-c", writes)
        stack.drain()
        logged = stack.value("select array_agg(n order by id) from log")
        assert logged == [-1, *range(1000), -2, *range(1000), -2]
        assert stack.sql("select n from total order by id") == [(22,), (0,), (0,)]
        status = stack.status()
        assert (status["lanes"]["row"]["max"], status["failed"], status["room"]["losses"]) == (5, 0, 0)
