"""A clone that has followed by logical replication has the same identity as its source, and other transaction ids."""

from faults.topologies import own_postgres, postgres_copy
from support import Stack, eventually
from support.stack import _execute

DDL = "create table orders (id int primary key, status text); insert into orders values (1, 'new'), (2, 'new')"


def test_a_retry_on_the_clone_does_not_compare_ids_across_the_two_histories():
    with own_postgres(wal_level="logical") as source, Stack(source, DDL, queue="postgres") as stack:
        db = stack.producer()
        db.update("orders", {"staus": "paid"}, where={"id": 2})
        stack.drain()
        with postgres_copy(source) as clone:
            url = clone.start().url_for(stack.database)
            stack.sql("create publication moving for table orders, pgsluice.failed, pgsluice.witnesses")
            following = f"connection '{stack.database_url}' publication moving with (copy_data = false)"
            _execute(url, f"create subscription moving {following}")
            stack.sql("do $$ begin for i in 1..500 loop perform txid_current(); commit; end loop; end $$")
            db.update("orders", {"staus": "paid"}, where={"id": 1})
            stack.drain()
            stack.sql("update orders set status = 'refunded' where id = 1")
            eventually(lambda: _execute(url, "select 1 from orders where status = 'refunded'"), "it has followed")
            _execute(url, "drop subscription moving")
            on_clone = ("--database-url", url, "--queue-url", url)
            stack.cli("failed", "retry", "--all", "--rename", "staus=status", *on_clone, check=False)
            assert _execute(url, "select status from orders order by id") == [("refunded",), ("paid",)]
