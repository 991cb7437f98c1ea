"""When a gathering ends and the queue is looked at, for a queue that is looked at only when the gathering asks."""

import math
import statistics
from bisect import bisect_right

import pytest

from pgsluice_coordinator.schedule.gathering import MAX_SECONDS, Gathering

POLL_SECONDS, COMMIT_SECONDS = 0.02, 0.003


class Leader:
    """`arrivals` has the times of writes, in order. After each commit, `answer` gives the times of more."""

    def __init__(self, arrivals, answer=lambda now: [], tables=40):
        self.arrivals, self._answer, self.gathering = list(arrivals), answer, Gathering()
        self.looks, self.commits, self.waits = [], [], []
        self._seen, self._tables = 0, tables

    def run(self, seconds):
        now = look_at = 0.0
        while (now := max(now, min(look_at, self.gathering.due_at))) < seconds:
            if now >= look_at:
                self._look(now)
                wanted = self.gathering.next_look_at(now)
                look_at = max(now + POLL_SECONDS, 0 if wanted == math.inf else wanted)
            if now >= self.gathering.due_at and self.gathering.release()[0]:
                self.waits += [(at, now - at) for at in self.arrivals[len(self.waits) : self._seen]]
                self.commits.append(now)
                self.arrivals = sorted(self.arrivals + self._answer(now + COMMIT_SECONDS))
        return self

    def _look(self, now):
        self.looks.append(now)
        seen = bisect_right(self.arrivals, now)
        for index in range(self._seen, seen):
            self.gathering.add(index % self._tables, 1, self.arrivals[index], self.arrivals[seen - 1])
        self._seen = seen


def evenly(rate, seconds):
    return [n / rate for n in range(rate * seconds)]


@pytest.mark.parametrize("rate", [100, 500])
def test_a_steady_load_takes_one_look_for_each_commit(rate):
    leader = Leader(evenly(rate, 10)).run(10)
    looks, commits = (sum(5 <= at < 9.5 for at in times) for times in (leader.looks, leader.commits))
    assert looks == commits == pytest.approx(4.5 / MAX_SECONDS, abs=1)
    assert max(seconds for _, seconds in leader.waits) < MAX_SECONDS + 0.01


def test_a_quick_stream_that_fills_its_gathering_at_the_first_look_gets_no_passes():
    assert not Leader(evenly(3000, 2), tables=1).run(1.5).gathering.is_awaited


@pytest.mark.parametrize("callers", [1, 8])
def test_callers_who_wait_are_soon_served_at_once_after_a_steady_load(callers):
    leader = Leader(evenly(500, 3), lambda now: [now + n / 1000 for n in range(callers)] if now > 3 else []).run(8)
    late = [seconds for at, seconds in leader.waits if at > 4]
    assert sum(seconds > 2 * POLL_SECONDS for seconds in late) < 0.1 * len(late)


def test_callers_who_wait_are_served_at_once_though_their_writes_do_not_come_together():
    def answer(now):
        answered = len(leader.waits) - len(leader.arrivals) + 8
        return [now + 0.008 + n * 0.004 for n in range(answered)]

    (leader := Leader([n * 0.004 for n in range(8)], answer)).run(10)
    late = [seconds for at, seconds in leader.waits if at > 2]
    assert sum(seconds > POLL_SECONDS + 1e-6 for seconds in late) < 0.1 * len(late)


def test_bursts_whose_senders_do_not_wait_are_still_gathered():
    def commits(period, length):
        arrivals = [burst * period + n * length / 25 for burst in range(100) for n in range(25)]
        return len(Leader(arrivals).run(100 * period + 1).commits)

    counts = [commits(period, length) for period in (0.06, 0.08, 0.1, 0.13) for length in (0.01, 0.03, 0.05)]
    assert statistics.mean(counts) < 120


def test_a_caller_who_waits_and_then_works_is_soon_served_at_once_after_a_steady_load():
    leader = Leader(evenly(500, 3), lambda now: [now + 0.1] if now > 3 else []).run(12)
    late = [seconds for at, seconds in leader.waits if at > 4]
    assert sum(seconds > POLL_SECONDS + 1e-6 for seconds in late) < 0.1 * len(late)


def test_a_gathering_whose_writes_all_came_early_is_not_steady():
    """Where writes are usually far apart, no lull ends it, and callers who wait would be kept waiting for ever."""
    gathering = Gathering()
    for start, gaps in [(0.0, [0, 0]), (0.1, [0, 0.14]), (0.25, [0.01, 0.14]), (0.4, [0.01, 0.14]), (0.55, [0.01])]:
        for gap in gaps:
            gathering.add("t", 10, start + gap, start + gap)
        was_steady, due_at = gathering.follows_steady, gathering.due_at
        gathering.release()
    assert was_steady and due_at == pytest.approx(0.55 + MAX_SECONDS) and not gathering.follows_steady


def test_a_lone_write_after_a_steady_load_goes_at_once():
    leader = Leader([*evenly(500, 3), 3.5]).run(4)
    assert leader.waits[-1][0] == 3.5 and leader.waits[-1][1] <= POLL_SECONDS


def test_writes_that_were_found_late_do_not_wait_all_over_again():
    """The queue is not looked at while the other lane gathers."""
    (gathering := Gathering()).add("first", 1, 1.0, 1.0)
    gathering.release()
    gathering.add("new", 1, 1.13, 1.24)
    gathering.add("old", 1, 1.10, 1.24)
    assert gathering.due_at == 1.10 + MAX_SECONDS
