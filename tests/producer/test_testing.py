"""The producers and fixtures for applications' own tests."""

import asyncio
import sys
from decimal import Decimal

import psycopg
import pytest

from pgsluice import InvalidWrite, WriteFailed
from pgsluice.testing import AsyncImmediateProducer, AsyncRecordingProducer, ImmediateProducer, RecordingProducer, Write

SHOP = """create table orders (id int generated always as identity primary key, total numeric check (total > 0));
          create table items (order_id int references orders initially deferred, tags jsonb);
          create function double_all(factor int) returns void language sql as
              'update orders set total = total * factor'"""


def test_writes_are_validated_and_recorded():
    db = RecordingProducer()
    db.insert("orders", {"total": Decimal("9.50"), "meta": {"a": [1]}}, idempotency_key="k").wait()
    with db.transaction() as tx:
        tx.update("shop.orders", {"total": 1}, where={"id": 7})
        tx.delete("items", where={"order_id": 7})
    db.upsert_many("orders", [{"code": "a"}], key="code")
    db.call("f", [42])
    with pytest.raises(InvalidWrite):
        db.delete("orders", where={})
    db.flush()
    assert db.writes == [
        Write("insert", "orders", {"total": Decimal("9.50"), "meta": {"a": [1]}}),
        Write("update", "shop.orders", {"total": 1}, where={"id": 7}),
        Write("delete", "items", where={"order_id": 7}),
        Write("upsert", "orders", {"code": "a"}),
        Write("call", "f", {0: 42}),
    ]
    assert [write.transaction for write in db.writes] == [None, 2, 2, None, None]
    assert (db.writes[0].idempotency_key, db.writes[3].lane, db.writes[3].shape.key) == ("k", "bulk", ("code",))


@pytest.mark.parametrize("autocommit", [False, True])
def test_the_catalog_is_read_without_compiling_and_the_setting_is_put_back(stack, autocommit):
    stack.sql("create table t (jit text default current_setting('jit'), n int)")
    with psycopg.connect(stack.database_url, autocommit=autocommit) as connection:
        plans = []
        connection.add_notice_handler(lambda notice: plans.append(notice.message_primary))
        connection.execute("""load 'auto_explain'; set auto_explain.log_min_duration = 0; set jit = on;
                              set auto_explain.log_level = notice; set auto_explain.log_settings = on""")
        ImmediateProducer(connection).insert("t", {"n": 1}).wait()
        assert connection.execute("select jit from t").fetchall() == [("on",)]
    of_the_catalog = [plan for plan in plans if "pg_trigger" in plan]
    assert of_the_catalog and all("jit = 'off'" in plan for plan in of_the_catalog)


@pytest.mark.parametrize("autocommit", [False, True])
def test_writes_apply_at_once_and_fail_as_they_would_in_the_service(stack, autocommit):
    stack.sql(SHOP)
    with psycopg.connect(stack.database_url, autocommit=autocommit) as connection:
        db = ImmediateProducer(connection)
        with db.transaction() as tx:
            tx.insert("items", {"order_id": tx.insert("orders", {"total": 3})["id"], "tags": ["a"]})
        bad = [db.insert_many("orders", [{"total": -1}, {"total": 5}]), db.insert("items", {"order_id": 99})]
        bad += [db.insert("orders", {"totl": 1}), db.call("nope")]
        for _ in range(2):
            db.call("double_all", {"factor": 2}, idempotency_key="once").wait()
        for receipt, sqlstate in zip(bad, ["23514", "23503", "42703", "42883"], strict=True):
            with pytest.raises(WriteFailed, match=sqlstate):
                receipt.wait()
        query = "select total, tags from orders left join items on order_id = id order by id"
        assert connection.execute(query).fetchall() == [(6, ["a"]), (10, None)]
        connection.rollback()
    assert len(stack.sql(query)) == 2 * autocommit
    assert stack.value("select to_regnamespace('pgsluice') is null")


def test_the_async_ones(stack):
    async def write():
        recorder = AsyncRecordingProducer()
        await recorder.insert("orders", {"total": 1})
        async with await psycopg.AsyncConnection.connect(stack.database_url) as connection:
            await (await AsyncImmediateProducer(connection).insert("orders", {"total": 2})).wait()
        return recorder.writes

    stack.sql(SHOP)
    assert asyncio.run(write()) == [Write("insert", "orders", {"total": 1})]
    assert stack.sql("select total from orders") == [(2,)]


def test_the_plugin_loads_nothing_until_used_and_reports_an_unnoticed_failure(stack):
    (stack.folder / "test_app.py").write_text(f"""
import sys, psycopg

def test_nothing_is_loaded(request):
    assert "pgsluice_pytest" in sys.modules and "pgsluice" not in sys.modules

def test_recording(recording_producer):
    recording_producer.insert("t", {{}})
    assert len(recording_producer.writes) == 1

def test_unnoticed(immediate_producer):
    with psycopg.connect({stack.database_url!r}) as connection:
        immediate_producer(connection).insert("t", {{}})
""")
    output = stack.run(sys.executable, "-m", "pytest", "-q", check=False).stdout
    assert "3 passed, 1 error" in output and 'there is no table "t"' in output
