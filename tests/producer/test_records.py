"""Rows and values as applications hold them: pandas, NumPy, Pydantic, SQLAlchemy and Django."""

import enum
import sys
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import psycopg
import psycopg2.extras
import pydantic
import pytest
import sqlalchemy as sa
from psycopg.types.json import Jsonb
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import JSONB

from pgsluice import Add, InvalidWrite, OnInsert
from pgsluice.testing import RecordingProducer
from support.twins import drain_here

LAST = "2030-01-31 23:59:59.999999999"
CUT = datetime(2030, 1, 31, 23, 59, 59, 999_999)


class Place(pydantic.BaseModel):
    site: pydantic.HttpUrl
    tags: set[str] = set()


@dataclass
class Point:
    x: int


@pytest.mark.parametrize("count", [1, 600], ids=["alone", "in a fast form"])
@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("json", {"z": 1, "a": 2}, '{"z":1,"a":2}'),
        ("json", [{"z": 1, "a": 2}], '[{"z":1,"a":2}]'),
        ("json[]", [{"z": 1, "a": 2}], '{"{\\"z\\":1,\\"a\\":2}"}'),
        ("json", Jsonb({"z": 1, "a": 2}), '{"a": 2, "z": 1}'),
        ("timestamp", pd.Timestamp(LAST), str(CUT)),
        ("timestamptz", pd.Timestamp(LAST, tz="UTC"), f"{CUT}+00"),
        ("timestamp", np.datetime64(LAST), str(CUT)),
        ("date[]", np.array([LAST, "NaT"], "datetime64[ns]"), "{2030-01-31,NULL}"),
        ("interval", pd.Timedelta(1999), "00:00:00.000001"),
        ("interval", np.timedelta64(90, "m"), "01:30:00"),
        ("jsonb", {"at": np.datetime64(LAST), "no": pd.NaT}, f'{{"at": "{CUT.isoformat()}", "no": null}}'),
        ("timestamp", pd.NaT, None),
        ("timestamp", np.datetime64("NaT", "ns"), None),
        ("int", pd.NA, None),
        ("int", float("nan"), None),
        ("text", np.float32("nan"), None),
        ("float8", float("nan"), "NaN"),
        ("numeric", np.float64("nan"), "NaN"),
        ("text", pydantic.HttpUrl("https://example.org/a"), "https://example.org/a"),
        ("int[]", {3, 1, 2}, "{1,2,3}"),
        (
            "jsonb",
            Place(site="https://example.org/", tags={"b", "a"}),
            '{"site": "https://example.org/", "tags": ["a", "b"]}',
        ),
        ("jsonb", [Point(1)], '[{"x": 1}]'),
        ("bytea", psycopg.Binary(b"'\\\xff"), "\\x275cff"),
        ("text", (b"'", 1), '("\\\\x27",1)'),
        ("bytea", psycopg2.Binary(b"'"), "\\x27"),
        ("jsonb", psycopg2.extras.Json({"a": "\\"}), '{"a": "\\\\"}'),
        ("inet", psycopg2.extras.Inet("::1"), "::1/128"),
        ("int4range", psycopg2.extras.NumericRange(None, 3, "(]"), "(,4)"),
    ],
)
def test_a_value_is_stored_as_its_holder_means_it(stack, kind, value, text, count):
    stack.sql(f"create table t (v {kind})")
    stack.producer().insert_many("t", [{"v": value}] * count)
    drain_here(stack)
    assert stack.sql("select v::text, count(*) from t group by 1") == [(text, count)]


def test_gaps_keep_the_fast_forms_and_never_widen_a_where_or_erase_a_sum(stack):
    stack.sql("create table t (id int, word text, n int default 5)")
    db = stack.producer()
    db.insert_many("t", pd.DataFrame({"id": [None] * 50, "word": ["a", float("nan")] * 25}).to_dict("records"))
    assert drain_here(stack).forms == {"unnest": 50}
    db.delete_many("t", [{"id": float("nan")}])
    db.update("t", {"n": Add(float("nan"))}, where={"word": "a"})
    drain_here(stack)
    assert stack.sql("select count(*), count(word), sum(n) from t") == [(50, 25, 250)]
    with pytest.raises(InvalidWrite, match="erase"):
        db.increment("t", {"n": pd.NA}, where={"word": "a"})


def test_names_may_be_subclasses_of_str():
    names, db = enum.Enum("Names", {"TABLE": "subclassed", "COLUMN": "c"}, type=str), RecordingProducer()
    db.upsert(names.TABLE, {np.str_("k"): 1, names.COLUMN: 2}, key=np.str_("k"), idempotency_key=np.str_("x"))
    with sa.create_engine("sqlite://").connect() as connection:
        db.insert_many("subclassed", connection.execute(sa.select(sa.literal(1).label("row"))).mappings())
    assert [(each.destination, each.values) for each in db.writes] == [
        ("subclassed", {"k": 1, "c": 2}),
        ("subclassed", {"row": 1}),
    ]


class Member(pydantic.BaseModel):
    id: int | None = None
    name: str | None = None
    plan: str = "free"


def test_a_pydantic_field_that_nobody_set_is_only_for_a_new_row():
    db = RecordingProducer()
    db.insert("m", Member(name="a"))
    db.upsert("m", Member(id=1, name=None))
    db.update("m", Member(name="b"), where=Member(id=1))
    assert [write.values for write in db.writes] == [
        {"name": "a", "plan": "free"},
        {"id": 1, "name": None, "plan": OnInsert("free")},
        {"name": "b"},
    ]
    assert db.writes[2].where == {"id": 1, "name": None, "plan": "free"}


class Colour(enum.Enum):
    RED = 1


class Days(sa.TypeDecorator):
    impl, cache_ok = sa.Date, True

    def process_bind_param(self, value, dialect):
        return date(2030, 1, 1) + timedelta(value)


class Base(orm.DeclarativeBase):
    pass


class Shop(Base):
    __tablename__ = "shops"
    id = sa.Column(sa.Integer, primary_key=True)


class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.Integer, primary_key=True)
    amount = sa.Column("total", sa.Integer)
    double = sa.Column(sa.Integer, default=lambda context: 2 * context.get_current_parameters()["total"])
    status = sa.Column(sa.Text, default="new")
    version = sa.Column(sa.Integer, server_default="1", onupdate=2)
    made = sa.Column(sa.DateTime, default=sa.func.now())
    colour, due, doc = sa.Column(sa.Enum(Colour)), sa.Column(Days), sa.Column(JSONB)
    shop_id = sa.Column(sa.ForeignKey("shops.id"))
    shop = orm.relationship(Shop)


def test_sqlalchemy_instances_are_stored_as_its_own_session_stores_them(stack):
    def order(number):
        return Order(id=number, amount=3, colour=Colour.RED, due=5, doc="text", shop=shop)

    engine = sa.create_engine(stack.database_url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    Base.metadata.create_all(engine)
    db, columns = stack.producer(), "total, double, status, version, made is null, colour, due, doc, shop_id"
    with orm.Session(engine) as session:
        session.add(shop := Shop())
        session.add(loaded := order(1))
        session.commit()
        db.insert(Order, order(2))
        drain_here(stack)
        [own, ours] = stack.sql(f"select {columns} from orders order by id")
        assert own == ours == (3, 6, "new", 1, False, "RED", date(2030, 1, 6), "text", 1)
        db.delete(Order, loaded)
    db.update(Order.__table__, {"status": "paid"}, where={"id": 2})
    receipt = db.upsert(Order, Order(id=2, amount=4, version=2), key="id", if_newer="amount", returning=["amount"])
    db.increment(Order, {"amount": 1}, where={"colour": Colour.RED})
    drain_here(stack)
    assert stack.sql("select id, total, double, status, version from orders") == [(2, 5, 6, "paid", 2)]
    assert receipt.wait(5) == [{"total": 4}]


@pytest.mark.parametrize(
    ("write", "fix"),
    [
        (lambda db: db.insert(Order, Order(amount=1, status=sa.func.lower("A"))), "SQL expression: use `queued`"),
        (lambda db: db.insert(Order, Order(amount=1, shop=Shop())), "has not been saved"),
        (lambda db: db.insert(Order, {"amount": 1, "total": 2}), "twice"),
        (lambda db: db.delete(Order, Order(amount=1)), "primary key"),
        (
            lambda db: db.insert(sa.Table("s", sa.MetaData(), sa.Column("n", sa.Integer, sa.Sequence("q"))), {}),
            "server_default",
        ),
    ],
)
def test_what_an_orm_could_only_do_in_sql_is_refused(write, fix):
    with pytest.raises(InvalidWrite, match=fix):
        write(RecordingProducer())


def test_no_library_is_imported_for_a_program_that_has_none(stack):
    program = """import sys, dataclasses, pgsluice.testing
pgsluice.testing.RecordingProducer().insert(("a", "t"), dataclasses.make_dataclass("Row", ["n"])({1}))
assert not {"django", "sqlalchemy", "pydantic", "pandas", "numpy", "psycopg"} & sys.modules.keys()"""
    stack.run(sys.executable, "-c", program)


def test_a_program_with_no_psycopg_sends_common_values_and_reads_keys_back(stack):
    stack.sql("create table t (id serial, size text, level int, address inet, at timestamptz default now())")
    stack.serve(ready=False)
    program = """import enum, ipaddress, sys, pytest
sys.modules["psycopg"] = None
import pgsluice
db = pgsluice.Producer()
row = {"size": enum.Enum("Size", "S").S, "level": enum.IntEnum("Level", "A").A, "address": ipaddress.ip_address("::1")}
assert db.insert("t", row, returning=["id", "size"]).wait(30) == [{"id": 1, "size": "S"}]
pytest.raises(pgsluice.ValuesUnavailable, db.insert("t", row, returning="at").wait, 30).match("cast 'at' to text")
pytest.raises(pgsluice.InvalidSetting, pgsluice.Producer, "postgresql:///app").match("needs psycopg 3")"""
    stack.run(sys.executable, "-c", program)
    assert stack.sql("select distinct size, level, host(address) from t") == [("S", 1, "::1")]
