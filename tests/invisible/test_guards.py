"""A guard that changes no row skips the rest of its transaction, and that is no failure."""

import pytest

from support.twins import drain_here

INVOICES = """create table invoices (id int primary key, version int, total int default 7);
    create table lines (invoice int references invoices, version int check (version <> 5), total int);"""
OWN_TRANSACTIONS = """create function tell() returns trigger language plpgsql as $$ begin notify x; return null; end $$;
    create trigger tell after insert on lines for each row execute function tell();"""


def sync(db, versions):
    for number, version in enumerate(versions):
        with db.transaction() as tx:
            invoice = tx.upsert("invoices", {"id": number % 9, "version": version}, if_newer="version", guard=True)
            tx.delete("lines", where={"invoice": number % 9})
            for _ in range(2):
                tx.insert("lines", {"invoice": number % 9, "version": version, "total": invoice["total"]})


@pytest.mark.parametrize("code", ["", OWN_TRANSACTIONS], ids=["shared", "a transaction each"])
@pytest.mark.parametrize("versions", [[1, 3, 2, 4], [1, 3, 5, 2, 4]], ids=["all good", "some fail"])
def test_stale_events_leave_the_children_alone(twins, code, versions):
    failures = twins.check(INVOICES + code, lambda db: sync(db, versions * 20))
    assert set(failures) == ({"23514"} if 5 in versions else set())


def test_a_second_guard_that_is_skipped_stops_what_follows_it(twins):
    def writes(db):
        for first, second in [(1, 2), (1, 3), (4, 2)]:
            with db.transaction() as tx:
                tx.insert("invoices", {"id": first}, "ignore", guard=True)
                tx.insert("invoices", {"id": second}, "ignore", guard=True)
                tx.insert("lines", {"invoice": second})

    assert twins.check(INVOICES, writes) == []
    assert twins.batched.execute("select invoice from lines").fetchall() == [(2,)]


def test_a_write_that_is_skipped_neither_fails_nor_counts_as_a_use_of_its_table(any_stack):
    any_stack.sql(INVOICES)
    db = any_stack.producer()
    with db.transaction() as tx:
        tx.delete("invoices", where={"id": 1}, guard=True)
        tx.insert("missing", {"n": 1})
    drain_here(any_stack)
    assert tx.receipt.wait(5) is None
    db.insert("missing", {"n": 1})
    assert drain_here(any_stack).drained  # A table that had been used would hold its writes.
    assert any_stack.sql("select sqlstate from pgsluice.failed") == [("42P01",)]


def test_a_missing_value_does_not_hide_an_earlier_write_that_fails(any_stack):
    any_stack.sql(INVOICES)
    with any_stack.producer().transaction() as tx:
        nobody = tx.update("invoices", {"version": 1}, where={"id": 1})
        invoice = tx.insert("invoices", {"id": 2})
        tx.insert("lines", {"invoice": invoice["id"], "version": 5})
        tx.insert("lines", {"invoice": nobody["id"]})
    drain_here(any_stack)
    assert any_stack.sql("select sqlstate from pgsluice.failed") == [("23514",)]
