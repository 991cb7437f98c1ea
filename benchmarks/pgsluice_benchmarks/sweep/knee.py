"""Which pool sizes to try, and which one to keep. No I/O."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import median

# Tried on any host, since workers that wait for a disk or a network need no core.
ALWAYS_UP_TO = 8
# Runs of one size differ by several percent, so a smaller gain than this is not worth a connection.
KNEE_SHARE = 0.9
# Producers that are busier than this hardly wait for the service, and may be what limits the rate.
PRODUCER_BOUND_SHARE = 0.9


@dataclass(frozen=True)
class Step:
    workers: int
    rate: float
    rate_per_worker: float
    median_latency_ms: float
    p99_latency_ms: float
    buffer_hit_share: float
    io_wait_share: float
    producer_busy_share: float


def pool_sizes(cores: int, free_connections: int, most: int | None = None) -> list[int]:
    """Powers of two up to twice the cores, or up to `most`, and the number of cores itself."""
    top = max(1, min(most or max(ALWAYS_UP_TO, 2 * cores), free_connections))
    powers = (2**exponent for exponent in range(top.bit_length()))
    return sorted({*powers, min(cores, top), top})


def median_step(repeats: Sequence[Step]) -> Step:
    _, *columns = zip(*map(astuple, repeats), strict=True)
    return Step(repeats[0].workers, *map(median, columns))


def knee(steps: Sequence[Step]) -> int:
    """The fewest workers that come close to the best rate."""
    best = max(step.rate for step in steps)
    return min(step.workers for step in steps if step.rate >= KNEE_SHARE * best)


def caveats(steps: Sequence[Step]) -> list[str]:
    notes = []
    if knee(steps) == max(step.workers for step in steps):
        notes.append("The rate was still rising at the largest pool: try a larger --max-workers.")
    if any(step.producer_busy_share > PRODUCER_BOUND_SHARE for step in steps):
        notes.append("The producers could not always keep the service busy: try more --producers.")
    return notes
