"""Promise 3, on generated schemas and writes: the same tables and the same failures as one at a time.

DIFFERENTIAL_EXAMPLES=2500 makes it the long run, on each queue. DIFFERENTIAL_SEED varies it.
"""

import os
import random
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from pgsluice import WriteFailed
from pgsluice._send import drafts
from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import execute, in_order, together
from pgsluice_writer.order import plan
from support import QUEUES, QUEUES_BY_LENGTH
from support.alone import Alone
from support.generated import Schema, Writes, apply, apply_unless_early_child, schemas
from support.twins import Twins, configure

EXAMPLES = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 30))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 1))

# With no trigger and no second index, the planner has the most freedom, and so its mistakes show soonest.
PLAIN_SCHEMA = Schema(
    key="int", partitioned=False, second_index="", number="int", text="text", trigger="", foreign_key="", tree=""
)
_ROW_KEYS = count()


def keys_that_never_repeat(statement, block):
    return [next(_ROW_KEYS) for _ in range(len(block))], True


def one_worker(stack):
    configure(stack, row=Bounds(1, 1), wait_for_partial_batches=False)


def four_workers(stack):
    configure(stack, row=Bounds(4, 4), bulk=Bounds(3, 3), wait_for_partial_batches=False)


def in_any_order(rows):
    return sorted(map(repr, rows))


def returned_by(receipts):
    values = []
    for receipt in receipts:
        with suppress(WriteFailed):
            values.append(in_any_order(receipt.wait(5)))
    return values


@contextmanager
def open_search(postgres, queue, monkeypatch, prepare):
    """Yields a function that checks one case, and a count of the statement forms and all else that cases reach."""
    batch_rows, reached = [0], Counter()
    # Tiny batches and thresholds put a few dozen writes across batch boundaries, and through every form.
    monkeypatch.setattr(sizing, "size_for", lambda cost, width, guess: sizing.Size(batch_rows[0] or 1, "time", 1e-6))
    monkeypatch.setattr(execute, "MIN_UNNEST_ROWS", 2)
    monkeypatch.setattr(execute, "MIN_COPY_ROWS", 3)
    monkeypatch.setattr(drafts, "MIN_COLUMN_ROWS", 2)
    monkeypatch.setattr(in_order, "MIN_TOGETHER", 3)

    def counting_overlaps(runs, earlier, plan=together.plan):
        reached["overlapped"] += bool(earlier)
        return plan(runs, earlier)

    monkeypatch.setattr(together, "plan", counting_overlaps)
    with Twins(postgres, queue, prepare) as twins:

        def check(schema, drawn, rows):
            batch_rows[0] = rows
            twins.create(schema.ddl)
            reference = Alone(twins.alone)
            writes = [write for write in drawn if apply_unless_early_child(reference, write)]
            failures, receipts = reference.with_settings({}).failures, []
            try:
                twins.compare(lambda buffer: receipts.extend(apply(buffer, writes)), failures)
                assert returned_by(receipts) == list(map(in_any_order, reference.returned.values())), (
                    "the values differ"
                )
            except Exception as error:
                error.add_note("\n".join(map(repr, writes)))
                raise
            reached.update(twins.recorder.forms, sequences=1, failures=len(failures), returned=len(reference.returned))

        yield check, reached


@pytest.mark.timeout(180 + EXAMPLES)
@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_batching_is_invisible(postgres, queue, monkeypatch):
    with open_search(postgres, queue, monkeypatch, four_workers) as (check, reached):

        @seed(SEED + QUEUES.index(queue))
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(schemas, st.integers(0, 2**32), st.sampled_from([1000, 3, 8, 20]))
        def run(schema, writes_seed, rows):
            check(schema, Writes(schema, random.Random(f"{writes_seed} {schema} {rows}")).sequence(), rows)

        run()
    print(dict(reached))
    assert all(reached[kind] for kind in ("reference", "unnest", "copy", "failures", "overlapped", "returned")), reached


@pytest.mark.parametrize(
    ("name", "broken"),
    [("must_follow", lambda older, newer: None), ("row_keys", keys_that_never_repeat)],
    ids=["ignores effects", "ignores repeated keys"],
)
def test_the_search_catches_a_broken_planner(postgres, monkeypatch, name, broken):
    """The cases come from plain seeds, and run on one worker in one lane, so the same case fails every time.

    Batches must not overlap here. A broken planner can make them deadlock at every retry, and the test would then
    time out instead of finding a difference.
    """
    monkeypatch.setattr(plan, name, broken)
    with (
        open_search(postgres, "redis", monkeypatch, one_worker) as (check, _),
        pytest.raises(AssertionError, match=r"^the (tables|failures|values) differ"),
    ):
        for writes_seed in range(300):
            drawn = Writes(PLAIN_SCHEMA, random.Random(writes_seed)).sequence()
            row_writes = [(method, arguments) for method, arguments in drawn if not method.endswith("_many")]
            check(PLAIN_SCHEMA, row_writes, rows=1000)
