"""Carries a producer's parcels to the queue, and gives each caller its answer."""

import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Protocol

from pgsluice._send.drafts import Parcel
from pgsluice._send.line import Line
from pgsluice._send.outbox import Outbox
from pgsluice._send.timeout import Timeout
from pgsluice._send.waiting import Waiter
from pgsluice.errors import InvalidSetting, OutcomeUnknown, QueueFull, QueueUnavailable, SluiceError
from pgsluice.queues import Link, Unusable, link_factory
from pgsluice.queues.deadline import Deadline
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.names import installation_name
from pgsluice.wire.sends import Progress, Refused, Span, Unanswered

# Long enough to ride out a failover of the queue.
DEFAULT_TIMEOUT_SECONDS = 30.0


class Port(Protocol):
    """Where drafts go to be accepted, and their receipts ask what became of them."""

    async def submit(self, parcel: Parcel) -> None:
        """Returns only if the parcel is accepted. However often a parcel is submitted, it is accepted once."""

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        """Returns once all are settled."""


class Backend(Port, Protocol):
    """All that a producer needs: a Sender, or what `pgsluice.testing` puts in its place."""

    async def flush(self, timeout: float | None, check: bool) -> None: ...

    def close(self) -> None: ...


class Process:
    """What belongs to one process. A forked child must not use its parent's connection, or resend its writes."""

    def __init__(self, runtime: Runtime, new_link: Callable[[], Link]) -> None:
        self.pid, self.outbox, self.line = os.getpid(), Outbox(), Line(new_link)
        self.waiter = Waiter(runtime, self.line, self.outbox)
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
        self._first_process = self._process = Process(runtime, self._new_link)
        """The first is kept, so that no finaliser in a child closes what its parent still uses."""
        self._closed = False
        self.allowances: Any = None
        """Shared by every `using`, so that the queue is not weighed afresh for each."""

    @property
    def process(self) -> Process:
        process, pid = self._process, os.getpid()
        if process.pid != pid:
            process = process.children.setdefault(pid, Process(self.runtime, self._new_link))
            process.line.closed = self._closed
            self._process = process
        return process

    async def submit(self, parcel: Parcel) -> None:
        process, failure = self.process, None
        try:
            if not parcel.is_withdrawn:
                failure = await self._keep_trying(process, parcel)
        except BaseException:
            if not parcel.insistent:
                process.outbox.withdraw(parcel)
            raise
        if not parcel.accepted:
            process.outbox.withdraw(parcel)
            if not parcel.accepted:  # Another caller's send may have been answered meanwhile.
                raise _error_for(parcel, failure)

    async def wait(self, spans: list[Span], timeout: float | None) -> list[Progress]:
        return await self.process.waiter.wait(spans, timeout)

    async def flush(self, timeout: float | None, check: bool) -> None:
        await self.process.waiter.flush(timeout, check)

    def close(self) -> None:
        self._closed = True
        self.process.line.close()

    def refusal(self) -> SluiceError | None:
        return QueueUnavailable("this producer is closed: create another") if self._closed else None

    async def _keep_trying(self, process: Process, parcel: Parcel) -> SluiceError | None:
        """Returns why the last attempt failed, unless the parcel was accepted."""
        if self._closed:
            return self.refusal()
        outbox, allowed = process.outbox, Timeout(self.runtime, self.timeout)
        parcel.wanted_until = allowed.last_attempt_at

        while True:
            parcel.refusal, deadline = None, allowed.deadline()
            outbox.add(parcel)  # While we wait our turn, another caller may take it along.
            try:
                failure = await process.line.use(deadline, partial(_deliver, outbox, parcel, deadline))
            except QueueUnavailable as error:
                failure = error
            if parcel.is_settled or isinstance(failure, Unusable) or not await allowed.pause_to_resend():
                return failure


async def _deliver(outbox: Outbox, parcel: Parcel, deadline: Deadline, link: Link) -> SluiceError | None:
    """Send until the parcel is accepted or an attempt fails. Another caller may have done either."""
    while not (parcel.is_settled or parcel.refusal):
        if monotonic() >= deadline.at:
            return QueueUnavailable("the queue was busy with earlier calls for the whole timeout")
        await link.open(deadline)
        if (send := outbox.begin(parcel)) is None:
            break
        answer = await link.append(send, deadline)
        is_over = outbox.answer(send, answer)
        if parcel.accepted:
            return None
        if isinstance(answer, Unanswered):
            return OutcomeUnknown(answer.reason)
        if isinstance(answer, Refused) and not is_over:
            return answer.error
    return parcel.refusal


def _error_for(parcel: Parcel, failure: SluiceError | None) -> SluiceError:
    """A fresh, public error for one caller, since several may have shared the attempt."""
    reason = str(failure or "sending was interrupted")
    if parcel.in_doubt:
        return OutcomeUnknown(f"the write may or may not have been accepted: {reason}")
    return QueueFull(reason) if isinstance(failure, QueueFull) else QueueUnavailable(reason)
