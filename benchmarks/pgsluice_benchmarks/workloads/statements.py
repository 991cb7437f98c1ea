"""An application's own SQL, which is the same whether it is queued or run directly."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM

Write = tuple[Any, int]
"""An amount, and a post."""


class Query(NamedTuple):
    text: str
    posts: int
    """How many different ones it is sent for."""
    total_sql: str
    """It gives the sum of each amount times its post."""
    amounts: tuple[Any, ...] = (1, 2, 3)


_LIKES = "select sum(likes::int8 * id) from {schema}.posts"
CONDITIONAL_UPDATE = Query(
    """update {schema}.posts set likes = likes + %s, seen = now()
       where id = %s and not is_hidden and (seen is null or seen < now() + interval '1 minute')""",
    20_000,
    _LIKES,
)
INSERT_WITH_LOOKUP = Query(
    "insert into {schema}.views (seconds, post) select %s, id from {schema}.posts where code = 'post-' || %s",
    20_000,
    "select sum(seconds::int8 * post) from {schema}.views",
)
# This is what Django makes of `filter(pk=…).update(likes=F("likes") + …)`.
DJANGO_INCREMENT = Query(
    'UPDATE {schema}."posts" SET "likes" = ("posts"."likes" + %s) WHERE "posts"."id" = %s', 100, _LIKES
)
# These floats are whole, so the total does not depend on how senders interleave.
FLOAT_WITH_FLOOR = Query(
    "update {schema}.posts set score = greatest(score + %s, 0) where id = %s",
    100,
    "select sum(score::numeric * id) from {schema}.posts",
    (1.0, 2.0, 5.0),
)


@dataclass(frozen=True)
class Statements:
    count: int
    query: Query

    def create(self, scratch: Scratch) -> None:
        scratch.connection.execute(
            f"""create table {scratch.schema}.posts (
                    id integer primary key, code text unique, likes integer not null default 0 check (likes >= 0),
                    score float8 not null default 0, seen timestamptz, is_hidden boolean default false) {NO_AUTOVACUUM};
                create table {scratch.schema}.views (
                    id bigserial primary key, post integer, seconds integer, at timestamptz default now())
                    {NO_AUTOVACUUM};
                insert into {scratch.schema}.posts select g, 'post-' || g from generate_series(1, 20000) g;
                analyze {scratch.schema}.posts"""
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Write]:
        chance, query = random.Random(1), self.query
        writes = [(chance.choice(query.amounts), chance.randint(1, query.posts)) for _ in range(self.count)]
        return iter(writes[part::parts])

    def send_one(self, db: Producer, schema: str, write: Write) -> None:
        db.execute(*self.statement(schema, write))

    def statement(self, schema: str, write: Write) -> tuple[str, tuple[Any, ...]]:
        return self.query.text.replace("{schema}", schema), write

    def check(self, scratch: Scratch) -> int:
        total = sum(amount * post for amount, post in self.writes())
        scratch.expect("the total", self.query.total_sql.replace("{schema}", scratch.schema), (total,))
        return 0
