"""A signal can strike at any line. Every write whose call returned is stored once, and the producer goes on."""

import asyncio
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

import pytest

from pgsluice import AsyncProducer
from pgsluice._send import buffer as gathering
from pgsluice._send.background import helper, trays
from pgsluice.queues.runtime import run_blocking
from support import QUEUES
from support.interrupting import Interrupted, on_each_line, strikes_for
from support.twins import drain_here

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::ResourceWarning")

LOG = "create table log (who text, n int, at bigint generated always as identity)"
REHEARSALS, TRIES = 20, 5
# Fewer would mean that the search for lines has broken.
LEAST_STRIKES = 100


class Book:
    """Numbers the writes, and notes those whose calls returned."""

    def __init__(self):
        self._numbers, self.returned = itertools.count(), []

    def row(self, who):
        return {"who": who, "n": next(self._numbers)}

    def insert(self, db, who):
        db.insert("log", row := self.row(who))
        self.returned.append(row["n"])

    async def insert_async(self, db, who):
        await db.insert("log", row := self.row(who))
        self.returned.append(row["n"])

    def check(self, stack):
        drain_here(stack)
        stored = Counter(n for (n,) in stack.sql("select n from log"))
        assert set(self.returned) - stored.keys() == set()
        assert max(stored.values()) == 1
        assert stack.sql("table pgsluice.failed") == []


def a_call(db, book):
    book.insert(db, "main")


def a_buffer(db, book):
    with db.buffered() as buffer:
        for _ in range(4):
            book.insert(buffer, "main")


def a_buffer_that_carries_on(db, book):
    with db.buffered() as buffer:
        for _ in range(7):
            with suppress(Interrupted):
                book.insert(buffer, "main")


def a_bulk_call(db, book):
    rows = [book.row("main") for _ in range(4)]
    db.insert_many("log", rows)
    book.returned += [row["n"] for row in rows]


def background_calls(db, book):
    """The last call sends the others, so that the signal also strikes while a caller does the thread's work."""
    quick = db.background()
    for _ in range(4):
        book.insert(quick, "main")
    a_bulk_call(quick, book)
    book.insert(db, "main")


def interrupt():
    raise Interrupted


@pytest.fixture(autouse=True)
def small_sends(monkeypatch):
    monkeypatch.setattr(gathering, "SEND_ROWS", 3)
    monkeypatch.setattr(trays, "SEND_ROWS", 3)


@contextmanager
def other_callers(db, book):
    stop = threading.Event()

    def keep_writing(who):
        while not stop.is_set():
            book.insert(db, who)

    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(keep_writing, who) for who in "ab"]
        try:
            yield
        finally:
            stop.set()
    for other in others:
        other.result()


def strike_at_every_line(operation, handler):
    lines = Counter()
    for _ in range(REHEARSALS):
        with on_each_line((ran := []).append):
            operation()
        lines |= Counter(ran)
    landed = 0
    for strike in strikes_for(lines, Random(1), handler):
        # Among other callers, a line may run only when this one happens to wait, or to send for them all.
        for _ in range(TRIES):
            with suppress(Interrupted), on_each_line(strike):
                operation()
            if strike.landed:
                break
        landed += strike.landed
    assert landed > LEAST_STRIKES


def on_both_queues(*operations):
    """A plain call reaches every line of the sending, so the others are left to the long tests."""
    cases = [
        pytest.param(queue, each, marks=[] if each is a_call else [pytest.mark.long])
        for queue in QUEUES
        for each in operations
    ]
    return pytest.mark.parametrize(("any_stack", "operation"), cases, indirect=["any_stack"])


@on_both_queues(a_call, a_buffer, a_buffer_that_carries_on, a_bulk_call, background_calls)
def test_an_exception_at_every_line(any_stack, operation):
    any_stack.sql(LOG)
    db, book = any_stack.producer(), Book()
    with other_callers(db, book):
        strike_at_every_line(lambda: operation(db, book), interrupt)
    book.insert(db, "last")
    book.check(any_stack)
    db.flush(5)


@on_both_queues(a_call, a_buffer, background_calls)
def test_a_handler_that_writes_at_every_line(any_stack, operation):
    any_stack.sql(LOG)
    db, book = any_stack.producer(), Book()
    with other_callers(db, book):
        strike_at_every_line(lambda: operation(db, book), lambda: book.insert(db, "handler"))
    book.check(any_stack)


def test_a_handler_that_writes_in_the_background_and_sends_at_every_line(stack):
    stack.sql(LOG)
    db, book = stack.producer(), Book()
    quick = db.background()

    def write_and_send():
        book.insert(quick, "handler")
        quick.close()

    strike_at_every_line(lambda: [book.insert(quick, "main") for _ in range(4)], write_and_send)
    db.close()
    book.check(stack)
    for who in ("main", "handler"):
        in_order_of_commit = [n for (n,) in stack.sql("select n from log where who = %s order by at", [who])]
        assert in_order_of_commit == sorted(in_order_of_commit)


def test_the_thread_that_sends_lingering_writes_may_look_at_every_line(stack, monkeypatch):
    monkeypatch.setattr(helper.Helper, "wake", lambda self: True)
    stack.sql(LOG)
    db, book = stack.producer(), Book()

    def look_until_due():
        for _ in range(2):
            run_blocking(db._sender.process.lingering._look())

    strike_at_every_line(lambda: a_buffer(db, book), look_until_due)
    book.check(stack)


def test_a_handler_that_closes_at_every_line_of_a_first_call(stack):
    stack.sql(LOG)
    book, producers = Book(), []

    def first_call():
        producers.append(db := stack.producer())
        a_call(db, book)

    def close_and_leave():
        producers[-1].close()
        interrupt()

    strike_at_every_line(first_call, close_and_leave)
    book.check(stack)


def test_an_exception_at_every_line_of_an_async_call(any_stack):
    async def keep_writing(db, who):
        while True:
            await book.insert_async(db, who)

    async def write():
        async with AsyncProducer(any_stack.queue_url) as db:
            main, others = asyncio.current_task(), [asyncio.create_task(keep_writing(db, who)) for who in "ab"]
            with on_each_line((ran := []).append, lambda: asyncio.current_task() is main):
                for _ in range(REHEARSALS):
                    await book.insert_async(db, "main")
            for strike in strikes_for(Counter(set(ran)), Random(1), interrupt):
                with suppress(Interrupted), on_each_line(strike, lambda: asyncio.current_task() is main):
                    await book.insert_async(db, "main")
            await book.insert_async(db, "last")
            assert not any(task.done() for task in others)
            for task in others:
                task.cancel()

    any_stack.sql(LOG)
    book = Book()
    asyncio.run(write())
    book.check(any_stack)


@pytest.mark.parametrize("any_stack", ["postgres"], indirect=True)
def test_an_exception_at_every_line_of_a_buffer_in_the_applications_transaction(any_stack):
    any_stack.sql(LOG)
    db, book = any_stack.producer(), Book()
    with any_stack.connect() as connection:
        strike_at_every_line(lambda: a_buffer(db.using(connection), book), interrupt)
    book.check(any_stack)
