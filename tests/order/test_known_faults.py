"""The smallest example of each way in which the product is known to get the order of writes wrong.

The random search steers round these. When one is fixed, move its test to test_guards.py, and let workload.py or
the mixes in test_search.py reach the case.
"""

import pytest

from order.schema import FOREIGN_KEYS, ORDERS_TO_PRODUCTS
from order.world import open_world
from order.writes import bulk, call, delete, insert, row, update

A_SHOP = [insert("shops", 1), insert("totals", 1, n=0)]
FIRST, SECOND = update("products", 1, n=1), update("products", 1, n=2)


def known_fault(reason):
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


def assert_keep_their_order(inserts, older, newer):
    with open_world(inserts) as world:
        world.send(older)
        world.send(newer)
        world.drain()
    world.assert_serial()


@known_fault("a row write never waits for a call")
def test_a_row_write_follows_its_own_producers_call():
    assert_keep_their_order([insert("products", 1)], call("ann", FIRST), row("ann", SECOND))


@known_fault("a bulk write waits only for its own producer's calls")
def test_a_bulk_write_follows_another_producers_call():
    assert_keep_their_order([insert("products", 1)], call("ann", FIRST), bulk("bob", SECOND))


@known_fault("a call waits only for its own producer's calls")
def test_a_call_follows_another_producers_call():
    assert_keep_their_order([insert("products", 1)], call("ann", FIRST), call("bob", SECOND))


@known_fault("producers take turns in the bulk lane, whatever rows they write")
def test_a_bulk_write_follows_another_producers_bulk_write():
    with open_world([insert("products", 1)], batch_rows=1, bulk_workers=1) as world:
        world.send(bulk("ann", FIRST, FIRST, FIRST), bulk("bob", SECOND))
        world.drain()
    world.assert_serial()


@known_fault("triggers that touch one table are ordered only if foreign keys join their own tables")
def test_triggers_that_touch_one_table_keep_their_order_without_a_foreign_key():
    sale, visit = insert("sales", 1, shop=1, n=10), insert("visits", 1, shop=1, n=1)
    assert_keep_their_order(A_SHOP, row("ann", sale), row("ann", visit))


@known_fault("a row batch runs beside another producer's bulk batch even if both run triggers")
def test_a_row_write_that_overtakes_a_bulk_write_does_not_run_its_trigger_at_the_same_time():
    """Either order is allowed, and they give a total of 21 or 12. Run at once, one trigger's update is lost."""
    with open_world(A_SHOP) as world:
        [bulk_batch] = world.send(bulk("ann", insert("sales", 1, shop=1, n=10)))
        while not any(transaction.uses("sales") for transaction in world.database.open_transactions):
            bulk_batch.step()
        world.send(row("bob", insert("sales", 2, shop=1, n=1)))
        world.drain()
    assert world.database.rows["totals", 1]["n"] in (21, 12)


@known_fault("a batch starts early on the word of one that was cut before a catalog change")
def test_a_batch_does_not_deadlock_with_one_that_was_cut_before_a_catalog_change():
    """The older batch does not know of the new foreign key, and so does not announce that it will look at orders.

    The newer one deletes the order, and holds its lock while it waits for its turn. The result is still right, but
    only after the older batch's lock timeout.
    """
    inserts = [insert("accounts", 1), insert("products", 1), insert("orders", 1, account=1, product=1)]
    with open_world(inserts, [key for key in FOREIGN_KEYS if key != ORDERS_TO_PRODUCTS]) as world:
        world.send(row("ann", FIRST))
        world.drain()
        world.database.try_to_add(ORDERS_TO_PRODUCTS)
        world.send(row("ann", delete("products", 1)))
        world.send(row("ann", delete("accounts", 1)))
        world.drain()
    assert world.deadlocks == 0
