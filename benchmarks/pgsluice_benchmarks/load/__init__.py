"""The load suite: what the database spends on an ordinary application's writes, and what that application notices."""

from functools import partial

from pgsluice_benchmarks.bench import DEFAULT_REPEATS, Case
from pgsluice_benchmarks.load import cost, locked_rows, neighbour, requests

CASES = [
    *(Case(pace.name, partial(requests.compare, pace)) for pace in requests.PACES),
    *(Case(load.name, partial(cost.compare, load), DEFAULT_REPEATS if load.targets else 1) for load in cost.LOADS),
    *(Case(name, partial(cost.compare_backlog, name)) for name in cost.BACKLOGS),
    Case("latency", cost.latency, repeats=1),
    *(Case(each.name, partial(neighbour.beside_pgbench, each)) for each in neighbour.APPLICATIONS),
    *(Case(each.name, partial(locked_rows.beside_locks, each), repeats=1) for each in locked_rows.LOADS),
]
