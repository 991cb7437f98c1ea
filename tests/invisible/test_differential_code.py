"""Promise 3, on generated triggers, defaults and functions: the same rows, failures and order of ids and times.

DIFFERENTIAL_EXAMPLES=2500 makes it the long run, of that many sequences on each queue. DIFFERENTIAL_SEED varies it.
A difference is shrunk before it is reported. The report names a program, and DIFFERENTIAL_FIRST starts from that one.
"""

import os
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import count, islice
from random import Random

import pytest

from pgsluice._send import drafts
from pgsluice_coordinator.schedule import sizing
from pgsluice_coordinator.settings import Bounds
from pgsluice_writer.catalog.closure import Closure, Need, Packing
from pgsluice_writer.catalog.walk import Walk
from pgsluice_writer.commit import execute, in_order, supply
from pgsluice_writer.commit.transaction import Transactions
from support import QUEUES_BY_LENGTH
from support.code_twins import CodeTwins
from support.generated_code import Programs, Traffic
from support.twins import Twins, configure

EXAMPLES = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 30))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 1))
FIRST_PROGRAM = int(os.environ.get("DIFFERENTIAL_FIRST", 0))
# Creating a program, and the service's reading of it, cost as much as several sequences.
SEQUENCES_A_PROGRAM = 5


@contextmanager
def open_twins(postgres, queue, workers):
    def prepare(stack):
        configure(stack, row=Bounds(workers, workers), bulk=Bounds(workers, workers), wait_for_partial_batches=False)

    with Twins(postgres, queue, prepare) as twins:
        yield CodeTwins(twins)


@pytest.fixture
def cases(monkeypatch):
    """A function that yields (name, program, sequence), having set the batch size for each."""
    batch_rows = [1000]
    # Tiny batches and thresholds put a few dozen writes across batch boundaries, and through every form.
    monkeypatch.setattr(sizing, "size_for", lambda cost, width, guess: sizing.Size(batch_rows[0], "time", 1e-6))
    monkeypatch.setattr(execute, "MIN_UNNEST_ROWS", 2)
    monkeypatch.setattr(execute, "MIN_COPY_ROWS", 3)
    monkeypatch.setattr(drafts, "MIN_COLUMN_ROWS", 2)
    monkeypatch.setattr(in_order, "MIN_TOGETHER", 3)

    def draw(seed, numbers, sizes=(1000, 1000, 4, 12), pattern=""):
        for number in numbers:
            random = Random(f"{seed} {number}")
            program = Programs(random).program()
            if not any(re.search(pattern, feature, re.DOTALL) for feature in program.features):
                continue
            for _ in range(SEQUENCES_A_PROGRAM):
                batch_rows[0] = random.choice(sizes)
                yield f"program {number}, in batches of {batch_rows[0]}", program, Traffic(random).sequence()

    return draw


@pytest.fixture
def packings(monkeypatch):
    """Counts the writes that ran in each packing, in the company of others from their batch."""
    counts, add_planned, commit_each = Counter(), execute.Execution.add_planned, in_order.commit_each

    def count_planned(execution, session, steps):
        for step in steps:
            counts[step.statement.need.packing] += len(step.block) if len(step.block) > 1 else 0
        return add_planned(execution, session, steps)

    def count_each(transactions, units, *rest):
        counts[Packing.TRANSACTION_EACH] += len(units) if len(units) > 1 else 0
        return commit_each(transactions, units, *rest)

    monkeypatch.setattr(execute.Execution, "add_planned", count_planned)
    monkeypatch.setattr(in_order, "commit_each", count_each)
    return counts


@pytest.mark.timeout(180 + EXAMPLES)
@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_batching_is_invisible_to_code(postgres, queue, cases, packings):
    reached, numbers = Counter(), range(FIRST_PROGRAM, FIRST_PROGRAM + -(-EXAMPLES // SEQUENCES_A_PROGRAM))
    with open_twins(postgres, queue, workers=3) as code_twins:
        recorder = code_twins.twins.recorder
        for name, program, sequence in cases(f"{SEED} {queue}", numbers):
            recorder.batches.clear()
            try:
                failures = code_twins.check(program, sequence)
            except AssertionError as error:
                error.add_note(f"This is {name}. Shrunk:\n{code_twins.shrunk(program, sequence)}")
                raise
            except Exception as error:
                error.add_note("\n".join(map(str, [f"This is {name}:", program, *sequence])))
                raise
            reached.update(recorder.forms, sequences=1, failures=failures, batches=len(recorder.batches))
            reached.update(writes=sum(batch.rows for batch in recorder.batches))
    print(dict(reached), {packing.name: packings[packing] for packing in Packing}, dict(recorder.retries))
    assert all(reached[kind] for kind in ("reference", "unnest", "copy", "failures")), reached
    assert all(packings[packing] for packing in Packing), packings
    assert reached["writes"] > 2 * reached["batches"], reached


def with_closures_changed(**changes):
    def run(walk, start, run=Walk.run):
        run(walk, start)
        walk.findings = [replace(finding, **changes) for finding in walk.findings]
        return walk

    return Walk, "run", run


def run_one_step(walk, start):
    """It reads a trigger's own function, and nothing that the function calls."""
    start(walk)
    for visit, _ in list(walk._pending):
        visit()
    return walk


def share_every_transaction(walk, start, run=Walk.run):
    run(walk, start)
    walk.findings = [replace(each, need=min(each.need, Need(Packing.STATEMENT_EACH))) for each in walk.findings]
    return walk


async def draw_ids_backwards(transactions, *arguments, draw=Transactions.begin_and_draw):
    drawn = await draw(transactions, *arguments)
    return replace(drawn, ids={sequence: values[::-1] for sequence, values in drawn.ids.items()})


# Each has what it patches, and a pattern that finds the features in which it could show.
BREAKAGES = {
    "takes all code for harmless": (with_closures_changed(**vars(Closure())), "totals"),
    "stops one step deep": ((Walk, "run", run_one_step), r"link_"),
    "shares every transaction": ((Walk, "run", share_every_transaction), "txid_current"),
    "forgets the tables that code reaches": (with_closures_changed(reads=frozenset(), writes=frozenset()), "totals"),
    "forgets that code draws": (with_closures_changed(draws=False), r"new.ticket ?:="),
    "ignores cascades": (
        (Walk, "cascades_from", lambda walk, relation: None),
        r"(txid_|totals).*delete or update on profiles",
    ),
    "ignores domains": ((Walk, "_type", lambda walk, oid: None), "txid_.*domain amount"),
    "supplies ids backwards": ((Transactions, "begin_and_draw", draw_ids_backwards), r"ticket set default nextval"),
    "supplies one time to a batch": ((supply, "TICK", timedelta(0)), r"default now\(\)"),
}


@pytest.fixture(scope="module")
def one_worker(postgres):
    """Batches that overlap could deadlock in a broken service, and would not fail the same way each time."""
    with open_twins(postgres, "redis", workers=1) as code_twins:
        yield code_twins


def first_difference(code_twins, drawn, patch):
    """The program and the sequence on which a service with that patch is caught."""
    with pytest.MonkeyPatch.context() as broken, pytest.raises(AssertionError, match=r"^the \w+ differ"):
        broken.setattr(*patch)
        for _, program, sequence in islice(drawn, 300):
            code_twins.check(program, sequence)
    code_twins.forget_program()
    return program, sequence


@pytest.mark.long
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_search_catches_a_service_that(breakage, one_worker, cases):
    patch, pattern = BREAKAGES[breakage]
    case = first_difference(one_worker, cases(breakage, count(), [1000], pattern), patch)
    one_worker.check(*case)  # The sound service passes, so it was the breakage that showed.


def test_the_search_catches_a_service_that_never_resets_its_sessions(postgres, one_worker, cases):
    """It gets a service of its own, since the settings that it leaves would spoil other tests."""
    drawn = cases("never resets the session", count(), [1000], r"text, false\)")
    with open_twins(postgres, "redis", workers=1) as spoilt:
        case = first_difference(spoilt, drawn, with_closures_changed(leaves_state=False))
    one_worker.check(*case)
