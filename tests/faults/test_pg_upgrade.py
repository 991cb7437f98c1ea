"""`pg_upgrade` makes a new cluster, which is another database as far as a Redis queue can tell."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from pgsluice_ops.servers import PrivatePostgres
from pgsluice_ops.servers.programs import postgres_program
from support import QUEUES, Stack, free_port

TABLES = "create table log (n int primary key, at bigserial); create table orders (id int primary key, total int)"


def upgrade(server):
    """Into a new cluster of the same version, which takes the same steps as into a later one."""
    server.stop()
    data, programs = server.home / "data", postgres_program("pg_upgrade").parent
    data.rename(old := server.home / "old")
    server.start().stop()
    owner = {"user": data.stat().st_uid, "extra_groups": []} if os.geteuid() == 0 else {}
    command = [programs / "pg_upgrade", "--no-sync", "-U", "postgres", "-b", programs, "-B", programs]
    done = subprocess.run([*command, "-d", old, "-D", data], cwd=server.home, capture_output=True, text=True, **owner)
    assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(old)
    server.start()


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.long
def test_a_backlog_and_failed_writes_come_through_an_upgrade(queue):
    with tempfile.TemporaryDirectory(prefix="pgsluice-") as folder:
        Path(folder).chmod(0o755)
        server = PrivatePostgres(folder, port=free_port(), settings={"fsync": "off"})
        with server, Stack(server, TABLES, queue=queue) as stack:
            db = stack.producer()
            db.insert("log", {"n": 0})
            db.insert("orders", {"id": 1, "totl": 1})
            db.increment("orders", {"total": 1}, where={"id": 1})
            stack.drain()
            receipt = db.insert_many("log", [{"n": n} for n in range(1, 1000)])
            upgrade(server)
            db.insert("log", {"n": 1000})
            if queue == "redis":
                assert "pg_upgrade" in stack.drain(check=False).stderr
                stack.cli("serve", "--adopt-queue", "--until-empty")
            stack.drain()
            receipt.wait(10)
            stack.cli("failed", "retry", "--all", "--yes", "--rename", "totl=total")
            assert stack.sql("select n from log order by at") == [(n,) for n in range(1001)]
            assert stack.sql("table orders") == [(1, 2)]
            assert stack.status()["room"]["losses"] == 0
