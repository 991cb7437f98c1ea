"""The outbox, under any order of callers, attempts, lost answers and copies of the process. No server is used.

`Record` is the rule that append.lua and `take_send` apply to a send. The tests beside this one run those for real.
"""

import copy
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pgsluice import QueueFull
from pgsluice._send.drafts import Draft, Parcel
from pgsluice._send.encode import layout_of
from pgsluice._send.outbox import Outbox
from pgsluice.testing import writes_of
from pgsluice.wire.sends import ACCEPTED, Diverged, Refused, Unanswered

indexes = st.integers(0, 5)


class Record:
    def __init__(self):
        self.last = defaultdict(lambda: (0, ""))
        self.stored = {}
        """The value at each producer and number."""

    def take(self, send, full_channel):
        sent, token = self.last[send.producer]
        if token == send.token:
            return ACCEPTED
        if sent > send.previous:
            return Diverged(sent, token)
        if any(message.channel == full_channel for message in send.messages):
            return Refused(QueueFull("full"), full_channel)
        for message in send.messages:
            for number, write in enumerate(writes_of(message), message.first):
                assert number > sent and (send.producer, number) not in self.stored
                self.stored[send.producer, number] = write.values["n"]
        self.last[send.producer] = send.last, send.token
        return ACCEPTED


@dataclass
class Caller:
    outbox: Outbox
    parcel: Parcel
    value: int
    follows: set
    """The values whose calls had ended, in this process, before this one began."""


@dataclass
class Process:
    outbox: Outbox = field(default_factory=Outbox)
    ended: set = field(default_factory=set)


def pick(items, index):
    return items[index % len(items)]


class Callers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.record, self.values, self.processes = Record(), itertools.count(), [Process()]
        self.calling, self.everyone, self.refused = [], [], []
        self.requests, self.replies = [], []

    @rule(process=indexes, table=st.sampled_from("ab"))
    def call(self, process, table):
        process, layout, value = (
            pick(self.processes, process),
            layout_of("row", "insert", table, ("n",)),
            next(self.values),
        )
        draft = Draft(layout.channel, "normal", None)
        draft.add(layout, layout.encode([value]))
        caller = Caller(process.outbox, Parcel([draft]), value, set(process.ended))
        process.outbox.add(caller.parcel)
        self.calling.append(caller)
        self.everyone.append(caller)

    @precondition(lambda self: self.calling)
    @rule(caller=indexes)
    def begin_an_attempt(self, caller):
        caller = pick(self.calling, caller)
        if send := caller.outbox.begin(caller.parcel):
            self.requests.append((caller.outbox, send))

    @precondition(lambda self: self.requests)
    @rule(request=indexes, full_channel=st.sampled_from([None, None, "row:a"]), reply_is_lost=st.booleans())
    def a_request_arrives(self, request, full_channel, reply_is_lost):
        outbox, send = self.requests.pop(request % len(self.requests))
        answer = self.record.take(send, full_channel)
        self.replies.append((outbox, send, Unanswered("lost") if reply_is_lost else answer))

    @precondition(lambda self: self.replies)
    @rule(reply=indexes)
    def a_reply_arrives(self, reply):
        outbox, send, answer = self.replies.pop(reply % len(self.replies))
        outbox.answer(send, answer)

    @precondition(lambda self: self.calling)
    @rule(caller=indexes)
    def a_call_ends(self, caller):
        caller = self.calling.pop(caller % len(self.calling))
        caller.outbox.withdraw(caller.parcel)
        next(each for each in self.processes if each.outbox is caller.outbox).ended.add(caller.value)
        if not caller.parcel.is_settled:
            self.refused.append(caller)

    @precondition(lambda self: not self.calling and len(self.processes) < 3)
    @rule(process=indexes)
    def copy_a_process(self, process):
        self.processes.append(copy.deepcopy(pick(self.processes, process)))

    @rule(process=indexes)
    def a_healthy_queue_accepts_a_new_call(self, process):
        self.call(process, "b")
        caller = self.calling[-1]
        for _ in range(5):
            if send := caller.outbox.begin(caller.parcel):
                caller.outbox.answer(send, self.record.take(send, None))
        assert caller.parcel.accepted

    @invariant()
    def an_accepted_write_is_stored_where_its_receipt_says(self):
        for caller in self.everyone:
            if caller.parcel.accepted:
                origin = caller.parcel.drafts[0].place.origin
                assert self.record.stored[origin.producer, origin.first] == caller.value

    @invariant()
    def nothing_is_stored_twice_and_nothing_refused_is_stored(self):
        stored = Counter(self.record.stored.values())
        assert set(stored.values()) <= {1}
        assert not any(caller.value in stored for caller in self.refused)

    @invariant()
    def within_a_name_writes_keep_the_order_of_their_calls(self):
        places = {value: place for place, value in self.record.stored.items()}
        for caller in self.everyone:
            for earlier in caller.follows & places.keys() if caller.value in places else ():
                (producer, number), (own_producer, own_number) = places[earlier], places[caller.value]
                assert producer != own_producer or number < own_number


TestCallers = Callers.TestCase
TestCallers.settings = settings(derandomize=True, max_examples=300, stateful_step_count=40, deadline=None)


def test_two_copies_that_send_the_same_bytes_have_different_tokens():
    machine = Callers()
    machine.a_healthy_queue_accepts_a_new_call(0)
    machine.a_call_ends(0)
    machine.copy_a_process(0)
    machine.values = itertools.repeat(7)
    for process in (0, 1):
        machine.call(process, "a")
        machine.begin_an_attempt(process)
    (_, one), (_, other) = machine.requests
    assert msgspec.structs.replace(one, token="") == msgspec.structs.replace(other, token="")
    assert one.token != other.token
