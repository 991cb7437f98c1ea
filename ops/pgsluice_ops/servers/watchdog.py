"""Ends a child process when this one ends, however that happens."""

import signal
import subprocess


class Watchdog:
    """A shell that waits for a pipe from this process to close, which even SIGKILL brings about."""

    def __init__(self, pid: int, how: signal.Signals) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s {how.name.removeprefix('SIG')} {pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        """Call once the child has ended: its id may be given to another process."""
        self._shell.kill()
        self._shell.communicate()
