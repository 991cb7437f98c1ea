"""Carries a producer's parcels to the queue, and gives each caller its answer."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from pgsluice._send.background.courier import Courier
from pgsluice._send.background.helper import BLOCKING
from pgsluice._send.background.lingering import Gathering, Lingering
from pgsluice._send.delivery import Delivery, error_for
from pgsluice._send.drafts import Parcel
from pgsluice._send.line import Line
from pgsluice._send.outbox import Outbox
from pgsluice._send.timeout import Timeout
from pgsluice._send.waiting import Waiter
from pgsluice.errors import InvalidSetting, QueueUnavailable, SluiceError
from pgsluice.queues import Link, link_factory
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.names import installation_name
from pgsluice.wire.sends import Progress, Span


class Port(Protocol):
    """Where drafts go to be accepted, and their receipts ask what became of them."""

    async def submit(self, parcel: Parcel) -> None:
        """Returns only if the parcel is accepted. However often a parcel is submitted, it is accepted once."""

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        """Returns once all are settled."""

    def watch(self, gathering: Gathering) -> None:
        """Take its parcels within a second, even if its owner does not submit them."""


class Backend(Port, Protocol):
    """All that a producer needs: a Sender, or what `pgsluice.testing` puts in its place."""

    async def flush(self, timeout: float | None, check: bool) -> None: ...

    async def close(self) -> None: ...


class Process:
    """What belongs to one process. A forked child must not use its parent's connection, or resend its writes."""

    def __init__(self, runtime: Runtime, new_link: Callable[[], Link], timeout: float) -> None:
        self.pid, self.outbox, self.line = os.getpid(), Outbox(), Line(new_link)
        self.waiter = Waiter(runtime, self.line, self.outbox)
        self.delivery = Delivery(self.outbox, self.line)
        self.courier, self.lingering = Courier(self.delivery, timeout), Lingering()
        self.children: dict[int, Process] = {}


class Sender:
    def __init__(self, runtime: Runtime, url: str | None, name: str | None, timeout: float) -> None:
        self.url = url or os.environ.get("PGSLUICE_QUEUE_URL") or ""
        if not self.url:
            raise InvalidSetting("no queue: pass its URL, or set PGSLUICE_QUEUE_URL")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise InvalidSetting(f"timeout is a number of seconds, not {timeout!r}")
        self.runtime, self.name, self.timeout = runtime, installation_name(name), timeout
        self._new_link = link_factory(self.url, self.name)
        self._first_process = self._process = Process(runtime, self._new_link, timeout)
        """The first is kept, so that no finaliser in a child closes what its parent still uses."""
        self._closed = False
        self.allowances: Any = None
        """Shared by every `using`, so that the queue is not weighed afresh for each."""

    @property
    def process(self) -> Process:
        process, pid = self._process, os.getpid()
        if process.pid != pid:
            process = process.children.setdefault(pid, Process(self.runtime, self._new_link, self.timeout))
            process.line.closed = self._closed
            self._process = process
        return process

    async def submit(self, parcel: Parcel) -> None:
        process, failure = self.process, None
        try:
            if not (parcel.accepted or parcel.withdrawn):
                failure = await self._keep_trying(process, parcel)
        except BaseException:
            if not parcel.insistent:
                process.outbox.withdraw(parcel)
            raise
        if not parcel.accepted:
            process.outbox.withdraw(parcel)
            if not parcel.accepted:  # Another caller's send may have been answered meanwhile.
                raise error_for(parcel, failure)

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        return await self.process.waiter.wait(spans, timeout)

    async def flush(self, timeout: float | None, check: bool) -> None:
        process = self.process
        if not process.courier.is_empty:
            wait = Timeout(self.runtime, timeout)
            await process.courier.finish(self.runtime, wait)
            timeout = timeout and round(wait.seconds_left, 3)
        # It is raised at once, since the queue that would not take those writes may not answer about the others.
        if check and (unsent := process.courier.unsent.unreported_failure()):
            raise unsent
        await process.waiter.flush(timeout, check)

    def watch(self, gathering: Gathering) -> None:
        self.process.lingering.watch(gathering, self._carry)

    async def close(self) -> None:
        self._closed = True
        try:
            await self.process.courier.finish(self.runtime)
        finally:
            self.process.line.close()

    def refusal(self) -> SluiceError | None:
        return QueueUnavailable("this producer is closed: create another") if self._closed else None

    async def _keep_trying(self, process: Process, parcel: Parcel) -> SluiceError | None:
        """Returns why the last attempt failed, unless the parcel was accepted."""
        if self._closed:
            return self.refusal()
        allowed = Timeout(self.runtime, self.timeout)
        if not process.courier.is_empty and (failure := await process.courier.make_way(allowed)):
            return failure
        parcel.wanted_until = allowed.last_attempt_at
        return await process.delivery.keep_trying(parcel, allowed)

    async def _carry(self, parcel: Parcel) -> None:
        """On the thread that watches open buffers. It makes one attempt, so that one buffer cannot hold up others."""
        process, allowed = self.process, Timeout(BLOCKING, 0)
        if not (self._closed or await process.courier.make_way(allowed)):
            await process.delivery.keep_trying(parcel, allowed)
