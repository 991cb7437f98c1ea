"""Bad input is refused at the call, by name, and nothing is sent."""

import subprocess
import sys

import pytest

from pgsluice import InvalidSetting, InvalidWrite, Producer, SluiceError

NOWHERE = "unix:///nonexistent/redis.sock"


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


LOOP = {}
LOOP["self"] = LOOP
BAD = {
    r"t: the value of 'x' is a object.*built-in type": lambda db: db.insert("t", {"id": 1, "x": object()}),
    r"t: the value of 'x' is a range": lambda db: db.update("t", {"a": 1}, where={"x": range(1)}),
    r"t: the value of 'x' holds a bytes": lambda db: db.insert("t", {"x": {"a": b""}}),
    r"f: the value of argument 2 is a complex": lambda db: db.call("f", [1, 1j]),
    r"'x' is nested more than 200": lambda db: db.insert("t", {"x": nested(100_000)}),
    r"or contains itself": lambda db: db.insert("t", {"x": LOOP}),
    r"t: the write takes 65 MiB": lambda db: db.insert("t", {"x": bytes(65 << 20)}),
    r"empty `where` would delete every row": lambda db: db.delete("t", where={}),
    r"empty `where` would update every row": lambda db: db.update("t", {"a": 1}, where={}),
    r"t: an empty `where`": lambda db: db.delete_many("t", [{}]),
    r"changes no column": lambda db: db.update("t", {}, where={"id": 1}),
    r"longer than PostgreSQL's 63 bytes": lambda db: db.insert("é" * 32, {}),
    r"t: the column name 'x+' is longer": lambda db: db.insert("t", {"x" * 64: 1}),
    r"column name None must be a string": lambda db: db.insert("t", {None: ["extra", "csv"]}),
    r"no PostgreSQL name can": lambda db: db.insert("t", {"a\0": 1}),
    r"'a.b.c' is not a name": lambda db: db.insert("a.b.c", {}),
    r"must be strings": lambda db: db.insert(["a", "b"], {}),
    r"a row must be a mapping.*not list": lambda db: db.insert("t", [1]),
    r"an iterable of rows, not a dict": lambda db: db.insert_many("t", {"id": 1}),
    r"use upsert": lambda db: db.insert("t", {}, on_conflict="update"),
    r"lacks its key column 'id'": lambda db: db.update_many("t", [{"a": 1}], key="id"),
    r"adding None would erase 'n'": lambda db: db.increment("t", {"n": None}, where={"id": 1}),
    r"priority is": lambda db: db.insert("t", {}, priority="urgent"),
    r"idempotency_key must be": lambda db: db.insert("t", {}, idempotency_key=17),
    r"arguments go in a list": lambda db: db.call("f", "42"),
}


@pytest.mark.parametrize("message", BAD)
def test_the_error_names_the_cause(message):
    # A write that got as far as being sent would raise QueueUnavailable instead.
    with pytest.raises(InvalidWrite, match=message):
        BAD[message](Producer(NOWHERE, timeout=0))


@pytest.mark.parametrize(
    "misuse",
    [str, bool, int, hash, lambda id: f"order-{id}", lambda id: id == 1, lambda id: id + 1, lambda id: f"{[id]}"],
)
def test_a_stand_in_cannot_be_looked_at(misuse):
    with pytest.raises(InvalidWrite, match="not known until"), Producer(NOWHERE).transaction() as tx:
        misuse(tx.insert("t", {})["id"])


@pytest.mark.parametrize(("limit", "message"), [("MAX_STEPS", "3 steps"), ("MAX_TABLES", "3 tables")])
def test_a_transaction_past_a_limit_is_refused(monkeypatch, limit, message):
    monkeypatch.setattr(f"pgsluice.transaction.{limit}", 3)
    with pytest.raises(InvalidWrite, match=message), Producer(NOWHERE).transaction() as tx:
        for number in range(5):
            tx.insert(f"t{number}", {})


def test_a_stand_in_stays_in_its_transaction():
    db = Producer(NOWHERE, timeout=0)
    with pytest.raises(KeyError), db.transaction() as tx:
        order_id = tx.insert("t", {})["id"]
        with pytest.raises(InvalidWrite, match="StandIn"):
            tx.insert("t", {"document": {"order": order_id}})
        raise KeyError
    with pytest.raises(InvalidWrite, match="StandIn"):
        db.insert("t", {"id": order_id})
    with pytest.raises(InvalidWrite, match="same transaction"), db.transaction() as other:
        other.insert("t", {"id": order_id})
    with pytest.raises(InvalidWrite, match="has ended"):
        tx.insert("t", {})


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@localhost",
        "redis://:hunter2@localhost:port/0",
        "redis://:hunter2@localhost/zero",
        "redis://:hun/ter2@localhost",
        "redis://:hunter2@localhost?replica=1",
        "redis+sentinel://:hunter2@localhost",
        "postgresql://me:hunter2%@localhost",
        "postgresql://me:hun@ter2@localhost",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(InvalidSetting) as caught:
        Producer(url)
    assert "ter2" not in str(caught.value) and isinstance(caught.value, SluiceError)


def test_a_missing_url_or_bad_name_is_refused():
    with pytest.raises(InvalidSetting, match="PGSLUICE_QUEUE_URL"):
        Producer()
    with pytest.raises(InvalidSetting, match="cannot name an installation"):
        Producer(NOWHERE, name="a}b")


def test_importing_the_library_loads_no_service_and_no_driver():
    code = "import sys, pgsluice; print(*sorted({name.partition('.')[0] for name in sys.modules}))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "pgsluice" in loaded
    assert not [name for name in loaded if name.startswith("pgsluice_") or name in ("psycopg", "redis", "anyio")]
