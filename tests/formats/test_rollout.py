"""A rolling update from the last release, whose own code leads and writes throughout."""

import subprocess
import sys

import pytest

from formats.released import unmigrated
from pgsluice_writer.ledger.schema import VERSION
from support import QUEUES_BY_LENGTH, eventually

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
            for command in (["bounds", "--max", "3"], ["pause", "log"], ["failed", "retry", "--all", "--dry-run"]):
                assert "upgrade `pgsluice serve` first" in stack.cli(*command, check=False).stderr
            stack.serve(ready=False)
            eventually(lambda: stack.value("select count(*) from pgsluice.processes") == 2, "the new one stands by")
            wait_for_more_writes(stack)
            assert stack.status()["running"] and stack.value(version) == VERSION - 1
            old_leader.terminate()
            eventually(lambda: stack.value(version) == VERSION, "the new one migrates")
            wait_for_more_writes(stack)
            sent = int(producer.communicate(timeout=90)[0])
        assert stack.value("select array_agg(n order by id) from log") == list(range(sent))
        assert stack.sql("table total") == [(1, sent)] and stack.sql("table pgsluice.losses") == []
        assert "newer pgsluice" in release.cli(stack, "serve", "--until-empty", check=False).stderr
