"""Makes attempts at a parcel until the queue has answered, or the time is up."""

from functools import partial
from os import getpid
from time import monotonic

from pgsluice._send.drafts import Parcel
from pgsluice._send.line import Line
from pgsluice._send.outbox import Outbox
from pgsluice._send.timeout import Timeout
from pgsluice.errors import OutcomeUnknown, QueueFull, QueueUnavailable, SluiceError
from pgsluice.queues import Link, Unusable
from pgsluice.queues.deadline import Deadline
from pgsluice.wire.sends import Refused, Unanswered


class Delivery:
    """Any number of callers may be trying the same parcel, and it is accepted once."""

    def __init__(self, outbox: Outbox, line: Line) -> None:
        self.outbox, self._line, self._pid = outbox, line, getpid()

    async def keep_trying(self, parcel: Parcel, allowed: Timeout) -> SluiceError | None:
        """Returns why the last attempt failed, if one did. The parcel is not withdrawn."""
        while True:
            parcel.refusal, deadline = None, allowed.deadline()
            self.outbox.add(parcel)  # While we wait our turn, another caller may take it along.
            try:
                failure = await self._line.use(deadline, partial(self._deliver, parcel, deadline))
            except QueueUnavailable as error:
                failure = error
            if isinstance(failure, QueueFull) and not parcel.is_over and parcel.drop_for_want_of_room(failure):
                continue
            if parcel.is_over or isinstance(failure, Unusable) or not await allowed.pause_to_resend():
                return failure

    async def _deliver(self, parcel: Parcel, deadline: Deadline, link: Link) -> SluiceError | None:
        """Send until the parcel is accepted or an attempt fails. Another caller may have done either."""
        while not (parcel.is_over or parcel.refusal):
            if monotonic() >= deadline.at:
                return QueueUnavailable("the queue was busy with earlier calls for the whole timeout")
            await link.open(deadline)
            if self._pid != getpid():  # Unlike a thread, a greenlet goes on in a forked child.
                return Unusable("this call began before a fork, and is the parent's to finish")
            if (send := self.outbox.begin(parcel)) is None:
                break
            answer = await link.append(send, deadline)
            is_over = self.outbox.answer(send, answer)
            if parcel.accepted:
                return None
            if isinstance(answer, Unanswered):
                return OutcomeUnknown(answer.reason)
            if isinstance(answer, Refused) and not is_over:
                return answer.error
        return parcel.refusal


def error_for(parcel: Parcel, failure: SluiceError | None) -> SluiceError:
    """A fresh, public error for one caller, since several may have shared the attempt."""
    reason = str(failure or "sending was interrupted")
    if parcel.in_doubt:
        return OutcomeUnknown(f"the write may or may not have been accepted: {reason}")
    return QueueFull(reason) if isinstance(failure, QueueFull) else QueueUnavailable(reason)
