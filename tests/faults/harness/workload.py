"""How each kind of write is sent, and how it is found again."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from faults.harness.history import ROWS_PER_TRANSACTION, UPDATED_KEYS, Found, Kind, Write
from faults.harness.proxy import MARKER

CLIENTS = 7
# Clients share each counter. Their 21 octal digits fit in a bigint.
DIGITS_PER_CLIENT = 3
TAG = re.compile(rf"{MARKER}(\w+):(\d+):(\d+)")
TABLE_OF = {
    Kind.INSERT: "log",
    Kind.UPDATE: "updates",
    Kind.TRANSACTION: "orders",
    Kind.CALL: "calls",
}
TABLES = f"""
    {Path(__file__).with_name("tables.sql").read_text()}
    insert into registers
    select * from generate_series(0, {CLIENTS - 1}) producer, generate_series(0, {UPDATED_KEYS - 1}) key;
"""


def send_one(db, write, key=None):
    """`db` is a producer, a buffer or the result of `using()`. Returns the receipt."""
    match write.kind:
        case Kind.INSERT:
            return db.insert("log", _row(write), idempotency_key=key)
        case Kind.INCREMENT:
            counter, digit = _place(write)
            return db.increment(
                "counters", {"total": 8**digit}, where={"id": counter}, create=True, idempotency_key=key
            )
        case Kind.UPDATE:
            where = {"producer": write.producer, "key": write.key}
            return db.update(
                "registers", {"number": write.number, "tag": _tag(write)}, where=where, idempotency_key=key
            )
        case Kind.UPSERT:
            return db.upsert("latest", _keyed_row(write), idempotency_key=key)
        case Kind.CALL:
            return db.call("record_call", _row(write), idempotency_key=key)
    with db.transaction(idempotency_key=key) as tx:
        order = tx.insert("orders", _row(write))
        for _ in range(ROWS_PER_TRANSACTION - 1):
            tx.insert("items", {"order_id": order["id"], "producer": write.producer, "number": write.number})
    return tx.receipt


def send_many(db, writes):
    match writes[0].kind:
        case Kind.INSERT:
            return db.insert_many("log", map(_row, writes))
        case Kind.UPDATE:
            return db.update_many("registers", map(_keyed_row, writes))
        case Kind.UPSERT:
            return db.upsert_many("latest", map(_keyed_row, writes))
    raise ValueError(f"{writes[0].kind} has no bulk form")


def is_visible(connection, write):
    if write.kind == Kind.INCREMENT:
        counter, digit = _place(write)
        query, values = "select from counters where id = %s and (total >> %s) & 7 > 0", [counter, 3 * digit]
    elif write.kind == Kind.UPSERT:
        query = "select from latest where producer = %s and key = %s and number >= %s"
        values = [write.producer, write.key, write.number]
    else:
        query = f"select from {TABLE_OF[write.kind]} where producer = %s and number = %s"
        values = [write.producer, write.number]
    return connection.execute(query, values).rowcount > 0


def read_back(sql):
    """`sql` runs a query and returns its rows."""

    def writes(kind, source):
        return [Write(kind, *row) for row in sql(f"select producer, number from {source}")]

    found = Found(
        applied=Counter(_increments(sql("select id, total from counters"))),
        updates_in_order=writes(Kind.UPDATE, "updates order by position"),
        last_upserts=writes(Kind.UPSERT, "latest"),
        transaction_rows=defaultdict(list),
        witnessed={Write(Kind(kind), *numbers) for kind, *numbers in sql("table witnesses")},
    )
    for kind, table in TABLE_OF.items():
        found.applied.update(writes(kind, table))
    for table in ("orders", "items"):
        for producer, number, xact in sql(f"select producer, number, xact from {table}"):
            found.transaction_rows[Write(Kind.TRANSACTION, producer, number)].append(xact)
    for (failure,) in sql("select failure::text from pgsluice.failed failure"):
        if tag := TAG.search(failure):
            found.failed[Write(Kind(tag[1]), int(tag[2]), int(tag[3]))] += 1
        else:
            found.other_failures.append(failure)
    return found


def _tag(write):
    return f"{MARKER}{write.kind}:{write.producer}:{write.number}{' bad' if write.is_bad else ''}"


def _row(write):
    return {"producer": write.producer, "number": write.number, "tag": _tag(write)}


def _keyed_row(write):
    return _row(write) | {"key": write.key}


def _place(write):
    counter, offset = divmod(write.number, DIGITS_PER_CLIENT)
    return counter, write.producer * DIGITS_PER_CLIENT + offset


def _increments(counters):
    for counter, total in counters:
        for digit, times in enumerate(reversed(f"{total:o}")):
            producer, offset = divmod(digit, DIGITS_PER_CLIENT)
            yield from [Write(Kind.INCREMENT, producer, counter * DIGITS_PER_CLIENT + offset)] * int(times)
