"""The smallest example of each way in which the product is known to get the order of writes wrong.

When one is fixed, move its test to test_guards.py, and remove any mention of it from the random search.
"""

import pytest

from order.world import open_world
from order.writes import bulk, call, increment, insert, row, update

TALLY = increment("tallies", 1, n=1)


def known_fault(reason):
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


@known_fault("a flight takes no notice of a call, even if both stamp rows of one table")
@pytest.mark.parametrize("call_begins_first", [True, False])
def test_a_stamp_does_not_run_backwards_when_a_row_write_overtakes_a_call(call_begins_first):
    """One of the two begins the transaction that will write. The other then begins, stamps the row, and commits."""
    with open_world([insert("tallies", 1)]) as world:
        batches = [*world.send(call("ann", TALLY)), *world.send(row("bob", TALLY))]
        slow, quick = batches if call_begins_first else reversed(batches)
        while slow.can_step and not any(each.is_call == call_begins_first for each in world.database.open_transactions):
            slow.step()
        world.run(quick)
        world.drain()
    world.assert_serial()


def send_a_row_write_that_outlives_its_bulk_write(world, write):
    """Ann's write to orders stays in a stream of her own, though the bulk write before it has finished."""
    world.service.pause(["orders"])
    [batch] = world.send(bulk("ann", update("accounts", 1, n=1)), row("ann", write))
    world.run(batch)
    world.send()


@known_fault("a stale stream counts as older than everything, so a later bulk write holds its producer's row write")
def test_a_row_write_is_not_overtaken_when_its_producers_later_bulk_write_is_set_back():
    with open_world([insert("accounts", 1), insert("orders", 1, account=1)], batch_rows=1) as world:
        send_a_row_write_that_outlives_its_bulk_write(world, update("orders", 1, n=1))
        _, newer = world.send(bulk("ann", update("accounts", 1, n=2), update("accounts", 1, n=3)))
        world.service.set_back(newer)
        world.service.pause([])
        world.send(row("bob", update("orders", 1, n=2)))
        world.drain()
    world.assert_serial()


@known_fault("the bulk lane takes along a row write that is older than all of its producer's bulk writes")
def test_a_row_write_is_not_overtaken_when_its_producer_sends_a_later_bulk_write():
    """No row worker is free, so Ann's new order goes in her later bulk batch. Bob's line then fails to find it."""
    with open_world([insert("accounts", 1), insert("orders", 1), insert("counters", 1)], row_workers=1) as world:
        send_a_row_write_that_outlives_its_bulk_write(world, insert("orders", 2, account=1))
        [busy] = world.send(row("cy", increment("counters", 1, n=1)))
        world.service.pause([])
        world.send(bulk("ann", update("orders", 1, n=2)))
        world.run(busy)
        world.send(row("bob", insert("lines", 1, order=2)))
        world.drain()
    world.assert_serial()
