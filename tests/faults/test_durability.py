"""A commit can be visible before the synchronous standby has it. No receipt may rest on such a commit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once, logged
from pgsluice import OutcomeUnknown, WaitTimeout
from support import QUEUES, Stack, eventually
from support.twins import configure

WAITING = "select pid from pg_stat_activity where wait_event = 'SyncRep'"


@pytest.fixture(scope="module")
def server():
    with topologies.own_postgres() as server:
        yield server


@contextmanager
def standby_away(stack):
    """The primary waits for a standby that never connects. Lifting the setting stands for its return."""

    def require(names):
        stack.sql(f"alter system set synchronous_standby_names = '{names}'")
        stack.sql("select pg_reload_conf()")
        eventually(lambda: stack.value("show synchronous_standby_names") == names, "the setting is in force")

    require("away")
    try:
        yield
    finally:
        require("")


def next_waiter(stack, *earlier):
    return eventually(lambda: {pid for (pid,) in stack.sql(WAITING)} - set(earlier), "a commit waits").pop()


@pytest.mark.parametrize("blow", ["restart", "cancel", "terminate"])
@pytest.mark.parametrize("queue", QUEUES)
def test_a_commit_whose_wait_for_the_standby_was_ended_confirms_nothing(server, queue, blow):
    with Stack(server, LOG, queue=queue) as stack, stack.connect() as gate:
        stack.sql(f"alter database {stack.database} set client_min_messages = error")
        service = stack.serve()
        gate.execute("lock log in share mode")
        receipt = stack.producer().insert("log", {"n": 0})
        with standby_away(stack):
            gate.rollback()
            first = next_waiter(stack)
            if blow == "restart":
                service.kill()
                stack.serve(ready=False)
            else:
                stack.sql(f"select pg_{blow}_backend({first})")
            eventually(lambda: logged(stack) == [0], "the commit is visible")
            barrier = next_waiter(stack, first)
            stack.sql(
                f"select pg_terminate_backend({barrier})"
                if blow == "terminate"
                else f"select pg_cancel_backend({barrier})"
            )
            next_waiter(stack, first, barrier)
            with pytest.raises(WaitTimeout):
                receipt.wait(0)
            assert queue == "postgres" or stack.redis.client.xlen("{pgsluice}:stream:row:log") == 1
        receipt.wait(30)
        assert_each_once(stack, [0])


def test_an_append_that_waits_for_the_standby_is_not_accepted_and_keeps_one_backend(server):
    with Stack(server, LOG, queue="postgres") as stack:
        configure(stack)
        db = stack.producer(timeout=0.5)
        db.insert("log", {"n": 0})
        with standby_away(stack):
            with pytest.raises(OutcomeUnknown):
                db.insert("log", {"n": 1})
            first = next_waiter(stack)
            stack.sql(f"select pg_cancel_backend({first})")
            for n in (2, 3):
                with pytest.raises(Exception, match=r"may or may not|lock timeout"):
                    db.insert("log", {"n": n})
            assert len(stack.sql(WAITING)) == 1
        db.insert("log", {"n": 4})
        stack.drain()
        assert {0, 1, 4} <= set(logged(stack)) and len(logged(stack)) == len(set(logged(stack)))


@pytest.mark.parametrize("setting", ["client_min_messages = error", "synchronous_commit = off"])
def test_the_usual_append_is_sent_again_if_its_wait_for_the_standby_is_cancelled(server, setting):
    with Stack(server, LOG, queue="postgres") as stack, ThreadPoolExecutor(1) as pool:
        stack.sql(f"alter database {stack.database} set {setting}")
        db = stack.producer()
        db.insert("log", {"n": 0})
        with standby_away(stack):
            call = pool.submit(db.insert, "log", {"n": 1})
            stack.sql(f"select pg_cancel_backend({(first := next_waiter(stack))})")
            next_waiter(stack, first)
            assert not call.done()
        call.result(30)
        stack.drain()
        assert_each_once(stack, [0, 1])
