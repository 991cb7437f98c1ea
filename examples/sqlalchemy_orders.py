"""SQLAlchemy: the session writes an order, and an event about it goes through the queue if the session commits."""

from sqlalchemy import Column, ForeignKey, Table, Text, insert
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from pgsluice import AsyncProducer, Producer
from pgsluice.sqlalchemy import queued


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]


events = Table("order_events", Base.metadata, Column("order_id", ForeignKey(Order.id)), Column("kind", Text))


def place_order(session: Session, db: Producer, customer: str) -> None:
    session.add(order := Order(customer=customer))
    session.flush()  # Gives the order its id.
    queued(session, db).execute(insert(events).values(order_id=order.id, kind="placed"))


async def place_order_async(session: AsyncSession, db: AsyncProducer, customer: str) -> None:
    session.add(order := Order(customer=customer))
    await session.flush()
    await queued(session, db).execute(insert(events).values(order_id=order.id, kind="placed"))
