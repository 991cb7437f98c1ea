"""The tuning suite: how the service sizes its pool and its batches, and how fair it stays."""

from pgsluice_benchmarks.bench import Case
from pgsluice_benchmarks.tuning import latency, pool, size

# Those that take half a minute or more run once, unless `--repeat` says otherwise.
CASES = [
    Case("slow-trigger", pool.slow_trigger),
    Case("burst", pool.burst, repeats=1),
    Case("lone-write", latency.lone_write),
    Case("steady", latency.steady),
    Case("beside-bulk", latency.beside_bulk),
    Case("beside-backlog", latency.beside_backlog),
    Case("large-backlog", size.large_backlog, repeats=1),
    Case("many-destinations", size.many_destinations, repeats=1),
    Case("many-producers", size.many_producers, repeats=1),
]
