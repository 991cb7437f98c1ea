"""Lets a child of `multiprocessing` send what it holds when its pool ends it with SIGTERM.

A handler alone could hang the pool. Python runs a handler only between two bytecodes of the main thread. If the signal
comes just as that thread goes to sleep, as a worker does to wait for its next task, the handler never runs, and the
pool waits for that worker for ever. So a thread hears of the signal too, through Python's wake-up socket. If the
handler has not begun a moment later, the thread does the sending, and repeats the signal until the main thread wakes.
"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from pgsluice.queues.threads import start_thread

REPEAT_SECONDS = 0.1
_NO_SOCKET = -1


def before_termination(finish: Callable[[], None]) -> None:
    """A program that handles SIGTERM itself keeps its handler. Windows ends a process with no signal."""
    if os.name == "posix" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread can handle a signal.
            _Termination(finish)


class _Termination:
    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        signal.signal(signal.SIGTERM, self._finish_and_terminate)
        self._heard, self._told = socket.socketpair()
        self._heard.setblocking(True)  # The program may have set a default timeout.
        self._told.setblocking(False)
        os.register_at_fork(after_in_child=self._undo)
        if _replace_wakeup(_NO_SOCKET, self._told.fileno()):  # Otherwise an event loop has it, and will wake.
            start_thread(self._listen)

    @property
    def _has_yet_to_run(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._finish_and_terminate

    def _finish_and_terminate(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            self._finish()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def _listen(self) -> None:
        while numbers := self._heard.recv(256):
            if signal.SIGTERM in numbers:
                time.sleep(REPEAT_SECONDS)
                if self._has_yet_to_run:
                    self._finish()  # First, since the handler may begin just now, and then the next signal is fatal.
                    os.kill(os.getpid(), signal.SIGTERM)

    def _undo(self) -> None:
        """A child's signals must not reach its parent's thread."""
        _replace_wakeup(self._told.fileno(), _NO_SOCKET)
        if self._has_yet_to_run:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _replace_wakeup(expected: int, new: int) -> bool:
    """False, with nothing changed, if the wake-up socket is not the expected one."""
    if (found := signal.set_wakeup_fd(new)) != expected:
        signal.set_wakeup_fd(found)
    return found == expected
