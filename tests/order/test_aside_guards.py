"""One scenario for each rule about what must follow a write that is aside. Each fails if its rule is removed."""

import pytest

from order.world import LONG_WHILE_SECONDS, open_world
from order.writes import Write, bulk, call, delete, increment, insert, row, transaction, update

ROWS = [
    *(insert("accounts", id, code=id) for id in (1, 2)),
    *(insert("products", id) for id in (1, 2)),
    insert("orders", 1, account=1, product=1),
    insert("shops", 1),
    insert("totals", 1, n=0),
    insert("counters", 1),
]
LOCKED = ("counters", 1), "change"


def stuck(write, key=None):
    """A transaction that meets the lock, and so takes the write aside with it."""
    return transaction("ann", increment("counters", 1, n=1), write, key=key)


def play(*messages, at_once=False):
    """Returns how many of the messages had been applied when the lock was freed."""
    with open_world(ROWS) as world:
        world.database.held.add(LOCKED)
        for message in messages:
            world.send(message)
            if not at_once:
                world.run_all_that_can()
        world.run_all_that_can()
        waiting = {each.message.position for each in world.database.aside.values()} | world.queue.unfinished.keys()
        world.database.held.clear()
        world.drain()
    world.assert_serial()
    return len(messages) - len(waiting)


@pytest.mark.parametrize("at_once", [False, True], ids=["afterwards", "while it is in flight"])
@pytest.mark.parametrize(
    ("older", "newer"),
    [
        pytest.param(update("products", 1, n=1), update("products", 1, n=2), id="the same row"),
        pytest.param(insert("products", 3), update("products", 3, n=2), id="the row that it creates"),
        pytest.param(delete("products", 2), insert("products", 2), id="the key that it frees"),
        pytest.param(insert("products", 3, n=1), insert("products", 3, n=2), id="the key that it takes"),
        pytest.param(insert("accounts", 3, code=9), insert("accounts", 4, code=9), id="the unique value that it takes"),
        pytest.param(update("accounts", 2, code=9), insert("accounts", 3, code=2), id="a unique value that it frees"),
        pytest.param(update("accounts", 2, code=9), update("accounts", 1, code=2), id="a unique value that moves"),
        pytest.param(insert("tickets", 1), insert("tickets", 2), id="an id that the server has yet to draw"),
        pytest.param(insert("accounts", 3), insert("orders", 2, account=3), id="a child of its new row"),
        pytest.param(insert("accounts", 3), update("orders", 1, account=3), id="a row that moves to its new row"),
        pytest.param(delete("products", 2), insert("orders", 2, product=2), id="a child of the row that it deletes"),
        pytest.param(insert("orders", 2, product=2), delete("products", 2), id="the delete of its parent"),
        pytest.param(delete("products", 1), delete("accounts", 1), id="a delete with the same descendant"),
        pytest.param(insert("sales", 1, shop=1, n=10), update("totals", 1, n=1), id="a table that its trigger uses"),
    ],
)
def test_a_write_follows_one_that_is_aside(older, newer, at_once):
    assert play(stuck(older), row("bob", newer), at_once=at_once) == 0


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        pytest.param(update("products", 1, n=1), update("products", 2, n=2), id="another row"),
        pytest.param(insert("products", 3), Write("upsert", "products", 4, {"n": 1}), id="another new row"),
        pytest.param(insert("accounts", 3, code=8), insert("accounts", 4, code=9), id="another unique value"),
        pytest.param(insert("accounts", 3), insert("orders", 2, account=2), id="a child of another row"),
        pytest.param(update("accounts", 1, n=1), insert("orders", 2, account=1), id="a child of a row that it updates"),
        pytest.param(insert("events", 1), insert("events", 2), id="a later id and time"),
    ],
)
def test_a_write_passes_one_that_is_aside(older, newer):
    assert play(stuck(older), row("bob", newer)) == 1


def test_a_write_follows_one_that_only_follows():
    newer = transaction("bob", update("products", 1, n=2), update("products", 2, n=2))
    assert play(stuck(update("products", 1, n=1)), newer, bulk("cy", update("products", 2, n=3))) == 0


def test_a_repeat_follows_the_write_whose_key_it_has():
    repeat = transaction("ann", increment("counters", 2, n=1), update("products", 2, n=2), key="once")
    assert play(stuck(update("products", 1, n=1), key="once"), repeat) == 0


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "newer", [call("ann", update("shops", 1, n=2)), call("bob", update("products", 1, n=2))], ids=["own", "related"]
)
def test_a_call_follows_a_write_that_is_aside(newer, at_once):
    assert play(stuck(update("products", 1, n=1)), newer, at_once=at_once) == 0


def test_an_unrelated_call_passes():
    assert play(stuck(update("products", 1, n=1)), call("bob", update("shops", 1, n=2))) == 1


def test_a_write_follows_one_whose_batch_did_not_live_to_say_that_it_went_aside():
    with open_world(ROWS) as world:
        world.database.held.add(LOCKED)
        [batch] = world.send(stuck(update("products", 1, n=1)))
        while not world.database.aside:
            batch.step()
        world.service.set_back(batch)
        world.service.lead(LONG_WHILE_SECONDS)
        world.send(row("bob", update("products", 1, n=2)))
        world.run_all_that_can()
        world.database.held.clear()
        world.drain()
    world.assert_serial()


def test_nothing_is_cut_while_the_tables_of_writes_aside_are_being_looked_up():
    with open_world(ROWS) as world:
        world.send(row("bob", update("products", 2, n=1)))
        world.drain()
        world.database.held.add(LOCKED)
        world.send(stuck(update("products", 1, n=1)))
        world.run_all_that_can()
        world.service.catalog_is_slow = True
        world.service.forget("counters")
        assert not world.send(row("bob", update("products", 2, n=2)))


def test_a_row_write_passes_another_producers_bulk_write_that_all_would_have_to_follow():
    with open_world([*ROWS, insert("shops", 2), insert("totals", 2, n=0)]) as world:
        world.database.held.add((("shops", 1), "delete"))
        world.send(bulk("ann", insert("sales", 1, shop=1, n=1)))
        world.run_all_that_can()
        world.send(row("bob", insert("sales", 2, shop=2, n=1)))
        world.run_all_that_can()
        assert ("sales", 2) in world.database.rows and ("sales", 1) not in world.database.rows


def test_an_earlier_call_does_not_start_beside_a_write_aside_whose_trigger_writes_its_table():
    with open_world(ROWS) as world:
        world.database.held.add((("shops", 1), "delete"))
        world.service.pause(["products"])
        world.send(row("ann", update("products", 1, n=1)), call("ann", update("totals", 1, n=5)))
        world.send(row("bob", insert("sales", 1, shop=1, n=1)))
        world.run_all_that_can()
        assert world.database.aside
        world.service.pause([])
        world.run_all_that_can()
        assert world.database.rows["totals", 1]["n"] == 0


def test_a_write_draws_nothing_while_one_that_is_aside_has_yet_to_draw():
    """That one could be applied, and forgotten, between this one's draw and its commit."""
    older = transaction("ann", increment("counters", 1, n=1), insert("events", 1), insert("tickets", 1))
    for steps in range(8):
        with open_world(ROWS) as world:
            world.database.held.add(LOCKED)
            world.send(older)
            world.run_all_that_can()
            [batch] = world.send(row("bob", insert("events", 2)), row("bob", insert("events", 3)))
            for _ in range(steps):
                if batch.can_step:
                    batch.step()
            world.database.held.clear()
            for errand in world.service.errand_tasks:
                world.run(errand)
            world.send()
            world.drain()
        world.assert_serial()


def test_a_write_keeps_no_id_if_one_that_goes_aside_just_before_it_has_none():
    count = increment("counters", 1, n=1)
    first, last = (transaction("ann", count, insert("events", n), insert("visits", n, shop=1, n=1)) for n in (1, 3))
    with open_world(ROWS) as world:
        world.database.held.add(LOCKED)
        world.send(row("ann", count))
        world.run_all_that_can()
        world.send(first, transaction("ann", count, insert("events", 2)), last)
        world.run_all_that_can()
        world.database.held.clear()
        world.drain()
    world.assert_serial()
