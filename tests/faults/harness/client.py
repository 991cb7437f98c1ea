"""One client at work: it sends from its menu at a steady pace, and a thread asks after the receipts."""

import itertools
import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg

from faults.harness import menus, workload
from faults.harness.history import Answer, Send, Span, Write
from pgsluice import OutcomeUnknown, QueueUnavailable, WaitTimeout, WriteFailed

# After an outage a client makes up for lost time, at no more than this many times its pace.
CATCH_UP = 2
# With this many receipts unanswered a client slows down, so that a busy machine does not fall ever further behind.
MANY_AWAITED, SLOW_DOWN = 20, 4
# Short, so that one receipt that never comes does not keep the others from being asked.
ASK_SECONDS = 0.2


class Client:
    """It sends from a thread of its own after `start_sending`, or from the caller's thread during `send_for`."""

    def __init__(self, number, caller, menu, connect, writes_per_second):
        self.number, self.sends = number, []
        self.endings = Counter()  # How many calls there were, by their way and by the outcomes of their writes.
        self.caller, self._menu, self._connect = caller, menu, connect
        self._items = itertools.chain.from_iterable(caller.random.sample(menu, len(menu)) for _ in itertools.count())
        self._seconds_per_call = menus.writes_per_call(menu) / writes_per_second
        self._next_number = Counter()
        self._receipts = queue.Queue()
        self._stop_sending, self._stop_asking = threading.Event(), threading.Event()
        self._connection = self._sender = None
        self.awaited = {}  # The sends whose receipts have not answered, by id.
        self.calling_since = float("inf")

    def __enter__(self):
        self._threads = ThreadPoolExecutor(2)
        self._asker = self._threads.submit(self._keep_asking)
        return self

    def __exit__(self, *_):
        self._stop_sending.set()
        self._stop_asking.set()
        self._threads.shutdown()
        if self._connection:
            self._connection.close()

    def start_sending(self):
        self.calling_since = time.monotonic()
        self._sender = self._threads.submit(self._keep_sending)

    def stop_sending(self):
        self._stop_sending.set()
        self._sender.result()

    def send_for(self, seconds):
        due = started = time.monotonic()
        while time.monotonic() < started + seconds:
            self._send(next(self._items))
            due += self._seconds_per_call
            pause = max(due - time.monotonic(), self._seconds_per_call / CATCH_UP)
            if len(self.awaited) > MANY_AWAITED:
                pause = self._seconds_per_call * SLOW_DOWN
            if self._stop_sending.wait(pause):
                break
        self.calling_since = float("inf")

    def raise_if_broken(self):
        """The library may raise only the errors that it documents."""
        for thread in (self._sender, self._asker):
            if thread and thread.done():
                thread.result()

    def has_tried_everything(self):
        self.raise_if_broken()
        return self.endings.total() >= len(self._menu)

    def sends_since(self, moment):
        return itertools.takewhile(lambda send: send.span.start > moment, reversed(self.sends))

    def has_committed_since(self, moment):
        """Writes made with `using()` do not count, because they cannot find that the queue has forgotten others."""
        self.raise_if_broken()
        return any(send.answer == Answer.COMMITTED and not send.enlisted for send in self.sends_since(moment))

    def _keep_sending(self):
        for item in itertools.islice(self._items, len(self._menu)):  # No fault strikes until each has been tried.
            self._send(item)
        self.send_for(float("inf"))

    def _send(self, item):
        kind, first = item.kind, self._next_number[item.kind]
        self._next_number[kind] += self.caller.random.randint(1, item.most_writes)
        writes = [Write(kind, self.number, number) for number in range(first, self._next_number[kind])]
        started = self.calling_since = time.monotonic()
        parts = [part for part in item.way(self.caller, writes) if part.writes]
        span = Span(started, time.monotonic())
        for part in parts:
            numbers = range(part.writes[0].number, part.writes[-1].number + 1)
            send = Send(kind, self.number, numbers, part.outcome, span, enlisted=part.enlisted)
            self.sends.append(send)
            if part.receipt is not None:
                send.answer, self.awaited[id(send)] = Answer.PENDING, send
                self._receipts.put((send, part.receipt))
        way = f"{item.way.__module__.rpartition('.')[2]}.{item.way.__name__}"
        outcomes = " and ".join(sorted({part.outcome for part in parts}))
        self.endings[f"{way}: {outcomes}{' after an unknown outcome' if parts[0].was_unknown else ''}"] += 1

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
