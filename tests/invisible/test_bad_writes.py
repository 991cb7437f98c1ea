"""Only bad writes fail, and each is kept with all that is needed to understand it."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from pgsluice_writer.commit.session import Session
from support import Stack, new_database
from support.twins import drain_here

ORDERS = "create table orders (id int primary key, total numeric check (total >= 0), note text)"


def test_a_failed_write_is_kept_whole(stack):
    stack.sql(ORDERS)
    stack.producer().insert("orders", {"id": 1, "total": Decimal("-9.50"), "note": "é"})
    stack.drain()
    [row] = stack.sql("""select destination, operation, sqlstate, message, detail, payload, sequence,
                                producer, accepted_at, failed_at from pgsluice.failed""")
    assert row[:7] == (
        "orders",
        "insert",
        "23514",
        'new row for relation "orders" violates check constraint "orders_total_check"',
        "Failing row contains (1, -9.50, é).",
        {"values": {"id": 1, "total": "-9.50", "note": "é"}},
        1,
    )
    assert row[7] and datetime.now(UTC) - timedelta(minutes=5) < row[8] < row[9]


def test_a_misspelling_gets_a_suggestion(stack):
    stack.sql(ORDERS)
    db = stack.producer()
    db.insert("orders", {"id": 1, "totl": 1})
    db.insert("Order", {"id": 1})
    db.insert("orders", {"\ufeffid": 1})
    stack.drain()
    assert stack.sql("select sqlstate, message from pgsluice.failed order by sequence") == [
        ("42703", 'orders has no column "totl" (did you mean "total"?)'),
        ("42P01", 'there is no table "Order" (did you mean "orders"?)'),
        ("42703", 'orders has no column "\ufeffid" (did you mean "id"?)'),
    ]


@pytest.mark.parametrize("row", [{"id": 1, "nope": 1}, {"id": True}], ids=["unknown column", "wrong type"])
def test_what_is_wrong_for_every_row_is_judged_once(stack, monkeypatch, row):
    stack.sql(ORDERS)
    stack.producer().insert_many("orders", [row] * 5000)
    trips, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *given, **options: (trips.append(1), run(*given, **options))[1])
    drain_here(stack)
    assert stack.value("select count(*) from pgsluice.failed") == 5000
    assert len(trips) < 500


@pytest.mark.parametrize("every", [1, 2, 20, 1500])
def test_bad_rows_at_any_density_cost_only_themselves(twins, every):
    rows = [{"id": n, "total": -1 if n % every == 0 else n} for n in range(min(3000, every * 150))]
    assert len(twins.check(ORDERS, lambda db: db.insert_many("orders", rows))) == len(rows) // every


def test_a_failed_transaction_is_one_row_and_leaves_nothing(stack):
    stack.sql(ORDERS)
    with stack.producer().transaction() as tx:
        first = tx.insert("orders", {"id": 1})
        tx.update("orders", {"total": -1}, where={"id": first["id"]})
    stack.drain()
    assert stack.sql("select * from orders") == []
    assert stack.sql("select operation, payload from pgsluice.failed") == [
        (
            "transaction",
            [
                {"operation": "insert", "table": "orders", "values": {"id": 1}},
                {"operation": "update", "table": "orders", "values": {"total": -1}, "where": {"id": "<id of write 1>"}},
            ],
        )
    ]


def test_a_value_from_a_write_that_left_no_row_fails_its_transaction(stack):
    stack.sql(ORDERS + "; insert into orders values (1)")
    db = stack.producer()
    for wanted in ("id", "idd"):
        with db.transaction() as tx:
            skipped = tx.insert("orders", {"id": 1}, on_conflict="ignore")
            tx.insert("orders", {"id": 2, "total": skipped[wanted]})
    stack.drain()
    assert stack.sql("select sqlstate from pgsluice.failed order by sequence") == [("P0002",), ("42703",)]


def test_text_that_the_database_cannot_store_does_not_break_its_own_record(postgres):
    with Stack(postgres) as stack, psycopg.connect(postgres.url, autocommit=True) as admin:
        name = new_database(postgres) + "_latin"
        admin.execute(f"create database {name} encoding 'LATIN1' locale 'C' template template0")
        stack.database_url = stack.env["PGSLUICE_DATABASE_URL"] = postgres.url_for(name)
        stack.sql(ORDERS)
        db = stack.producer()
        db.insert_many("orders", [{"id": n, "note": note} for n, note in enumerate(["é", "😀", "\0", "\ud800", "z"])])
        db.insert("orders", {"id": 9, "😀": 1})
        db.insert("😀", {"id": 9})
        db.call("😀")
        stack.drain()
        assert stack.sql("select note from orders order by id") == [("é",), ("z",)]
        assert stack.value("select count(*) from pgsluice.failed") == 6


def test_an_update_that_matches_nothing_is_counted(stack):
    stack.sql(ORDERS + "; insert into orders values (1, 0, 'a'), (2, 0, 'a')")
    db = stack.producer()
    db.update_many("orders", [{"id": n % 4, "note": "a"} for n in range(16)])
    db.update_many("orders", [{"note": note, "total": 1} for note in "abcde"], key="note")
    db.delete("orders", where={"id": 9})
    assert sum(batch.outcome.unmatched.total() for batch in drain_here(stack).batches) == 8 + 4 + 1
