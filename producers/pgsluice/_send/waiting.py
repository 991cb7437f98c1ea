"""Asks the queue what became of a producer's writes, until they are settled."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from pgsluice._send.line import Line
from pgsluice._send.outbox import Outbox
from pgsluice._send.outcomes import Expired, error_for, problem_with
from pgsluice._send.timeout import Timeout
from pgsluice.errors import QueueUnavailable, SluiceError, WaitTimeout
from pgsluice.queues import Link
from pgsluice.queues.deadline import Deadline
from pgsluice.queues.runtime import Runtime
from pgsluice.wire.sends import Progress, Span


class _Status(Protocol):
    @property
    def pending(self) -> bool: ...


S = TypeVar("S", bound=_Status)
Question = Callable[[Any, Deadline], Awaitable[S]]
"""It is given an open link."""


class Waiter:
    def __init__(self, runtime: Runtime, line: Line, outbox: Outbox) -> None:
        self._runtime, self._line, self._outbox = runtime, line, outbox
        self._flushed: dict[str, int] = {}
        """For each of the producer's names, the last number that a flush has covered."""
        self._enlisted: dict[str, str | None] = {}
        """For each name that `using` has written under, the database's moment up to which a flush has covered it."""

    def note_enlisted(self, producer: str) -> None:
        self._enlisted.setdefault(producer, None)

    async def wait(self, spans: list[Span], timeout: float | None, in_transaction: bool = False) -> None:
        """`in_transaction` says that the connection which appended these writes has a transaction open."""
        allowed = Timeout(self._runtime, timeout)
        # A failure is raised only once all are settled, so that the caller can act on the whole.
        answers = [(span, await self._settled(_about(span, in_transaction), allowed)) for span in spans]
        for span, progress in answers:
            if problem := problem_with(span, progress):
                raise problem

    async def flush(self, timeout: float | None, check: bool) -> None:
        allowed, spans = Timeout(self._runtime, timeout), self._outbox.accepted
        enlisted = {
            producer: await self._settled(_about_enlisted(producer, since), allowed)
            for producer, since in self._enlisted.copy().items()
        }
        problems = [error_for(each.result) for each in enlisted.values() if each.result]
        for span in spans:
            unflushed = span._replace(first=self._flushed.get(span.producer, 0) + 1)
            if problem := await self._problem_within(unflushed, allowed):
                problems.append(problem)
        self._enlisted.update({producer: each.until for producer, each in enlisted.items()})
        self._flushed.update({span.producer: max(span.last, self._flushed.get(span.producer, 0)) for span in spans})
        if check and problems:
            raise problems[0]

    async def _problem_within(self, span: Span, allowed: Timeout) -> SluiceError | None:
        """Outcomes that have expired are passed over: a long idle spell is no failure."""
        while span.first <= span.last:
            problem = problem_with(span, await self._settled(_about(span), allowed))
            if not isinstance(problem, Expired):
                return problem
            span = span._replace(first=problem.through + 1)
        return None

    async def _settled(self, question: Question[S], allowed: Timeout) -> S:
        while True:
            try:
                status, detail = await self._ask(question, allowed), ""
                if not status.pending:
                    return status
            except QueueUnavailable as error:
                detail = f" ({error})"
            if allowed.spent:
                raise WaitTimeout(f"not committed within {allowed.seconds} s{detail}: see `pgsluice status`")
            await allowed.pause()

    async def _ask(self, question: Question[S], allowed: Timeout) -> S:
        deadline = allowed.deadline()
        return await self._line.ask(deadline, lambda link: question(link, deadline))


def _about(span: Span, in_transaction: bool = False) -> Question[Progress]:
    async def question(link: Link, deadline: Deadline) -> Progress:
        progress = await link.progress(span, deadline)
        if in_transaction and progress.transaction == "in progress":
            raise SluiceError("this write cannot be applied until your transaction commits: wait after that")
        return progress

    return question


def _about_enlisted(producer: str, since: str | None) -> Question[Any]:
    """The first answer fixes the moment, so that later commits cannot keep a flush waiting."""
    until = None

    async def question(link: Any, deadline: Deadline) -> Any:
        nonlocal until
        progress = await link.enlisted_progress(producer, since, until, deadline)
        until = progress.until
        return progress

    return question
