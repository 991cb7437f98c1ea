import asyncio
from importlib import import_module

from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from pgsluice import AsyncProducer


def place_orders(example, url, db):
    with Session(create_engine(url, poolclass=NullPool)) as session:
        example.place_order(session, db, "sync, rolled back")
        session.rollback()
        example.place_order(session, db, "sync")
        session.commit()


async def place_orders_async(example, url):
    async with AsyncProducer() as db, AsyncSession(create_async_engine(url, poolclass=NullPool)) as session:
        await example.place_order_async(session, db, "async, rolled back")
        await session.rollback()
        await example.place_order_async(session, db, "async")
        await session.commit()


def test_a_write_commits_or_vanishes_with_the_session(any_stack, prepare):
    prepare(any_stack)
    example = import_module("sqlalchemy_orders")
    url = any_stack.database_url.replace("postgresql://", "postgresql+psycopg://")
    place_orders(example, url, any_stack.producer())
    asyncio.run(place_orders_async(example, url))
    any_stack.drain()

    events = any_stack.sql("select customer, kind from order_events full join orders on order_id = id order by id")
    assert events == [("sync", "placed"), ("async", "placed")]
    assert any_stack.sql("table pgsluice.failed") == []
