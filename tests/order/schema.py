"""The model's tables. Every value is an integer, and every table's primary key is `id`.

accounts <--cascade-- orders --restrict--> products        counters
                        ^
                        +--cascade-- lines

shops <--restrict-- sales, refunds, whose triggers both rewrite a row of `totals`

visits, which has the same trigger, but no foreign key that joins it to them. Its writes need a transaction each

events, tickets, whose `serial` comes from a sequence. Only for events may the service draw it, and `at` is now()

tallies, whose trigger sets `stamp` to the time at which the transaction began

Each table also has a function, which makes one write to it. The service cannot read that of `lines`.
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
    "events": ("id", "serial", "at", "n"),
    "tickets": ("id", "serial", "n"),
    "tallies": ("id", "stamp", "n"),
}
SERVICE_MAY_DRAW = ("events",)
UNREADABLE_FUNCTIONS = ("lines",)
# No foreign key or trigger joins a table in one of these to a table outside it.
CONNECTED = ({"accounts", "products", "orders", "lines"}, {"shops", "sales", "refunds", "visits", "totals"})
# In every table, tenant 1 has ids from 10 on, tenant 2 from 20 on, and so on. workload.py says what tenants are for.
TENANT_STRIDE = 10
UNIQUE_COLUMNS = {"accounts": ("code",)}

ORDERS_TO_PRODUCTS = ForeignKey("orders", "product", "products", cascades=False)
FOREIGN_KEYS = (
    ForeignKey("orders", "account", "accounts", cascades=True),
    ORDERS_TO_PRODUCTS,
    ForeignKey("lines", "order", "orders", cascades=True),
    ForeignKey("sales", "shop", "shops", cascades=False),
    ForeignKey("refunds", "shop", "shops", cascades=False),
)

# The service reads these texts, and `Transaction` in database.py acts them out.
TRIGGERED = ("sales", "refunds", "visits")
_ADD_TO_TOTAL = """
    declare seen int := (select n from totals where id = new.shop);
    begin update totals set n = seen * 2 + new.n where id = new.shop; {} return null; end"""
TRIGGER_SOURCES = {
    "sales": _ADD_TO_TOTAL.format(""),
    "refunds": _ADD_TO_TOTAL.format(""),
    "visits": _ADD_TO_TOTAL.format("notify visitors;"),
    "tallies": "begin new.stamp := now(); return new; end",
}


def function_source(table):
    """The service needs to learn from it only which table is written, and that it may be in any way."""
    writes = f"insert into {table} default values; update {table} set id = $1, n = $1; delete from {table}"
    return "begin execute $1; end" if table in UNREADABLE_FUNCTIONS else f"begin {writes}; end"
