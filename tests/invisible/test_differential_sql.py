"""Generated statements and hot rows, beside psycopg running each write alone. Floats are compared bit for bit."""

import os
import random
from collections import Counter

import pytest

from pgsluice import Producer, WriteFailed
from support import QUEUES_BY_LENGTH
from support.alone import Alone
from support.generated_sql import Case
from support.twins import Twins, start_at_full_size

EXAMPLES = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 40))
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))


class Receipts:
    """Passes the writes on, and keeps their receipts by their numbers."""

    def __init__(self, db):
        self._db, self.kept, self.atomic, self._count = db, {}, set(), 0

    def send(self, case):
        for write in case.writes:
            first = self._count + 1
            if isinstance(write, list):
                with self._db.transaction() as tx:
                    for method, arguments, options in write:
                        getattr(tx, method)(*arguments, **options)
                self.atomic.add(first)
                self.kept[first], self._count = tx.receipt, self._count + len(write)
            else:
                self.kept[first], self._count = getattr(self._db, write[0])(*write[1], **write[2]), first


def check(twins, case):
    twins.create(case.ddl)
    case.send(alone := Alone(twins.alone))
    twins.recorder.batches.clear()
    with Producer(twins.stack.queue_url) as producer:
        with producer.buffered() as buffer:
            (receipts := Receipts(buffer)).send(case)
        producer.flush(timeout=60, check=False)
        # A write or transaction with two faults may be refused for one in its SQL, which is found before anything runs.
        misparsed = twins.batched.execute("select sequence from pgsluice.failed where sqlstate ^@ '42'")
        either = receipts.atomic.intersection(at for (at,) in misparsed)
        either |= {at for at, error in alone.failures.items() if (error.sqlstate or "").startswith("42")}
        twins.assert_same({at: None if at in either else error for at, error in alone.failures.items()})
        for number in sorted(alone.returned)[:8]:
            assert sorted(map(repr, receipts.kept[number].wait(10))) == sorted(map(repr, alone.returned[number]))
        for number in sorted(alone.failures)[:1]:
            with pytest.raises(WriteFailed):
                receipts.kept[number].wait(10)
    return twins.recorder.forms


@pytest.mark.parametrize("is_hot", [pytest.param(False, marks=pytest.mark.long), True], ids=["mixed", "hot rows"])
@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_statements_give_what_psycopg_does(postgres, queue, is_hot, monkeypatch, caplog):
    start_at_full_size(monkeypatch)
    forms, first = Counter(), FIRST_SEED + (1_000_000 if queue == "postgres" else 0)
    with Twins(postgres, queue) as twins:
        for seed in range(first, first + EXAMPLES):
            case = Case(random.Random(seed), twins.alone.info.server_version >= 150003, is_hot=is_hot)
            try:
                forms += check(twins, case)
            except Exception as error:
                error.add_note(f"{case!r}\nTo repeat it, set DIFFERENTIAL_SEED={seed % 1_000_000}.")
                raise
    assert "a bug in pgsluice" not in caplog.text
    assert forms["merged" if is_hot else "reference"] > EXAMPLES * 5
