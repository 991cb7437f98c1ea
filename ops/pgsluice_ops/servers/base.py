"""The life of a private server: its folder, its socket and its process."""

import fcntl
import os
import secrets
import shutil
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, ClassVar, Self

from pgsluice_ops.servers.programs import ServerError
from pgsluice_ops.servers.watchdog import Watchdog

# A socket's path holds 103 bytes on macOS and 107 on Linux. This leaves room for the file's own name.
MAX_SOCKET_FOLDER_BYTES = 80
# Long enough to replay a large log after a crash, or to write a large checkpoint.
START_SECONDS = STOP_SECONDS = 120
POLL_SECONDS = 0.005


class PrivateServer(ABC):
    """A server that keeps its data in `folder`, and does not outlive this process.

    Its Unix socket is closed to other users. With a `port` it also listens on 127.0.0.1, where any
    local user can connect without a password.
    """

    name: ClassVar[str]
    stop_signal: ClassVar[signal.Signals]
    crash_signal: ClassVar[signal.Signals]
    process: subprocess.Popen[bytes]

    def __init__(self, folder: str | Path, port: int | None) -> None:
        self.port = port
        self.home = Path(folder).resolve() / self.name
        self.log = self.home.with_suffix(".log")
        self.socket_folder = _socket_folder(self.home)
        self._watchdog: Watchdog | None = None

    @abstractmethod
    def _launch(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        """Start the process in a session of its own, so that Ctrl-C reaches its clients first."""

    @abstractmethod
    def _answers(self) -> bool:
        """Ask through the socket: something else may be listening on the port."""

    def start(self) -> Self:
        """Return once the server answers. After `stop` or `crash` it has the same data and URL."""
        self.home.mkdir(parents=True, exist_ok=True)
        self.home.chmod(0o700)
        with self.log.open("ab") as log:
            self._claim(log)
            if self.socket_folder != self.home:
                self.socket_folder.mkdir(mode=0o700)
            try:
                self.process = self._launch(log)
                self._watchdog = Watchdog(self.process.pid, self.stop_signal)
                self._wait_until_ready()
            except BaseException:
                self.stop()
                raise
        return self

    def stop(self) -> None:
        """Shut down cleanly. Does nothing if the server is not running."""
        self._end(self.stop_signal)

    def crash(self) -> None:
        """End at once, saving nothing, so that the next start has to recover."""
        self._end(self.crash_signal)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _claim(self, log: IO[bytes]) -> None:
        # The server inherits the open file, and so holds the lock for as long as it lives.
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ServerError(f"{self.home} is in use by a running server: stop it, or use another folder") from None

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(POLL_SECONDS)

    def _failure(self) -> ServerError:
        last_words = " ".join(self.log.read_text(errors="replace").strip().splitlines()[-4:])
        return ServerError(f"{self.name} did not start. {self.log} ends: {last_words}")

    def _end(self, how: signal.Signals) -> None:
        if self._watchdog:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)  # A frozen server cannot act on the first signal.
            try:
                self.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
            self._watchdog.cancel()
            self._watchdog = None
        if self.socket_folder != self.home:
            shutil.rmtree(self.socket_folder, ignore_errors=True)


def _socket_folder(home: Path) -> Path:
    # libpq reads a comma as the start of another host, and the server's setting gives quotes a meaning.
    if len(os.fsencode(home)) <= MAX_SOCKET_FOLDER_BYTES and not {",", '"'} & set(str(home)):
        return home
    return Path("/tmp", f"pgsluice-{secrets.token_hex(8)}")  # $TMPDIR may itself be too long.
