"""Promise 5, and where it ends: which writes pass another producer's long bulk load, and which do not."""

from order.world import open_world
from order.writes import bulk, call, insert, row, update

LOAD_ROWS = 12
LOAD = bulk("job", *(insert("products", id, n=0) for id in range(100, 100 + LOAD_ROWS)))


def load_batches_before(*messages, batch_rows=1):
    """Send the messages behind the load, and return for each how many of the load's batches commit before it does."""
    with open_world([insert("products", 1), insert("counters", 1)], batch_rows=batch_rows, bulk_workers=1) as world:
        world.send(LOAD, *messages)
        world.drain()
    world.assert_serial()
    settled = world.database.settled
    return [settled[: settled.index(message)].count(LOAD) for message in messages]


def small_load(producer, n=1):
    return bulk(producer, update("products", 1, n=n))


def test_a_row_write_passes_another_producers_load():
    assert load_batches_before(row("web", update("products", 1, n=1))) == [0]


def test_a_row_write_passes_another_producers_row_write_that_waits_behind_a_load():
    behind_load, passing = row("job", update("products", 100, n=1)), row("web", update("products", 1, n=1))
    assert load_batches_before(behind_load, passing) == [LOAD_ROWS, 0]


def test_a_row_write_and_its_producers_small_bulk_write_pass_another_producers_load():
    assert max(load_batches_before(small_load("web"), row("web", update("products", 1, n=2)))) <= 2


def test_a_bulk_write_with_no_row_write_behind_it_keeps_its_place():
    assert load_batches_before(small_load("web")) == [LOAD_ROWS]


def test_a_bulk_write_keeps_its_place_if_the_row_write_behind_it_does_not_wait_for_it():
    for_bulk, for_row = load_batches_before(small_load("web"), row("web", update("counters", 1, n=2)))
    assert for_bulk == LOAD_ROWS and for_row <= 1


def test_a_bulk_write_that_comes_after_its_producers_last_row_write_keeps_its_place():
    messages = small_load("web"), row("web", update("products", 1, n=2)), small_load("web", n=3)
    assert load_batches_before(*messages, batch_rows=3)[2] == LOAD_ROWS // 3


def test_a_call_keeps_its_place():
    assert load_batches_before(call("web", update("products", 1, n=1))) == [LOAD_ROWS]


def test_the_oldest_load_gets_every_other_batch_while_others_are_hurried():
    loads = [bulk("web", insert("products", id, n=0)) for id in range(10, 18)]
    assert load_batches_before(*loads, row("web", update("products", 1, n=1)))[:-1] == list(range(len(loads)))
