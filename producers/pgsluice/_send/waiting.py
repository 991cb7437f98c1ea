"""Waits for a producer's writes: for those of one receipt, or for all of them."""

from typing import Any

from pgsluice._send.line import Line
from pgsluice._send.outbox import Outbox
from pgsluice._send.outcomes import Expired, error_for, problem_with
from pgsluice._send.polling import Poller
from pgsluice._send.timeout import Timeout
from pgsluice.errors import QueueUnavailable, SluiceError
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.sends import Progress, Span


class Waiter:
    def __init__(self, runtime: Runtime, line: Line, outbox: Outbox) -> None:
        self._runtime, self._line, self._outbox, self._poller = runtime, line, outbox, Poller(runtime, line)
        self._flushed: dict[str, int] = {}
        """For each of the producer's names, the last number that a flush has covered."""
        self._enlisted: dict[str, str | None] = {}
        """For each name that `using` has written under, the database's moment up to which a flush has covered it."""

    def note_enlisted(self, producer: str) -> None:
        self._enlisted.setdefault(producer, None)

    async def wait(self, spans: list[Span], timeout: float | None, in_transaction: bool = False) -> list[Progress]:
        return await self._poller.settled(spans, Timeout(self._runtime, timeout), in_transaction)

    async def flush(self, timeout: float | None, check: bool) -> None:
        allowed, spans = Timeout(self._runtime, timeout), self._outbox.accepted
        enlisted = {
            producer: await self._enlisted_settled(producer, since, allowed)
            for producer, since in self._enlisted.copy().items()
        }
        problems = [error_for(each.result) for each in enlisted.values() if each.result]
        for span in spans:
            first = self._flushed.get(span.producer, 0) + 1
            if problem := await self._problem_within(span._replace(first=first, floor=first), allowed):
                problems.append(problem)
        self._enlisted.update({producer: each.until for producer, each in enlisted.items()})
        self._flushed.update({span.producer: max(span.last, self._flushed.get(span.producer, 0)) for span in spans})
        if check and problems:
            raise problems[0]

    async def _problem_within(self, span: Span, allowed: Timeout) -> SluiceError | None:
        """Outcomes that have expired are passed over: a long idle spell is no failure."""
        while span.first <= span.last:
            [progress] = await self._poller.settled([span], allowed)
            if not isinstance(problem := problem_with(span, progress), Expired):
                return problem
            span = span._replace(first=problem.through + 1)
        return None

    async def _enlisted_settled(self, producer: str, since: str | None, allowed: Timeout) -> Any:
        """The first answer fixes the moment, so that later commits cannot keep a flush waiting."""
        until = None
        while True:
            try:
                progress, trouble = await self._ask_about_enlisted(producer, since, until, allowed), ""
                if not progress.pending:
                    return progress
                until = progress.until
            except QueueUnavailable as error:
                trouble = str(error)
            if allowed.spent:
                raise allowed.wait_is_over(trouble)
            await allowed.pause()

    async def _ask_about_enlisted(self, producer: str, since: str | None, until: str | None, allowed: Timeout) -> Any:
        deadline = allowed.deadline()
        return await self._line.ask(deadline, lambda link: link.enlisted_progress(producer, since, until, deadline))
