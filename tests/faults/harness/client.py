"""One producer at work: a thread that sends at a steady pace, and one that asks after the receipts."""

import itertools
import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg

from faults.harness import workload
from faults.harness.history import Answer, Kind, Outcome, Send, Span, Write
from pgsluice import OutcomeUnknown, QueueFull, QueueUnavailable, WaitTimeout, WriteFailed

# One round of calls: the kind, the way to send it, and the most writes in a call.
MENU = [
    *[(kind, "one", 1) for kind in Kind],
    (Kind.INSERT, "buffered", 100),
    (Kind.INCREMENT, "buffered", 40),
    (Kind.UPDATE, "buffered", 10),
    (Kind.UPSERT, "buffered", 100),
    (Kind.INSERT, "many", 300),
    (Kind.UPDATE, "many", 10),
    (Kind.UPSERT, "many", 100),
]
WRITES_PER_CALL = sum((1 + most) / 2 for _, _, most in MENU) / len(MENU)
# After an outage a client makes up for lost time, at no more than this many times its pace.
CATCH_UP = 2
# Short, so that one receipt that never comes does not keep the others from being asked.
ASK_SECONDS = 0.2


class Client:
    def __init__(self, number, producer, connect, random, writes_per_second):
        self.number, self.sends = number, []
        self._producer, self._connect, self._random = producer, connect, random
        self._seconds_per_call = WRITES_PER_CALL / writes_per_second
        self._next_number = Counter()
        self._receipts = queue.SimpleQueue()
        self._stop_sending, self._stop_asking = threading.Event(), threading.Event()
        self._connection = None
        self.awaited = {}  # The sends whose receipts have not answered, by id.
        self.calling_since = time.monotonic()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(2)
        self._sender = self._threads.submit(self._keep_sending)
        self._asker = self._threads.submit(self._keep_asking)
        return self

    def __exit__(self, *_):
        self._stop_sending.set()
        self._stop_asking.set()
        self._threads.shutdown()
        if self._connection:
            self._connection.close()

    def stop_sending(self):
        self._stop_sending.set()
        self._sender.result()
        self.calling_since = float("inf")

    def raise_if_broken(self):
        """The library may raise only the errors that it documents."""
        for thread in (self._sender, self._asker):
            if thread.done():
                thread.result()

    def has_tried_everything(self):
        return len(self.sends) > len(MENU)

    def _keep_sending(self):
        due = time.monotonic()
        rounds = (self._random.sample(MENU, len(MENU)) for _ in itertools.count())
        for kind, way, most in itertools.chain.from_iterable(rounds):
            first = self._next_number[kind]
            self._next_number[kind] += self._random.randint(1, most)
            self._send(kind, way, range(first, self._next_number[kind]))
            due += self._seconds_per_call
            if self._stop_sending.wait(max(due - time.monotonic(), self._seconds_per_call / CATCH_UP)):
                return

    def _send(self, kind, way, numbers):
        started = self.calling_since = time.monotonic()
        receipt, covered, rest = None, 0, None
        try:
            receipt, covered = self._call(way, [Write(kind, self.number, number) for number in numbers])
            accepted = len(numbers)
        except (QueueFull, QueueUnavailable, OutcomeUnknown) as error:
            accepted = 0 if way == "one" else error.accepted
            rest = Outcome.UNKNOWN if isinstance(error, OutcomeUnknown) else Outcome.REFUSED
        span = Span(started, time.monotonic())

        def record(part, outcome):
            if part:
                self.sends.append(Send(kind, self.number, part, outcome, span))

        record(numbers[: accepted - covered], Outcome.ACCEPTED)
        record(numbers[accepted:], rest)
        record(numbers[accepted - covered : accepted], Outcome.ACCEPTED)
        if receipt is not None:
            send = self.sends[-1]
            send.answer, self.awaited[id(send)] = Answer.PENDING, send
            self._receipts.put((send, receipt))

    def _call(self, way, writes):
        """Returns a receipt, and how many of the last writes it stands for."""
        if way == "many":
            return workload.send_many(self._producer, writes), len(writes)
        if way == "one":
            return workload.send_one(self._producer, writes[0]), 1
        with self._producer.buffered() as buffer:
            receipts = [workload.send_one(buffer, write) for write in writes]
        return receipts[-1], 1

    def _keep_asking(self):
        while not self._stop_asking.is_set():
            try:
                send, receipt = self._receipts.get(timeout=ASK_SECONDS)
            except queue.Empty:
                continue
            answer = self._ask(send, receipt)
            if answer == Answer.PENDING:
                self._receipts.put((send, receipt))
            else:
                send.answer, send.answered_at = answer, time.monotonic()
                del self.awaited[id(send)]

    def _ask(self, send, receipt):
        try:
            receipt.wait(timeout=ASK_SECONDS)
        except WriteFailed:
            return Answer.FAILED
        except OutcomeUnknown:
            return Answer.CANNOT_TELL
        except (WaitTimeout, QueueUnavailable):
            return Answer.PENDING
        return Answer.EARLY if self._is_absent(send.writes[-1]) else Answer.COMMITTED

    def _is_absent(self, write):
        """False when a fault keeps us from looking. The final check still looks for the write."""
        try:
            if self._connection is None or self._connection.closed:
                self._connection = self._connect()
                self._connection.execute("set lock_timeout = '10ms'")
            return not workload.is_visible(self._connection, write)
        except psycopg.Error:
            return False
