"""A private PostgreSQL server."""

import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO
from urllib.parse import quote

from psycopg import pq

from pgsluice_ops.servers.base import PrivateServer
from pgsluice_ops.servers.programs import postgres_program

LOCALE = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
# With no TCP port, this only names the socket's file.
SOCKET_PORT = 5432


class PrivatePostgres(PrivateServer):
    """PostgreSQL in `folder`/postgres, with the superuser `postgres`. `settings` are server parameters."""

    name = "postgres"
    stop_signal = signal.SIGINT  # Fast shutdown: SIGTERM would wait for every client to leave.
    crash_signal = signal.SIGQUIT  # Immediate shutdown: SIGKILL would leave the backends running.

    def __init__(
        self, folder: str | Path, *, port: int | None = None, settings: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(folder, port)
        self.settings = dict(settings or {})
        self.url = self.url_for("postgres")

    def url_for(self, database: str, user: str = "postgres") -> str:
        if self.port:
            return f"postgresql://{quote(user, safe='')}@127.0.0.1:{self.port}/{quote(database, safe='')}"
        return self._socket_url(database, user)

    def _socket_url(self, database: str, user: str) -> str:
        place = f"host={quote(str(self.socket_folder))}&port={self.port or SOCKET_PORT}"
        return f"postgresql://{quote(user, safe='')}@/{quote(database, safe='')}?{place}"

    def _answers(self) -> bool:
        # An empty hostaddr keeps $PGHOSTADDR from sending the question to another server.
        url = self._socket_url("postgres", "postgres") + "&hostaddr="
        return pq.PGconn.ping(url.encode()) == pq.Ping.OK

    def _launch(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        account = _unprivileged_account() if os.geteuid() == 0 else None
        if account:
            for folder in (self.home, self.socket_folder):
                os.chown(folder, account.pw_uid, account.pw_gid)
        descriptor = os.open(self.home, os.O_RDONLY)
        # The account may be barred from the folders above (/root, say). An open descriptor leads past them.
        home = Path(f"/proc/self/fd/{descriptor}") if account and sys.platform == "linux" else self.home

        def spawn(program: str, *arguments: str) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                [postgres_program(program), "-D", home / "data", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": LOCALE},
                pass_fds=[descriptor],
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
                start_new_session=True,
            )

        try:
            if not (self.home / "data" / "PG_VERSION").exists():
                initdb = spawn("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8")
                if initdb.wait():
                    raise self._failure()
            return spawn("postgres", *self._options(home))
        finally:
            os.close(descriptor)

    def _options(self, home: Path) -> list[str]:
        settings = {
            "listen_addresses": "127.0.0.1" if self.port else "",
            "port": self.port or SOCKET_PORT,
            "unix_socket_directories": home if self.socket_folder == self.home else self.socket_folder,
            "unix_socket_permissions": "0700",
            **self.settings,
        }
        return [f"--{name}={value}" for name, value in settings.items()]


def _unprivileged_account() -> pwd.struct_passwd:
    """PostgreSQL refuses to run as root."""
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")
