"""Promises 3 and 5, on random workloads: the same tables and the same failed writes as serial execution.

    workload.py     draws the messages, and explains why the comparison can be exact
    interleave.py   chooses, step by step, how the batches in flight overlap
    driver.py       runs the product's scheduler, planner and commit logic on them
    session.py      acts out their commands, in place of a connection
    database.py     stands for PostgreSQL's visibility, locks and constraints
    serial.py       gives the expected result

A seed always plays out in the same way. ORDER_SEEDS=2000 makes it a long run, and ORDER_FIRST_SEED moves the range.
"""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from order.interleave import play
from order.workload import Mix, Workload

# Unless a number of seeds is given, each mix gets as many as take about half a second.
BROAD_SEEDS, NARROW_SEEDS = 25, 150
SEED_COUNT = int(os.environ.get("ORDER_SEEDS", 0))
FIRST_SEED = int(os.environ.get("ORDER_FIRST_SEED", 0))

ACCOUNTS = ("insert accounts code n", "upsert accounts code n", "update accounts code", "update accounts n")
CHILDREN = (
    "insert orders account product n",
    "upsert orders account product n",
    "update orders account",
    "update orders n",
    "delete orders",
    "upsert lines order n",
    "increment lines n",
)
PARENTS = ("delete accounts", "delete products", "upsert accounts n", "upsert products n")
TRIGGERS = ("insert sales shop n", "insert refunds shop n", "insert visits shop n", "delete sales", "update totals n")
DEFAULTS = ("insert events n", "insert events", "upsert events n", "insert tickets n", "insert tickets")
STAMPS = ("increment tallies n", "increment tallies n", "insert products n")
COUNTERS = ("increment counters n",)

BROAD_MIXES = {
    "everything": Mix((*ACCOUNTS, *CHILDREN, *PARENTS, *TRIGGERS, "delete shops", "upsert shops n", *COUNTERS)),
    "one table": Mix((*ACCOUNTS, "delete accounts"), keyed_share=0.5),
    "foreign keys": Mix((*PARENTS, *CHILDREN), migrates=True),
    "triggers": Mix(TRIGGERS),
    "ids and times": Mix(DEFAULTS, messages=12, ids_per_tenant=10),
    "stamps": Mix(STAMPS, kinds=("row", "row", "bulk", "transaction", "call"), messages=12, ids_per_tenant=2),
    "both lanes": Mix(
        ("update orders n", "update orders n", "update accounts n", "upsert lines order n"),
        kinds=("row", "row", "row", "bulk", "bulk", "call"),
        ids_per_tenant=2,
        keyed_share=0,
        batch_rows=(1, 2, 5),
        trouble_chances=(0, 0.3),
    ),
    "rows behind bulk writes": Mix(
        ("update orders n",),
        bulk_statements=("update accounts n",),
        kinds=("row", "row", "bulk"),
        messages=12,
        send_chance=0.3,
        most_producers=1,
        keyed_share=0,
        batch_rows=(1,),
        trouble_chances=(0.3,),
    ),
}
# These are short, and often reach a case that is rare in the broad mixes.
NARROW_MIXES = {
    "shared counters": Mix(COUNTERS, kinds=("transaction", "bulk"), messages=4, ids_per_tenant=2, keyed_share=0),
    "two parents": Mix((*PARENTS, "upsert orders account product n"), messages=6, ids_per_tenant=2),
    "new foreign key": Mix(
        ("update products n", "delete products", "delete accounts"),
        kinds=("row",),
        messages=6,
        most_producers=1,
        ids_per_tenant=1,
        keyed_share=0,
        migrates=True,
    ),
    "idempotency keys": Mix(
        ("insert products n", "update products n"),
        kinds=("row",),
        messages=6,
        most_producers=1,
        ids_per_tenant=3,
        keyed_share=1,
        keyed_operations=("insert",),
        batch_rows=(2, 3),
    ),
}
# A row of `counters` makes a transaction wait, whatever else it writes.
LOCKED_MIXES = {
    f"{name}, with locked rows": replace(mix, statements=(*mix.statements, *COUNTERS), locks_rows=True)
    for name, mix in (BROAD_MIXES | NARROW_MIXES).items()
}
MIXES = BROAD_MIXES | NARROW_MIXES | LOCKED_MIXES


def check(mix, seed):
    """Returns counts of what the run reached."""
    generator = random.Random(seed)
    workload = Workload(mix, generator)
    try:
        world = play(workload, generator)
        serial = world.assert_serial()
        # A batch that starts too soon often gets the right result anyway, by deadlocking and being tried again.
        assert mix.locks_rows or not world.deadlocks, "two batches deadlocked"
    except Exception as error:
        error.add_note("\n".join(map(repr, workload.messages)))
        error.add_note(f"To repeat it, set ORDER_FIRST_SEED={seed} ORDER_SEEDS=1.")
        raise
    return Counter(world.service.setbacks, failures=len(serial.database.failures), replaced_keys=serial.replaced_keys)


@pytest.mark.timeout(180 + SEED_COUNT)
@pytest.mark.parametrize("name", MIXES)
@pytest.mark.long
def test_the_result_is_that_of_serial_execution(name):
    seed_count = SEED_COUNT or (NARROW_SEEDS if name in NARROW_MIXES else BROAD_SEEDS)
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        check(MIXES[name], seed)


def test_the_search_reaches_the_cases_that_it_is_for():
    reached = Counter()
    for name in ("idempotency keys", "new foreign key"):
        for seed in range(40):
            reached += check(MIXES[name], seed)
    assert all(reached[case] for case in ("failures", "replaced_keys", "catalog", "predecessor")), reached
