"""Has the background writes that a process still holds sent when it ends.

Many processes end with `os._exit`, which runs no exit handler: the children of RQ, Celery, `socketserver` and
`multiprocessing` do. Python has no hook for that, and a child that imports pgsluice after the fork cannot even tell
that it is one. So a process that writes in the background has `os._exit` wrapped. So is `signal.raise_signal`, with
which uvicorn ends itself after a clean shutdown.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import NoReturn, Protocol
from weakref import WeakKeyDictionary

from pgsluice._send.background.helper import BLOCKING
from pgsluice._send.background.termination import before_termination
from pgsluice.queues.runtime import Runtime, run_blocking

# A web server waits for each worker that it recycles. With the queue down, longer waits would freeze the site.
EXIT_SECONDS = 2.0
# A timeout of 0 would allow its one attempt a whole second.
ONE_LOOK_SECONDS = 0.001


class Holder(Protocol):
    pid: int

    async def finish(self, runtime: Runtime) -> None: ...


class _Exit:
    def __init__(self) -> None:
        self._holders: WeakKeyDictionary[Holder, None] = WeakKeyDictionary()
        self._prepared_pid = self._ended_pid = self._waited_pid = 0
        self._has_wrapped_exit = False
        atexit.register(self._run)

    def expect(self, holder: Holder) -> bool:
        """False if it is too late, because the program is already ending."""
        self._holders[holder] = None
        if not self._has_wrapped_exit:
            os._exit, self._has_wrapped_exit = self._wrapped(os._exit), True  # type: ignore[assignment]
            signal.raise_signal = self._before_signal(signal.raise_signal)
        if self._prepared_pid != os.getpid():
            if (module := sys.modules.get("multiprocessing")) and module.parent_process() is not None:
                before_termination(self._run)  # Other programs keep their signals.
            self._prepared_pid = os.getpid()
        return self._ended_pid != os.getpid()

    def patience(self, timeout: float) -> float:
        """How long to wait for a queue that takes nothing. An ending process waits once, for all of its producers."""
        if not self._is_under_way:
            return timeout
        return ONE_LOOK_SECONDS if self._waited_pid == os.getpid() else min(timeout, EXIT_SECONDS)

    def note_waited_in_vain(self) -> None:
        if self._is_under_way:
            self._waited_pid = os.getpid()

    @property
    def _is_under_way(self) -> bool:
        """The program's own exit handlers run before ours, when the main thread counts as ended."""
        main = threading.main_thread()
        return self._ended_pid == os.getpid() or (threading.get_ident() == main.ident and not main.is_alive())

    def _wrapped(self, exit_at_once: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        @wraps(exit_at_once)
        def send_and_exit(status: int) -> NoReturn:
            try:
                self._run()
            finally:
                exit_at_once(status)

        return send_and_exit

    def _before_signal(self, raise_signal: Callable[[int], None]) -> Callable[[int], None]:
        @wraps(raise_signal)
        def send_and_raise(number: int) -> None:
            try:
                if number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(number) == signal.SIG_DFL:
                    self._run()
            finally:
                raise_signal(number)

        return send_and_raise

    def _run(self) -> None:
        self._ended_pid = os.getpid()
        for reference in self._holders.keyrefs():
            if (holder := reference()) and holder.pid == os.getpid():
                run_blocking(holder.finish(BLOCKING))


EXIT = _Exit()
