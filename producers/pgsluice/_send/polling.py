"""Lets all the callers that wait in one process share their questions to the queue.

If each asked for itself, three hundred waiters a second would stand in line for one connection, and hold up the sends
too. So whoever wakes when a question is due asks about everybody's spans at once, and wakes those who are done.

There is no lock and no poller's role, for the reason that `line` gives. A caller that is stopped in mid-question only
delays the next one a little. Two that ask at once do no harm, since a settled answer is never replaced.
"""

from time import monotonic

from pgsluice._send.line import Line
from pgsluice._send.timeout import Timeout
from pgsluice.errors import QueueUnavailable, SluiceError
from pgsluice.queues.runtime import Bell, Runtime
from pgsluice.wire.sends import Progress, Span

# Each waiter adds this much to the time between two questions, and to each waiter's sleep.
SECONDS_FOR_EACH_WAITER = 0.001
MAX_GAP_SECONDS, MAX_SLEEP_SECONDS = 0.02, 1.0
# If a question is still out after this long, its asker may have been stopped.
STALLED_SECONDS = 0.25
# Redis answers nobody else while it looks these up.
SPANS_IN_A_QUESTION = 500


class _Wait:
    def __init__(self, spans: list[Span], bell: Bell) -> None:
        self.spans, self.bell = spans, bell
        self.settled: dict[Span, Progress] = {}
        self.is_uncommitted = False
        """The application's transaction that holds its writes has been seen to be still open."""

    @property
    def unsettled(self) -> list[Span]:
        return [span for span in self.spans if span not in self.settled]

    def take(self, answers: dict[Span, Progress]) -> None:
        for span in self.unsettled:
            if (progress := answers.get(span)) and not progress.pending:
                self.settled[span] = progress
            elif progress and progress.transaction == "in progress":
                self.is_uncommitted = True


class Poller:
    def __init__(self, runtime: Runtime, line: Line) -> None:
        self._runtime, self._line = runtime, line
        self._waits: dict[_Wait, None] = {}
        self._due_at, self._trouble = 0.0, ""

    async def settled(self, spans: list[Span], allowed: Timeout, in_transaction: bool = False) -> list[Progress]:
        """`in_transaction` says that the connection which appended these writes has a transaction open."""
        wait = _Wait(spans, self._runtime.bell())
        try:
            self._waits[wait] = None
            while wait.unsettled:
                is_due = len(self._waits) == 1 or monotonic() >= self._due_at
                if asks := is_due or allowed.spent:
                    await self._ask_for(list(self._waits.copy()) if is_due else [wait], wait, allowed)
                if in_transaction and wait.is_uncommitted:
                    raise SluiceError("this write cannot be applied until your transaction commits: wait after that")
                if wait.unsettled and asks and allowed.spent:
                    raise allowed.wait_is_over(self._trouble)
                if wait.unsettled:
                    least = min(MAX_SLEEP_SECONDS, SECONDS_FOR_EACH_WAITER * len(self._waits))
                    await wait.bell.wait(allowed.pause_seconds(least))
        finally:
            self._waits.pop(wait, None)
        return [wait.settled[span] for span in spans]

    async def _ask_for(self, waits: list[_Wait], own: _Wait, allowed: Timeout) -> None:
        started, waits = monotonic(), [wait for wait in waits if wait.unsettled]
        self._due_at = started + STALLED_SECONDS
        answers = await self._answers(list({span: None for wait in [own, *waits] for span in wait.unsettled}), allowed)
        for wait in waits:
            wait.take(answers)
        done, left = [wait for wait in waits if not wait.unsettled], [wait for wait in waits if wait.unsettled]
        now = monotonic()
        self._due_at = now + max(min(MAX_GAP_SECONDS, SECONDS_FOR_EACH_WAITER * len(left)), now - started)
        # One of those who are left is woken too, since it may be asleep for as long as suited the crowd.
        for wait in done + left[:1] if done else ():
            wait.bell.ring()

    async def _answers(self, spans: list[Span], allowed: Timeout) -> dict[Span, Progress]:
        answers: dict[Span, Progress] = {}
        try:
            for start in range(0, len(spans), SPANS_IN_A_QUESTION):
                answers |= await self._answer(spans[start : start + SPANS_IN_A_QUESTION], allowed)
                if allowed.spent and allowed.seconds:
                    break
            self._trouble = ""
        except QueueUnavailable as error:
            self._trouble = str(error)
        return answers

    async def _answer(self, spans: list[Span], allowed: Timeout) -> dict[Span, Progress]:
        deadline = allowed.deadline()
        answers = await self._line.ask(deadline, lambda link: link.progress(spans, deadline))
        return dict(zip(spans, answers, strict=True))
