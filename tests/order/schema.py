"""The model's tables. Every column is an integer, and every table's primary key is `id`.

accounts <--cascade-- orders --restrict--> products        counters
                        ^
                        +--cascade-- lines

shops <--restrict-- sales, refunds, whose triggers both rewrite a row of `totals`

visits, which has the same trigger, but no foreign key that joins it to them
"""

from typing import NamedTuple


class ForeignKey(NamedTuple):
    child: str
    column: str
    parent: str
    cascades: bool


COLUMNS = {
    "accounts": ("id", "code", "n"),
    "products": ("id", "n"),
    "orders": ("id", "account", "product", "n"),
    "lines": ("id", "order", "n"),
    "shops": ("id", "n"),
    "sales": ("id", "shop", "n"),
    "refunds": ("id", "shop", "n"),
    "visits": ("id", "shop", "n"),
    "totals": ("id", "n"),
    "counters": ("id", "n"),
}
UNIQUE_COLUMNS = {"accounts": ("code",)}

ORDERS_TO_PRODUCTS = ForeignKey("orders", "product", "products", cascades=False)
FOREIGN_KEYS = (
    ForeignKey("orders", "account", "accounts", cascades=True),
    ORDERS_TO_PRODUCTS,
    ForeignKey("lines", "order", "orders", cascades=True),
    ForeignKey("sales", "shop", "shops", cascades=False),
    ForeignKey("refunds", "shop", "shops", cascades=False),
)

# The trigger fires after an insert. The service reads this text, and `Transaction` in database.py acts it out.
TRIGGERED = ("sales", "refunds", "visits")
TRIGGER_SOURCE = """
    declare seen int := (select n from totals where id = new.shop);
    begin update totals set n = seen * 2 + new.n where id = new.shop; return null; end"""
