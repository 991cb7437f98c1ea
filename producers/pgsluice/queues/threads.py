"""The producer's own threads, and how they keep out of the way of `fork`.

A forked child has one thread, and every lock as it was. So a lock that another thread held is held there for good.
The producer takes none, but what it calls does: Python while it imports a module, the resolver, OpenSSL and libpq. For
example, the first name lookup imports a codec, and a child that is forked just then can never connect. A program that
has started no thread cannot be expected to know this.

So a fork waits until none of our threads is at work, and they start no work until it is done. Each side first says
what it is about to do, and then looks at the other, so at least one of them sees the other and steps back. Both kinds
of notice expire, so neither a silent server nor a signal handler that raises can hold anything up for long.
"""

import _thread
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType

# Work that has taken this long is waiting for a server, and holds no lock.
NOTICE_SECONDS = 2.0
LOOK_SECONDS = 0.0005


class _Notices:
    """Which threads are doing one kind of thing, and since when."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}

    def post(self) -> None:
        self._since[_thread.get_ident()] = time.monotonic()

    def withdraw(self) -> None:
        self._since.pop(_thread.get_ident(), None)

    def clear(self) -> None:
        self._since.clear()

    def post_apart_from(self, others: "_Notices") -> None:
        """Nothing is posted during the wait, since the work that a fork waits for may need another thread's."""
        patient_until = time.monotonic() + NOTICE_SECONDS
        self.post()
        while others._is_any_fresh() and time.monotonic() < patient_until:
            self.withdraw()
            time.sleep(LOOK_SECONDS)
            self.post()

    def _is_any_fresh(self) -> bool:
        return any(time.monotonic() - since < NOTICE_SECONDS for since in self._since.copy().values())


_WORKING, _FORKING = _Notices(), _Notices()


@contextmanager
def between_forks() -> Iterator[None]:
    """For all that one of our threads does which may take a library's lock."""
    try:
        _WORKING.post_apart_from(_FORKING)
        yield
    finally:
        _WORKING.withdraw()


def start_thread(work: Callable[[], None]) -> bool:
    """False in an exit handler or a finaliser, where Python starts no more threads and a program may still write."""
    if sys.is_finalizing():
        return False
    try:
        _thread.start_new_thread(work, ())  # `threading` would take locks, which a signal could leave held.
    except RuntimeError:
        return False
    return True


def are_threads_real() -> bool:
    """gevent puts greenlets in their place. One that waits for ever would keep `gevent.wait()` from returning."""
    return isinstance(_thread.start_new_thread, BuiltinFunctionType)


def _forget_the_parents_threads() -> None:
    _WORKING.clear()
    _FORKING.clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(
        before=lambda: _FORKING.post_apart_from(_WORKING),
        after_in_parent=_FORKING.withdraw,
        after_in_child=_forget_the_parents_threads,
    )
