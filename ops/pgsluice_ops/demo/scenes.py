"""What the demo sends. Each scene knows its writes, their plain SQL, and the rows they must leave."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any

from pgsluice import Producer

PRODUCTS = 100
FULL_STOCK = 1_000_000
POSTS, LOCKED_POST = 20, 0
LIKE = "update posts set likes = greatest(likes + %s, 0), seen = now() where id = %s"

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[object]]


@dataclass(frozen=True)
class Scene:
    title: str
    method: str
    actions: Sequence[Any]
    """What happens in the shop. One action is `writes_per_action` writes."""
    send: Callable[[Producer, Iterable[Any]], object]
    statements: Callable[[Any], list[Statement]]
    """One action as plain SQL, a statement for each write."""
    expected: dict[str, list[Row]]
    """Queries, and the rows that each must return afterwards, in any order."""
    writes_per_action: int = 1


def scenes(scale: float) -> list[Scene]:
    random = Random(0)
    sizes = ((likes, 50_000), (checkouts, 10_000), (page_views, 50_000), (carts, 50_000), (events, 200_000))
    return [scene(random, max(1, round(size * scale))) for scene, size in sizes]


def likes(random: Random, count: int) -> Scene:
    """An application's own SQL, unchanged, on a few hot rows."""
    votes = [(random.choice((1, 1, -1)), random.randrange(LOCKED_POST + 1, POSTS)) for _ in range(count)]
    totals = dict.fromkeys(range(POSTS), 0)
    for vote, post in votes:
        totals[post] = max(totals[post] + vote, 0)

    def send(db: Producer, votes: Iterable[tuple[int, int]]) -> None:
        quick = db.background()
        for vote in votes:
            quick.execute(LIKE, vote)

    expected: dict[str, list[Row]] = {"select id, likes from posts": list(totals.items())}
    return Scene("Likes", "execute", votes, send, lambda vote: [(LIKE, vote)], expected)


def checkouts(random: Random, count: int) -> Scene:
    orders = [(number, random.randrange(PRODUCTS)) for number in range(count)]
    sold = Counter(product for _, product in orders)

    def send(db: Producer, orders: Iterable[tuple[int, int]]) -> None:
        quick = db.background()
        for number, product in orders:
            with quick.transaction() as tx:
                order = tx.insert("orders", {"number": number})
                tx.insert("items", {"order_id": order["id"], "product_id": product})
                tx.increment("products", {"stock": -1}, where={"id": product})

    def statements(order: tuple[int, int]) -> list[Statement]:
        number, product = order
        return [
            ("begin", ()),
            ("insert into orders (number) values (%s)", [number]),
            ("insert into items values (lastval(), %s)", [product]),
            ("update products set stock = stock - 1 where id = %s", [product]),
            ("commit", ()),
        ]

    expected: dict[str, list[Row]] = {
        "select number, product_id from orders left join items on order_id = id": list(orders),
        "table products": [(product, FULL_STOCK - sold[product]) for product in range(PRODUCTS)],
    }
    return Scene("Checkouts", "transaction", orders, send, statements, expected, writes_per_action=3)


def page_views(random: Random, count: int) -> Scene:
    pages = [f"/products/{int(random.paretovariate(0.7)) % 1000}" for _ in range(count)]

    def send(db: Producer, pages: Iterable[str]) -> None:
        quick = db.background()
        for page in pages:
            quick.increment("page_views", {"hits": 1}, where={"page": page}, create=True)

    add = "insert into page_views values (%s, 1) on conflict (page) do update set hits = page_views.hits + 1"
    expected: dict[str, list[Row]] = {"table page_views": list(Counter(pages).items())}
    return Scene("Page views", "increment", pages, send, lambda page: [(add, [page])], expected)


def carts(random: Random, count: int) -> Scene:
    """Customers change their carts several times, and sometimes empty them: order matters."""
    changes = [
        (
            random.randrange(count // 3 + 1),
            Decimal(random.randrange(1, 50_000)) / 100 if random.random() < 0.9 else None,
        )
        for _ in range(count)
    ]

    def send(db: Producer, changes: Iterable[tuple[int, Decimal | None]]) -> None:
        with db.buffered() as buffer:
            for customer, total in changes:
                if total is None:
                    buffer.delete("carts", where={"customer_id": customer})
                else:
                    buffer.upsert("carts", {"customer_id": customer, "total": total})

    def statements(change: tuple[int, Decimal | None]) -> list[Statement]:
        customer, total = change
        if total is None:
            return [("delete from carts where customer_id = %s", [customer])]
        put = "insert into carts values (%s, %s) on conflict (customer_id) do update set total = excluded.total"
        return [(put, change)]

    left: list[Row] = [(customer, total) for customer, total in dict(changes).items() if total is not None]
    return Scene("Carts", "upsert, delete", changes, send, statements, {"table carts": left})


def events(random: Random, count: int) -> Scene:
    start, kinds = datetime.now(UTC), ("search", "view", "click", "share")
    rows = [
        {
            "id": n,
            "customer_id": random.randrange(10_000),
            "kind": random.choice(kinds),
            "at": start + timedelta(milliseconds=n),
        }
        for n in range(count)
    ]
    return Scene(
        "Events",
        "insert_many",
        rows,
        lambda db, rows: db.insert_many("events", rows),
        lambda row: [("insert into events values (%s, %s, %s, %s)", list(row.values()))],
        {"table events": [tuple(row.values()) for row in rows]},
    )
