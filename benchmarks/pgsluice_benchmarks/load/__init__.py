"""The load suite: what the database spends on an ordinary application's writes, and what that application notices."""

import math
from functools import partial

from pgsluice_benchmarks.bench import Case
from pgsluice_benchmarks.load import cost, neighbour

CASES = [
    *(Case(load.name, partial(cost.compare, load), repeats=1) for load in cost.LOADS),
    Case("latency", cost.latency, repeats=1),
    Case("beside-pgbench", partial(neighbour.beside_pgbench, math.inf), repeats=1),
    Case("beside-paced-pgbench", partial(neighbour.beside_pgbench, 200), repeats=1),
]
