"""A timeout bounds a call with all its waiting. The queue stays stuck until every call has ended."""

import asyncio
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.counting import LOG, assert_each_once, logged
from faults.harness.proxy import Proxy
from pgsluice import AsyncProducer, OutcomeUnknown, QueueUnavailable, WaitTimeout
from pgsluice.queues import deadline
from pgsluice.queues.runtime import Blocking, run_blocking
from support import Stack, eventually
from support.twins import drain_here


@pytest.fixture(autouse=True)
def only_the_timeout_ends_a_wait(monkeypatch):
    monkeypatch.setattr(deadline.Deadline.__init__, "__defaults__", (float("inf"), 3600))
    monkeypatch.setattr("pgsluice.queues.redis.primary.SILENCE_SECONDS", 3600)


@pytest.fixture
def link(any_stack):
    with Proxy(any_stack.queue, (any_stack.redis or any_stack.postgres).port) as proxy:
        proxy.url = any_stack.queue_url.replace(f":{proxy.target_port}/", f":{proxy.port}/")
        yield proxy


def test_no_thread_outlasts_its_timeout_on_a_frozen_queue(any_stack, link):
    any_stack.sql(LOG)
    db = any_stack.producer(link.url, timeout=0.3)
    receipt = any_stack.producer(link.url).insert("log", {"n": 0})
    with link.stalled(), ThreadPoolExecutor(10) as threads:
        sends = [threads.submit(db.insert_many, "log", [{"n": "9" * 300_000}]) for _ in range(8)]
        waits = [threads.submit(receipt.wait, 0.1) for _ in range(2)]
        assert {type(send.exception()) for send in sends} == {QueueUnavailable}
        assert {type(wait.exception()) for wait in waits} == {WaitTimeout}
    drain_here(any_stack)
    assert_each_once(any_stack, [0])


def test_only_the_calls_whose_send_left_are_in_doubt(any_stack, link):
    async def write():
        async with AsyncProducer(link.url, timeout=1) as db:
            await db.insert("log", {"n": 0})
            with link.stalled():
                calls = (db.insert("log", {"n": n}) for n in range(1, 6))
                return list(map(type, await asyncio.gather(*calls, return_exceptions=True)))

    any_stack.sql(LOG)
    assert asyncio.run(write()) == [OutcomeUnknown, *[QueueUnavailable] * 4]
    drain_here(any_stack)
    assert logged(any_stack) in ([0], [0, 1])


def test_a_name_lookup_that_hangs_is_bounded_and_is_made_once(any_stack, monkeypatch):
    any_stack.sql(LOG)
    lookups, answer, look_up = [], threading.Event(), socket.getaddrinfo

    def slow_look_up(host, *args, **options):
        if host == "localhost":
            lookups.append(host)
            answer.wait()
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slow_look_up)
    db = any_stack.producer(any_stack.queue_url.replace("127.0.0.1", "localhost"), timeout=0.1)
    for _ in range(3):
        with pytest.raises(QueueUnavailable, match="did not answer in time"):
            db.insert("log", {"n": 0})
    answer.set()
    assert lookups == ["localhost"]


def test_attempts_that_wait_for_a_lock_leave_no_backend_behind(postgres):
    waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    with Stack(postgres, LOG, queue="postgres") as stack, stack.connect() as locker:
        locker.execute("lock pgsluice.queue")
        db = stack.producer(timeout=0.2)
        for n in range(3):
            with pytest.raises((QueueUnavailable, OutcomeUnknown)):
                db.insert("log", {"n": n})
        with stack.connect() as mine, pytest.raises(QueueUnavailable, match="lock timeout"):
            db.using(mine).insert("log", {"n": 3})
        eventually(lambda: stack.value(waiting) == 0, "the backends give up")


def test_a_wait_ends_if_its_time_runs_out_while_its_thread_is_not_asleep():
    """A slow signal handler stands in for a busy host, which can hold the thread up at the same place."""
    bell, has_ended, was_rescued = Blocking().bell(), threading.Event(), threading.Event()

    def interrupt_and_watch():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        if not has_ended.wait(20):
            was_rescued.set()
            bell.ring()

    usual = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    (watcher := threading.Thread(target=interrupt_and_watch)).start()
    run_blocking(bell.wait(0.2))
    has_ended.set()
    watcher.join()
    signal.signal(signal.SIGUSR1, usual)
    assert not was_rescued.is_set()


def test_rings_that_come_before_a_wait_end_it():
    bell = Blocking().bell()
    bell.ring()
    bell.ring()
    waiter = threading.Thread(target=run_blocking, args=[bell.wait(3600)], daemon=True)
    waiter.start()
    waiter.join(60)
    assert not waiter.is_alive()
