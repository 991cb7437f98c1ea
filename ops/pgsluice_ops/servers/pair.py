"""Both private servers, started and stopped together."""

import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from pgsluice_ops.servers.postgres import PrivatePostgres
from pgsluice_ops.servers.redis import PrivateRedis


class ServerUrls(NamedTuple):
    database_url: str
    queue_url: str

    @property
    def variables(self) -> dict[str, str]:
        return {"PGSLUICE_DATABASE_URL": self.database_url, "PGSLUICE_QUEUE_URL": self.queue_url}


@contextmanager
def private_servers(folder: str | Path | None = None) -> Iterator[ServerUrls]:
    """Run PostgreSQL and Redis in `folder`, or in a temporary one that is then removed."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            _unwind_on(signal.SIGTERM, stack)
            _unwind_on(signal.SIGHUP, stack)
        if folder is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pgsluice-"))
        postgres = stack.enter_context(PrivatePostgres(folder))
        redis = stack.enter_context(PrivateRedis(folder))
        yield ServerUrls(postgres.url, redis.url)


def _unwind_on(number: signal.Signals, stack: ExitStack) -> None:
    """Make a signal that would end the process on the spot run the clean-up first, as Ctrl-C does."""
    if signal.getsignal(number) is signal.SIG_DFL:
        signal.signal(number, lambda *_: sys.exit(128 + number))
        stack.callback(signal.signal, number, signal.SIG_DFL)
