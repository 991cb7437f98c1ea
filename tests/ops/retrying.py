"""What the tests of retries share."""

import pytest

from support.code import trigger

ORDERS = "create table orders (id int primary key, total int check (total >= 0), status text);"
# This gives each write a transaction of its own.
AUDITED = "create table audit (at bigint);" + trigger(
    "after insert or update or delete", "orders", "insert into audit values (txid_current()); return null"
)
REPAIR = "alter table orders drop constraint orders_total_check"
WAYS = pytest.mark.parametrize("code", ["", AUDITED], ids=["batched", "a transaction each"])


def retry(op, *options, code=0):
    return op("failed", "retry", "--all", "--yes", *options, code=code).stdout


def orders(op):
    return op.sql("select * from orders order by id")


def reasons(op):
    return [code for (code,) in op.sql("select retry_sqlstate from pgsluice.failed order by id")]
