"""Sends a producer's outbox, one attempt at a time, and waits for outcomes."""

import os
import threading
import time
from typing import Any, Protocol

from pgsluice._send.outbox import Enlistment, Outbox, Parcel
from pgsluice._send.outcomes import Expired, Progress, Span, problem_with
from pgsluice.errors import InvalidSetting, OutcomeUnknown, QueueFull, QueueUnavailable, SluiceError, WaitTimeout
from pgsluice.queues import ChannelFull, Link, Unusable, link_factory
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.names import installation_name

# Long enough to ride out a failover of the queue.
DEFAULT_TIMEOUT_SECONDS = 30.0
# Each pause is a share of the time spent so far: quick at first, and cheap in a long outage.
PAUSE_SHARE = 0.1
MIN_PAUSE_SECONDS = 0.001
MAX_PAUSE_SECONDS = 0.25


class Port(Protocol):
    """Where drafts go to be accepted, and their receipts ask what became of them."""

    async def submit(self, parcel: Parcel) -> None: ...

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
        self.poll_failure: QueueUnavailable | None = None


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
        self.appender: Any = None
        """Shared by every `using`, so that the queue is not weighed afresh for each."""

    @property
    def outbox(self) -> Outbox:
        """A forked child is a new producer: it must not reuse its parent's numbers, or resend its writes."""
        if self._outbox.pid != os.getpid():
            with self._mutex():
                if self._outbox.pid != os.getpid():
                    self._outbox = Outbox()
        return self._outbox

    async def submit(self, parcel: Parcel) -> None:
        self.check_open()
        outbox, line, patience = self.outbox, self._current_line(), Patience(self.runtime, self.timeout)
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
        except BaseException:
            if not parcel.insistent:
                outbox.withdraw(parcel)
            raise
        if outbox.withdraw(parcel):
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
        accepted, passed_over, (first, last, recent) = outbox.last_accepted, outbox.passed_over, outbox.unflushed()
        still_open = [each for each in {*passed_over, *recent} if await self._is_open(each)]
        ranges = [(each.first, each.last, 0) for each in passed_over if each not in still_open]
        problems = [await self._problem_within(*each, patience) for each in [*ranges, (first, last, accepted)]]
        outbox.last_flushed, outbox.passed_over = max(outbox.last_flushed, last), still_open
        if check and (problem := next(filter(None, problems), None)):
            raise problem

    async def _is_open(self, enlistment: Enlistment) -> bool:
        if not (transaction_id := enlistment.transaction_id):
            return transaction_id is None
        span = Span(self.outbox.origin.producer, None, enlistment.first, enlistment.last, transaction_id)
        return (await self.progress(span)).transaction == "in progress"

    async def _problem_within(self, first: int, last: int, accepted: int, patience: Patience) -> SluiceError | None:
        """Outcomes that have expired are passed over: a long idle spell is no failure."""
        while first <= last:
            span = Span(self.outbox.origin.producer, None, first, last)
            progress = await self._settled(span, patience)
            problem = problem_with(span, progress, accepted if accepted >= first else 0, self.outbox.idle)
            if not isinstance(problem, Expired):
                return problem
            first = problem.through + 1
        return None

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
        failure = line.poll_failure
        async with line.poll_lock:
            if line.poll_failure is not failure:  # It failed while we waited, and would keep each of us as long.
                raise QueueUnavailable(str(line.poll_failure))
            try:
                async with line.lock:
                    return await line.link.progress(span)
            except QueueUnavailable as error:
                line.poll_failure = error
                raise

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
