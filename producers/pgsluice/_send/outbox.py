"""A producer's sequence numbers, and which of its writes go in the next send. No I/O."""

import os
import re
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import msgspec

from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, Draft, Origin, number
from pgsluice.errors import OutcomeUnknown, SluiceError
from pgsluice.wire.message import RECEIPT_SECONDS, Message


class Send(msgspec.Struct):
    """One attempt's worth of messages. The queue takes all of them or none."""

    producer: str
    previous: int | None
    """The last sequence number that the queue accepted: if it remembers less, it has lost writes.
    None for a send in the caller's transaction, which is never repeated."""
    idle: bool
    """The queue may have forgotten this producer by right, so that is no loss."""
    messages: list[Message]


class Parcel:
    """One caller's drafts, until they are accepted or withdrawn."""

    __slots__ = ("accepted", "drafts", "error", "insistent", "started")

    def __init__(self, drafts: list[Draft], insistent: bool = False) -> None:
        """An `insistent` one is not withdrawn when its caller is interrupted, since the caller will submit it again."""
        self.drafts, self.insistent = drafts, insistent
        self.accepted = self.started = False
        self.error: SluiceError | None = None
        """Why its last attempt failed."""


@dataclass(eq=False)
class Enlistment:
    """Sequence numbers used in one of the caller's own transactions, which a flush must not pass for good."""

    first: int
    last: int
    transaction_id: int | None = None
    """None until the first append has answered."""


class Outbox:
    def __init__(self) -> None:
        host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:24]
        self.pid = os.getpid()
        self.origin = Origin(f"{host}-{self.pid}-{secrets.token_hex(8)}")
        self._last_numbered = self.last_accepted = self.last_enlisted = self.last_flushed = 0
        self._enlistments: WeakKeyDictionary[object, list[Enlistment]] = WeakKeyDictionary()
        """By connection: its latest transaction, and any append under way."""
        self.passed_over: list[Enlistment] = []
        """Those that were open at the last flush."""
        self._accepted_at = time.time()
        self._mutex = threading.Lock()
        self._waiting: dict[Parcel, None] = {}
        self._sending: list[Parcel] = []
        self._send: Send | None = None
        self._in_doubt = False

    @property
    def idle(self) -> bool:
        # The margin covers the two machines' clocks running apart.
        return time.time() - self._accepted_at > RECEIPT_SECONDS * 0.99

    def add(self, parcel: Parcel) -> None:
        with self._mutex:
            if not parcel.accepted and parcel not in self._sending:
                self._waiting[parcel] = None

    def enlist(self, connection: object, drafts: list[Draft]) -> tuple[list[Message], Enlistment]:
        """Number drafts that travel on the caller's connection."""
        with self._mutex:
            messages = self._number(drafts)
            self.last_enlisted = self._last_numbered
            enlistment = Enlistment(messages[0].first, self._last_numbered)
            self._enlistments.setdefault(connection, []).append(enlistment)
            return messages, enlistment

    def enlisted(self, connection: object, enlistment: Enlistment, transaction_id: int) -> None:
        """`transaction_id` is 0 if the append failed."""
        with self._mutex:
            enlistment.transaction_id, known = transaction_id, self._enlistments[connection]
            same = [each.first for each in known if each.transaction_id == transaction_id]
            enlistment.first = min(same, default=enlistment.first)
            kept = [
                each for each in known if each.transaction_id is None or (each.transaction_id and not transaction_id)
            ]
            self._enlistments[connection] = [*kept, enlistment]

    def unflushed(self) -> tuple[int, int, list[Enlistment]]:
        """The first and last numbers since the last flush, and the transactions that may still hold some."""
        with self._mutex:
            recent = [each for known in self._enlistments.values() for each in known if each.last > self.last_flushed]
            return self.last_flushed + 1, max(self.last_accepted, self.last_enlisted), recent

    def next_send(self) -> Send:
        """A send that has had no clear answer is repeated as it was, so that the queue can recognise it."""
        with self._mutex:
            if self._send is not None and self._sending:
                self._in_doubt = True
                return self._send
            self._sending, self._in_doubt = self._take_waiting(), False
            messages = self._number([draft for parcel in self._sending for draft in parcel.drafts])
            self._send = Send(self.origin.producer, self.last_accepted, self.idle, messages)
            return self._send

    def accept(self, send: Send) -> None:
        with self._mutex:
            self.last_accepted = send.messages[-1].first + send.messages[-1].rows - 1
            self._accepted_at = time.time()
            for parcel in self._sending:
                for draft in parcel.drafts:
                    draft.accept(self.origin)
                parcel.accepted = True
            self._sending, self._send = [], None

    def refuse(self, error: SluiceError, channel: str | None = None) -> None:
        """The attempt failed. If only `channel` is at fault, the parcels for others go again at once."""
        with self._mutex:
            unclear = self._in_doubt or isinstance(error, OutcomeUnknown)
            spared: dict[Parcel, None] = {}
            for parcel in self._sending:
                if unclear or channel is None or any(draft.channel == channel for draft in parcel.drafts):
                    parcel.error = error
                else:
                    spared[parcel] = None
            if not unclear:
                self._waiting = spared | self._waiting
                self._sending, self._send = [], None

    def is_due(self, parcel: Parcel) -> bool:
        return parcel in self._waiting or parcel in self._sending

    def blocker(self) -> SluiceError | None:
        """Why the send in doubt, which everything else waits behind, is not settled."""
        with self._mutex:
            return self._sending[0].error if self._sending else None

    def withdraw(self, parcel: Parcel) -> bool:
        """Stop sending the parcel. True if the queue may have it all the same."""
        with self._mutex:
            self._waiting.pop(parcel, None)
            if parcel in self._sending:
                self._sending.remove(parcel)
                return True
            return False

    def _take_waiting(self) -> list[Parcel]:
        taken, size, count = [], 0, 0
        for parcel in self._waiting:
            taken.append(parcel)
            for draft in parcel.drafts:
                size, count = size + draft.size, count + 1
            if size >= SEND_BYTES or count >= SEND_MESSAGES:
                break
        for parcel in taken:
            del self._waiting[parcel]
        return taken

    def _number(self, drafts: list[Draft]) -> list[Message]:
        messages = number(drafts, self._last_numbered + 1)
        self._last_numbered = messages[-1].first + messages[-1].rows - 1
        return messages
