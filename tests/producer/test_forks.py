"""A child can write, and can be ended, whatever its threads and its parent's are doing at that moment."""

import sys
import textwrap

import pytest

from support.twins import drain_here

# The step stands for a library that takes a lock. The parent's thread lingers in it, and the parent forks just then.
FORK_DURING_A_STEP = """
    import os, threading, time
    import psycopg, redis
    from pgsluice import Producer
    from pgsluice._send.outbox import Outbox

    lock, reached, parent = threading.Lock(), threading.Event(), os.getpid()

    def lock_around(owner, name):
        step = getattr(owner, name)
        def locked(*args, **options):
            assert lock.acquire(timeout=5), "the child was born with the lock held"
            try:
                if os.getpid() == parent and not reached.is_set():
                    reached.set()
                    time.sleep(0.2)
                return step(*args, **options)
            finally:
                lock.release()
        setattr(owner, name, locked)

    {first_write}
    assert reached.wait(30)
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        Producer().insert("log", {{"n": 2}})
"""
CONNECTING = "lock_around(psycopg, 'connect'); lock_around(redis.connection.Connection, '_connect'); "
FIRST_WRITES = {
    "connecting in the background": CONNECTING + "Producer().background().insert('log', {'n': 1})",
    "connecting for a call": CONNECTING + "threading.Thread(target=Producer().insert, args=['log', {'n': 1}]).start()",
    "sending in the background": "lock_around(Outbox, 'begin'); Producer().background().insert('log', {'n': 1})",
}


@pytest.mark.parametrize("step", FIRST_WRITES)
def test_a_child_inherits_no_lock_from_the_producers_threads(any_stack, step):
    any_stack.sql("create table log (n int)")
    program = textwrap.dedent(FORK_DURING_A_STEP).format(first_write=FIRST_WRITES[step])
    assert "Traceback" not in any_stack.run(sys.executable, "-c", program).stderr
    drain_here(any_stack)
    assert any_stack.sql("select n from log order by n") == [(1,), (2,)]


def test_no_work_starts_between_a_forks_wait_and_the_fork(stack):
    program = """
        import os, threading
        began = threading.Event()

        def work():
            with threads.between_forks():
                began.set()

        def later_hook():
            threading.Thread(target=work).start()
            print(began.wait(0.2), flush=True)

        os.register_at_fork(before=later_hook)  # These run in reverse, so it comes after the producer's.
        from pgsluice.queues import threads
        threads.NOTICE_SECONDS = 600
        if not os.fork():
            with threads.between_forks():
                os._exit(0)
        os.wait()
        print(began.wait(30))"""
    assert stack.run(sys.executable, "-c", textwrap.dedent(program)).stdout.split() == ["False", "True"]


def test_a_fork_does_not_wait_for_ever_for_a_silent_server(stack):
    program = """
        import os, threading
        from pgsluice.queues import threads
        threads.NOTICE_SECONDS, began = 0.1, threading.Event()

        def wait_for_ever():
            with threads.between_forks():
                began.set()
                threading.Event().wait()

        threads.start_thread(wait_for_ever)
        began.wait()
        if not os.fork():
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert stack.run(sys.executable, "-c", textwrap.dedent(program)).stdout.split() == ["7"]


IN_A_CHILD = """
    {prelude}
    import multiprocessing, os, signal, threading, time
    from pgsluice import Producer
    from pgsluice._send.background import helper, termination

    helper.Helper.wake = lambda self: True  # So the write is still held when the signal comes.

    db = Producer()  # With no thread, nothing else keeps its writes alive.

    def work():
        db.background().insert("log", {{"n": 1}})
{steps}

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    print(child.exitcode)
    child.kill()
"""
SIGNALS = {
    # A signal to another thread leaves the main one asleep, just as one that comes as it goes to sleep does.
    "the main thread misses it": (
        """
        def take_signal():
            time.sleep(0.1)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        threading.Thread(target=take_signal).start()
        threading.Event().wait()""",
        ["-15"],
    ),
    "it is for a grandchild": (
        """
        if not (grandchild := os.fork()):
            print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, signal.set_wakeup_fd(-1), flush=True)
            signal.raise_signal(signal.SIGTERM)
        os.waitpid(grandchild, 0)""",
        ["True", "-1", "0"],
    ),
    "it is for a grandchild that has just begun": (
        """
        for _ in range(20):
            grandchild = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
            grandchild.start(), grandchild.terminate(), grandchild.join()
            assert grandchild.exitcode == -signal.SIGTERM
        time.sleep(3 * termination.WAKE_AFTER_SECONDS[0])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)""",
        ["set()", "0"],
    ),
    "the program handles it for a while": (
        """
        ours = signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, ours)
        time.sleep(3 * termination.WAKE_AFTER_SECONDS[0])""",
        ["handled", "0"],
    ),
    "none comes under gevent": ("        gevent.wait()", ["0"]),
}


@pytest.mark.parametrize("case", SIGNALS)
def test_sigterm_ends_only_the_child_that_it_should_and_loses_no_write(stack, case):
    steps, printed = SIGNALS[case]
    stack.sql("create table log (n int)")
    prelude = "import gevent.monkey; gevent.monkey.patch_all()" if "gevent" in case else ""
    done = stack.run(sys.executable, "-c", textwrap.dedent(IN_A_CHILD.format(prelude=prelude, steps=steps)))
    assert done.stdout.split() == printed and "Traceback" not in done.stderr
    drain_here(stack)
    assert stack.sql("select n from log") == [(1,)]
