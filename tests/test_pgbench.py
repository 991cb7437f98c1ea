"""pgbench's schema and standard transaction: a workload that was not designed for pgsluice.

At full size: TEST_PGBENCH_SCALE=10 TEST_PGBENCH_TRANSACTIONS=100000 pytest tests/test_pgbench.py --timeout=0
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from pgsluice_ops.servers import postgres_program

SCALE = os.environ.get("TEST_PGBENCH_SCALE", "1")
TRANSACTIONS = int(os.environ.get("TEST_PGBENCH_TRANSACTIONS", "800"))
PRODUCERS = 4

# Prints the sum of the amounts that it sent.
PRODUCER = """
import datetime, random, sys
from pgsluice import Producer

seed, scale, count = map(int, sys.argv[1:4])
between, total = random.Random(seed).randint, 0
with Producer() as db:
    for _ in range(count):
        aid, tid, bid = between(1, 100_000 * scale), between(1, 10 * scale), between(1, scale)
        delta = between(-5000, 5000)
        total += delta
        values = {"aid": aid, "tid": tid, "bid": bid, "delta": delta}
        with db.transaction() as tx:
            if sys.argv[4] == "sql":  # These are the writes of pgbench's own script.
                tx.execute("UPDATE pgbench_accounts SET abalance = abalance + %(delta)s WHERE aid = %(aid)s;", values)
                tx.execute("UPDATE pgbench_tellers SET tbalance = tbalance + %(delta)s WHERE tid = %(tid)s;", values)
                tx.execute("UPDATE pgbench_branches SET bbalance = bbalance + %(delta)s WHERE bid = %(bid)s;", values)
                tx.execute(
                    "INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) "
                    "VALUES (%(tid)s, %(bid)s, %(aid)s, %(delta)s, CURRENT_TIMESTAMP);", values)
                continue
            tx.increment("pgbench_accounts", {"abalance": delta}, where={"aid": aid})
            tx.increment("pgbench_tellers", {"tbalance": delta}, where={"tid": tid})
            tx.increment("pgbench_branches", {"bbalance": delta}, where={"bid": bid})
            now = datetime.datetime.now()
            tx.insert("pgbench_history", values | {"mtime": now})
    db.flush(timeout=120)
print(total)
"""


def start_producer(stack, seed, style, cleanup):
    command = [sys.executable, "-c", PRODUCER, str(seed), SCALE, str(TRANSACTIONS // PRODUCERS), style]
    process = cleanup.enter_context(subprocess.Popen(command, env=stack.env, stdout=subprocess.PIPE))
    cleanup.callback(process.kill)
    return process


@pytest.mark.parametrize("style", ["methods", "sql"])
def test_four_producers_leave_every_history_row_and_four_equal_sums(any_stack, style):
    any_stack.run(
        postgres_program("pgbench"),
        "--initialize",
        "--foreign-keys",
        "--scale",
        SCALE,
        any_stack.database_url,
    )
    any_stack.serve(ready=False)

    with ExitStack() as cleanup:
        producers = [start_producer(any_stack, seed, style, cleanup) for seed in range(PRODUCERS)]
        assert [producer.wait() for producer in producers] == [0] * PRODUCERS
        sent = sum(int(producer.stdout.read()) for producer in producers)

    assert any_stack.sql("select count(*), sum(delta) from pgbench_history") == [(TRANSACTIONS, sent)]
    for table, key in (("accounts", "aid"), ("tellers", "tid"), ("branches", "bid")):
        balance = f"{key[0]}balance"
        assert any_stack.value(f"select sum({balance}) from pgbench_{table}") == sent
        differences = f"""
            select from pgbench_{table}
            left join (select {key}, sum(delta) from pgbench_history group by {key}) history using ({key})
            where {balance} <> coalesce(sum, 0)"""
        assert any_stack.value(f"select count(*) from ({differences}) wrong") == 0
