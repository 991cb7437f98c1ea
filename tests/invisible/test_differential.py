"""Promise 3, on generated schemas and writes: the same tables and the same failures as one at a time.

DIFFERENTIAL_EXAMPLES=2500 makes it the long run, on each queue. DIFFERENTIAL_SEED varies it.
"""

import os
import random
import re
import traceback
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.commit import execute, isolate
from pgsluice_writer.order import plan
from support import QUEUES
from support.alone import Alone
from support.generated import NO_PARENT, Writes, apply, schemas
from support.twins import Twins, configure

EXAMPLES = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 60))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 1))


def four_workers(stack):
    configure(stack, row=Bounds(4, 4), bulk=Bounds(3, 3), wait_for_partial_batches=False)


def without_early_children(twins, writes):
    """Run the reference. A child sent before its parent may still find it, so such writes are left out."""
    reference, kept = Alone(twins.alone), []
    for write in writes:
        before = reference.count
        apply(reference, [write])
        error = reference.failures.get(before + 1)
        detail = getattr(getattr(error, "diag", None), "message_detail", None) or ""
        if "is not present" in detail and f"=({NO_PARENT})" not in detail:
            del reference.failures[before + 1]
            reference.count = before
        else:
            kept.append(write)
    return kept, reference.failures


def search(postgres, queue, monkeypatch, examples):
    """Returns how many rows each statement form took, and what else the search reached."""
    batch_rows, reached = [0], Counter()
    # Tiny batches and thresholds put a few dozen writes across batch boundaries, and through every form.
    monkeypatch.setattr(sizing, "size_for", lambda cost, width: sizing.Size(batch_rows[0] or 1, "time"))
    monkeypatch.setattr(execute, "MIN_UNNEST_ROWS", 2)
    monkeypatch.setattr(execute, "MIN_COPY_ROWS", 3)
    monkeypatch.setattr(isolate, "MAX_REFERENCE_STRETCH", 12)

    with Twins(postgres, queue, four_workers) as twins:

        @seed(SEED + QUEUES.index(queue))
        @settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(schemas, st.integers(0, 2**32), st.sampled_from([1000, 3, 8, 20]))
        def run(schema, writes_seed, rows):
            batch_rows[0] = rows
            twins.create(schema.ddl)
            drawn = Writes(schema, random.Random(f"{writes_seed} {schema} {rows}")).sequence()
            writes, failures = without_early_children(twins, drawn)
            note("\n".join(map(repr, writes)))
            twins.compare(lambda buffer: apply(buffer, writes), failures)
            reached.update(twins.recorder.forms, sequences=1, failures=len(failures))
            reached["overlapped"] += sum(batch.outcome.early_share < 1 for batch in twins.recorder.batches)

        run()
    return reached


@pytest.mark.timeout(180 + EXAMPLES)
@pytest.mark.parametrize("queue", QUEUES)
def test_batching_is_invisible(postgres, queue, monkeypatch):
    reached = search(postgres, queue, monkeypatch, EXAMPLES)
    print(dict(reached))
    assert all(reached[kind] for kind in ("reference", "unnest", "copy", "failures", "overlapped")), reached


@pytest.mark.parametrize(
    ("name", "broken"),
    [("conflicts", lambda older, newer: False), ("name_rows", lambda template, rows: [id(row) for row in rows])],
    ids=["ignores footprints", "ignores repeated keys"],
)
def test_the_search_catches_a_broken_planner(postgres, monkeypatch, name, broken):
    monkeypatch.setattr(plan, name, broken)
    # The wrong result depends on how batches overlap, so Hypothesis may not get it again, and calls that flaky.
    with pytest.raises((AssertionError, Flaky)) as caught:
        search(postgres, "redis", monkeypatch, 300)
    assert re.search("AssertionError: the (tables|failures) differ", "".join(traceback.format_exception(caught.value)))
