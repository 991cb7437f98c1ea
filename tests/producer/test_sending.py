"""What is accepted, and when: threads, tasks, forks, buffers and a full or absent queue."""

import asyncio
import dataclasses
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anyio
import msgspec
import pydantic
import pytest

from pgsluice import AsyncProducer, InvalidWrite, QueueFull, QueueUnavailable, SluiceError
from support.twins import configure, drain_here, serve_here

LOG = "create table log (n int, who int default 0, at bigint generated always as identity)"


def numbers(stack):
    drain_here(stack)
    return [n for (n,) in stack.sql("select n from log order by n")]


def test_any_kind_of_record_is_a_row(stack):
    @dataclasses.dataclass
    class Data:
        n: int

    class Struct(msgspec.Struct):
        n: int
        who: int | msgspec.UnsetType = msgspec.UNSET

    class Model(pydantic.BaseModel):
        n: int

    class Named(NamedTuple):
        n: int

    stack.sql(LOG)
    stack.producer().insert_many("log", [{"n": 0}, Data(1), Struct(2), Model(n=3), Named(4)])
    assert numbers(stack) == [0, 1, 2, 3, 4]
    assert stack.sql("select distinct who from log") == [(0,)]


def test_threads_share_a_producer_and_each_keeps_its_order(any_stack):
    any_stack.sql("create table last (who int primary key, n int check (n >= 0)); " + LOG)
    db = any_stack.producer()

    def write(who):
        for n in range(50):
            db.insert("log", {"n": who * 50 + n})
            db.upsert("last", {"who": who, "n": n})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert numbers(any_stack) == list(range(400))
    assert any_stack.sql("select count(*), min(n) from last") == [(8, 49)]


def test_concurrent_tasks_share_messages(stack):
    async def write():
        async with AsyncProducer(stack.queue_url) as db:
            await asyncio.gather(*(db.insert("log", {"n": n}) for n in range(1000)))

    stack.sql(LOG)
    asyncio.run(write())
    assert stack.redis.client.xlen("{pgsluice}:stream:row:log") < 10
    assert numbers(stack) == list(range(1000))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
def test_the_async_producer_has_the_same_methods(any_stack):
    async def rows():
        for n in range(3, 6):
            yield {"n": n}

    async def write(db):
        async with db.transaction() as tx:
            tx.insert("log", {"n": tx.insert("log", {"n": 0, "who": 1})["who"]})
        async with db.buffered() as buffer:
            await buffer.insert("log", {"n": 2})
            await buffer.insert_many("log", rows())
        await tx.receipt.wait(30)

    any_stack.sql(LOG)
    db = AsyncProducer(any_stack.queue_url)

    async def finish():
        await db.flush(30)
        await db.close()

    with serve_here(any_stack):
        asyncio.run(write(db))
        asyncio.run(finish())  # Another event loop.
        gc.collect()  # The first loop's connection, which can no longer be closed.
    assert numbers(any_stack) == [0, 1, 2, 3, 4, 5]


def test_a_cancelled_task_strands_no_other(stack):
    async def write():
        async with AsyncProducer(stack.queue_url) as db:
            await db.insert("log", {"n": -1})
            tasks = [asyncio.create_task(db.insert("log", {"n": n})) for n in range(50)]
            await tasks[0]
            tasks[1].cancel()  # It is now sending for all the rest.
            await asyncio.gather(*tasks[2:])

    stack.sql(LOG)
    asyncio.run(write())
    assert [n for n in numbers(stack) if n != 1] == [-1, 0, *range(2, 50)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_repeats_nothing_and_loses_nothing(any_stack):
    any_stack.sql(LOG)
    db, child = any_stack.producer(), None
    db.insert("log", {"n": 0})
    try:
        with db.buffered() as buffer:
            buffer.insert("log", {"n": 1})
            child = os.fork()
            buffer.insert("log", {"n": 2 if child else 3})
    finally:
        if child == 0:
            os._exit(0)
    os.waitpid(child, 0)
    db.insert("log", {"n": 4})
    assert numbers(any_stack) == [0, 1, 2, 3, 4]


def test_a_value_is_taken_as_it_is_at_the_call(stack):
    stack.sql("create table t (j jsonb, tags text[])")
    document, tags = {"a": 1}, ["x"]
    with stack.producer().buffered() as buffer:
        buffer.insert("t", {"j": document, "tags": tags})
        document["a"], tags[0] = 2, "y"
    drain_here(stack)
    assert stack.sql("select * from t") == [({"a": 1}, ["x"])]


def test_an_exception_sends_a_buffer_but_not_a_transaction(stack):
    stack.sql(LOG)
    db = stack.producer()
    for block, n in [(db.buffered, 1), (db.transaction, 2)]:
        with pytest.raises(ZeroDivisionError), block() as writer:
            writer.insert("log", {"n": n})
            writer.insert("log", {"n": 1 / 0})
    assert numbers(stack) == [1]


@pytest.mark.parametrize("buffered", [False, True])
def test_an_invalid_row_says_how_many_before_it_were_accepted(stack, buffered):
    stack.sql(LOG)
    db, rows = stack.producer(), ({"n": n if n < 10_000 else object()} for n in range(20_000))
    with pytest.raises(InvalidWrite) as caught:
        if buffered:
            with db.buffered() as buffer:
                for row in rows:
                    buffer.insert("log", row)
        else:
            db.insert_many("log", rows)
    assert caught.value.accepted == 10_000
    assert numbers(stack) == list(range(10_000))


def test_a_buffered_write_cannot_be_waited_for_before_it_is_sent(stack):
    with stack.producer().buffered() as buffer, pytest.raises(SluiceError, match="after its buffered"):
        buffer.insert("log", {"n": 1}).wait()


def test_an_absent_queue_refuses_the_write_and_a_returned_one_takes_it(stack):
    stack.sql(LOG)
    db = stack.producer(timeout=0.2)
    db.insert("log", {"n": 0})
    stack.redis.crash()
    with pytest.raises(QueueUnavailable, match="cannot be reached"):
        db.insert("log", {"n": 1})
    stack.redis.start()
    db.insert("log", {"n": 2})
    assert numbers(stack) == [0, 2]


def test_a_closed_producer_refuses_writes_but_its_receipts_still_answer(stack):
    stack.sql(LOG)
    with stack.producer() as db:
        receipt = db.insert("log", {"n": 0})
    with pytest.raises(QueueUnavailable, match="closed"):
        db.insert("log", {"n": 1})
    assert numbers(stack) == [0]
    receipt.wait(5)


def test_neither_one_destination_nor_the_bulk_lane_takes_all_the_room(any_stack):
    any_stack.sql("".join(f"create table {name} (pad bytea);" for name in ["a", "b", "c", "stuck", "other"]))
    configure(any_stack, queue_bytes=4 << 20)
    drain_here(any_stack)
    db, accepted = any_stack.producer(timeout=0), {}
    for table in "abc":
        with pytest.raises(QueueFull, match=f"no room for {table}") as caught:
            db.insert_many(table, ({"pad": bytes(10_000)} for _ in range(1000)))
        accepted[table] = caught.value.accepted
    with pytest.raises(QueueFull):
        for accepted["stuck"] in range(1000):
            db.insert("stuck", {"pad": bytes(10_000)})
    db.insert("other", {"pad": bytes(10_000)})
    drain_here(any_stack)
    assert 300 < sum(accepted.values()) < 420
    assert {table: any_stack.value(f"select count(*) from {table}") for table in accepted} == accepted
    db.insert_many("a", [{"pad": bytes(10_000)}] * 100)


def test_a_cancelled_buffer_still_sends_every_write_whose_call_returned(any_stack):
    async def write():
        returned = 0
        async with AsyncProducer(any_stack.queue_url) as db:
            with anyio.CancelScope() as scope:
                async with db.buffered() as buffer:
                    scope.cancel()  # It takes effect in the first send.
                    for returned in range(100_000):
                        await buffer.insert("log", {"n": returned})
        return returned

    any_stack.sql(LOG)
    returned = anyio.run(write)
    assert 0 < returned < 99_999
    assert numbers(any_stack) == list(range(returned + 1))


def test_a_receipt_stays_small_when_the_columns_keep_changing(stack):
    receipt = stack.producer().insert_many("log", ({"n": n} if n % 2 else {"who": n} for n in range(5120)))
    assert (receipt.rows, len(receipt._pieces)) == (5120, 1)
