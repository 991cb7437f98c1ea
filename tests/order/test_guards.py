"""One small scenario for each rule that keeps two writes in order. Each fails if its rule is removed.

`drain` always moves the newest batch that can move, so a batch overtakes unless something makes it wait.
"""

from order.database import BROKEN_REFERENCE, DUPLICATE
from order.schema import FOREIGN_KEYS, ORDERS_TO_PRODUCTS
from order.world import open_world
from order.writes import bulk, delete, increment, insert, row, update

AN_ORDER_AND_ITS_PARENTS = [
    insert("accounts", 1),
    insert("products", 1),
    insert("orders", 1, account=1, product=1),
]


def test_a_batch_waits_for_one_that_was_cut_before_a_catalog_change():
    """A foreign key from orders to products is added, and the service has not noticed when it cuts a product's delete.

    That delete must fail, because an order refers to the product. The next write deletes the order's account, and
    with it the order. By now the service has read the catalog again, but the first batch still says that nothing
    refers to products, so the two look unrelated. If the account went first, the product's delete would succeed.
    """
    old_keys = [key for key in FOREIGN_KEYS if key != ORDERS_TO_PRODUCTS]
    with open_world(AN_ORDER_AND_ITS_PARENTS, old_keys) as world:
        world.send(row("ann", update("products", 1, n=1)))  # The service reads the table's definition, and keeps it.
        world.drain()
        world.database.try_to_add(ORDERS_TO_PRODUCTS)
        assert world.send(row("ann", delete("products", 1)))
        assert world.send(row("ann", delete("accounts", 1)))
        world.drain()
    world.assert_serial()
    assert list(world.database.failures.values()) == [BROKEN_REFERENCE]


def test_a_row_batch_waits_for_a_bulk_batch_that_shares_a_row():
    """A bulk batch has locked counter 1 and will want counter 2. Another producer's row batch wants 2 and then 1.

    Promise 5 lets the row batch overtake, but it cannot finish before the bulk batch releases counter 1. If it
    started anyway it would lock counter 2, and the two would deadlock until one of them timed out.
    """
    first, second = increment("counters", 1, n=1), increment("counters", 2, n=1)
    with open_world([insert("counters", 1), insert("counters", 2)]) as world:
        [bulk_batch] = world.send(bulk("ann", first, second))
        while not any(transaction.uses("counters") for transaction in world.database.open_transactions):
            bulk_batch.step()
        assert world.send(row("bob", second), row("bob", first))
        world.drain()
    world.assert_serial()
    assert world.deadlocks == 0


def test_a_producer_whose_own_stream_is_blocked_is_blocked_in_the_shared_stream_too():
    """Ann updates an order twice. The first update is in a stream of her own, and the second in the shared stream.

    That happens when her bulk work finishes between the two. She then sends more bulk writes, to the order's parent
    table, and the later of their two batches is set back. Until their stream is read again, the service cannot tell
    how old they are, so her own stream has to wait for them. The shared stream does not wait for anyone's bulk
    writes. If her second update were taken from it, her mark would pass the first, which would never be applied.
    """
    with open_world(AN_ORDER_AND_ITS_PARENTS, batch_rows=1) as world:
        world.service.pause(["orders"])
        [bulk_batch] = world.send(bulk("ann", update("accounts", 1, n=1)), row("ann", update("orders", 1, n=1)))
        world.run(bulk_batch)
        world.send()  # The service acknowledges the bulk write.
        world.send(row("ann", update("orders", 1, n=2)))
        _, newer = world.send(bulk("ann", update("accounts", 1, n=2), update("accounts", 1, n=3)))
        world.service.set_back(newer)
        world.service.pause([])
        world.send()
        world.drain()
    world.assert_serial()
    assert world.database.rows["orders", 1]["n"] == 2


def test_writes_keep_their_order_when_their_triggers_touch_one_table():
    """A sale and a refund are in different tables, and neither table refers to the other.

    But each has a trigger that doubles the shop's total and adds an amount, so the total depends on their order.
    """
    with open_world([insert("shops", 1), insert("totals", 1, n=0)]) as world:
        assert world.send(row("ann", insert("sales", 1, shop=1, n=10)))
        assert world.send(row("bob", insert("refunds", 1, shop=1, n=1)))
        world.drain()
    world.assert_serial()
    assert world.database.rows["totals", 1]["n"] == 21


def test_removals_with_a_common_descendant_keep_their_order_between_batches():
    """An order keeps its product from being deleted, and goes when its account is deleted.

    So deleting the product and then the account fails the first delete, and in the other order both succeed.
    Accounts and products do not refer to each other. Only their common child says that the second batch must wait.
    """
    with open_world(AN_ORDER_AND_ITS_PARENTS) as world:
        assert world.send(row("ann", delete("products", 1)))
        assert world.send(row("ann", delete("accounts", 1)))
        world.drain()
    world.assert_serial()
    assert list(world.database.failures.values()) == [BROKEN_REFERENCE]


def test_removals_with_a_common_descendant_keep_their_order_within_a_batch():
    """One batch deletes an account that has no orders, then a product, and then the account that ordered it.

    The planner would like to put both deletes of accounts in its first statement. That would remove the order
    before the product's delete runs, which would then succeed where it must fail.
    """
    deletes = [delete("accounts", 2), delete("products", 1), delete("accounts", 1)]
    with open_world([*AN_ORDER_AND_ITS_PARENTS, insert("accounts", 2)]) as world:
        assert len(world.send(*(row("ann", write) for write in deletes))) == 1
        world.drain()
    world.assert_serial()
    assert list(world.database.failures.values()) == [BROKEN_REFERENCE]


def test_a_batch_with_a_repeated_idempotency_key_may_touch_rows_that_are_not_in_its_plan():
    """A batch inserts product 1 and then product 2 under one key, so its plan leaves out the second insert.

    Product 1 exists already. The first insert fails, and the second takes its place. A later batch updates product
    2. If it trusted the plan it would start at once, find no such row, and succeed without changing anything.
    """
    with open_world([insert("products", 1)]) as world:
        assert world.send(*(row("ann", insert("products", id, n=0), key="once") for id in (1, 2)))
        assert world.send(row("ann", update("products", 2, n=7)))
        world.drain()
    world.assert_serial()
    assert list(world.database.failures.values()) == [DUPLICATE]
    assert world.database.rows["products", 2]["n"] == 7
