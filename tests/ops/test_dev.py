import shlex
import signal
import subprocess
from contextlib import contextmanager

import psycopg
import pytest

from pgsluice import Producer
from pgsluice_ops.errors import ExitCode
from support import COMMAND


@contextmanager
def dev(folder):
    """Yields the process and the variables that it prints."""
    with subprocess.Popen([*COMMAND, "dev"], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [shlex.split(process.stdout.readline()) for _ in range(3)]
            yield process, dict(assignment.split("=", 1) for _, assignment in lines)
        finally:
            process.terminate()
            process.wait()


def sql(variables, query):
    with psycopg.connect(variables["PGSLUICE_DATABASE_URL"]) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def test_dev_serves_writes_stops_on_a_signal_and_keeps_its_data(tmp_path):
    with dev(tmp_path) as (process, variables), Producer(variables["PGSLUICE_QUEUE_URL"]) as db:
        sql(variables, "create table notes (body text)")
        db.insert("notes", {"body": "kept"}).wait(timeout=30)

        second = subprocess.run([*COMMAND, "dev"], cwd=tmp_path, capture_output=True, text=True, timeout=30)
        assert second.returncode == ExitCode.SERVER
        assert "in use by a running server" in second.stderr

        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    with pytest.raises(psycopg.OperationalError):
        sql(variables, "select 1")

    with dev(tmp_path) as (_, variables):
        assert sql(variables, "table notes") == [("kept",)]
        assert variables["PGSLUICE_QUEUE_URL"] in (tmp_path / ".pgsluice" / "env").read_text()
    assert not (tmp_path / ".pgsluice/postgres/data/postmaster.pid").exists()


def test_a_folder_that_cannot_be_used_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    done = subprocess.run([*COMMAND, "dev", "--folder", tmp_path / "file"], capture_output=True, text=True)
    assert done.returncode == ExitCode.MISTAKE
    [line] = done.stderr.splitlines()
    assert "--folder" in line
