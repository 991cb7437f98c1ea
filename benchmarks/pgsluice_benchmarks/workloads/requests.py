"""A web request that inserts an event, stamps its user and adds to a bill, written in three ways."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.servers import Connection
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM

USERS, ACCOUNTS = 1000, 50
START = datetime(2030, 1, 1, tzinfo=UTC)
# The hand-written batcher commits this often, which is about how long pgsluice keeps a write waiting.
BATCH_SECONDS = 0.1


class Request(NamedTuple):
    id: str
    user: int
    account: int
    path: str
    cents: int
    at: datetime


@dataclass(frozen=True)
class Requests:
    count: int

    def create(self, scratch: Scratch) -> None:
        scratch.connection.execute(
            f"""create table {scratch.schema}.events (
                    id bigserial primary key, user_id integer, path text, at timestamptz) {NO_AUTOVACUUM};
                create table {scratch.schema}.users (
                    id integer primary key, name text, last_seen timestamptz) {NO_AUTOVACUUM};
                create table {scratch.schema}.bills (account integer primary key, cents bigint) {NO_AUTOVACUUM};
                insert into {scratch.schema}.users select g, 'user ' || g from generate_series(1, {USERS}) g;
                insert into {scratch.schema}.bills select g, 0 from generate_series(0, {ACCOUNTS - 1}) g"""
        )

    def __iter__(self) -> Iterator[Request]:
        chance = random.Random(1)
        for number in range(self.count):
            user, at = chance.randint(1, USERS), START + timedelta(seconds=number)
            yield Request(f"r-{number}", user, user % ACCOUNTS, f"/pages/{chance.randrange(500)}", number % 7, at)

    def check(self, scratch: Scratch) -> None:
        requests = list(self)
        latest = {each.user: (each.at - START) // timedelta(seconds=1) for each in requests}
        query = f"""select (select sum(user_id) from {scratch.schema}.events),
            (select sum(id * extract(epoch from last_seen - '{START}')) from {scratch.schema}.users),
            (select sum(account * cents) from {scratch.schema}.bills)"""
        events, bills = sum(each.user for each in requests), sum(each.account * each.cents for each in requests)
        scratch.expect("the requests", query, (events, sum(user * at for user, at in latest.items()), bills))


class Way(Protocol):
    def serve(self, request: Request) -> None: ...

    def finish(self) -> None:
        """Return once all is committed."""


class Directly:
    """Three prepared autocommit statements."""

    def __init__(self, connection: Connection, schema: str) -> None:
        self._cursor = connection.cursor()
        self._event = f"insert into {schema}.events (user_id, path, at) values (%s, %s, %s)"
        self._user = f"update {schema}.users set last_seen = %s where id = %s"
        self._bill = f"update {schema}.bills set cents = cents + %s where account = %s"

    def serve(self, request: Request) -> None:
        self._cursor.execute(self._event, (request.user, request.path, request.at), prepare=True)
        self._cursor.execute(self._user, (request.at, request.user), prepare=True)
        self._cursor.execute(self._bill, (request.cents, request.account), prepare=True)

    def finish(self) -> None:
        """Each has been."""


class Queued:
    def __init__(self, db: Producer, schema: str) -> None:
        self._db = db.background()
        self._events, self._users, self._bills = (f"{schema}.{table}" for table in ("events", "users", "bills"))

    def serve(self, request: Request) -> None:
        db = self._db.with_tags({"request": request.id})
        db.insert(self._events, {"user_id": request.user, "path": request.path, "at": request.at})
        db.update(self._users, {"last_seen": request.at}, where={"id": request.user})
        db.increment(self._bills, {"cents": request.cents}, where={"account": request.account})

    def finish(self) -> None:
        self._db.flush()


class BatchedByHand:
    """It merges in Python, and promises nothing: a crash or one bad row loses the whole batch."""

    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection, self._due_at = connection, time.monotonic() + BATCH_SECONDS
        self._requests: list[Request] = []
        self._sql = f"""with event as (insert into {schema}.events (user_id, path, at)
                select * from unnest(%b::int[], %b::text[], %b::timestamptz[])),
            seen as (update {schema}.users set last_seen = at
                from unnest(%b::int[], %b::timestamptz[]) as given (user_id, at) where id = user_id)
            update {schema}.bills set cents = cents + amount
            from unnest(%b::int[], %b::bigint[]) as given (id, amount) where account = id"""

    def serve(self, request: Request) -> None:
        self._requests.append(request)
        if time.monotonic() >= self._due_at:
            self.finish()

    def finish(self) -> None:
        requests, self._requests, bills = self._requests, [], Counter[int]()
        seen = {each.user: each.at for each in requests}
        for each in requests:
            bills[each.account] += each.cents
        events = [each.user for each in requests], [each.path for each in requests], [each.at for each in requests]
        merged = list(seen), list(seen.values()), list(bills), list(bills.values())
        self._connection.execute(self._sql, (*events, *merged))
        self._due_at = time.monotonic() + BATCH_SECONDS
