import os
from collections import Counter

import pytest

from support.twins import Twins, contents

EXAMPLES, FIRST_SEED = int(os.environ.get("DIFFERENTIAL_EXAMPLES", 6)), int(os.environ.get("DIFFERENTIAL_SEED", 0))


class OrmTwins(Twins):
    """The ORM writes `alone` by itself, and `batched` through pgsluice."""

    def each_seed(self, case, offset):
        """Returns the sum of what each case counts."""
        counts = Counter()
        for seed in range(FIRST_SEED, FIRST_SEED + EXAMPLES):
            self.create("")
            try:
                counts += case(seed + 10_000 * offset)
            except Exception as error:
                error.add_note(f"To repeat it, set DIFFERENTIAL_SEED={seed}.")
                raise
        return counts

    def assert_agree(self, sqlstates):
        failed = self.batched.execute("select sqlstate, message from pgsluice.failed").fetchall()
        [ours, own] = [set(contents(each).get("thing", ())) for each in (self.batched, self.alone)]
        assert (ours - own, own - ours) == (set(), set()), failed
        # A write with two faults may be refused for either, since a constant is read before any row is.
        assert len(failed) == len(sqlstates), (failed, sqlstates)


@pytest.fixture
def twins(request, postgres):
    with OrmTwins(postgres, getattr(request, "param", "redis")) as pair:
        yield pair
