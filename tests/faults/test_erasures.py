"""Entries that someone removes from a running Redis are a loss, and no receipt calls them committed."""

import pytest

from faults.counting import LOG, logged
from pgsluice import OutcomeUnknown
from support import eventually
from support.twins import drain_here, serve_here

STREAM = "{pgsluice}:stream:row:log"


def ids(client):
    return [entry_id for entry_id, _ in client.xrange(STREAM)]


# Each comes with the numbers that it leaves, of 0 to 3.
ERASURES = {
    "trim": (lambda client: client.xtrim(STREAM, 2, approximate=False), [2, 3]),
    "trim all": (lambda client: client.xtrim(STREAM, 0, approximate=False), []),
    "delete the middle": (lambda client: client.xdel(STREAM, ids(client)[1]), [0, 2, 3]),
    "delete the last": (lambda client: client.xdel(STREAM, ids(client)[-1]), [0, 1, 2]),
    "delete the key": (lambda client: client.delete(STREAM), []),
}


def is_committed(receipt):
    try:
        receipt.wait(30)
    except OutcomeUnknown:
        return False
    return True


@pytest.mark.parametrize("has_later_write", [True, False])
@pytest.mark.parametrize("name", ERASURES)
def test_exactly_the_erased_writes_are_reported(stack, name, has_later_write):
    erase, left = ERASURES[name]
    stack.sql(f"{LOG}; create table other (n int)")
    drain_here(stack)
    db = stack.producer()
    receipts = [db.insert("log", {"n": n}) for n in range(4)]
    bystander = db.insert("other", {"n": 0})
    erase(stack.redis.client)
    if has_later_write:
        receipts.append(db.insert("log", {"n": 4}))
    assert drain_here(stack).drained
    assert logged(stack) == [n for n, receipt in enumerate(receipts) if is_committed(receipt)]
    assert logged(stack) == left + [4] * has_later_write and is_committed(bystander)
    assert stack.sql("select server, destinations from pgsluice.losses") == [("queue", {"log": 4 - len(left)})]
    assert stack.status()["room"]["used_bytes"] == 0
    with pytest.raises(OutcomeUnknown):
        db.flush(5)


@pytest.mark.parametrize("name", ERASURES)
def test_a_running_service_notices_and_the_table_goes_on(stack, name):
    stack.sql(LOG)
    db = stack.producer()
    with serve_here(stack):
        db.insert("log", {"n": -1}).wait(30)
        stack.cli("pause", "log")
        receipts = [db.insert("log", {"n": n}) for n in range(4)]
        ERASURES[name][0](stack.redis.client)
        stack.cli("resume", "log")
        db.insert("log", {"n": 4}).wait(30)
        committed = [n for n, receipt in enumerate(receipts) if is_committed(receipt)]
        assert set(ERASURES[name][1]) <= set(committed) <= set(logged(stack))
        eventually(lambda: stack.status()["room"]["losses"], "the loss is reported")
