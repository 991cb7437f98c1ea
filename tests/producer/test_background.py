"""`background()` returns at once, keeps its producer's order, and loses nothing without saying so."""

import asyncio
import logging
import re
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from pgsluice import AsyncProducer, InvalidSetting, InvalidWrite, QueueFull, QueueUnavailable, WaitTimeout, WriteFailed
from pgsluice._send.background import courier, helper, lingering
from pgsluice.testing import RecordingProducer
from support import QUEUES_BY_LENGTH
from support.twins import configure, drain_here, serve_here
from support.waiting import eventually

LOG = "create table log (who text, n int check (n >= 0), at bigint generated always as identity)"


def logged(stack, who=None):
    return [n for (n,) in stack.sql("select n from log where who is not distinct from %s order by at", [who])]


def run_program(stack, source):
    return stack.run(sys.executable, "-c", textwrap.dedent(source))


@pytest.fixture
def no_thread(monkeypatch):
    """The thread is as good as stalled, so whatever is sent was sent by a call."""
    monkeypatch.setattr(helper.Helper, "wake", lambda self: True)


def test_writes_are_sent_with_no_further_call(any_stack):
    any_stack.sql(LOG)
    quick = any_stack.producer().background()
    with serve_here(any_stack):
        for n in range(3):
            quick.insert("log", {"n": n})
            eventually(lambda n=n: n in logged(any_stack), "the write commits")


def test_every_way_of_writing_keeps_the_producers_order(any_stack, no_thread):
    any_stack.sql(LOG)
    db = any_stack.producer()
    quick = db.background()
    quick.insert("log", {"n": 0})
    db.insert("log", {"n": 1})
    quick.with_tags({"request": 1}).insert("log", {"n": 2}, idempotency_key="once")
    quick.insert("log", {"n": 99}, idempotency_key="once")
    with quick.transaction() as transaction:
        transaction.insert("log", {"n": 3})
    with quick.buffered() as buffer:
        buffer.insert("log", {"n": 4}, priority="high")
    with db.buffered() as buffer:
        buffer.insert("log", {"n": 5})
    quick.insert_many("log", [{"n": n} for n in range(6, 20_000)])
    db.insert_many("log", [{"n": 20_000}])
    quick.insert("log", {"n": 20_001})
    db.close()
    drain_here(any_stack)
    assert logged(any_stack) == list(range(20_002))


def test_threads_each_keep_their_order(any_stack):
    def write(who):
        for n in range(5000):
            (db if n % 1000 == 999 else quick).insert("log", {"who": who, "n": n})

    any_stack.sql(LOG)
    db = any_stack.producer()
    quick = db.background()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, "abcd"))
    drain_here(any_stack)
    assert all(logged(any_stack, who) == list(range(5000)) for who in "abcd")


def test_receipts_tell_each_write_apart(any_stack):
    any_stack.sql(LOG)
    db = any_stack.producer()
    quick = db.background()
    receipts = [quick.insert("log", {"n": n}, returning="n") for n in (1, -1, 2)]
    many = quick.insert_many("log", [{"n": 3}, {"n": -3}])
    with serve_here(any_stack):
        assert any_stack.producer().receipt(receipts[2].token).wait(30) == [{"n": 2}]
        assert receipts[0].wait(30) == [{"n": 1}]
        with pytest.raises(WriteFailed):
            receipts[1].wait(30)
        with pytest.raises(WriteFailed, match="index 1"):
            many.wait(30)


def test_a_call_checks_its_write_and_takes_its_values_as_they_are_then(stack, no_thread):
    stack.sql("create table t (tags int[])")
    db, tags = stack.producer(), [1]
    quick = db.background()
    for bad in ({"row": {"tags": object()}}, {"priority": "soon"}, {"idempotency_key": ""}):
        with pytest.raises(InvalidWrite):
            quick.insert("t", **{"row": {"tags": tags}} | bad)
    quick.insert("t", {"tags": tags})
    tags.append(2)
    db.close()
    drain_here(stack)
    assert stack.sql("table t") == [([1],)]
    with pytest.raises(QueueUnavailable, match="closed"):
        quick.insert("t", {"tags": tags})


def test_an_outage_longer_than_the_timeout_is_ridden_out_up_to_the_bound(stack, monkeypatch):
    monkeypatch.setattr(courier, "MAX_HELD_WRITES", 10_000)
    stack.sql(LOG)
    db, held = stack.producer(timeout=0.2), 0
    quick = db.background()
    stack.redis.crash()
    with pytest.raises(QueueUnavailable, match="earlier background writes"):
        while held < 50_000:
            quick.insert("log", {"n": held})
            held += 1
    with pytest.raises(QueueUnavailable, match="earlier background writes"):
        db.insert("log", {"n": 99_999})
    with pytest.raises(WaitTimeout):
        db.flush(0.1)
    stack.redis.start()
    with serve_here(stack):
        eventually(lambda: len(logged(stack)) == held, "all that were held commit")
        db.flush(30)
    assert held >= 10_000 and logged(stack) == list(range(held))


def test_the_bound_counts_bytes_too(stack):
    quick = stack.producer(timeout=0.2).background()
    stack.redis.crash()
    with pytest.raises(QueueUnavailable, match="earlier background writes"):
        for _ in range(40):
            quick.insert("log", {"who": "x" * (1 << 20)})


def test_a_write_that_cannot_be_sent_is_logged_and_raised_and_never_sent_later(stack, caplog):
    stack.sql(LOG)
    db = stack.producer(timeout=0.2)
    quick = db.background()
    stack.redis.crash()
    receipts = [quick.insert("log", {"n": 1}), quick.insert_many("log", [{"n": 2}])]
    for receipt in receipts:
        with pytest.raises(QueueUnavailable, match="could not be sent"):
            receipt.wait()
    assert any(each.levelno == logging.ERROR and "could not be sent" in each.getMessage() for each in caplog.records)
    stack.redis.start()
    with serve_here(stack):
        db.flush(30, check=False)
        with pytest.raises(QueueUnavailable, match="could not be sent"):
            db.flush(30)
        quick.insert("log", {"n": 3})
        db.flush(30)
    assert logged(stack) == [3]


def test_the_async_producer_sends_while_its_loop_is_blocked_and_keeps_order(any_stack):
    async def write():
        async with AsyncProducer(any_stack.queue_url) as db:
            quick = db.background()
            await quick.insert("log", {"n": 0})
            eventually(lambda: logged(any_stack), "it commits")
            for n in range(1, 3000):
                receipt = await (db if n % 500 == 0 else quick).insert("log", {"n": n})
            await receipt.wait(30)
            async with quick.transaction() as transaction:
                transaction.insert("log", {"n": 3000})

    any_stack.sql(LOG)
    with serve_here(any_stack):
        asyncio.run(write())
    drain_here(any_stack)
    assert logged(any_stack) == list(range(3001))


PROGRAMS = {
    "exit handlers": """
        import atexit
        atexit.register(lambda: write(range(600, 900)))
        from pgsluice import Producer
        quick = Producer().background()
        def write(numbers): [quick.insert("log", {"n": n}) for n in numbers]
        atexit.register(write, range(300, 600))
        write(range(300))""",
    "a dropped producer": """
        from pgsluice import Producer
        import gc
        for n in range(0, 900, 300):
            Producer().background().insert_many("log", [{"n": each} for each in range(n, n + 300)])
            gc.collect()""",
    "fork": """
        import os, sys
        from pgsluice import Producer
        quick = Producer().background()
        for n in range(300): quick.insert("log", {"n": n})
        child = os.fork()
        for n in range(300): quick.insert("log", {"n": n + (600 if child else 300)})
        if child: os.waitpid(child, 0)""",
    "multiprocessing": """
        import multiprocessing
        from pgsluice import Producer
        quick = Producer().background()
        def write(first): [quick.insert("log", {"n": n}) for n in range(first, first + 300)]
        write(0)
        children = [multiprocessing.get_context("fork").Process(target=write, args=[n]) for n in (300, 600)]
        [each.start() for each in children], [each.join() for each in children]""",
    "a pool that is terminated": """
        import multiprocessing
        from pgsluice import Producer
        quick = Producer().background()
        def write(n): quick.insert("log", {"n": n})
        with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(write, range(900))""",
    "a job runner's children, which import pgsluice and end with os._exit": """
        import os
        for first in (0, 300, 600):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 3 << 8
                continue
            from pgsluice import Producer
            quick = Producer().background()
            for n in range(first, first + 300): quick.insert("log", {"n": n})
            os._exit(3)""",
    "socketserver": """
        import socket, socketserver
        from pgsluice import Producer
        quick = Producer().background()
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                for n in self.rfile.read().split(): quick.insert("log", {"n": int(n)})
        quick.insert("log", {"n": 0})
        with socketserver.ForkingTCPServer(("127.0.0.1", 0), Handler) as server:
            with socket.create_connection(server.server_address) as client:
                client.sendall(" ".join(map(str, range(1, 900))).encode())
            server.handle_request()""",
    "gevent": """
        from gevent import monkey; monkey.patch_all()
        import gevent, os
        from pgsluice import Producer
        quick = Producer().background()
        def write(first):
            for n in range(first, first + 300):
                quick.insert("log", {"n": n})
                gevent.sleep(0.0001)
        gevent.joinall([gevent.spawn(write, n) for n in (0, 300)], raise_error=True)
        if child := os.fork(): os.waitpid(child, 0)
        else: write(600)""",
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("any_stack", QUEUES_BY_LENGTH, indirect=True)
def test_each_write_of_a_real_program_is_sent_once_before_it_ends(any_stack, name):
    any_stack.sql(LOG)
    assert "Traceback" not in run_program(any_stack, PROGRAMS[name]).stderr
    drain_here(any_stack)
    assert sorted(logged(any_stack)) == list(range(900))


def test_a_program_that_ends_in_an_outage_says_what_it_lost(stack):
    stack.redis.crash()
    done = run_program(stack, "import pgsluice; pgsluice.Producer(timeout=0.2).background().insert('log', {'n': 1})")
    assert "1 background writes could not be sent" in done.stderr


@pytest.mark.parametrize("ending", ["", "os._exit(0)", "[atexit.register(each.close) for each in producers]"])
@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
def test_an_exit_does_not_wait_out_the_timeout_of_a_queue_that_is_silent(stack, scheme, ending):
    done = run_program(
        stack,
        f"""
        import atexit, os, socket, pgsluice
        silent = socket.create_server(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{{silent.getsockname()[1]}}/0"
        producers = [pgsluice.Producer(url, timeout=86400) for _ in range(3)]
        for each in producers: each.background().insert("log", {{"n": 1}})
        {ending}""",
    )
    assert done.stderr.count("1 background writes could not be sent") == 3


def fill_up(stack, table):
    """Leave the table no room in the queue, where other tables still have some."""
    configure(stack, queue_bytes=1 << 20)
    drain_here(stack)
    with stack.producer(timeout=0) as filler, pytest.raises(QueueFull):
        while True:
            filler.insert(table, {"who": "x" * 50_000})


def logged_as_unsent(caplog):
    counts = re.findall(r"([\d,]+) background writes could not be sent", caplog.text)
    return sum(int(count.replace(",", "")) for count in counts)


@pytest.mark.parametrize("ending", ["close", "flush"])
def test_a_full_table_costs_only_its_own_writes(any_stack, caplog, ending):
    any_stack.sql(f"{LOG}; create table stuck (who text)")
    fill_up(any_stack, "stuck")
    db, refused = any_stack.producer(timeout=0.3), []
    for n in range(1200):
        db.background().insert("log", {"n": n})
        if n % 400 == 0:
            refused.append(db.background().insert("stuck", {"who": "y" * 60_000}))
    with pytest.raises(QueueFull, match="no room for stuck") if ending == "flush" else nullcontext():
        getattr(db, ending)()
    drain_here(any_stack)
    for receipt in refused:
        with pytest.raises(QueueFull):
            receipt.wait()
    assert logged(any_stack) == list(range(1200)) and logged_as_unsent(caplog) == 3
    assert any_stack.value("select count(*) from stuck where who like 'y%'") == 0


def test_a_writer_that_drops_passes_a_full_table_with_no_call_waiting(any_stack, caplog):
    any_stack.sql(f"{LOG}; create table stuck (who text)")
    fill_up(any_stack, "stuck")
    db = any_stack.producer(timeout=86400)
    quick, large = db.background(when_full="drop"), {"who": "y" * 60_000}
    with quick.transaction() as transaction:
        transaction.insert("stuck", large)
    receipts = [transaction.receipt, quick.insert("stuck", large)]
    kept = [quick.insert("log", {"n": 1}), db.insert("log", {"n": 2})]
    eventually(lambda: logged_as_unsent(caplog) == 2, "the drops are counted")
    drain_here(any_stack)
    for wait in [*(receipt.wait for receipt in receipts), db.flush]:
        with pytest.raises(QueueFull, match="no room for stuck"):
            wait(30)
    assert [receipt.wait(30) for receipt in kept] == [None, None] and logged(any_stack) == [1, 2]


def test_a_writer_that_drops_holds_what_it_may_in_an_outage_and_counts_the_rest(stack, monkeypatch, caplog):
    async def write():
        async with AsyncProducer(stack.queue_url, timeout=86400) as db:
            quick = db.background(when_full="drop")
            receipts = [await quick.insert("log", {"n": n}) for n in range(30_000)]
            receipts.append(await quick.insert_many("log", [{"n": 1}] * 500))
            stack.redis.start()
            for wait in (receipts[-1].wait, receipts[-2].wait, db.flush):
                with pytest.raises(QueueFull, match="told to drop"):
                    await wait(30)

    monkeypatch.setattr(courier, "MAX_HELD_WRITES", 10_000)
    stack.sql(LOG)
    stack.redis.crash()
    asyncio.run(write())
    drain_here(stack)
    held = logged(stack)
    assert held == list(range(len(held))) and len(held) >= 10_000
    assert logged_as_unsent(caplog) == 30_500 - len(held) and len(caplog.records) < 100


def test_when_full_is_checked_even_by_a_recording_producer(stack):
    for db in (stack.producer(), RecordingProducer()):
        with pytest.raises(InvalidSetting, match='"wait" or "drop"'):
            db.background(when_full="ignore")


def test_a_recording_producer_records_background_writes_at_once():
    db = RecordingProducer()
    db.background().insert("log", {"n": 1})
    assert [write.values for write in db.writes] == [{"n": 1}]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_bulk_call_sends_what_it_holds_while_its_generator_waits(any_stack, in_background):
    def rows():
        for n in range(3):
            yield {"n": n}
            eventually(lambda n=n: n in logged(any_stack), "the row commits")

    any_stack.sql(LOG)
    db = any_stack.producer()
    with serve_here(any_stack):
        receipt = (db.background() if in_background else db).insert_many("log", rows())
        receipt.wait(30)
    assert receipt.rows == 3 and logged(any_stack) == [0, 1, 2]


def test_an_open_buffer_sends_what_it_holds(any_stack):
    async def write():
        async with AsyncProducer(any_stack.queue_url) as db, db.buffered() as buffer:
            await buffer.insert("log", {"n": 1})
            eventually(lambda: 1 in logged(any_stack), "the write commits")

    any_stack.sql(LOG)
    with serve_here(any_stack), any_stack.producer().buffered() as buffer:
        buffer.insert("log", {"n": 0})
        eventually(lambda: logged(any_stack), "the write commits")
        asyncio.run(write())
    drain_here(any_stack)
    assert logged(any_stack) == [0, 1]


def test_a_buffer_loses_nothing_to_the_thread_that_sends_beside_it(stack, monkeypatch):
    monkeypatch.setattr(lingering, "LOOK_SECONDS", 0)
    stack.sql(LOG)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with stack.producer().buffered() as buffer:
            receipts = [buffer.insert("log", {"n": n}, priority=("normal", "low")[n // 50 % 2]) for n in range(20_000)]
    finally:
        sys.setswitchinterval(interval)
    with serve_here(stack):
        receipts[-1].wait(30)
    assert logged(stack) == list(range(20_000))


def test_a_bulk_call_that_is_interrupted_sends_nothing_behind_later_writes(stack, monkeypatch):
    def rows():
        yield {"n": 0}
        raise KeyboardInterrupt

    looked, look = threading.Semaphore(0), lingering.Lingering._look

    async def counted_look(self):
        await look(self)
        looked.release()

    monkeypatch.setattr(lingering.Lingering, "_look", counted_look)
    stack.sql(LOG)
    db = stack.producer()
    with pytest.raises(KeyboardInterrupt):
        db.insert_many("log", rows())
    db.insert("log", {"n": 1})
    with db.buffered() as keeping_the_thread_looking:
        keeping_the_thread_looking.insert("log", {"n": 2})
        assert all(looked.acquire(timeout=30) for _ in range(3))
    drain_here(stack)
    assert logged(stack) == [1, 2]


def test_requests_that_take_turns_among_tables_keep_their_own_tags_receipts_and_order(any_stack, no_thread):
    any_stack.sql(LOG + "; create table other (n int)")
    quick, receipts = any_stack.producer().background(), []
    for n in range(30):
        request = quick.with_tags({"request": f"r-{n}"})
        receipts += [request.insert("log", {"n": n}, returning="n") for _ in range(1 + n % 2)]
        request.insert("log", {"n": -n - 1})
        request.insert("other", {"n": n})
    with serve_here(any_stack):
        quick.flush(30, check=False)
        expected = [n for n in range(30) for _ in range(1 + n % 2)]
        assert [receipt.wait(5) for receipt in receipts] == [[{"n": n}] for n in expected]
    assert logged(any_stack) == expected
    failed = any_stack.sql("select tags ->> 'request' from pgsluice.failed order by sequence")
    assert failed == [(f"r-{n}",) for n in range(30)]


@pytest.mark.parametrize("ending", ["drain", "evict"])
def test_writes_that_take_turns_keep_their_order_tags_settings_and_keys(any_stack, no_thread, ending):
    any_stack.sql("""
        create table parent (id int primary key, tenant text default current_setting('app.tenant'));
        create table child (parent int references parent on delete cascade, n int check (n <> 7))""")
    db = any_stack.producer()
    for n in range(30):
        quick = db.background().with_tags({"request": n}).with_settings({"app.tenant": n})
        quick.delete("parent", where={"id": n % 20})
        quick.insert("parent", {"id": n % 20})
        for _ in range(2):
            last = quick.insert("child", {"parent": n % 20, "n": n + 7 * (n == 0)}, idempotency_key=str(n))
    assert last.token
    if ending == "evict":
        any_stack.cli("evict", "parent", "--yes")
        found = any_stack.sql("select (tags->>'request')::int from pgsluice.failed order by sequence")
        assert found == [(n // 4,) for n in range(120)]
    else:
        drain_here(any_stack)
        assert any_stack.sql("select * from parent order by tenant::int") == [(n % 20, str(n)) for n in range(10, 30)]
        assert any_stack.sql("select * from child order by n") == [(n % 20, n) for n in range(10, 30)]
        assert any_stack.sql("select tags->>'request' from pgsluice.failed order by id") == [(n,) for n in "0077"]
    assert not any(each["depth"] for each in any_stack.status()["queues"])
