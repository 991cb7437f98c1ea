"""`pgsluice serve` as a child process, on private servers."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pgsluice_ops.servers.pair import ServerUrls
from pgsluice_ops.servers.watchdog import Watchdog


@contextmanager
def running_service(
    urls: ServerUrls, *, name: str, metrics_address: str, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the service for the length of the block, then let it finish what is in flight."""
    # The user's own PGSLUICE_ and libpq variables describe other servers.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
    own = {**urls.variables, "PGSLUICE_NAME": name, "PGSLUICE_METRICS_ADDRESS": metrics_address}
    command = [sys.executable, "-P", "-m", "pgsluice_ops", "serve"]
    # In a session of its own, the service gets one signal to stop, from here, and none from the terminal.
    service = subprocess.Popen(command, env=inherited | own, stdout=log, stderr=log, start_new_session=True)
    watchdog = Watchdog(service.pid, signal.SIGTERM)
    try:
        yield service
    finally:
        service.terminate()
        service.wait()
        watchdog.cancel()
