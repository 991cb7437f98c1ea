"""Decides which of a producer's writes go in the next send, and what the queue's answer means. No I/O.

The rule is that a call returns only on evidence that its own write was accepted. A caller puts its drafts in a
parcel, and returns only once `parcel.accepted` is true. Nothing sets that but the queue's answer to the very send
that held the parcel.

Any caller may be stopped between any two bytecodes, for a moment or for good, by a signal, a finaliser or another
thread. So there is no lock here. All that matters is one immutable `State`, and a change takes effect in one step:
it is written into the old state's `successor`, which takes a single value. A change that comes second is worked out
again, from the state that won. A caller that dies has either made its change or not.

There is at most one send at a time. Whoever comes by makes an attempt at it, since the queue knows a repeat by its
token. An attempt counts as unanswered from before it starts, so one that is interrupted needs no cleaning up.

| The queue says | So |
| --- | --- |
| Accepted | The parcels are accepted, and the next send can be made |
| Refused | If no other attempt is unanswered, the queue will never have the send, and it is dropped |
| Nothing | The send is repeated. When all of its callers have given up it is abandoned, and its token is kept |
| Diverged, with a kept token | An abandoned send arrived after all. This one follows it |
| Diverged, with another token | A copy of this process uses the same name. This one takes a new name |
| Forgotten | A copy may have used our next numbers, and the queue cannot tell. This one takes a new name |

For example, a process sends writes 1 to 4 and is then copied twice from a snapshot. Both copies send write 5, with
the same bytes but different tokens. The queue takes the first. It tells the second that write 5 came with another
token, so the second sends it again as write 1 of a new producer.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from pgsluice._send.drafts import SEND_BYTES, SEND_MESSAGES, AnyDraft, Parcel, accept, number
from pgsluice._send.outcomes import is_expired
from pgsluice.wire.sends import Accepted, Answer, Diverged, Forgotten, Refused, Send, Span, new_send_token


class Sending(msgspec.Struct, frozen=True):
    send: Send
    parcels: list[Parcel]
    drafts: list[AnyDraft]
    unanswered: int = 1
    """How many attempts have begun, and are not known to have changed nothing."""


class Identity(msgspec.Struct, frozen=True):
    """A name that the queue knows this producer by, and what was sent under it."""

    producer: str
    numbered: int = 0
    accepted: int = 0
    accepted_at: float = 0.0
    """By the wall clock, which goes on while a snapshot lies unused."""
    abandoned: tuple[str, ...] = ()
    """The tokens of sends since the last accepted one, which the queue may have all the same."""

    @property
    def span(self) -> Span:
        return Span(self.producer, None, 1, self.accepted, self.accepted_at)


class State(msgspec.Struct, frozen=True):
    identity: Identity | None = None
    """It is drawn when first needed, so that copies of a process which has not written yet share nothing."""
    former: tuple[Span, ...] = ()
    """What was accepted under earlier names."""
    sending: Sending | None = None
    untold: list[Sending] = []
    """The send that was just accepted, until its parcels know. Whoever reads this state tells them."""
    successor: dict[None, "State"] = {}


class Outbox:
    def __init__(self) -> None:
        self._state = State()
        """The latest state, or one that leads to it."""
        self._waiting: dict[Parcel, None] = {}
        """Parcels whose callers want them sent, oldest first."""

    @property
    def accepted(self) -> list[Span]:
        state = self._latest()
        return [*state.former, *([state.identity.span] if state.identity else [])]

    @property
    def producer(self) -> str:
        while (identity := self._latest().identity) is None:
            self._change(lambda state: State(state.identity or _new_identity(), state.former, state.sending))
        return identity.producer

    def add(self, parcel: Parcel) -> None:
        self._waiting[parcel] = None

    def begin(self, own: Parcel) -> Send | None:
        """Count an attempt, and return what to send. None if `own` needs no more."""
        while True:
            state = self._latest()
            if own.is_over:
                return None
            self._waiting[own] = None
            begun = self._begun(state, own)
            if begun.sending and self._advance(state, begun):
                send = begun.sending.send
                return send if send.idle or begun.sending.unanswered == 1 else replace(send, may_restart=False)

    def answer(self, send: Send, answer: Answer) -> bool:
        """True if the send is out of the way. An answer that comes after that changes nothing."""
        while (sending := (state := self._latest()).sending) and sending.send.token == send.token:
            if self._advance(state, self._answered(state, sending, answer)):
                return self._latest().sending is None
        return True

    def withdraw(self, parcel: Parcel) -> None:
        """Stop sending the parcel. Afterwards it is accepted, or in doubt, or the queue will never have it."""

        def without(state: State) -> State:
            if state.sending and parcel in state.sending.parcels:
                parcel.in_doubt = True
            # Though nothing in it differs, a new state voids any send that is being made up with the parcel.
            return State(state.identity, state.former, state.sending)

        parcel.withdrawn = True
        self._waiting.pop(parcel, None)
        self._change(without)

    def _begun(self, state: State, own: Parcel) -> State:
        identity, now = state.identity or _new_identity(), time.monotonic()
        if sending := state.sending:
            if any(parcel is own or parcel.is_wanted(now) for parcel in sending.parcels):
                return State(identity, state.former, replace(sending, unanswered=sending.unanswered + 1))
            for parcel in sending.parcels:
                parcel.in_doubt = True
            identity = replace(identity, abandoned=(*identity.abandoned, sending.send.token))
        if not (parcels := self._next_parcels(own, now)):
            return State()  # Another caller has just settled them all, so this state is out of date.
        if not (drafts := [draft for each in parcels for draft in each.drafts if not draft.dropped_for]):
            for parcel in parcels:
                parcel.withdrawn = True  # All of its drafts have been dropped.
            return State()
        messages = number(drafts, identity.numbered + 1)
        idle = state.identity is not None and is_expired(identity.accepted_at)
        send = Send(identity.producer, new_send_token(), identity.accepted, idle, messages, may_restart=True)
        return State(replace(identity, numbered=send.last), state.former, Sending(send, parcels, drafts))

    def _next_parcels(self, own: Parcel, now: float) -> list[Parcel]:
        if len(self._waiting) == 1 and own in self._waiting and not own.is_over:
            return [own]
        taken, size, count = [], 0, 0
        for parcel in self._waiting.copy():
            if parcel.is_over:
                self._waiting.pop(parcel, None)
            elif parcel is own or parcel.is_wanted(now):
                taken.append(parcel)
                for draft in parcel.drafts:
                    size, count = size + draft.size, count + 1
                if size >= SEND_BYTES or count >= SEND_MESSAGES:
                    break
        return taken

    def _answered(self, state: State, sending: Sending, answer: Answer) -> State:
        identity, send = state.identity, sending.send
        assert identity is not None
        if type(answer) is Accepted:
            last = send.last
            return State(Identity(send.producer, last, last, time.time()), state.former, None, [sending])
        rest = replace(sending, unanswered=sending.unanswered - 1)
        match answer:
            case Diverged(sent, token) if token in identity.abandoned:
                follows = replace(rest, send=replace(send, previous=sent))
                return State(replace(identity, accepted=sent), state.former, follows)
            case Diverged():
                return State(None, (*state.former, identity.span))
            case Forgotten() if send.idle:
                return State(None, state.former)
            case Forgotten() if not rest.unanswered:
                return State(None, (*state.former, identity.span))
            case Refused() if not rest.unanswered:
                self._set_aside(sending.parcels, answer)
                return State(identity, state.former)
            case Refused() | Forgotten():
                return State(identity, state.former, rest)
        return State(identity, state.former, sending)

    def _set_aside(self, parcels: list[Parcel], refused: Refused) -> None:
        """The parcels at fault wait for their callers to try again. The others can go at once, without them."""
        for parcel in parcels:
            if refused.channel is None or any(draft.place.channel == refused.channel for draft in parcel.drafts):
                parcel.full_channel, parcel.refusal = refused.channel, refused.error
                self._waiting.pop(parcel, None)

    def _latest(self) -> State:
        state = self._state
        while state.successor:
            self._state = state = state.successor[None]
        if state.untold:
            for sending in state.untold.copy():
                self._tell(sending)
            state.untold.clear()
        return state

    def _tell(self, sending: Sending) -> None:
        """It does no harm to be interrupted here, or to do this twice."""
        accept(sending.parcels, sending.drafts, sending.send.producer, sending.send.messages[0].first, None)
        for parcel in sending.parcels:
            self._waiting.pop(parcel, None)

    def _change(self, change: Callable[[State], State]) -> None:
        while not self._advance(state := self._latest(), change(state)):
            pass

    def _advance(self, state: State, successor: State) -> bool:
        """The one step. False if another change came first."""
        return state.successor.setdefault(None, successor) is successor


def _new_identity() -> Identity:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:24]
    return Identity(f"{host}-{os.getpid()}-{secrets.token_hex(8)}", accepted_at=time.time())
