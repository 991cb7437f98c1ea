"""Each of the four verdicts of `pgsluice fit`, and the edges between them."""

from dataclasses import replace

import pytest

from pgsluice_benchmarks.fit.slo import KEYS, Slo
from pgsluice_benchmarks.fit.verdict import Crash, Evidence, Load, Trial, judge

SLO = Slo(writes_per_second=1000, p99_ms=100, headroom_percent=50, query_slowdown_percent=20)
GOOD = Load(1000, 1000, all_sent=True, lag_seconds=0.02, p99_ms=40, query_slowdown_percent=5)
SLOW = replace(GOOD, p99_ms=101)
SURVIVED = Crash(longest_wait_seconds=3)


def trial(queue, stated=GOOD, peak=GOOD, crash=SURVIVED):
    return Trial(queue, stated, peak, crash)


def judged(*trials, slo=SLO, seconds=30, own_servers=True):
    return judge(slo, Evidence(trials, seconds, own_servers))


def test_verified_and_what_it_still_leaves_unproven():
    judgement = judged(trial("postgres"))
    assert judgement.verdict == "VERIFIED_POSTGRES_FIT"
    for untested in ("Redis queue", "more than 30 s", "your own tables", "failover"):
        assert any(untested in item for item in judgement.not_proven)


def test_postgres_needs_only_to_be_enough():
    faster = replace(GOOD, p99_ms=1)
    assert judged(trial("postgres"), trial("redis", faster, faster)).verdict == "VERIFIED_POSTGRES_FIT"


@pytest.mark.parametrize(
    ("options", "gap"),
    [
        *(({"slo": replace(SLO, **{key: None})}, key) for key in KEYS[1:]),
        ({"seconds": 9}, "--seconds"),
        ({"own_servers": False}, "--database-url"),
    ],
)
def test_missing_evidence_is_partial(options, gap):
    judgement = judged(trial("postgres"), **options)
    assert judgement.verdict == "PARTIAL"
    assert gap in judgement.not_proven[0]


def test_headroom_that_was_not_run_is_not_verified_unless_none_was_asked():
    assert judged(trial("postgres", peak=None)).verdict == "PARTIAL"
    without = replace(SLO, headroom_percent=0)
    assert judged(trial("postgres", peak=None), slo=without).verdict == "VERIFIED_POSTGRES_FIT"


def test_no_headroom_is_partial_unless_redis_has_it():
    tight = trial("postgres", peak=SLOW)
    assert judged(tight).verdict == "PARTIAL"
    assert judged(tight, trial("redis", peak=SLOW)).verdict == "PARTIAL"
    assert judged(tight, trial("redis")).verdict == "KEEP_SPECIALIST"


@pytest.mark.parametrize(
    ("postgres", "reason"),
    [
        (trial("postgres", SLOW), "p99 of 101 ms"),
        (trial("postgres", replace(GOOD, all_sent=False, committed_per_second=600)), "only 600 a second"),
        (trial("postgres", replace(GOOD, lag_seconds=4, committed_per_second=880)), "only 880 a second"),
        (trial("postgres", replace(GOOD, query_slowdown_percent=21)), "slowed queries by 21%"),
        (trial("postgres", crash=Crash(None, "a write was lost")), "a write was lost"),
    ],
)
def test_any_miss_on_postgres_leaves_redis_or_nothing(postgres, reason):
    with_redis, alone = judged(postgres, trial("redis")), judged(postgres)
    assert (with_redis.verdict, alone.verdict) == ("KEEP_SPECIALIST", "NOT_PROVEN")
    assert reason in with_redis.reasons[0]
    assert reason in alone.reasons[0]


@pytest.mark.parametrize(
    "redis", [trial("redis", SLOW), trial("redis", peak=SLOW), trial("redis", crash=Crash(None, "lost"))]
)
def test_redis_is_not_advised_unless_it_meets_the_slo(redis):
    assert judged(trial("postgres", SLOW), redis).verdict == "NOT_PROVEN"


def test_a_generous_p99_does_not_excuse_a_growing_backlog():
    behind = replace(GOOD, lag_seconds=20, p99_ms=20_000, committed_per_second=600)
    assert judged(trial("postgres", behind), slo=replace(SLO, p99_ms=60_000)).verdict == "NOT_PROVEN"


def test_no_slo_or_no_run_proves_nothing():
    assert judged(trial("postgres"), slo=Slo()).verdict == "NOT_PROVEN"
    assert judged().verdict == "NOT_PROVEN"
