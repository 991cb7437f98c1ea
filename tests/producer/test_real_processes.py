"""What real programs do to a producer: signals, finalisers, exit handlers, event loops and snapshots."""

import asyncio
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.counting import LOG, assert_each_once, logged
from pgsluice import AsyncProducer
from support.twins import drain_here

NOTE = "create function note(n int) returns void language sql as 'insert into log values (n)'"
# Each copy has the same memory and the same process id, as after a restore from a snapshot.
COPIES = """
    import os, sys
    pid = os.getpid()
    os.getpid = lambda: pid
    from pgsluice import Producer

    def in_a_copy(work):
        if (child := os.fork()) == 0:
            work()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    db = Producer()
"""


def run_program(stack, *parts):
    return stack.run(sys.executable, "-c", "\n".join(map(textwrap.dedent, parts)), timeout=60)


def test_calls_of_one_function_from_a_buffer_and_from_threads_all_run(any_stack):
    any_stack.sql(f"{LOG}; {NOTE}")
    db = any_stack.producer()
    with db.buffered() as buffer:
        for n in range(5):
            buffer.call("note", [n])
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: db.call("note", [n]), range(5, 60)))
    drain_here(any_stack)
    assert_each_once(any_stack, range(60))


def test_one_async_producer_serves_several_event_loops_at_once(any_stack):
    async def write(start):
        await asyncio.gather(*(db.insert("log", {"n": n}) for n in range(start, start + 10)))

    any_stack.sql(LOG)
    db = AsyncProducer(any_stack.queue_url)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda start: asyncio.run(write(start)), range(0, 1000, 10)))
    asyncio.run(db.close())
    drain_here(any_stack)
    assert_each_once(any_stack, range(1000))


def test_an_event_loop_that_blocks_in_mid_call_holds_up_no_other(any_stack):
    async def block_in_mid_call():
        await db.insert("log", {"n": 0})
        task = asyncio.create_task(db.insert("log", {"n": 1}))
        await asyncio.sleep(0)
        other = threading.Thread(target=lambda: asyncio.run(db.insert("log", {"n": 2})))
        other.start()
        other.join()
        await task
        await db.close()

    any_stack.sql(LOG)
    db = AsyncProducer(any_stack.queue_url)
    asyncio.run(block_in_mid_call())
    drain_here(any_stack)
    assert_each_once(any_stack, range(3))


@pytest.mark.parametrize("writes_before", [0, 1])
def test_copies_of_a_process_that_send_the_same_bytes_are_all_stored(any_stack, writes_before):
    any_stack.sql(LOG)
    run_program(
        any_stack,
        COPIES,
        f"""
        for _ in range({writes_before}):
            db.insert("log", {{"n": 0}})
        for _ in range(3):
            in_a_copy(lambda: [db.insert("log", {{"n": 1}}) for _ in range(2)])
        """,
    )
    drain_here(any_stack)
    assert logged(any_stack) == [0] * writes_before + [1] * 6


@pytest.mark.parametrize("days_later", [0, 2], ids=["emptied", "expired"])
def test_a_copy_that_wakes_after_redis_has_forgotten_its_name_is_not_skipped_by_the_marks(stack, days_later):
    stack.sql(LOG)
    stack.serve()
    run_program(
        stack,
        COPIES,
        f"""
        import redis, time
        db.insert("log", {{"n": 0}})
        in_a_copy(lambda: db.insert("log", {{"n": 1}}).wait(30))
        client = redis.Redis.from_url(os.environ["PGSLUICE_QUEUE_URL"])
        client.delete(*client.keys("*producer*"))
        later = time.time() + {days_later} * 86400
        time.time = lambda: later
        in_a_copy(lambda: db.insert("log", {{"n": 2}}).wait(30))
        """,
    )
    assert_each_once(stack, range(3))


@pytest.mark.parametrize("any_stack", ["postgres"], indirect=True)
def test_copies_of_a_process_can_each_use_their_own_transaction(any_stack):
    any_stack.sql(LOG)
    run_program(
        any_stack,
        COPIES,
        """
        import psycopg

        def write():
            with psycopg.connect(os.environ["PGSLUICE_QUEUE_URL"]) as connection:
                db.using(connection).insert("log", {"n": 1})

        write()
        in_a_copy(write)
        in_a_copy(write)
        """,
    )
    drain_here(any_stack)
    assert logged(any_stack) == [1] * 3


def test_a_finaliser_and_an_exit_handler_can_write(any_stack):
    any_stack.sql(LOG)
    run_program(
        any_stack,
        """
        import atexit, gc
        from pgsluice import Producer

        class Garbage:
            def __init__(self, n):
                self.n, self.cycle = n, self

            def __del__(self):
                db.insert("log", {"n": self.n})

        db = Producer()
        atexit.register(Producer().insert, "log", {"n": 200})
        gc.set_threshold(7)
        for n in range(100):
            Garbage(100 + n)
            db.insert("log", {"n": n})
        gc.collect()
        """,
    )
    drain_here(any_stack)
    assert_each_once(any_stack, range(201))


def test_a_storm_of_real_signals_loses_nothing_and_crashes_nothing(any_stack):
    any_stack.sql(LOG)
    done = run_program(
        any_stack,
        """
        import signal
        from pgsluice import Producer

        def alarm(*_):
            global armed
            if armed:
                armed = False
                raise TimeoutError

        db, armed = Producer(), False
        signal.signal(signal.SIGALRM, alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.0007)
        for n in range(600):
            try:
                armed = n % 3 == 0
                db.insert("log", {"n": n})
                armed = False
                print(n)
            except TimeoutError:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        """,
    )
    drain_here(any_stack)
    returned, stored = list(map(int, done.stdout.split())), logged(any_stack)
    assert 400 <= len(returned) < 600
    assert set(returned) <= set(stored) and len(stored) == len(set(stored))
