"""An order and three items in a transaction, then an update of the order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM, Style
from pgsluice_benchmarks.workloads.readings import Row

Order = tuple[Row, list[Row]]

ITEMS_PER_ORDER = 3
PRICE = Decimal("9.50")


@dataclass(frozen=True)
class Orders:
    count: int
    style: Style = "single"

    def create(self, scratch: Scratch) -> None:
        scratch.connection.execute(
            f"create table {scratch.schema}.orders (id bigint primary key, customer integer, status text,"
            f" total numeric(10, 2), placed_at timestamptz) {NO_AUTOVACUUM};"
            f"create table {scratch.schema}.items (id bigint primary key,"
            f" order_id bigint references {scratch.schema}.orders, sku text, quantity integer,"
            f" price numeric(10, 2)) {NO_AUTOVACUUM}"
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Order]:
        return map(_order, range(part, self.count, parts))

    def send(self, db: Producer, schema: str, writes: Iterable[Order]) -> None:
        orders, items = f"{schema}.orders", f"{schema}.items"
        for order, lines in writes:
            with db.transaction() as tx:
                tx.insert(orders, order)
                for line in lines:
                    tx.insert(items, line)
            db.update(orders, {"status": "paid"}, where={"id": order["id"]})

    def check(self, scratch: Scratch) -> int:
        scratch.expect(
            "orders, and those that are paid and equal the sum of their items",
            "select count(*), count(*) filter (where status = 'paid' and total = amount)"
            f" from {scratch.schema}.orders left join (select order_id as id, sum(quantity * price) as amount"
            f" from {scratch.schema}.items group by 1) amounts using (id)",
            (self.count, self.count),
        )
        return 0


def _order(number: int) -> Order:
    items = [
        {"id": key, "order_id": number, "sku": f"sku-{key % 100}", "quantity": 1 + key % 4, "price": PRICE}
        for key in range(number * ITEMS_PER_ORDER, (number + 1) * ITEMS_PER_ORDER)
    ]
    total = PRICE * sum(item["quantity"] for item in items)  # type: ignore[misc]
    placed_at = datetime.fromtimestamp(number, UTC)
    return {
        "id": number,
        "customer": number % 1000,
        "status": "new",
        "total": total,
        "placed_at": placed_at,
    }, items
