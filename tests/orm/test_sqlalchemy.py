"""`queued` for SQLAlchemy: its transactions, its schemas and its refusals."""

import asyncio
from contextlib import suppress
from datetime import date
from unittest import mock

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from pgsluice import AsyncProducer, InvalidSetting, InvalidWrite, QueueFull, SluiceError
from pgsluice._queued import session_settings
from pgsluice._send.background import courier
from pgsluice.sqlalchemy import queued
from pgsluice.testing import RecordingProducer
from support.code import trigger
from support.twins import drain_here, serve_here

TABLES = """create table account (id serial primary key, hits int, rev int); insert into account (hits) values (0);
    create table event (id serial primary key, account_id int not null references account, kind text)"""


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "account"
    id, hits = sa.Column(sa.Integer, primary_key=True), sa.Column(sa.Integer)


class Event(Base):
    __tablename__ = "event"
    id, account_id = sa.Column(sa.Integer, primary_key=True), sa.Column(sa.Integer)
    kind = sa.Column(sa.Text, default=sa.func.lower("VIEW"))


def hit(amount=1):
    return sa.update(Account).where(Account.id == 1).values(hits=Account.hits + amount)


def url_of(stack, driver):
    return stack.database_url.replace(":", f"+{driver}:", 1)


def engine_of(stack, driver="psycopg", **options):
    stack.sql(TABLES)
    return sa.create_engine(url_of(stack, driver), poolclass=sa.NullPool, **options)


def hits_after_draining(stack):
    drain_here(stack)
    assert stack.sql("select message from pgsluice.failed") == []
    return stack.value("select hits from account where id = 1")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_write_follows_its_session_and_its_savepoints(any_stack, driver):
    with orm.Session(engine_of(any_stack, driver)) as session:
        later = queued(session, any_stack.producer())
        session.add(Account(id=2))
        later.execute(sa.insert(Event).values(account_id=2))
        with session.begin_nested():
            later.execute(hit(1))
        with suppress(ZeroDivisionError), session.begin_nested():
            with session.begin_nested():
                undone = later.execute(hit(10))
            raise ZeroDivisionError
        kept = later.execute(hit(100).returning(Account.hits))
        with pytest.raises(SluiceError, match="commit"):
            kept.wait(5)
        assert any_stack.status()["queues"] == []
        session.commit()
        later.execute(hit(1000))
        session.rollback()
        later.execute(hit(10_000))
    assert (hits_after_draining(any_stack), kept.wait(5)) == (101, [{"hits": 101}])
    assert any_stack.sql("select account_id, kind from event") == [(2, "view")]
    with pytest.raises(SluiceError, match=r"commit|rolled back"):
        undone.wait(5)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_tasks_each_follow_their_own_async_session(any_stack, driver):
    async def request(engine, db, number):
        async with AsyncSession(engine) as session:
            receipt = await queued(session, db, background=number % 3 == 0).execute(hit(1 << number))
            await asyncio.sleep(0)
            await (session.rollback() if number % 2 else session.commit())
        return None if number % 2 else await receipt.wait(20)

    async def run():
        engine = create_async_engine(url_of(any_stack, driver), poolclass=sa.NullPool)
        async with AsyncProducer(any_stack.queue_url) as db:
            await asyncio.gather(*[request(engine, db, number) for number in range(8)])

    any_stack.sql(TABLES)
    with serve_here(any_stack):
        asyncio.run(run())
    assert any_stack.value("select hits from account") == 0b01010101


def test_schemas_are_translated_and_an_unknown_one_is_refused(stack):
    engine, db = engine_of(stack), stack.producer()
    stack.sql("create schema tenant; create table tenant.account as table account")
    with orm.Session(engine.execution_options(schema_translate_map={None: "tenant"})) as session:
        queued(session, db).execute(hit())
        session.commit()
    assert (hits_after_draining(stack), stack.value("select hits from tenant.account")) == (0, 1)
    options = {"poolclass": sa.NullPool, "connect_args": {"options": "-c search_path=tenant"}}
    with orm.Session(sa.create_engine(engine.url, **options)) as session, pytest.raises(InvalidWrite, match="'tenant'"):
        queued(session, db).execute(hit())


def test_an_autocommit_session_sends_at_once_and_a_scoped_one_is_followed(any_stack):
    sessions = orm.scoped_session(orm.sessionmaker(engine_of(any_stack, isolation_level="AUTOCOMMIT")))
    queued(sessions, any_stack.producer()).execute(hit())
    sessions.remove()
    assert hits_after_draining(any_stack) == 1


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
def test_on_redis_a_transaction_that_is_not_the_sessions_own_is_refused(stack, mode):
    recording = RecordingProducer()
    with engine_of(stack).connect() as connection, connection.begin():
        session = orm.Session(connection, join_transaction_mode=mode)
        with pytest.raises(InvalidWrite, match="does not decide"):
            queued(session, stack.producer()).execute(hit())
        queued(session, recording).execute(hit(5))
        assert recording.writes == []
        session.commit()
    assert [(each.destination, each.values) for each in recording.writes] == [("account", {0: 5, 1: 1})]


def test_a_listener_that_raises_after_the_commit_cannot_stop_the_send(stack):
    with orm.Session(engine_of(stack)) as session:
        sa.event.listen(session, "after_commit", lambda _: 1 / 0)
        queued(session, stack.producer()).execute(hit())
        with pytest.raises(ZeroDivisionError):
            session.commit()
        session._transaction = None  # SQLAlchemy cannot close it after that.
    assert hits_after_draining(stack) == 1


def test_what_needs_rows_back_is_refused_and_leaves_the_session_usable(stack):
    table = sa.Table("account", sa.MetaData(), sa.Column("id", primary_key=True), sa.Column("rev", sa.Integer))

    class Versioned(orm.declarative_base()):
        __table__, __mapper_args__ = table, {"version_id_col": table.c.rev}

    class Parent(orm.declarative_base()):
        __tablename__, id = "account", sa.Column(sa.Integer, primary_key=True)
        hits = sa.Column(sa.Integer, default=lambda it: it.connection.scalar(sa.text("select count(*) from account")))

    class Child(Parent):
        __tablename__, id = "child", sa.Column(sa.ForeignKey(Parent.id), primary_key=True)

    with orm.Session(engine_of(stack)) as session:
        later = queued(session, stack.producer())
        for reason, call in {
            "not a Select": lambda: later.execute(sa.select(Account)),
            "rows back": lambda: later.execute(sa.insert(Account).returning(Account.id), [{"hits": 1}, {"hits": 2}]),
            "version": lambda: later.execute(sa.update(Versioned), [{"id": 1, "rev": 1}]),
            "several tables": lambda: later.execute(sa.insert(Child).returning(Child.id), [{"id": 7}]),
            "reads its own table": lambda: later.execute(sa.insert(Parent.__table__)),
            "INSERT, UPDATE": lambda: later.execute(sa.text("truncate event")),
        }.items():
            with pytest.raises(InvalidWrite, match=reason):
                call()
        with pytest.raises(InvalidSetting, match="needs a Producer"):
            queued(session, AsyncProducer(stack.queue_url))
        later.execute(sa.update(Account), [{"id": 1, "hits": 3}])
        session.commit()
    assert (hits_after_draining(stack), stack.value("select count(*) from account")) == (3, 1)


def run_async(stack, driver, work):
    async def run():
        engine = create_async_engine(url_of(stack, driver), poolclass=sa.NullPool)
        async with AsyncProducer(stack.queue_url) as db, AsyncSession(engine) as session:
            await work(session, queued(session, db))
            await session.commit()

    stack.sql(TABLES)
    asyncio.run(run())


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_nothing_is_sent_if_a_swallowed_error_turns_the_commit_into_a_rollback(stack, driver):
    async def work(session, later):
        await later.execute(hit())
        with suppress(sa.exc.DBAPIError):
            await session.execute(sa.text("select 1 / 0"))
        await session.commit()
        await session.execute(sa.text("select 1"))
        await later.execute(hit(10))

    run_async(stack, driver, work)
    assert hits_after_draining(stack) == 10


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_connections_own_settings_go_with_its_writes_or_are_refused(stack, driver, monkeypatch):
    async def work(session, later):
        await session.execute(sa.select(sa.func.set_config("app.step", "5", True)))
        await later.execute(hit(sa.cast(sa.func.current_setting("app.step"), sa.Integer)))
        await session.execute(sa.text("set local role pg_monitor"))
        with pytest.raises(InvalidWrite, match="its role"):
            await later.execute(hit())

    monkeypatch.setattr(session_settings, "_seen", {})
    run_async(stack, driver, work)
    assert hits_after_draining(stack) == 5


def test_values_are_converted_as_asyncpg_converts_them(stack):
    stack.sql("create table odd (amount numeric(9, 2), at timestamptz, spans int4multirange, word text)")
    spans = sa.bindparam("spans", [postgresql.Range(1, 3), postgresql.Range(7, 9)], postgresql.INT4MULTIRANGE)
    insert = sa.text("insert into odd select :amount, :at, :spans, :word where :word > '' or :word is null")

    async def work(session, later):
        for each in (session, later):
            await each.execute(insert.bindparams(spans), {"amount": 2.675, "at": date(2030, 1, 1), "word": "a"})

    run_async(stack, "asyncpg", work)
    hits_after_draining(stack)
    assert stack.sql("select count(*) from odd group by odd") == [(2,)]


def test_a_flush_listener_may_queue_and_rows_may_refer_to_later_ones(stack):
    stack.sql("create table tree (id int primary key, up int references tree)")
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("up", sa.ForeignKey("tree.id"))
    with orm.Session(engine_of(stack, "psycopg2")) as session:
        later = queued(session, stack.producer())
        sa.event.listen(session, "after_flush", lambda *_: later.execute(hit()))
        session.add(Account(id=2))
        later.execute(sa.insert(sa.Table("tree", sa.MetaData(), *columns)), [{"id": 1, "up": 2}, {"id": 2, "up": None}])
        session.commit()
    assert (hits_after_draining(stack), stack.value("select count(*) from tree")) == (1, 2)


def test_a_write_that_is_lost_after_the_commit_is_logged_and_raises_from_the_next_flush(stack, monkeypatch, caplog):
    monkeypatch.setattr(courier, "MAX_HELD_WRITES", 0)
    monkeypatch.setattr(courier.Courier, "_send_through", mock.AsyncMock(return_value=QueueFull("no room")))
    db = stack.producer(timeout=0)
    with orm.Session(engine_of(stack)) as session:
        receipt = queued(session, db).execute(hit())
        session.commit()
    monkeypatch.undo()
    assert "1 background writes could not be sent" in caplog.text
    for ask in (receipt.wait, db.flush):
        with pytest.raises(QueueFull):
            ask(0)


@pytest.mark.parametrize("body", ["return new", "notify told; return new"], ids=["shared", "a transaction each"])
def test_a_time_in_a_statements_text_is_read_in_each_senders_zone(stack, body):
    stack.sql("create table log (n int, at timestamptz);" + trigger("before insert", "log", body))
    db, url, hours = stack.producer(), url_of(stack, "psycopg"), {"UTC": 12, "Asia/Tokyo": 3}
    for zone, hour in [*hours.items()] * 3:
        engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"options": f"-c timezone={zone}"})
        with orm.Session(engine) as session, session.begin():
            queued(session, db).execute(sa.text("insert into log values (:n, '2030-01-01 12:00')"), {"n": hour})
    drain_here(stack)
    found = stack.sql("select n, extract(hour from at at time zone 'UTC')::int, count(*) from log group by 1, 2")
    assert sorted(found) == [(3, 3, 3), (12, 12, 3)]
