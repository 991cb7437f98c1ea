"""Generated mapped classes and statements, beside SQLAlchemy itself on a twin database."""

import asyncio
import enum
import inspect
import random
import uuid
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from pgsluice import AsyncProducer, InvalidWrite, Producer
from pgsluice.sqlalchemy import queued

IDS = range(1, 9)
TEXTS = ["", "a", "100%", "%s", "it's", "back\\slash", "é", "$1", ":name"]


class Colour(enum.Enum):
    RED, BLUE = 1, 2


class Days(sa.TypeDecorator):
    impl, cache_ok = sa.Date, True

    def process_bind_param(self, value, dialect):
        return None if value is None else date(2030, 1, 1) + timedelta(value)

    def process_result_value(self, value, dialect):
        return None if value is None else (value - date(2030, 1, 1)).days


# Each has its type, its values and its expressions.
KINDS = {
    "whole": (
        sa.Integer,
        [0, 1, -7, 40_000],
        lambda c: [c + 1, c * 20_000, c * 1.1, c // 2, sa.func.greatest(c - 3, 0)],
    ),
    "real": (sa.Float, [0.1, 3.0, 1e300], lambda c: [c + 0.1, c / 3]),
    "amount": (partial(sa.Numeric, 8, 2), [Decimal("1.25"), 2.675, 5], lambda c: [c + Decimal("0.005"), c * 0.1]),
    "word": (sa.Text, TEXTS, lambda c: [c + "%'", sa.func.upper(c), sa.func.coalesce(c, "none")]),
    "code": (partial(sa.String, 4), TEXTS, lambda c: [sa.func.left(c, 2)]),
    "flag": (sa.Boolean, [True, False], lambda c: [~c]),
    "moment": (
        partial(sa.DateTime, timezone=True),
        [datetime.fromisoformat("2030-03-30T23:30+02:00"), datetime(2030, 3, 31, 1)],
        lambda c: [c + timedelta(days=1), sa.func.date_trunc("day", c)],
    ),
    "local": (sa.DateTime, [datetime(2030, 1, 1, 12)], lambda c: [c - timedelta(hours=1)]),
    "span": (sa.Interval, [timedelta(1, 5)], lambda c: [c + timedelta(1)]),
    "token": (sa.Uuid, [uuid.UUID(int=1), uuid.UUID(int=2)], lambda c: [c]),
    "doc": (pg.JSONB, [{"a": [1, None], "b": "é\\"}, [], "text"], lambda c: [c.concat({"k": 1})]),
    "data": (sa.LargeBinary, [b"", b"\0'\\"], lambda c: [c]),
    "words": (partial(pg.ARRAY, sa.Text), [[], TEXTS, ["a", None]], lambda c: [sa.func.array_append(c, "x")]),
    "numbers": (partial(pg.ARRAY, sa.Integer), [[1, -2], []], lambda c: [c + [3]]),  # noqa: RUF005
    "colour": (partial(sa.Enum, Colour), list(Colour), lambda c: [c]),
    "due": (Days, [0, 45], lambda c: [c]),
    "between": (pg.INT4RANGE, [pg.Range(1, 5), pg.Range(None, 3, bounds="(]"), pg.Range(empty=True)], lambda c: [c]),
}


class Generated:
    def __init__(self, seed, share_not_null=0.15):
        self.random, self._share_not_null = random.Random(seed), share_not_null
        self.kinds = self.random.sample(sorted(KINDS), self.random.randint(2, 6))
        members = {kind: self._column(kind) for kind in self.kinds}
        members |= {"__tablename__": "thing", "id": sa.Column(sa.Integer, primary_key=True)}
        self.model = type("Thing", (orm.declarative_base(),), members)

    def values(self, kinds=None):
        kinds = kinds or self.random.sample(self.kinds, self.random.randint(1, len(self.kinds)))
        return {kind: self.random.choice([*KINDS[kind][1] * 3, None]) for kind in kinds}

    def statement(self):
        """With its parameters."""
        model, random, key = self.model, self.random, self.random.choice(IDS)
        changes = {getattr(model, kind): self._expression(kind, value) for kind, value in self.values().items()}
        row, rows = self.values() | {"id": key}, [self.values() | {"id": each} for each in random.sample(IDS, 3)]
        upsert = pg.insert(model).values(row).on_conflict_do_update(index_elements=["id"], set_=changes)
        return random.choice(
            [
                (sa.insert(model).values(row), None),
                (sa.insert(model), rows),
                (pg.insert(model).on_conflict_do_nothing(), rows),
                (upsert, None),
                (sa.update(model).where(self._condition()).values(changes), None),
                (sa.update(model).where(self._condition()).values(changes).returning(model.id), None),
                (sa.update(model.__table__).where(model.id == sa.bindparam("key")).values(changes), [{"key": 1}] * 2),
                (sa.delete(model).where(self._condition()), None),
                (sa.text("delete from thing where id = :id and '%' <> :mark"), {"id": key, "mark": "x"}),
            ]
        )

    def _column(self, kind):
        make, values, _ = KINDS[kind]
        extras = [{}, {}, {"default": self.random.choice(values)}, {"onupdate": self.random.choice(values)}]
        name = self.random.choice([kind, f"Odd {kind}"])
        return sa.Column(
            name, make(), nullable=self.random.random() >= self._share_not_null, **self.random.choice(extras)
        )

    def _expression(self, kind, value):
        return self.random.choice([value, *KINDS[kind][2](getattr(self.model, kind))])

    def _condition(self):
        [(kind, value)], key = self.values(self.kinds[:1]).items(), self.model.id
        by_id, equal = key == self.random.choice(IDS), getattr(self.model, kind) == value
        latest = key == sa.select(sa.func.max(orm.aliased(self.model).id)).scalar_subquery()
        return self.random.choice([by_id, by_id, key.in_(self.random.sample(IDS, 2)), equal, by_id & ~equal, latest])


def engine_for(connection, driver):
    info, zone = connection.info, "Europe/Oslo"
    url = f"postgresql+{driver}://postgres@127.0.0.1:{info.port}/{info.dbname}"
    if driver == "asyncpg":
        return create_async_engine(url, connect_args={"server_settings": {"timezone": zone}})
    return sa.create_engine(url, connect_args={"options": f"-c timezone={zone}"})


def create_tables(twins, model):
    for connection in (twins.batched, twins.alone):
        model.metadata.create_all(engine := engine_for(connection, "psycopg"))
        engine.dispose()


async def finished(result):
    return await result if inspect.isawaitable(result) else result


async def compare_statements(twins, seed, driver):
    case, failures = Generated(seed), []
    create_tables(twins, case.model)
    engines = [engine_for(connection, driver) for connection in (twins.batched, twins.alone)]
    ours, own = map(AsyncSession if driver == "asyncpg" else orm.Session, engines)
    db = (AsyncProducer if driver == "asyncpg" else Producer)(twins.stack.queue_url)
    for _ in range(30):
        statement, params = case.statement()
        ending, background = case.random.choice(["commit"] * 5 + ["rollback"]), case.random.random() < 0.5
        try:
            await finished(own.execute(statement, params))
        except sa.exc.DBAPIError as error:
            failures += [error.orig] * (ending == "commit")
            await finished(own.rollback())
        await finished(queued(ours, db, background=background).execute(statement, params))
        for session in (own, ours):
            await finished(getattr(session, ending)())
    await finished(db.flush(60, check=False))
    for each in (db.close, ours.close, own.close, *[engine.dispose for engine in engines]):
        await finished(each())
    twins.assert_agree(failures)
    return Counter(failures=len(failures), rows=len(twins.alone.execute("table thing").fetchall()))


@pytest.mark.parametrize(
    "driver", ["psycopg", *(pytest.param(each, marks=pytest.mark.long) for each in ("psycopg2", "asyncpg"))]
)
@pytest.mark.parametrize("twins", ["redis", pytest.param("postgres", marks=pytest.mark.long)], indirect=True)
def test_queued_leaves_the_tables_as_the_session_does(twins, driver):
    offset = len(driver) + len(twins.stack.queue)
    counts = twins.each_seed(lambda seed: asyncio.run(compare_statements(twins, seed, driver)), offset)
    assert counts["failures"] and counts["rows"] and twins.recorder.rows


def test_an_instance_is_stored_as_its_session_stores_it_or_refused(twins):
    def step(case, db, ours, own):
        model, changes, key = case.model, case.values(), case.random.choice(IDS)
        [mine, theirs] = [session.get(model, key) for session in (ours, own)]
        way = case.random.choice(["upsert", "insert"] if mine is None else ["upsert", "update", "merge", "delete"])
        if mine is None or way == "merge":
            mine, theirs = model(id=key, **changes), model(id=key, **changes)
        for instance in (mine, theirs):
            for name, value in changes.items():
                setattr(instance, name, value)
        getattr(db, "upsert" if way == "merge" else way)(model, mine, *[mine] * (way == "update"))
        own.delete(theirs) if way == "delete" else own.merge(theirs)

    def run(seed):
        # An upsert proposes a whole row, where a merge that finds its row needs only a part of one.
        case, failures, counts = Generated(seed, share_not_null=0), [], Counter()
        create_tables(twins, case.model)
        engines = [
            sa.create_engine(f"postgresql+psycopg:///?{each.info.dsn.replace(' ', '&')}", poolclass=sa.NullPool)
            for each in (twins.batched, twins.alone)
        ]
        for _ in range(20):
            with orm.Session(engines[0]) as ours, orm.Session(engines[1], autoflush=False) as own:
                try:
                    step(case, db, ours, own)
                    counts["stored"] += 1
                    own.commit()
                except InvalidWrite:
                    counts["refused"] += 1
                except sa.exc.DBAPIError as error:
                    failures.append(error.orig)
            db.flush(60, check=False)
        twins.assert_agree(failures)
        return counts

    db = twins.stack.producer()
    counts = twins.each_seed(run, offset=0)
    assert counts["stored"] > counts["refused"] > 0
