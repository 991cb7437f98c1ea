"""From the SLO and the evidence to one verdict. No I/O."""

from dataclasses import dataclass
from typing import Literal

from pgsluice_benchmarks.fit.slo import KEYS, Slo
from pgsluice_benchmarks.report import number
from pgsluice_benchmarks.servers import QUEUE_NAMES, Queue

Verdict = Literal["VERIFIED_POSTGRES_FIT", "PARTIAL", "KEEP_SPECIALIST", "NOT_PROVEN"]

# Below this, buffers and caches can hide a rate that cannot be sustained.
MIN_SECONDS = 10
# The last write is due at the very end of a load, and still needs its time to commit. Any longer shows
# a backlog that was growing, which a generous p99 would hide only until the load had lasted longer.
LAG_ALLOWANCE_SECONDS = 0.5
NEVER_TESTED = (
    "your own tables, indexes and triggers: the load is single inserts into five columns with a primary key",
    "your own queries: the foreground sums short ranges of a table that fits in memory",
    "a crash or failover of the database or of Redis",
)


@dataclass(frozen=True)
class Load:
    """What one steady load showed."""

    asked_per_second: float
    committed_per_second: float
    all_sent: bool
    lag_seconds: float
    """From the end of the schedule to the last commit."""
    p99_ms: float
    query_slowdown_percent: float


@dataclass(frozen=True)
class Crash:
    """The service was killed under load, and started again."""

    longest_wait_seconds: float | None
    problem: str | None = None


@dataclass(frozen=True)
class Trial:
    queue: Queue
    stated: Load
    peak: Load | None
    crash: Crash


@dataclass(frozen=True)
class Evidence:
    trials: tuple[Trial, ...]
    seconds: float
    own_servers: bool

    def on(self, queue: Queue) -> Trial | None:
        return next((trial for trial in self.trials if trial.queue == queue), None)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: list[str]
    not_proven: list[str]


def judge(slo: Slo, evidence: Evidence) -> Judgement:
    postgres, redis = evidence.on("postgres"), evidence.on("redis")
    if slo.writes_per_second is None or postgres is None:
        reason = "Nothing was run. State an SLO, with at least --writes-per-second, or pass a TOML file."
        return Judgement("NOT_PROVEN", [reason], ["any load at all"])
    faults = _faults(slo, postgres)
    gaps = _gaps(slo, postgres, evidence)
    not_proven = [*gaps, *_limits(evidence)]
    if not faults and not gaps:
        return Judgement("VERIFIED_POSTGRES_FIT", ["The PostgreSQL queue met the whole SLO."], not_proven)
    if not faults:
        return Judgement("PARTIAL", ["The PostgreSQL queue met all that was tested."], not_proven)
    if redis and not _faults(slo, redis):
        return Judgement("KEEP_SPECIALIST", [*faults, "The Redis queue met all that was tested."], not_proven)
    faults += _faults(slo, redis) if redis else []
    only_headroom_fails = not misses(slo, postgres.stated) and not postgres.crash.problem
    if only_headroom_fails:
        reason = "The PostgreSQL queue met the SLO at the stated rate, but not with headroom."
        return Judgement("PARTIAL", [reason, *faults], not_proven)
    return Judgement("NOT_PROVEN", faults, not_proven)


def misses(slo: Slo, load: Load) -> list[str]:
    found = []
    if not load.all_sent:
        found.append(f"took only {number(load.committed_per_second)} a second (more --producers may help)")
    elif load.lag_seconds > LAG_ALLOWANCE_SECONDS:
        found.append(f"committed only {number(load.committed_per_second)} a second")
    if slo.p99_ms is not None and load.p99_ms > slo.p99_ms:
        found.append(f"had a p99 of {number(load.p99_ms)} ms")
    if slo.query_slowdown_percent is not None and load.query_slowdown_percent > slo.query_slowdown_percent:
        found.append(f"slowed queries by {load.query_slowdown_percent:.0f}%")
    return found


def _faults(slo: Slo, trial: Trial) -> list[str]:
    queue = QUEUE_NAMES[trial.queue]
    faults = [
        f"At {load.asked_per_second:,.0f} writes a second, the {queue} {' and '.join(missed)}."
        for load in (trial.stated, trial.peak)
        if load and (missed := misses(slo, load))
    ]
    if trial.crash.problem:
        faults.append(f"After the service was killed, on the {queue}: {trial.crash.problem}.")
    return faults


def _gaps(slo: Slo, postgres: Trial, evidence: Evidence) -> list[str]:
    """Missing evidence that the user can supply. A fit is not verified without it."""
    gaps = [f"{key}: the SLO does not state it" for key in KEYS if getattr(slo, key) is None]
    if slo.headroom_percent and postgres.peak is None:
        gaps.append("the headroom: that load was not run")
    if evidence.seconds < MIN_SECONDS:
        gaps.append(f"that the rate can be sustained: pass --seconds {MIN_SECONDS} or more")
    if not evidence.own_servers:
        gaps.append("your own database: this ran on a private one, so pass --database-url")
    return gaps


def _limits(evidence: Evidence) -> list[str]:
    no_redis = [] if evidence.on("redis") else ["the Redis queue: it was not run"]
    longer = f"a load of more than {evidence.seconds:g} s, with its checkpoints and vacuums"
    return [*no_redis, longer, *NEVER_TESTED]
