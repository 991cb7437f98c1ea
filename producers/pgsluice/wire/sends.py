"""What a producer asks of a queue, and what the queue can answer."""

import os
import secrets
from typing import NamedTuple

import msgspec

from pgsluice.errors import SluiceError
from pgsluice.wire.message import Envelope, Result

# Writes that are appended in the application's own transaction have random numbers from here on.
FIRST_ENLISTED = 1 << 62
# This process signs its receipts' tokens with it. `_send/tokens.py` says how another process checks them.
SIGNING_KEY = secrets.token_urlsafe(12)


def new_send_token() -> str:
    """The queue keeps a producer's last token in any case, so the signing key travels in that."""
    return f"{SIGNING_KEY}.{os.urandom(8).hex()}"


def signing_key_in(send_token: str | None) -> str:
    """It is empty if there is none, as for a producer in another language."""
    return (send_token or "").rpartition(".")[0]


class Send(msgspec.Struct, frozen=True, gc=False):
    """The messages of one round trip. The queue takes all of them or none."""

    producer: str
    token: str
    """It ends in fresh randomness. The queue keeps the last one, and by that alone knows a repeat."""
    previous: int
    """The last number that the producer knows to be accepted. A queue that remembers less has lost writes."""
    idle: bool
    """The producer has been quiet for so long that the queue may have forgotten it by right."""
    messages: list[Envelope]
    may_restart: bool = False
    """No attempt at this send can have been accepted, so a queue that has forgotten the producer may say so."""

    @property
    def last(self) -> int:
        message = self.messages[-1]
        return message.first + message.rows - 1


class Accepted(msgspec.Struct, frozen=True):
    """The queue has this very send, durably."""


class Refused(msgspec.Struct, frozen=True):
    """This attempt changed nothing."""

    error: SluiceError
    channel: str | None = None
    """The one channel that has no room, if the others are not at fault."""


class Unanswered(msgspec.Struct, frozen=True):
    """This attempt may have been accepted, or may yet be."""

    reason: str


class Diverged(msgspec.Struct, frozen=True):
    """This attempt changed nothing, because the queue has taken a later send than `previous` under that name."""

    sent: int
    token: str


class Forgotten(msgspec.Struct, frozen=True):
    """This attempt changed nothing, because the queue no longer knows the producer."""


Answer = Accepted | Refused | Unanswered | Diverged | Forgotten
ACCEPTED = Accepted()


class Span(NamedTuple):
    """A producer's sequence numbers `first` to `last`, in one channel or in all."""

    producer: str
    channel: str | None
    first: int
    last: int
    accepted_at: float
    transaction_id: int | None = None
    """The application's own transaction or savepoint, if the writes were appended in one."""
    floor: int = 0
    """No message that starts below this number holds any of the writes. It spares the queue a search."""
    returns: bool = False
    """It is one write or transaction, which asked for values."""


class Progress(NamedTuple):
    """The queue's answer about a span."""

    sent: int
    """The last sequence number that it remembers accepting from this producer."""
    pending: bool
    """While this is true, the queue need not look up anything but `transaction`."""
    forgotten: int
    """Verdicts up to this sequence number were dropped to bound their number."""
    result: Result | None
    """The first that concerns the span."""
    transaction: str | None = None
    """For a span in the application's transaction: "in progress", "committed" or "aborted"."""
    failed: int = 0
    """For a span in a bulk channel, how many of its writes failed."""
    returned: bytes | None = None
    """What `wire.returned` has packed, if the span asked for values and the queue still has them."""
    signing_key: str = ""
    """That of the process which sent the writes, if the queue still knows it."""
