"""Random messages for which every order that the promises allow has one and the same result.

The promises allow three departures from the order accepted. Each is made harmless here, so that the comparison
with serial execution can be exact.

1. A row write may overtake other producers' bulk writes and calls, and what waits behind those. So may its own
   producer's earlier bulk writes that it waits for. So rows belong to tenants, and a message stays within one
   tenant. Before a producer sends, it waits for what could then be overtaken in the same tenant, as an application
   calls `flush()` before handing over. Counters and tallies belong to no tenant, because increments commute.
2. A child that was sent before its parent may still find it. Such messages are left out.
3. Tables that nothing connects may commit in either order, which cannot show in the final tables.

A foreign key that is added in mid-flight applies to a write according to when the write runs. So the messages
that are sent before the migration are ones that the key makes no difference to.
"""

from dataclasses import dataclass
from itertools import count

from order.schema import COLUMNS, CONNECTED, ORDERS_TO_PRODUCTS, TENANT_STRIDE, UNREADABLE_FUNCTIONS
from order.serial import SerialRun
from order.writes import Message, Write, insert

PRODUCERS = ("ann", "bob", "cy")
# A tenant's first ids have rows already.
TENANTS, FIRST_ROWS = (1, 2, 3), 2
# A key is of no more interest once a write has committed under it, so only neighbouring messages share one.
MESSAGES_PER_KEY = 4


@dataclass(frozen=True)
class Mix:
    """What a workload is drawn from. An item that is listed twice is twice as likely."""

    statements: tuple[str, ...]
    """Each is an operation, a table and the columns that it sets, such as "update orders n"."""
    kinds: tuple[str, ...] = ("row", "row", "row", "row", "bulk", "bulk", "transaction", "call")
    bulk_statements: tuple[str, ...] = ()
    """If there are any, bulk messages are drawn from these instead."""
    messages: int = 24
    most_producers: int = 3
    ids_per_tenant: int = 4
    keyed_share: float = 0.15
    keyed_operations: tuple[str, ...] = ("insert", "upsert", "update", "increment", "delete")
    batch_rows: tuple[int, ...] = (1, 2, 3, 5, 8, 100)
    send_chance: float = 1
    """The share of rounds in which producers send. If it is low, work often finishes between two messages."""
    trouble_chances: tuple[float, ...] = (0, 0, 0.05, 0.2)
    """A run draws from these its chance of a setback in each round, and its chance of a pause or resumption."""
    migrates: bool = False
    """Whether the foreign key from orders to products is added in mid-flight."""
    locks_rows: bool = False


class Workload:
    def __init__(self, mix, random):
        self.mix, self._random, self._numbers = mix, random, count(1)
        self._tenants = TENANTS[: random.choice([1, 1, 2, 3])]
        self._producers = PRODUCERS[: random.randint(1, mix.most_producers)]
        self.inserts = [write for tenant in self._tenants for write in _first_rows(tenant)]
        messages = [self._message(index) for index in range(mix.messages)]
        early_count = random.randrange(mix.messages // 2) if mix.migrates else 0
        early = [message for message in messages[:early_count] if not any(map(_meets_new_key, message.writes))]
        self.messages = _without_early_children(self.inserts, early + messages[early_count:])
        self.before_migration = [message for message in self.messages if message in early]

    def _message(self, index):
        random = self._random
        producer, kind = random.choice(self._producers), random.choice(self.mix.kinds)
        # A producer mostly keeps to a tenant of its own, or it would spend its time waiting for the others.
        home = self._tenants[self._producers.index(producer) % len(self._tenants)]
        tenant = home if random.random() < 0.8 else random.choice(self._tenants)
        writes = tuple(self._write(statement, tenant) for statement in self._statements(kind))
        may_have_key = kind in ("row", "transaction") and writes[0].operation in self.mix.keyed_operations
        is_keyed = may_have_key and random.random() < self.mix.keyed_share
        key = f"{tenant}/{index // MESSAGES_PER_KEY}" if is_keyed else None
        return Message(producer, kind, writes, key)

    def _statements(self, kind):
        random, mix = self._random, self.mix
        if kind == "bulk":
            return [random.choice(mix.bulk_statements or mix.statements)] * random.randint(1, 5)
        return random.choices(mix.statements, k=random.randint(2, 3) if kind == "transaction" else 1)

    def _write(self, statement, tenant):
        operation, table, *columns = statement.split()
        values = {column: self._value(column, tenant) for column in columns}
        return Write(operation, table, self._id(tenant), values)

    def _value(self, column, tenant):
        if column == "n":
            return next(self._numbers)
        # Most references are to the rows that a tenant starts with, so that most children find their parents.
        if column != "code" and self._random.random() < 0.7:
            return tenant * TENANT_STRIDE + self._random.randrange(FIRST_ROWS)
        return self._id(tenant)

    def _id(self, tenant):
        return tenant * TENANT_STRIDE + self._random.randrange(self.mix.ids_per_tenant)


def must_wait(message, unfinished):
    """Whether the producer has to hold the message back, because it would let work in one tenant change places."""
    if not message.is_row_lane:
        return False
    queued = [*unfinished, message]
    others = [each for each in queued if each.producer != message.producer]
    slow = [each for each in others if not all(older.is_row_lane for older in _with_own_earlier(each, queued))]
    return any(
        queued.index(older) < queued.index(newer) and _tenants_of(older) & _tenants_of(newer)
        for newer in _with_own_earlier(message, queued)
        if newer.kind != "call"
        for older in slow
    )


def _with_own_earlier(message, queued):
    """The message, and the earlier ones of its producer that it may wait for, directly or through each other."""
    found, tables = [message], _connected_tables(message)
    for older in reversed(queued[: queued.index(message)]):
        if older.producer == message.producer and tables & _connected_tables(older):
            found.append(older)
            tables |= _connected_tables(older)
    return found


def _connected_tables(message):
    if message.kind == "call" and message.tables[0] in UNREADABLE_FUNCTIONS:
        return set(COLUMNS)
    return set(message.tables).union(*(group for group in CONNECTED if group.intersection(message.tables)))


def _tenants_of(message):
    if message.key is None and {"counters", "tallies"}.issuperset(message.tables):
        return set()
    return {write.id // TENANT_STRIDE for write in message.writes}


def _first_rows(tenant):
    first = tenant * TENANT_STRIDE
    for id in range(first, first + FIRST_ROWS):
        yield insert("accounts", id, code=id, n=0)
        yield insert("orders", id, account=id, product=id, n=0)
        yield insert("lines", id, order=id, n=0)
        for table in ("products", "shops", "totals", "counters", "tallies"):
            yield insert(table, id, n=0)


def _meets_new_key(write):
    key = ORDERS_TO_PRODUCTS
    if write.table == key.parent:
        return write.operation == "delete"
    is_first_row = write.values.get(key.column, 0) % TENANT_STRIDE < FIRST_ROWS
    return write.table == key.child and not is_first_row


def _without_early_children(inserts, messages):
    """Leave out each message that fails for want of a parent which a later message may create."""
    while True:
        early = [
            message
            for message, parent in SerialRun(inserts, messages).missing_parents
            if _may_create(messages[messages.index(message) + 1 :], parent)
        ]
        if not early:
            return messages
        messages = [message for message in messages if message not in early]


def _may_create(messages, place):
    writes = [write for message in messages for write in message.writes]
    return any(write.operation in ("insert", "upsert") and (write.table, write.id) == place for write in writes)
