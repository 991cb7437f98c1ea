"""Lets one body of `async def` logic serve both producers.

For the blocking producer nothing that is awaited ever suspends, so its coroutines finish in one step.
"""

import threading
import time
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")


class Runtime(Protocol):
    blocking: bool

    async def sleep(self, seconds: float) -> None: ...

    async def result(self, returned: Any) -> Any:
        """The value of a call into a library's blocking or asyncio flavour."""

    def lock(self) -> AbstractAsyncContextManager[Any]: ...

    def loop(self) -> object:
        """What connections and locks are tied to."""


class Blocking:
    blocking = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def result(self, returned: Any) -> Any:
        return returned

    def lock(self) -> AbstractAsyncContextManager[Any]:
        return _ThreadLock()

    def loop(self) -> object:
        return None


class Asyncio:
    blocking = False

    def __init__(self) -> None:
        import asyncio  # Slow to import, and the blocking producer has no use for it.

        self._asyncio = asyncio

    async def sleep(self, seconds: float) -> None:
        await self._asyncio.sleep(seconds)

    async def result(self, returned: Any) -> Any:
        return await returned

    def lock(self) -> AbstractAsyncContextManager[Any]:
        return self._asyncio.Lock()

    def loop(self) -> object:
        return self._asyncio.get_running_loop()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    coroutine.close()
    raise TypeError("a blocking Producer cannot await: use AsyncProducer, or pass an ordinary iterable")
