"""SQLAlchemy on the PostgreSQL queue: a write is kept only if the session commits.

The engine must use psycopg 3: its URL starts with postgresql+psycopg://.
"""

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from pgsluice import AsyncProducer, Producer


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]


def place_order(session: Session, db: Producer, customer: str) -> None:
    order = Order(customer=customer)
    session.add(order)
    session.flush()  # Gives the order its id.
    connection = session.connection().connection.driver_connection
    db.using(connection).insert("order_events", {"order_id": order.id, "kind": "placed"})


async def place_order_async(session: AsyncSession, db: AsyncProducer, customer: str) -> None:
    order = Order(customer=customer)
    session.add(order)
    await session.flush()
    pooled = await (await session.connection()).get_raw_connection()
    await db.using(pooled.driver_connection).insert("order_events", {"order_id": order.id, "kind": "placed"})
