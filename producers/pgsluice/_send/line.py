"""Shares one connection among a producer's threads, tasks and event loops, with no lock.

A lock would not survive a real process. A signal can raise between any two bytecodes, and leave it held for good.
A handler or a finaliser can call the producer in the middle of a call, and wait for a lock that it holds itself.
An event loop can stop while one of its tasks has the lock.

So taking turns is only a courtesy here, which saves connections and repeated attempts. Nothing that is promised
rests on it: the outbox is right with any number of attempts at once, and a link is taken from a list in one step, so
two callers never have the same one. A caller stands in a queue, and shows while it waits that it is alive. One that
stops showing it loses its place, and the next opens another connection if the first was not put back.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from pgsluice.errors import QueueUnavailable
from pgsluice.queues import Link
from pgsluice.queues.deadline import PULSE_SECONDS, Deadline, TimedOut
from pgsluice.queues.runtime import Bell

T = TypeVar("T")

STALLED_SECONDS = 2.5 * PULSE_SECONDS
# In a long queue each waiter looks less often, so that all of them together look about 2,000 times a second.
LOOK_SECONDS = 0.0005


class Line:
    def __init__(self, new_link: Callable[[], Link]) -> None:
        self._new_link, self._idle = new_link, list[Link]()
        self._turns, self._questions = _Turns(), _Turns()
        self.closed = False
        """A closed line still works, for receipts, but it keeps no connection."""
        self._last_failure = "it did not answer in time"

    async def use(self, deadline: Deadline, work: Callable[[Any], Awaitable[T]]) -> T:
        """Run `work` on a link, in turn. It opens the link if it needs to. Raises QueueUnavailable."""
        ticket, link = _Ticket(deadline), None
        try:
            if not self._turns.join(ticket):
                await self._wait(self._turns, ticket)
            link = self._take_idle() or self._new_link()
            return await work(link)
        except QueueUnavailable as error:
            self._last_failure = str(error) if link else self._last_failure
            raise
        finally:
            if link is not None:
                self._put_back(link)
            self._turns.leave(ticket)

    async def ask(self, deadline: Deadline, question: Callable[[Any], Awaitable[T]]) -> T:
        """As `use`, on an open link. Only one question at a time stands in the queue, ahead of a send."""

        async def work(link: Link) -> T:
            await link.open(deadline)
            return await question(link)

        ticket = _Ticket(deadline)
        try:
            if not self._questions.join(ticket):
                await self._wait(self._questions, ticket)
            return await self.use(deadline, work)
        finally:
            self._questions.leave(ticket)

    def close(self) -> None:
        """It waits for nobody. A link that is in use is closed when it is put back."""
        self.closed = True
        self._close_idle()

    async def _wait(self, turns: "_Turns", ticket: "_Ticket") -> None:
        try:
            await turns.wait(ticket)
        except TimedOut:
            raise QueueUnavailable(f"the queue kept an earlier call waiting: {self._last_failure}") from None

    def _take_idle(self) -> Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _put_back(self, link: Link) -> None:
        if self._idle:
            link.close()
        else:
            self._idle.append(link)
        if self.closed:
            self._close_idle()

    def _close_idle(self) -> None:
        while link := self._take_idle():
            link.close()


class _Ticket:
    __slots__ = ("bell", "deadline", "passed_over", "thread")

    def __init__(self, deadline: Deadline) -> None:
        self.deadline, self.thread, self.passed_over = deadline, threading.get_ident(), False
        self.bell: Bell | None = None


class _Turns:
    """First come, first served. Each change is a single operation on a deque, which nothing can interrupt."""

    def __init__(self) -> None:
        self._queue: deque[_Ticket] = deque()

    def join(self, ticket: _Ticket) -> bool:
        """True if it is the ticket's turn at once."""
        self._queue.append(ticket)
        return self._head() is ticket

    async def wait(self, ticket: _Ticket) -> None:
        """Raises TimedOut."""
        deadline = ticket.deadline
        ticket.bell = bell = deadline.runtime.bell()
        if deadline.runtime.blocking:
            # Another call on this thread is over, or we are its signal handler and it cannot go on before we do.
            self._pass_over([other for other in self._tickets_of(ticket.thread) if other is not ticket])
        while (head := self._head()) is not ticket:
            left = deadline.pulse()
            if ticket.passed_over or head is None:
                self.leave(ticket)
                ticket.passed_over = False
                self._queue.append(ticket)
            elif monotonic() - head.deadline.alive_at > STALLED_SECONDS:
                # When another thread's event loop has stalled, so have all of its tasks.
                self._pass_over([head] if head.thread == ticket.thread else self._tickets_of(head.thread))
            else:
                await bell.wait(min(left, PULSE_SECONDS + LOOK_SECONDS * len(self._queue)))

    def leave(self, ticket: _Ticket) -> None:
        was_head = self._head() is ticket
        try:
            self._queue.remove(ticket)
        except ValueError:
            return
        if was_head and self._queue and (head := self._head()) is not None:
            head.deadline.alive_at = monotonic()  # It has been asleep, and gets a moment to wake.
            if head.bell:
                head.bell.ring()

    def _pass_over(self, tickets: list[_Ticket]) -> None:
        for ticket in reversed(tickets):
            ticket.passed_over = True
            self.leave(ticket)
            if ticket.bell:
                ticket.bell.ring()

    def _tickets_of(self, thread: int) -> list[_Ticket]:
        with suppress(RuntimeError):  # A finaliser changed the queue while it was copied. The next look will do.
            return [ticket for ticket in self._queue.copy() if ticket.thread == thread]
        return []

    def _head(self) -> _Ticket | None:
        try:
            return self._queue[0]
        except IndexError:
            return None
