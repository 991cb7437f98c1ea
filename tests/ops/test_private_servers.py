import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import redis

from pgsluice_ops.servers import PrivatePostgres, PrivateRedis, ServerError, private_servers
from support import eventually


def query(url, text):
    with psycopg.connect(url) as connection:
        return connection.execute(text).fetchone()


def is_private(path):
    return stat.S_IMODE(path.stat().st_mode) == 0o700


def test_postgres_keeps_commits_through_a_crash_in_a_deep_and_oddly_named_folder(tmp_path):
    with PrivatePostgres(tmp_path / ("a b,'%é" * 20), settings={"work_mem": "7MB"}) as server:
        assert query(server.url, "show listen_addresses") == ("",)
        assert query(server.url, "show work_mem") == ("7MB",)
        assert is_private(server.socket_folder)
        with psycopg.connect(server.url) as connection:
            connection.execute("create table kept as select 42")
        server.crash()
        with pytest.raises(psycopg.OperationalError):
            query(server.url, "select 1")
        server.start()
        assert query(server.url, "table kept") == (42,)
    assert "automatic recovery" in server.log.read_text()
    assert not server.socket_folder.exists()


@pytest.mark.parametrize("folder", ["a %b?", "deep" * 40])
def test_redis_keeps_writes_through_a_crash(tmp_path_factory, folder):
    with (
        PrivateRedis(tmp_path_factory.mktemp("r") / folder) as server,
        redis.Redis.from_url(server.url) as client,
    ):
        durable = {
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
            "port": "0",
        }
        assert client.config_get(*durable) == durable
        assert is_private(server.socket_folder)
        client.set("kept", 42)
        server.crash()
        server.start()
        assert client.get("kept") == b"42"


def test_a_folder_in_use_is_refused_and_its_server_is_left_alone(tmp_path):
    with PrivateRedis(tmp_path) as first, redis.Redis.from_url(first.url) as client:
        with pytest.raises(ServerError, match="in use by a running server"):
            PrivateRedis(tmp_path).start()
        assert client.ping()


def test_a_port_in_use_is_reported_in_the_servers_words(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ServerError, match="already in use"):
        PrivateRedis(tmp_path, port=taken.getsockname()[1]).start()


def test_a_missing_server_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServerError, match="apt install redis-server"):
        PrivateRedis(tmp_path).start()


def test_a_server_stops_when_its_owner_is_killed(tmp_path):
    owner = (
        "import os, sys; from pgsluice_ops.servers import PrivateRedis;"
        "server = PrivateRedis(sys.argv[1]).start(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", owner, tmp_path]).returncode == -signal.SIGKILL
    eventually(lambda: "ready to exit" in (tmp_path / "redis.log").read_text(), "Redis stops")


def test_sigterm_stops_both_servers_and_removes_their_temporary_folder():
    with pytest.raises(SystemExit), private_servers() as urls, redis.Redis.from_url(urls.queue_url) as client:
        assert query(urls.database_url, "select 1") == (1,)
        folder = Path(client.config_get("dir")["dir"]).parent
        os.kill(os.getpid(), signal.SIGTERM)
    assert not folder.exists()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with pytest.raises(psycopg.OperationalError):
        query(urls.database_url, "select 1")
