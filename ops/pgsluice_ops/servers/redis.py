"""A private Redis server that loses nothing it has acknowledged."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

import redis

from pgsluice_ops.servers.base import PrivateServer
from pgsluice_ops.servers.programs import redis_program

DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction", "--save", "")


class PrivateRedis(PrivateServer):
    """Redis in `folder`/redis. `options` end its command line, so they override the defaults."""

    name = "redis"
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self, folder: str | Path, *, port: int | None = None, options: Sequence[str] = ()) -> None:
        super().__init__(folder, port)
        self.options = tuple(options)
        self.socket = self.socket_folder / "redis.sock"
        self._socket_url = f"unix://{quote(str(self.socket))}"
        self.url = f"redis://127.0.0.1:{port}/0" if port else self._socket_url

    def _launch(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        network = ("--bind", "127.0.0.1", "--port", str(self.port or 0))
        socket = ("--unixsocket", self.socket, "--unixsocketperm", "700")
        return subprocess.Popen(
            [redis_program(), *network, *socket, *DURABLE, *self.options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=self.home,
            start_new_session=True,
        )

    def _answers(self) -> bool:
        try:
            with redis.Redis.from_url(self._socket_url) as client:
                return bool(client.ping())
        except redis.AuthenticationError:
            return True  # It is up, and `options` gave it a password.
        except (redis.ConnectionError, redis.TimeoutError):
            return False
