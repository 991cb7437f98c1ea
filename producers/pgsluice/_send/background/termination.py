"""Lets a child of `multiprocessing` send what it holds when its pool ends it with SIGTERM.

A handler alone could hang the pool. Python runs a handler only between two bytecodes of the main thread. If the signal
comes just as that thread goes to sleep, as a worker does to wait for its next task, the handler never runs, and the
pool waits for that worker for ever. So a thread hears of the signal too, through Python's wake-up pipe, and wakes the
main thread with a second signal. That one is SIGURG, which does nothing else, so a false alarm is harmless.

A child of this process starts with none of that. Python drops a signal that comes in a child's first moments if it has
a handler, so SIGTERM is blocked until the handler has gone.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pgsluice.queues.threads import are_threads_real, start_thread

# The second signal can be missed in the same way, on a host that is very busy.
WAKE_AFTER_SECONDS = (0.1, 1.0, 10.0)
_NO_PIPE = -1


def before_termination(finish: Callable[[], None]) -> None:
    """A program that handles SIGTERM itself keeps its handler. Windows ends a process with no signal."""
    if os.name == "posix" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread can handle a signal.
            _Termination(finish)


class _Termination:
    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        self._blocking_threads: set[int] = set()
        """Those that have blocked SIGTERM, only because they are forking."""
        signal.signal(signal.SIGTERM, self._finish_and_terminate)
        self._heard, self._told = os.pipe()
        os.set_blocking(self._told, False)
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._undo)
        can_listen = are_threads_real() and signal.getsignal(signal.SIGURG) in (signal.SIG_DFL, _do_nothing)
        if can_listen and _replace_wakeup(_NO_PIPE, self._told):  # Otherwise an event loop has it, and will wake.
            signal.signal(signal.SIGURG, _do_nothing)
            start_thread(self._listen)

    @property
    def _is_the_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._finish_and_terminate

    def _finish_and_terminate(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            self._finish()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def _listen(self) -> None:
        while numbers := os.read(self._heard, 256):
            for seconds in WAKE_AFTER_SECONDS if signal.SIGTERM in numbers else ():
                time.sleep(seconds)
                if self._is_the_handler:
                    os.kill(os.getpid(), signal.SIGURG)

    def _block(self) -> None:
        if self._is_the_handler and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
            self._blocking_threads.add(threading.get_ident())

    def _unblock(self) -> None:
        if threading.get_ident() in self._blocking_threads:
            self._blocking_threads.remove(threading.get_ident())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _undo(self) -> None:
        _replace_wakeup(self._told, _NO_PIPE)
        if self._is_the_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()


def _do_nothing(*_: object) -> None:
    """A signal interrupts a sleep only if it has a handler."""


def _replace_wakeup(expected: int, new: int) -> bool:
    """False, with nothing changed, if the wake-up pipe is not the expected one."""
    if (found := signal.set_wakeup_fd(new)) != expected:
        signal.set_wakeup_fd(found)
    return found == expected
