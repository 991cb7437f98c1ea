"""Lets one body of `async def` logic serve both producers.

For the blocking producer nothing that is awaited ever suspends, so its coroutines finish in one step. Nothing here
is tied to an event loop for longer than one wait, so one connection can serve the tasks of any number of loops.
"""

import select
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

if TYPE_CHECKING:
    from asyncio import Future

T = TypeVar("T")


class Bell(Protocol):
    """Wakes one waiter. A ring that comes before the wait is not lost."""

    def ring(self) -> None:
        """Safe from any thread, and from a signal handler."""

    async def wait(self, seconds: float) -> None: ...


class Runtime(Protocol):
    blocking: bool

    async def sleep(self, seconds: float) -> None: ...

    async def result(self, returned: Any) -> Any:
        """The value of a call into a library's blocking or asyncio flavour."""

    async def ready(self, socket: int, writing: bool, seconds: float) -> bool:
        """Wait until the socket can be read or, if `writing`, written. False if the time runs out first."""

    def bell(self) -> Bell: ...


class Blocking:
    blocking = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def result(self, returned: Any) -> Any:
        return returned

    async def ready(self, socket: int, writing: bool, seconds: float) -> bool:
        return is_socket_ready(socket, writing, seconds)

    def bell(self) -> Bell:
        return _ThreadBell()


class Asyncio:
    blocking = False

    def __init__(self) -> None:
        import asyncio  # Slow to import, and the blocking producer has no use for it.

        self._asyncio = asyncio

    async def sleep(self, seconds: float) -> None:
        await self._asyncio.sleep(seconds)

    async def result(self, returned: Any) -> Any:
        return await returned

    async def ready(self, socket: int, writing: bool, seconds: float) -> bool:
        loop = self._asyncio.get_running_loop()
        ready = loop.create_future()
        try:
            loop.add_reader(socket, _resolve, ready, True)
        except NotImplementedError:  # The default loop on Windows cannot watch a socket.
            return await self._asyncio.to_thread(is_socket_ready, socket, writing, seconds)
        timer = loop.call_later(seconds, _resolve, ready, False)
        try:
            if writing:
                loop.add_writer(socket, _resolve, ready, True)
            return bool(await ready)
        finally:
            timer.cancel()
            loop.remove_reader(socket)
            if writing:
                loop.remove_writer(socket)

    def bell(self) -> Bell:
        return _TaskBell(self._asyncio.get_running_loop().create_future())


def is_socket_ready(socket: int, writing: bool, seconds: float) -> bool:
    if not hasattr(select, "poll"):  # Only Windows lacks it. Elsewhere `select` fails on a high descriptor.
        return any(select.select([socket], [socket] if writing else [], [], seconds))
    poll = select.poll()
    poll.register(socket, select.POLLIN | select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(seconds * 1000))


class _ThreadBell:
    """A bare lock that is free only while a ring is waiting to be heard.

    An Event takes a lock in Python, which a signal could leave held. A SimpleQueue, in Python 3.11, waits for ever
    if its timeout runs out while the thread is not asleep, as on a busy host or in a signal handler.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # It has rung already.
            self._silence.release()

    async def wait(self, seconds: float) -> None:
        self._silence.acquire(timeout=seconds)


class _TaskBell:
    def __init__(self, rung: "Future[bool]") -> None:
        self._rung, self._loop, self._thread = rung, rung.get_loop(), threading.get_ident()

    def ring(self) -> None:
        with suppress(RuntimeError):  # Its loop has been closed, so nobody is waiting.
            if threading.get_ident() == self._thread:
                self._ring_here()
            else:
                self._loop.call_soon_threadsafe(self._ring_here)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._ring_here)
        try:
            await self._rung
        finally:
            timer.cancel()
            self._rung = self._loop.create_future()

    def _ring_here(self) -> None:
        _resolve(self._rung, True)


def _resolve(future: "Future[bool]", value: bool) -> None:
    if not future.done():
        future.set_result(value)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    coroutine.close()
    raise TypeError("a blocking Producer cannot await: use AsyncProducer, or pass an ordinary iterable")
