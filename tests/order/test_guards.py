"""One small scenario for each rule that keeps two writes in order. Each fails if its rule is removed.

`drain` always moves the newest batch that can move, so a batch overtakes unless something makes it wait.
"""

import pytest

from order.database import BROKEN_REFERENCE, DUPLICATE
from order.schema import FOREIGN_KEYS, ORDERS_TO_PRODUCTS
from order.world import LONG_WHILE_SECONDS, open_world
from order.writes import bulk, call, delete, increment, insert, row, transaction, update

AN_ORDER_AND_ITS_PARENTS = [
    insert("accounts", 1),
    insert("products", 1),
    insert("orders", 1, account=1, product=1),
]
A_SHOP = [insert("shops", 1), insert("totals", 1, n=0)]
A_PRODUCT_AND_A_COUNTER = [insert("products", 1), insert("counters", 1)]
FIRST, SECOND = update("products", 1, n=1), update("products", 1, n=2)
TALLY = increment("tallies", 1, n=1)


def assert_keep_their_order(inserts, *messages):
    """Each message is sent while the batches of those before it are in flight."""
    with open_world(inserts) as world:
        for message in messages:
            world.send(message)
        world.drain()
    world.assert_serial()


def test_a_batch_waits_for_one_that_was_cut_before_a_catalog_change():
    """A foreign key from orders to products is added, and the service has not noticed when it cuts a product's delete.

    That delete must fail, because an order refers to the product. The next write deletes the order's account, and
    with it the order. By now the service has read the catalog again, but the first batch still says that nothing
    refers to products, so the two look unrelated. If the account went first, the product's delete would succeed.
    Nor may the second batch start early: it would lock the order that the first has to look at, and they would
    deadlock.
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
    assert world.deadlocks == 0


def test_a_producer_whose_own_stream_is_blocked_is_blocked_in_the_shared_stream_too():
    """Ann updates an order twice. The first update is in a stream of her own, and the second in the shared stream.

    That happens when her bulk work finishes between the two. The first has been taken along in Cy's bulk batch, which
    is still open. A row batch does not wait for the bulk lane. If it took her second update, her mark would pass the
    first, which would never be applied.
    """
    with open_world(AN_ORDER_AND_ITS_PARENTS, batch_rows=2) as world:
        [load] = world.send(bulk("ann", update("orders", 1, n=0)))
        [along] = world.send(row("ann", update("orders", 1, n=1)), bulk("cy", insert("orders", 2, account=1)))
        world.run(load)
        world.send()  # The service acknowledges the bulk write.
        assert not world.send(row("ann", update("orders", 1, n=2)))
        world.run(along)
        world.drain()
    world.assert_serial()
    assert world.database.rows["orders", 1]["n"] == 2


@pytest.mark.parametrize("table", ["refunds", "visits"])
def test_writes_keep_their_order_when_their_triggers_touch_one_table(table):
    """Sales share a parent with refunds, and nothing with visits. None of these tables refers to another.

    But each has a trigger that doubles the shop's total and adds an amount, so the total depends on their order.
    """
    with open_world(A_SHOP) as world:
        assert world.send(row("ann", insert("sales", 1, shop=1, n=10)))
        assert world.send(row("bob", insert(table, 1, shop=1, n=1)))
        world.drain()
    world.assert_serial()
    assert world.database.rows["totals", 1]["n"] == 21


def test_a_row_write_does_not_run_its_trigger_while_another_producers_bulk_batch_does():
    """Either order is allowed, and they give a total of 21 or 12. Run at once, one trigger's update is lost."""
    with open_world(A_SHOP) as world:
        [bulk_batch] = world.send(bulk("ann", insert("sales", 1, shop=1, n=10)))
        world.run_until_it_uses(bulk_batch, "sales")
        assert world.send(row("bob", insert("sales", 2, shop=1, n=1)))
        world.drain()
    assert world.database.rows["totals", 1]["n"] in (21, 12)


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


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        pytest.param(bulk("ann", FIRST), row("ann", SECOND), id="row after own bulk"),
        pytest.param(call("ann", FIRST), row("ann", SECOND), id="row after own call"),
        pytest.param(call("ann", FIRST), bulk("bob", SECOND), id="bulk after another's call"),
        pytest.param(call("ann", FIRST), call("bob", SECOND), id="call after another's call"),
    ],
)
def test_a_write_stays_queued_while_a_slow_batch_that_it_must_follow_is_in_flight(older, newer):
    """No flight waits for a call, and no row batch for a bulk batch. So only the cut can keep these in order."""
    with open_world([insert("products", 1)]) as world:
        assert world.send(older)
        assert not world.send(newer)
        world.drain()
    world.assert_serial()


@pytest.mark.parametrize("kind", [row, bulk])
def test_a_call_follows_another_producers_write_to_a_table_that_it_can_reach(kind):
    assert_keep_their_order([insert("products", 1)], kind("ann", FIRST), call("bob", SECOND))


@pytest.mark.parametrize("kind", [row, bulk])
def test_a_call_follows_its_producers_batch_in_flight_whatever_that_writes(kind):
    assert_keep_their_order(A_PRODUCT_AND_A_COUNTER, kind("ann", FIRST), call("ann", increment("counters", 1, n=1)))


@pytest.mark.parametrize("kind", [row, bulk])
def test_a_call_follows_its_producers_queued_write_whatever_that_writes(kind):
    """The write's table is paused. If it is in the shared stream, only the queue can say whose it is."""
    with open_world(A_PRODUCT_AND_A_COUNTER) as world:
        world.service.pause(["products"])
        assert not world.send(kind("ann", FIRST), call("ann", increment("counters", 1, n=1)))
        world.service.pause([])
        world.drain()
    world.assert_serial()


def test_a_call_does_not_wait_for_another_producers_write_to_a_table_that_it_cannot_reach():
    with open_world(A_PRODUCT_AND_A_COUNTER) as world:
        world.service.pause(["products"])
        assert world.send(row("bob", FIRST), call("ann", increment("counters", 1, n=1)))


def test_values_that_the_server_draws_rise_in_the_order_accepted():
    """The three inserts have different ids, so the planner would like to run the first and the third together."""
    inserts = [insert("tickets", 1, n=1), insert("tickets", 2), insert("tickets", 3, n=3)]
    with open_world([]) as world:
        assert len(world.send(*(row("ann", write) for write in inserts))) == 1
        world.drain()
    world.assert_serial()


def test_supplied_ids_and_times_rise_in_the_order_accepted_though_an_earlier_batch_isolates_a_failure():
    """The first batch's second insert is a duplicate. By the time that fails, the second batch has drawn."""
    first, second = (insert("events", id, n=0) for id in (1, 2))
    with open_world([]) as world:
        assert world.send(row("ann", first), row("ann", first), row("ann", second))
        assert world.send(row("ann", insert("events", 3, n=0)))
        world.drain()
    world.assert_serial()


def test_a_batch_draws_only_after_an_earlier_batch_that_draws_on_its_turn():
    """The visit needs a transaction of its own, so the server draws the first event's id when that runs."""
    older = transaction("ann", insert("visits", 1, shop=1, n=1), insert("events", 1))
    assert_keep_their_order(A_SHOP, older, row("ann", insert("events", 2)))


def test_a_stamp_does_not_run_backwards_when_an_earlier_batch_begins_again():
    """Both batches have begun when the first meets a duplicate. It isolates that in a new, and later, transaction.

    If the second went on in the transaction that it has, it would give the tally an older stamp than the first did.
    """
    with open_world([insert("tallies", 1)]) as world:
        assert world.send(row("ann", insert("tallies", 1)), row("ann", TALLY))
        assert world.send(row("ann", TALLY))
        world.drain()
    world.assert_serial()


def test_a_stamp_does_not_run_backwards_when_a_row_batch_overtakes_a_bulk_batch_that_has_begun():
    """The bulk batch has its time already, but has not yet announced its rows."""
    with open_world([insert("tallies", 1)]) as world:
        [bulk_batch] = world.send(bulk("ann", TALLY))
        while not world.database.open_transactions:
            bulk_batch.step()
        assert world.send(row("bob", TALLY))
        world.drain()
    world.assert_serial()


@pytest.mark.parametrize("call_begins_first", [True, False])
def test_a_stamp_does_not_run_backwards_when_a_row_write_meets_a_call(call_begins_first):
    """One of the two begins the transaction that will write. The other then begins, stamps the row, and commits."""
    with open_world([insert("tallies", 1)]) as world:
        batches = [
            *world.send(call("ann", increment("tallies", 1, n=1))),
            *world.send(row("bob", increment("tallies", 1, n=1))),
        ]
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


def test_a_row_write_is_not_overtaken_when_its_producers_later_bulk_write_is_set_back():
    with open_world([insert("accounts", 1), insert("orders", 1, account=1)], batch_rows=1) as world:
        send_a_row_write_that_outlives_its_bulk_write(world, update("orders", 1, n=1))
        _, newer = world.send(bulk("ann", update("accounts", 1, n=2), update("accounts", 1, n=3)))
        world.service.set_back(newer)
        world.service.pause([])
        world.send(row("bob", update("orders", 1, n=2)))
        world.drain()
    world.assert_serial()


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


def test_a_batch_that_is_tried_again_does_not_follow_one_that_its_setback_has_doomed():
    """Bob's batch has yet to notice that Ann's failed. Each would otherwise doom the other for ever."""
    with open_world([insert("accounts", 1), insert("orders", 1)]) as world:
        [older] = world.send(row("ann", delete("accounts", 1)))
        [doomed] = world.send(row("bob", update("orders", 1, n=1)))
        world.service.set_back(older)
        world.send()
        world.service.lead(LONG_WHILE_SECONDS)
        [again] = [batch for batch in world.running if batch is not doomed]
        world.run(again)
        assert world.database.settled
        world.drain()
    world.assert_serial()


def test_a_row_write_does_not_run_its_trigger_beside_a_call_that_uses_the_same_table():
    """It stays in the queue, where it takes no worker, however long the call runs."""
    with open_world(A_SHOP) as world:
        assert world.send(call("ann", insert("sales", 1, shop=1, n=10)))
        assert not world.send(row("bob", insert("refunds", 2, shop=1, n=1)))
        world.drain()
    world.assert_serial()


def test_a_write_stays_queued_behind_an_older_one_whose_table_has_yet_to_be_looked_up():
    """The sale's trigger doubles the total, and nothing says so until the lookup is back."""
    with open_world(A_SHOP) as world:
        world.send(row("ann", update("totals", 1, n=1)))
        world.drain()
        world.service.catalog_is_slow = True
        assert not world.send(row("ann", insert("sales", 1, shop=1, n=10)), row("ann", update("totals", 1, n=2)))
        world.service.catalog_is_slow = False
        world.drain()
    world.assert_serial()


def test_a_batch_checks_the_tables_that_it_may_pass_unless_they_were_looked_up_since_its_writes_came():
    with open_world([insert("accounts", 1), insert("counters", 1)]) as world:
        for n, checked in [(1, 0), (2, 1)]:
            world.send(row("ann", update("accounts", 1, n=n)), bulk("bob", update("counters", 1, n=n)))
            assert [len(flight.batch.bystanders) for flight in world.service.batches] == [checked, checked]
            world.drain()
    world.assert_serial()
