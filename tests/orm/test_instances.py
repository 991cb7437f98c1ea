"""An instance as a row: what is sent for it, and what is refused because plain values could not say it."""

import uuid
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa
import sqlmodel
from sqlalchemy import orm

from support.django_project import Registry, create_tables, new_model, project  # isort: skip

from django.db import models

from pgsluice import Add, InvalidWrite, OnInsert
from pgsluice.testing import RecordingProducer
from support.twins import drain_here

ONE = uuid.UUID(int=1)


def sent(write):
    write(db := RecordingProducer())
    return [each.values for each in db.writes]


def test_a_django_class_names_its_columns_and_supplies_its_defaults(stack):
    fields = {
        "amount": models.DecimalField(db_column="total", max_digits=6, decimal_places=2),
        "status": models.TextField(default="new"),
        "rank": models.IntegerField(db_default=7),
        "made": models.DateTimeField(auto_now_add=True),
        "changed": models.DateTimeField(auto_now=True),
    }
    order, db = new_model("orders", **fields), stack.producer()
    with project(stack):
        create_tables(order)
        db.insert(order, {"amount": "1.5"})
        db.insert(order, order(amount=2))
        drain_here(stack)
        before = order.objects.get(pk=1)
        db.upsert(order, {"pk": 1, "amount": Add(1)})
        db.delete_many(order, order.objects.exclude(pk=1))
        drain_here(stack)
        after = order.objects.get()
    assert (after.amount, after.status, after.rank) == (Decimal("2.5"), "new", 7)
    assert after.made == before.made and after.changed > before.changed


class Encrypted(models.TextField):
    def get_placeholder(self, *_):
        return "pgp_sym_encrypt(%s, 'key')"


class Cats(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(kind="cat")


SHOP = Registry()
Stock = new_model("stock", registry=SHOP, count=models.IntegerField(default=0), note=models.TextField(null=True))
Move = new_model("move", registry=SHOP, stock=models.ForeignKey(Stock, models.CASCADE))
Vault, Saving = new_model("vault", secret=Encrypted()), new_model("saving", save=lambda self: None)
Slugged = new_model("slugged", slug=type("Slug", (models.TextField,), {"pre_save": lambda *_: "slug"})())
DjangoCat = new_model("pet", kind=models.TextField(), objects=Cats())
Member = new_model("member", id=models.UUIDField(primary_key=True), email=models.TextField(), name=models.TextField())


def mapped(table, base=None, arguments=None, **columns):
    members = {
        "__tablename__": table,
        "id": sa.Column(sa.Integer, primary_key=True),
        "__mapper_args__": arguments or {},
    }
    return type(table.title(), (base or orm.declarative_base(),), members | columns)


Base = orm.declarative_base()
Line = mapped("line", Base, cart_id=sa.Column(sa.ForeignKey("cart.id")))
Cart = mapped("cart", Base, lines=orm.relationship(Line))
FULL_CART = Cart(id=1, lines=[Line(id=5)])
Pet = mapped("pet", arguments={"polymorphic_on": "kind", "polymorphic_identity": "pet"}, kind=sa.Column(sa.Text))
Cat = type("Cat", (Pet,), {"__mapper_args__": {"polymorphic_identity": "cat"}})
Doc = mapped("doc", arguments={"version_id_col": (REVISION := sa.Column(sa.Integer))}, revision=REVISION)
Post = mapped("post", body=sa.Column(sa.Text), edited=sa.Column(sa.DateTime, onupdate=sa.func.now()))
Heard = mapped("heard")
sa.event.listen(Heard, "before_insert", lambda *_: None)
Account = mapped("account", name=sa.Column(sa.Text), hits=sa.Column(sa.Integer))


class Dataclasses(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class Ticket(Dataclasses):
    __tablename__ = "ticket"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    code: orm.Mapped[uuid.UUID] = orm.mapped_column(default_factory=uuid.uuid4)


REFUSED = {
    "wraps each value": lambda db: db.insert(Vault, Vault(secret="s")),
    "'secret' cannot be stored": lambda db: db.delete(Vault, {"secret": "s"}),
    r"save\(\) of its own": lambda db: db.insert(Saving, Saving()),
    "on_delete to Move": lambda db: db.delete(Stock, {"pk": 1}),
    "has a filter": lambda db: db.delete(DjangoCat, {"id": 1}),
    "whether 'count' was set": lambda db: db.upsert(Stock, Stock(pk=1, count=0, note="sold")),
    "whether 'note' was set": lambda db: db.update_many(Stock, [Stock(pk=1, count=3)]),
    "SQL expression": lambda db: db.insert(Stock, Stock(count=models.F("count"))),
    "unsaved related object": lambda db: db.insert(Move, Move(stock=Stock())),
    "'stock__count' is a lookup": lambda db: db.delete(Move, {"stock__count": 1}),
    "'id__in' is a lookup": lambda db: db.update("stock", {"count": 1}, where={"id__in": [1, 2]}),
    "write what is in 'lines'": lambda db: db.insert(Cart, Cart(id=1, lines=[Line(id=5)])),
    "another object's collection": lambda db: db.insert(Line, FULL_CART.lines[0]),
    r"pre_save\(\) of its own": lambda db: db.insert(Slugged, {"id": 1}),
    "change what is in 'lines'": lambda db: db.delete(Cart, Cart(id=1)),
    "shares its table": lambda db: db.delete(Cat, {"id": 1}),
    "polymorphic identity": lambda db: db.insert(Pet, {"id": 1}),
    "version column": lambda db: db.insert(Doc, Doc(id=1)),
    "could skip nothing": lambda db: db.update(Post, {"body": "a"}, {"id": 1}, skip_unchanged=True),
    "not for a new row": lambda db: db.upsert(Post, Post(id=1, body="a")),
    "listener for before_insert": lambda db: db.insert(Heard, Heard(id=1)),
    "whether 'code' was set": lambda db: db.upsert(Ticket, Ticket(id=1)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_plain_values_cannot_say_is_refused(reason):
    with pytest.raises(InvalidWrite, match=reason):
        sent(REFUSED[reason])


class Subscriber(sqlmodel.SQLModel, table=True):
    id: uuid.UUID = sqlmodel.Field(default_factory=lambda: ONE, primary_key=True)
    email: str
    plan: str = "free"


def test_a_row_that_is_found_by_a_natural_key_keeps_its_id_and_what_nobody_set():
    member = Member(id=ONE, email="a", name="b")
    assert sent(lambda db: db.upsert(Member, member, key="email")) == [{"id": OnInsert(ONE), "email": "a", "name": "b"}]
    assert sent(lambda db: db.update_many(Member, [member], key="email")) == [{"email": "a", "name": "b"}]
    expected = {"id": OnInsert(ONE), "email": "a", "plan": OnInsert("free")}
    assert sent(lambda db: db.upsert(Subscriber, Subscriber(email="a"), key="email")) == [expected]


def test_a_pydantic_default_that_was_changed_in_place_counts_as_set():
    class Style(pydantic.BaseModel):
        token: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
        colour: str = ""

    class Page(pydantic.BaseModel):
        tags: list[str] = []
        style: Style = pydantic.Field(default_factory=Style)
        extra: dict = {}

    (page := Page()).tags.append("new")
    assert sent(lambda db: db.update("page", page, {"id": 1})) == [{"tags": ["new"]}]
    page.style.colour = "red"
    assert sent(lambda db: db.update("page", page, {"id": 1}))[0].keys() == {"tags", "style"}


@pytest.fixture
def engine(stack):
    stack.sql("""create table account (id int primary key, name text, hits int); insert into account values (1, 'a', 0);
                 create schema tenant; create table tenant.account as table account""")
    return sa.create_engine(stack.database_url.replace(":", "+psycopg:", 1), poolclass=sa.NullPool)


def test_a_loaded_instance_sends_only_its_changes_and_never_flushes_its_session(engine):
    with orm.Session(engine) as session:
        account = session.get(Account, 1)
        assert sent(lambda db: db.update(Account, account, where=account).wait(0)) == []
        assert sent(lambda db: db.upsert("archive", account)) == [{"id": 1, "name": "a", "hits": 0}]
        session.commit()
        account.name = "b"
        assert sent(lambda db: db.update(Account, account, where=account)) == [{"name": "b"}]
        assert sent(lambda db: db.upsert(Account, account)) == [{"id": 1, "name": "b", "hits": OnInsert(0)}]
        assert account in session.dirty


def test_an_instance_from_a_translated_schema_is_refused_in_its_session_and_after_it(engine):
    sent(lambda db: db.insert(Account, Account(id=2)))
    with orm.Session(engine.execution_options(schema_translate_map={None: "tenant"})) as session:
        account = session.get(Account, 1)
        with pytest.raises(InvalidWrite, match="schema_translate_map"):
            sent(lambda db: db.delete(Account, account))
    with pytest.raises(InvalidWrite, match="schema_translate_map"):
        sent(lambda db: db.delete(Account, account))
