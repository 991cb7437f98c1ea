"""Sends a producer's outbox, one attempt at a time, and waits for outcomes."""

import os
import threading
import time
from typing import Protocol

from pgsluice.drafts import Draft
from pgsluice.errors import InvalidSetting, OutcomeUnknown, QueueFull, QueueUnavailable, SluiceError, WaitTimeout
from pgsluice.names import installation_name
from pgsluice.outbox import Outbox, Parcel
from pgsluice.outcomes import Expired, Progress, Span, problem_with
from pgsluice.queues import ChannelFull, Link, Unusable, link_factory
from pgsluice.runtime import Runtime

# Long enough to ride out a failover of the queue.
DEFAULT_TIMEOUT_SECONDS = 30.0
# Each pause is a share of the time spent so far: quick at first, and cheap in a long outage.
PAUSE_SHARE = 0.1
MIN_PAUSE_SECONDS = 0.001
MAX_PAUSE_SECONDS = 0.25


class Port(Protocol):
    """Where drafts go to be accepted, and their receipts ask what became of them."""

    async def submit(self, drafts: list[Draft]) -> None: ...

    async def wait(self, spans: list[Span], timeout: float | None) -> None: ...


class Backend(Port, Protocol):
    """All that a producer needs: a Sender, or what `pgsluice.testing` puts in its place."""

    async def flush(self, timeout: float | None, check: bool) -> None: ...

    async def close(self) -> None: ...


class Patience:
    def __init__(self, runtime: Runtime, timeout: float | None) -> None:
        self._runtime, self.timeout, self._start = runtime, timeout, time.monotonic()

    @property
    def spent(self) -> bool:
        return self.timeout is not None and time.monotonic() - self._start >= self.timeout

    async def pause(self) -> None:
        share = (time.monotonic() - self._start) * PAUSE_SHARE
        await self._runtime.sleep(min(max(share, MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS))


class _Line:
    """A connection and its locks, which belong to one process and one event loop."""

    def __init__(self, runtime: Runtime, link: Link) -> None:
        self.pid, self.loop, self.link = os.getpid(), runtime.loop(), link
        self.lock = runtime.lock()
        self.poll_lock = runtime.lock()
        """Lets only one waiting receipt at a time queue for `lock`, ahead of a send."""


class Sender:
    def __init__(self, runtime: Runtime, url: str | None, name: str | None, timeout: float) -> None:
        self.url = url or os.environ.get("PGSLUICE_QUEUE_URL") or ""
        if not self.url:
            raise InvalidSetting("no queue: pass its URL, or set PGSLUICE_QUEUE_URL")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise InvalidSetting(f"timeout is a number of seconds, not {timeout!r}")
        self.runtime, self.name, self.timeout = runtime, installation_name(name), timeout
        self._new_link = link_factory(self.url, self.name, runtime, timeout)
        self._outbox = Outbox()
        self._line: _Line | None = None
        self._mutexes: dict[int, threading.Lock] = {}
        self.closed = False

    @property
    def outbox(self) -> Outbox:
        """A forked child is a new producer: it must not reuse its parent's numbers, or resend its writes."""
        if self._outbox.pid != os.getpid():
            with self._mutex():
                if self._outbox.pid != os.getpid():
                    self._outbox = Outbox()
        return self._outbox

    async def submit(self, drafts: list[Draft]) -> None:
        self.check_open()
        outbox, line, parcel = self.outbox, self._current_line(), Parcel(drafts)
        patience = Patience(self.runtime, self.timeout)
        try:
            while True:
                outbox.add(parcel)
                async with line.lock:
                    error = await self._deliver(outbox, line.link, parcel, patience)
                if error is None:
                    return
                if patience.spent or isinstance(error, Unusable):
                    break
                await patience.pause()
        finally:
            in_doubt = not parcel.accepted and outbox.withdraw(parcel)
        if in_doubt:
            raise OutcomeUnknown(f"the write may or may not have been accepted: {error}")
        if not parcel.accepted:
            raise _refusal(error)

    async def _deliver(self, outbox: Outbox, link: Link, parcel: Parcel, patience: Patience) -> SluiceError | None:
        """Send until the parcel is accepted or an attempt fails. Another caller may have done either."""
        while outbox.is_due(parcel):
            if patience.spent and (blocker := outbox.blocker()):
                return blocker
            send = outbox.next_send()
            try:
                await link.append(send)
            except ChannelFull as error:
                outbox.refuse(error, error.channel)
            except SluiceError as error:
                outbox.refuse(error)
            else:
                outbox.accept(send)
            if blocker := outbox.blocker():
                return blocker
        return None if parcel.accepted else parcel.error

    async def wait(self, spans: list[Span], timeout: float | None) -> None:
        patience = Patience(self.runtime, timeout)
        # A failure is raised only once all are settled, so that the caller can act on the whole.
        answers = [(span, await self._settled(span, patience)) for span in spans]
        for span, progress in answers:
            accepted = span.last if span.transaction_id is None else 0
            if problem := problem_with(span, progress, accepted, self.outbox.idle):
                raise problem

    async def flush(self, timeout: float | None, check: bool) -> None:
        outbox, patience = self.outbox, Patience(self.runtime, timeout)
        first, last, accepted = (
            outbox.last_flushed + 1,
            max(outbox.last_accepted, outbox.last_enlisted),
            outbox.last_accepted,
        )
        problem = None
        while first <= last:
            span = Span(outbox.origin.producer, None, first, last)
            progress = await self._settled(span, patience)
            problem = problem_with(span, progress, accepted if accepted >= first else 0, outbox.idle)
            if not isinstance(problem, Expired):
                break
            first, problem = problem.through + 1, None
        outbox.last_flushed = max(outbox.last_flushed, last)
        if problem and check:
            raise problem

    async def _settled(self, span: Span, patience: Patience) -> Progress:
        try:
            while True:
                try:
                    progress, detail = await self.progress(span), ""
                    if not progress.pending:
                        return progress
                except QueueUnavailable as error:
                    detail = f" ({error})"
                if patience.spent:
                    raise WaitTimeout(f"not committed within {patience.timeout} s{detail}: see `pgsluice status`")
                await patience.pause()
        finally:
            if self.closed:
                await self.close()

    async def progress(self, span: Span) -> Progress:
        line = self._current_line()
        async with line.poll_lock, line.lock:
            return await line.link.progress(span)

    async def close(self) -> None:
        self.closed = True
        if self._line is not None:
            line = self._current_line()
            async with line.lock:
                await line.link.close()

    def check_open(self) -> None:
        if self.closed:
            raise QueueUnavailable("this producer is closed: create another")

    def _current_line(self) -> _Line:
        line = self._line
        if line is None or line.pid != os.getpid() or line.loop is not self.runtime.loop():
            with self._mutex():
                if self._line is line:
                    self._line = _Line(self.runtime, self._new_link())
                line = self._line
        assert line is not None
        return line

    def _mutex(self) -> threading.Lock:
        # One for each process, since a lock that was held during a fork stays held in the child.
        return self._mutexes.setdefault(os.getpid(), threading.Lock())


def _refusal(error: SluiceError) -> SluiceError:
    """A fresh, public error for one caller, since several may have shared the attempt."""
    return (QueueFull if isinstance(error, QueueFull) else QueueUnavailable)(str(error))
